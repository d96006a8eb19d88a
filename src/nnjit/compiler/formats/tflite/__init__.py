"""TFLite, and Circle, which is the same schema with additions.

`records` parses a file once, `emitter` walks a subgraph, and `operators` says what each operator means.
"""

from nnjit.compiler.formats.tflite.model import TFLiteModel
from nnjit.compiler.formats.tflite.registry import supported_operators

__all__ = ["TFLiteModel", "supported_operators"]
