"""Which files a model may read as its external data."""

from __future__ import annotations

import os
from pathlib import Path

from nnjit.errors import ModelError, require

_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


def external_file(model: Path, location: str) -> Path:
    """Return the real file behind `location`, as the model at the path `model` names it.

    The name must stay inside the model's folder. Links may lead only there, into the folder of the model's
    real file, or into the blobs of a Hugging Face cache that holds the model. Else raises `ModelError`.
    """
    subject = f"the external data {location!r}"
    try:
        folder = model.parent.resolve()
        path = (folder / location).resolve()
        stays = not Path(location).anchor and Path(os.path.normpath(folder / location)).is_relative_to(folder)
        require(
            stays and any(map(path.is_relative_to, [folder, model.resolve().parent, *_hub_blobs(folder)])),
            f"{subject} leads outside the model's folder, by its path or by a link. "
            "Copy the model and its data into one folder as plain files.",
        )
        require(path.is_file(), f"{subject} is not a file in the model's folder {model.parent}")
    except (OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"{subject} cannot be read: {error}") from error
    return path


def _hub_blobs(folder: Path) -> list[Path]:
    """Return the two stores of a cache that shares files between repositories: the repository's, and its own.

    A snapshot, `CACHE/REPOSITORY/snapshots/COMMIT`, links to the first, and that to the second.
    """
    for repository in (parent.parent for parent in folder.parents if parent.name == "snapshots"):
        stores = [repository / "blobs", repository.parent / "blobs"]
        if (stores[1] / _SHARED_BLOBS_MARKER).is_file():
            return stores
    return []
