"""A package's files in a zip archive, read in memory."""

from __future__ import annotations

import contextlib
import io
import stat
import zipfile
import zlib
from collections.abc import Collection, Iterator

from nnjit import limits
from nnjit.errors import ModelError, UnsupportedError, require
from nnjit.sources.package_manifest import MANIFEST, inner_path

_IS_ENCRYPTED, _HAS_UTF8_NAME = 0x1, 0x800
_OTHER_ARCHIVES = {
    "data.pkl": "a PyTorch checkpoint. Export the model to ONNX",
    "model.weights.h5": "a Keras model. Convert it to TFLite",
    "saved_model.pb": "a zipped TensorFlow SavedModel. Convert it to TFLite",
    ".npy": "a NumPy archive, not a model",
    ".onnx": "a zip archive with an ONNX model in it. Unpack it first",
    ".tflite": f"a zip archive with a TFLite model but no {MANIFEST}. Unpack it first",
}


class Archive:
    def __init__(self, data: bytes | memoryview) -> None:
        with _reading():
            self._zip = zipfile.ZipFile(io.BytesIO(data))
        entries = {inner_path(_name(entry)): entry for entry in self._zip.infolist()}
        self._entries = {name: entry for name, entry in entries.items() if not name.startswith("__MACOSX/")}
        self._root = _root(self._entries)
        self._unpacked = 0

    def read(self, path: str) -> bytes:
        entry = self._entries.get(self._root + path)
        if entry is None:
            raise ModelError(f"it has no file {path!r}")
        require(not stat.S_ISLNK(entry.external_attr >> 16), f"{path!r} is a link, not a file")
        require(not entry.flag_bits & _IS_ENCRYPTED, f"{path!r} is encrypted")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # Python puts no bound on what the other methods unpack to.
            raise UnsupportedError(f"{path!r} is compressed by a method other than deflate")
        self._unpacked += entry.file_size
        limits.UNPACKED_BYTES.check(self._unpacked, "the package")
        if path.startswith("metadata/"):
            limits.MANIFEST_BYTES.check(entry.file_size, path)
        with _reading(), self._zip.open(entry) as file:
            return file.read(entry.file_size + 1)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        ValueError,
        OverflowError,
        NotImplementedError,
    ) as error:
        raise ModelError(f"the zip archive is truncated or damaged ({error})") from error


def _name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write names in UTF-8 without saying so."""
    if not entry.flag_bits & _HAS_UTF8_NAME:
        with contextlib.suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _root(names: Collection[str]) -> str:
    """The top folder that everything sits under, if there is one."""
    if MANIFEST in names:
        return ""
    roots = [name.removesuffix(MANIFEST) for name in names if name.partition("/")[2] == MANIFEST]
    require(len(roots) < 2, f"it holds {len(roots)} packages")
    if roots:
        return roots[0]
    for ending, verdict in _OTHER_ARCHIVES.items():
        require(not any(name.endswith(ending) for name in names), f"it is {verdict}")
    raise ModelError(f"it is a zip archive with no {MANIFEST}")
