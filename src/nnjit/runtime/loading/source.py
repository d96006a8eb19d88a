"""The model behind a network: described once, and parsed only when a variant must be built."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from nnjit.cache import Cache, digest_of, key_of
from nnjit.compiler.formats import detect
from nnjit.compiler.formats.external import external_file
from nnjit.compiler.formats.model import CustomOp, Model, ModelNode, Settings, TensorInfo
from nnjit.compiler.graph import Array
from nnjit.errors import InputError, ModelError, expect
from nnjit.plan import codec, progress
from nnjit.runtime.loading import hub
from nnjit.runtime.loading.snapshot import Snapshot

_LARGEST_KEPT_PARSED = 4 << 20


class Description(NamedTuple):
    """All that a network needs of its model unless it builds a variant."""

    layout: Literal["NCHW", "NHWC"]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    overridable: tuple[TensorInfo, ...]
    variables: Mapping[str, Array]
    nodes: tuple[ModelNode, ...]
    metadata: Mapping[str, Any]
    settings: Settings
    external_files: tuple[str, ...]


class Files(NamedTuple):
    """A model's content. `external` is `None` until the files that it names beside `path` are read."""

    label: str
    main: Snapshot
    path: Path | None = None
    external: Mapping[str, Snapshot] | None = None

    @staticmethod
    def of(model: object, cache: Cache) -> Files:
        if isinstance(model, Files):
            return model
        if isinstance(model, bytes | bytearray | memoryview):
            return Files("the model", Snapshot.of_bytes(bytes(model)))
        if (content := detect.serialize_model_proto(model)) is not None:
            return Files("the model", Snapshot.of_bytes(content))
        if hasattr(model, "read"):
            return Files._of_stream(model)
        if not isinstance(model, str | os.PathLike):
            kinds = "a path, file, bytes, onnx.ModelProto or nnjit.Graph"
            raise InputError(f"a model is {kinds}, got {type(model).__name__}")
        if isinstance(model, str) and model.startswith(hub.SCHEME):
            main, beside = hub.download(model)
            external = {Path(name).as_posix(): Snapshot.of_file(path, cache) for name, path in beside.items()}
            return Files(model, Snapshot.of_file(main, cache), None, external)
        path = Path(os.fsdecode(model))
        expect("\0" not in str(path), "the model", "a path or bytes", str(path)[:40])
        if path.is_dir():
            return Files(str(path), Snapshot.of_bytes(detect.read_package_folder(path)))
        return Files(str(path), Snapshot.of_file(path, cache), path)

    @staticmethod
    def _of_stream(stream: Any) -> Files:
        """From its position on. Only a file of the system has a folder for external data."""
        if isinstance(stream, io.TextIOBase):
            raise InputError("a model's file must be opened in binary mode, 'rb'")
        content = Snapshot.of_bytes(bytes(stream.read()))
        if isinstance(raw := getattr(stream, "raw", stream), io.FileIO) and not isinstance(raw.name, int):
            path = Path(os.fsdecode(raw.name))
            return Files(str(path), content, path)
        return Files("the model", content)


class Source:
    def __init__(
        self, files: Files, signature: str | None, custom_ops: Mapping[str, CustomOp], cache: Cache
    ) -> None:
        self.files, self.signature, self.custom_ops = files, signature, custom_ops
        self._model: Model | None = None
        self._cache = cache
        self.was_parsed = False
        given = sorted(files.external or ())
        key = key_of("description", _own_digest(), files.main.digest, signature, sorted(custom_ops), given)
        self.description = self._recall(key) or self._describe(key)
        assert self.files.external is not None
        for snapshot in (files.main, *self.files.external.values()):
            snapshot.move_to(cache)
        self.key = key_of(key, [snapshot.digest for snapshot in self.files.external.values()])
        """Identifies the model's content and the code that compiles it."""

    @property
    def is_large(self) -> bool:
        return bool(self.files.external) or self.files.main.nbytes > _LARGEST_KEPT_PARSED

    def model(self) -> Model:
        self._model = model = self._model or self._parse()
        return model

    def forget_model(self) -> None:
        """A large model's weights must not stay resident beside their packed form."""
        if self.is_large:
            self._model = None
            for snapshot in (self.files.main, *(self.files.external or {}).values()):
                snapshot.page_out()

    def close(self) -> None:
        self._model, self.files = None, Files(self.files.label, Snapshot.of_bytes(b""))

    def _recall(self, key: str) -> Description | None:
        entry = self._cache.read(key)
        if not entry or not entry.is_intact():
            return None
        description: Description = codec.decode(entry.document, entry.blobs)
        try:
            self._read_external(description)
        except (OSError, ModelError):
            return None  # The importer says what is wrong.
        return description

    def _describe(self, key: str) -> Description:
        model = self.model()
        description = Description(
            model.layout,
            tuple(model.inputs),
            tuple(model.outputs),
            tuple(model.overridable),
            {name: np.array(content, order="C") for name, content in model.variables.items()},
            tuple(model.nodes),
            dict(model.metadata),
            model.settings,
            model.external_files,
        )
        self._read_external(description)
        if self._cache.capacity:
            with suppress(codec.NotPlain):
                self._cache.write(key, *codec.encode(description))
        return description

    def _read_external(self, description: Description) -> None:
        files, external = self.files, {}
        if files.external is not None:
            return
        for name in description.external_files:
            if not files.path:
                raise FileNotFoundError(f"{name!r} is not in the model's folder")
            external[name] = Snapshot.of_file(external_file(files.path, name), self._cache)
            external[name].move_to(self._cache)
        self.files = Files(files.label, files.main, None, external)

    def _parse(self) -> Model:
        progress.report("reading the model")
        files, self.was_parsed = self.files, True
        copies = {name: snapshot.read() for name, snapshot in (files.external or {}).items()}
        return detect.open_model(
            files.main.read(),
            label=files.label,
            external=copies or files.path,
            signature=self.signature,
            custom_ops=self.custom_ops,
        )


@functools.cache
def _own_digest() -> str:
    """A change to any of nnjit's source may change a plan."""
    package = Path(__file__).parents[2]
    paths = sorted(os.path.join(root, name) for root, _, names in os.walk(package) for name in names)
    return digest_of(b"".join(Path(path).read_bytes() for path in paths if path.endswith((".py", ".h"))))
