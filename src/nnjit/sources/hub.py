"""Models on the Hugging Face Hub, named `hf://owner/repo/path` or `hf://owner/repo@revision/path`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from nnjit.errors import InputError, ModelError, UnsupportedError
from nnjit.lazy import importing

if TYPE_CHECKING:
    from huggingface_hub import HfUri

SCHEME = "hf://"

_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")
"""How protobuf starts the entry that names an ONNX tensor's file. The group is the name's length."""


def download(address: str) -> tuple[Path, dict[str, Path]]:
    """The model and its external data by name, in the hub's own cache. A terminal shows the progress."""
    uri = _parse(address)
    file = uri.path_in_repo
    main = _download_file(uri, file, uri.revision)
    commit = main.parents[file.count("/")].name  # So that all files are of one version.
    folder = file[: file.rfind("/") + 1]
    names = _external_names(main.read_bytes())
    return main, {name: _download_file(uri, folder + name.removeprefix("./"), commit) for name in names}


def find(address: str) -> Path | None:
    """Return one file in the hub's own cache, or `None` if it can be had neither there nor from the hub."""
    uri = _parse(address)
    with importing:
        from huggingface_hub.errors import EntryNotFoundError

    try:
        return _download_file(uri, uri.path_in_repo, uri.revision)
    except OSError as error:
        if isinstance(error.__cause__, EntryNotFoundError):
            return None
        raise


def _parse(address: str) -> HfUri:
    try:
        with importing:
            from huggingface_hub import parse_hf_uri
    except ImportError as error:
        raise UnsupportedError(
            "an hf:// model needs the package huggingface_hub 1.16 or later, or nnjit's extra 'hub'"
        ) from error
    problem = f"{address!r} must have the form hf://owner/repo/path or hf://owner/repo@revision/path"
    try:
        uri = parse_hf_uri(address)
    except ValueError as error:
        raise InputError(f"{problem}. {error}") from error
    if uri.is_bucket or not uri.path_in_repo:
        raise InputError(problem)
    return uri


def _download_file(uri: HfUri, file: str, revision: str | None) -> Path:
    with importing:
        from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(uri.id, file, revision=revision, repo_type=uri.type))
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise OSError(f"cannot get {SCHEME}{uri.id}/{file}: {' '.join(str(error).split())}") from error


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
