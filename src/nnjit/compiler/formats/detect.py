"""Choose an importer by a file's content, or say what the file is instead."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from nnjit.compiler.formats.model import ExternalData, Model
from nnjit.errors import InputError, ModelError
from nnjit.lazy import importing
from nnjit.types import CustomOp

_OPENING = 1024

_PLACEHOLDERS = (
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`"),
    (rb"(\.\./)*(\.git|/)annex/objects/|(\.\./)*\.git/annex/", "is a git-annex pointer. Run `git annex get`"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", "is an HTML or XML page. Download the raw file"),
)
_NOT_MODELS = (
    (rb"\Z", "is empty"),
    *_PLACEHOLDERS,
    (rb"\x80[\x02-\x05]", "is a Python pickle, such as an old PyTorch checkpoint. Export it to ONNX"),
    (
        rb'.{4}\0{4}\{\s*"',
        "is a safetensors file, which holds weights but no graph. Export the model to ONNX",
    ),
    (rb"GGUF", "is a GGUF file, which nnjit does not read. Export the model to ONNX"),
    (rb"\x89HDF", "is an HDF5 file, such as a Keras model. Convert it to TFLite"),
    (rb".{4}ORTM", "is in ONNX Runtime's own .ort format. Load the .onnx file that it was made from"),
    (rb".{4}ET\d\d", "is an ExecuTorch program. Export the model to ONNX"),
    (rb"\x93NUMPY", "is a NumPy array, not a model"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM.{4}\0{4}|RIFF.{4}WEBP", "is an image, not a model"),
    (rb"RIFF.{4}WAVE", "is a sound, not a model"),
    (rb"\x1f\x8b", "is compressed with gzip. Unpack it first"),
    (rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "is a compressed archive. Unpack it first"),
    (rb".{257}ustar", "is a tar archive. Unpack it first"),
    (rb"\0+\Z", "holds only zeros at its start, as an unfinished download does"),
    (rb"(\xef\xbb\xbf)?\s*[{[][^\0-\x08]*\Z", "is JSON text, not a model"),
    (rb"[^\0-\x08\x0e-\x1f]+\Z", "is text, not a model"),
)


def open_model(
    data: bytes | memoryview,
    *,
    label: str = "the model",
    external: ExternalData = None,
    signature: str | None = None,
    custom_ops: Mapping[str, CustomOp] = {},
) -> Model:
    """Parse a file. Errors call it `label`, and `external` leads to an ONNX model's external data."""
    opening = bytes(data[:_OPENING])
    if opening[4:8] in (b"TFL3", b"CIR0"):
        with importing:
            from nnjit.compiler.formats.tflite import TFLiteModel

        return TFLiteModel(data, label=label, signature=signature, custom_ops=custom_ops)
    # ONNX writers begin with the IR version, field 1, after which any bytes may follow.
    if not opening.startswith(b"\x08"):
        _refuse(opening, label, _NOT_MODELS)
    if signature is not None:
        raise InputError(f"{label} has no signature {signature!r}: only TFLite files have signatures")
    if opening.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with importing:
            from nnjit.compiler.formats.nnpackage import PackageModel

        return PackageModel(data, label=label, custom_ops=custom_ops)
    with importing:
        from nnjit.compiler.formats.onnx import OnnxModel

    return OnnxModel(data, label=label, external=external, custom_ops=custom_ops)


def refuse_placeholder(data: bytes | memoryview, label: str) -> None:
    """Raise `ModelError` if `data` is what a failed download or checkout leaves in place of a file."""
    _refuse(bytes(data[:_OPENING]), label, _PLACEHOLDERS)


def _refuse(opening: bytes, label: str, verdicts: Iterable[tuple[bytes, str]]) -> None:
    for pattern, verdict in verdicts:
        if re.match(pattern, opening, re.DOTALL):
            raise ModelError(f"{label} {verdict}.")
