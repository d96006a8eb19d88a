"""Says what a file is that was mistaken for a model or its data."""

from __future__ import annotations

import re
from collections.abc import Iterable

from nnjit.errors import ModelError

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
    (
        rb"nnjit\r\n\x1a",
        "is a saved model, which holds machine code. If you trust it, load it by a path that ends in .nnjit",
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


def refuse_other_formats(data: bytes | memoryview, label: str) -> None:
    """Raise `ModelError` if `data` begins as something other than a model does."""
    _refuse(data, label, _NOT_MODELS)


def refuse_placeholder(data: bytes | memoryview, label: str) -> None:
    """Raise `ModelError` if `data` is what a failed download or checkout leaves in place of a file."""
    _refuse(data, label, _PLACEHOLDERS)


def _refuse(data: bytes | memoryview, label: str, verdicts: Iterable[tuple[bytes, str]]) -> None:
    for pattern, verdict in verdicts:
        if re.match(pattern, bytes(data[:_OPENING]), re.DOTALL):
            raise ModelError(f"{label} {verdict}.")
