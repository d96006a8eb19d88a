"""A package's folder as one archive, so that every model is a single run of bytes."""

from __future__ import annotations

import io
import os
import unicodedata
import zipfile
from pathlib import Path

from nnjit import limits
from nnjit.errors import ModelError, require
from nnjit.sources.package_manifest import MANIFEST, parse_manifest


def pack_folder(folder: Path) -> bytes:
    """The manifest and the files that it names, uncompressed and undated."""
    packed = io.BytesIO()
    try:
        limits.MANIFEST_BYTES.check(_inside(folder, MANIFEST).stat().st_size, MANIFEST)
        manifest = parse_manifest(_inside(folder, MANIFEST).read_bytes())
        names = dict.fromkeys(filter(None, (MANIFEST, manifest.config, *manifest.models)))
        files = {name: _inside(folder, name) for name in names}
    except ModelError as error:
        raise ModelError(f"the folder {str(folder)!r} is not a valid nnpackage: {error}") from error.__cause__
    limits.UNPACKED_BYTES.check(sum(file.stat().st_size for file in files.values()), "the package")
    with zipfile.ZipFile(packed, "w") as archive:
        for name, file in files.items():
            archive.writestr(zipfile.ZipInfo(name), file.read_bytes())
    return packed.getvalue()


def _inside(folder: Path, name: str) -> Path:
    """macOS writes accents as characters of their own, and other systems keep them so when they unpack."""
    stored = name if os.path.lexists(folder / name) else unicodedata.normalize("NFD", name)
    path = Path(os.path.realpath(folder / stored))
    is_inside = path.is_relative_to(os.path.realpath(folder))
    require(is_inside, f"{name!r} is a link that leads outside the package")
    require(os.path.isfile(path), f"it has no file {name!r}")
    return path
