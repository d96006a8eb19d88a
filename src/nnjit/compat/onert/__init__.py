"""`import nnjit.compat.onert as onert` in place of `import onert`, for inference."""

from nnjit.compat.onert import infer
from nnjit.compat.onert.native import tensorinfo

__all__ = ["infer", "tensorinfo"]
