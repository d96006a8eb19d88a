"""Choose an importer by a file's content."""

from __future__ import annotations

from collections.abc import Mapping

from nnjit.compiler.formats.mistakes import refuse_other_formats
from nnjit.compiler.formats.model import ExternalData, Model
from nnjit.errors import InputError
from nnjit.lazy import importing
from nnjit.types import CustomOp


def open_model(
    data: bytes | memoryview,
    *,
    label: str = "the model",
    external: ExternalData = None,
    signature: str | None = None,
    custom_ops: Mapping[str, CustomOp] = {},
) -> Model:
    """Parse a file. Errors call it `label`, and `external` leads to an ONNX model's external data."""
    opening = bytes(data[:8])
    if opening[4:8] in (b"TFL3", b"CIR0"):
        with importing:
            from nnjit.compiler.formats.tflite import TFLiteModel

        return TFLiteModel(data, label=label, signature=signature, custom_ops=custom_ops)
    # ONNX writers begin with the IR version, field 1, after which any bytes may follow.
    if not opening.startswith(b"\x08"):
        refuse_other_formats(data, label)
    if signature is not None:
        raise InputError(f"{label} has no signature {signature!r}: only TFLite files have signatures")
    if opening.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with importing:
            from nnjit.compiler.formats.nnpackage import PackageModel

        return PackageModel(data, label=label, custom_ops=custom_ops)
    with importing:
        from nnjit.compiler.formats.onnx import OnnxModel

    return OnnxModel(data, label=label, external=external, custom_ops=custom_ops)
