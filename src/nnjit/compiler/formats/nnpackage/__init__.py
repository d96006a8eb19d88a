"""nnpackage: TFLite and Circle models, and a manifest that connects them, in a folder or a zip archive."""

from nnjit.compiler.formats.nnpackage.model import PackageModel

__all__ = ["PackageModel"]
