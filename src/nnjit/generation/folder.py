"""The files of an exported language model, in a folder or a repository of the Hugging Face Hub."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from nnjit.errors import ModelError, UnsupportedError, expect
from nnjit.sources import hub

_MODELS = [folder + name for name in ("model.onnx", "decoder_model_merged.onnx") for folder in ("", "onnx/")]
_CONTEXT_LENGTHS = ("context_length", "max_position_embeddings", "n_positions")


class Folder:
    """As Optimum or ONNX Runtime GenAI's builder writes it."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        expect(isinstance(place, str | os.PathLike), "folder", "a path or an hf:// address", place)
        self.label = os.fspath(place)
        self._is_remote = isinstance(place, str) and place.startswith(hub.SCHEME)
        if not self._is_remote:
            os.listdir(place)  # Its errors name the cause.
        genai = self.settings("genai_config.json").get("model", {})
        self.config: dict[str, Any] = {
            **self.settings("config.json"),
            **self.settings("generation_config.json"),
            **genai,
            **genai.get("decoder", {}),
        }
        """All that those files say of the model."""

    @property
    def context_length(self) -> int | None:
        return next((self.config[key] for key in _CONTEXT_LENGTHS if self.config.get(key)), None)

    def model(self, file: str | None) -> str:
        """Return what `nnjit.load` takes for the model's file."""
        named = self.config.get("filename")
        if named and Path(named).name != named:
            raise ModelError(f"{self.label} names a model outside itself: {named!r}")
        candidates = [file] if file else [named] if named else _MODELS
        if not (found := next(filter(self.find, candidates), None)):
            lacks = "cannot be reached, or has" if self._is_remote else "has"
            raise UnsupportedError(f"{self.label} {lacks} none of {candidates}: name the model with file=")
        return self._address(found)

    def find(self, name: str) -> Path | None:
        if self._is_remote:
            return hub.find(self._address(name))
        return path if (path := Path(self.label, name)).is_file() else None

    def settings(self, name: str) -> dict[str, Any]:
        """Return the content of a JSON file, or nothing if there is none."""
        if not (path := self.find(name)):
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ModelError(f"{self._address(name)} is not JSON: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self._address(name)} must hold a JSON object")
        return content

    def _address(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}"
