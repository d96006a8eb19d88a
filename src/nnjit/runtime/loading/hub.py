"""Models on the Hugging Face Hub, named `hf://owner/repo/path` or `hf://owner/repo@revision/path`."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import unquote

from nnjit.errors import InputError, ModelError, UnsupportedError

SCHEME = "hf://"

_ADDRESS = re.compile(rf"{SCHEME}(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.*[^/])")
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")
"""How protobuf starts the entry that names an ONNX tensor's file. The group is the name's length."""


def download(address: str) -> tuple[Path, dict[str, Path]]:
    """The model and its external data by name, in the hub's own cache. A terminal shows the progress."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise InputError(
            f"{address!r} must have the form hf://owner/repo/path or hf://owner/repo@revision/path"
        )
    repository, file, revision = parts["repository"], parts["file"], unquote(parts["revision"] or "main")
    main = _download_file(repository, file, revision)
    commit = main.parents[file.count("/")].name  # So that all files are of one version.
    folder = file[: file.rfind("/") + 1]
    names = _external_names(main.read_bytes())
    return main, {
        name: _download_file(repository, folder + name.removeprefix("./"), commit) for name in names
    }


def _download_file(repository: str, file: str, revision: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UnsupportedError(
            "an hf:// model needs the package huggingface_hub, or nnjit's extra 'hub'"
        ) from error
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise OSError(f"cannot get {SCHEME}{repository}/{file}: {' '.join(str(error).split())}") from error


def _external_names(data: bytes) -> list[str]:
    """Found without parsing the model, which a warm start must not do."""
    names = set()
    for found in _LOCATION.finditer(data):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
        name = data[found.end() : found.end() + length].decode(errors="replace")
        if re.search(r"^/|[\\:\0]|(^|/)\.\.(/|$)", name):
            raise ModelError(f"the external data {name!r} is not in the model's folder")
        names.add(name)
    return sorted(names)
