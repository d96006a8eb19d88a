"""The model behind a network: its files, described once, and parsed only when something must be compiled."""

from __future__ import annotations

import io
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from nnjit import limits, progress
from nnjit.errors import InputError, ModelError, StateError, expect, require
from nnjit.lazy import importing
from nnjit.mapping import map_file, page_out
from nnjit.runtime.backends import Targets, library_path, load_library
from nnjit.runtime.cache import Cache, digest_of, key_of, source_stamps, stamp_of, status_of, unsettled_ns
from nnjit.runtime.image import ImageWriter
from nnjit.runtime.inputs import checked_shape
from nnjit.runtime.memory import rare_collections
from nnjit.runtime.threads import map_on_threads
from nnjit.sources.external import external_file
from nnjit.types import (
    VERSION,
    Array,
    CustomOp,
    Description,
    ModelTensor,
    Precision,
    Quantization,
    Request,
    read_only,
)

if TYPE_CHECKING:
    from nnjit.compiler.formats.model import Model

_LARGEST_COPIED = 4 << 20
_LONGEST_WAIT_NS = 50_000_000

PlacementRule: TypeAlias = Literal["ordered", "measured"]


class LoadOptions(NamedTuple):
    backends: tuple[str, ...] | None = None
    threads: int | None = None
    precision: Precision | None = None
    hints: Mapping[str, str] = {}
    custom_ops: Mapping[str, CustomOp | str] = {}
    """Functions, and the paths of native libraries."""
    signature: str | None = None
    shapes: Mapping[Any, tuple[int, ...]] = {}
    """By an input's name or index."""
    quantizations: Mapping[str, Quantization] = {}
    """Of the inputs of an `nnjit.Graph`, which its ONNX form cannot hold."""
    first_request: Callable[[Description, Targets], Request] = lambda description, _: Request.default(
        description
    )
    """Tells what the load compiles for."""
    placement: PlacementRule = "ordered"

    @staticmethod
    def of(
        backends: Any = None,
        threads: Any = None,
        precision: Any = None,
        hints: Any = None,
        custom_ops: Any = None,
        signature: Any = None,
        shapes: Any = None,
        placement: Any = "ordered",
    ) -> LoadOptions:
        """Check and copy what a caller gave."""
        if backends is not None:
            backends = (backends,) if isinstance(backends, str | os.PathLike) else backends
            backends = (
                [library_path(x) or x for x in backends] if isinstance(backends, Sequence) else backends
            )
            is_list = isinstance(backends, Sequence) and all(isinstance(name, str) for name in backends)
            expect(is_list and backends, "backends", "a list of at least one name", backends)
        expect(threads is None or is_count(threads), "threads", "at least 1, or None", threads)
        precisions = get_args(Precision)
        expect(precision in (None, *precisions), "precision", f"one of {precisions}", precision)
        rules = get_args(PlacementRule)
        expect(placement in rules, "placement", f"one of {rules}", placement)
        expect(signature is None or isinstance(signature, str), "signature", "a name", signature)
        for name, given in [("hints", hints), ("custom_ops", custom_ops), ("shapes", shapes)]:
            keys = str | int if name == "shapes" else str
            is_named = isinstance(given, Mapping) and all(isinstance(key, keys) for key in given)
            expect(given is None or is_named, name, "a mapping by name", given)
        hints, custom_ops = (
            dict(hints or {}),
            {name: library_path(x) or x for name, x in (custom_ops or {}).items()},
        )
        expect(
            all(isinstance(name, str) for name in hints.values()),
            "hints",
            'names of backends, or "float32"',
            hints,
        )
        are_usable = all(callable(x) or library_path(x) for x in custom_ops.values())
        expect(are_usable, "custom_ops", "functions, or paths of native libraries", custom_ops)
        shapes = {name: checked_shape(shape, name) for name, shape in (shapes or {}).items()}
        backends, threads = backends and tuple(backends), threads and int(threads)
        return LoadOptions(
            backends, threads, precision, hints, custom_ops, signature, shapes, placement=placement
        )


def is_count(number: object) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool) and bool(number >= 1)


class Snapshot:
    """A file's content as it was at load.

    A small file is copied. A large one is mapped, which outlasts its deletion or replacement, and it is
    refused once it has been overwritten in place. Large contents without a file are mapped from the cache.
    """

    def __init__(self, content: bytes | Array, digest: str = "") -> None:
        self._content = np.frombuffer(content, np.uint8) if isinstance(content, bytes) else content
        self.digest = digest or _digest_in_parts(self._content)
        self._mapped: tuple[Path, tuple[int, ...]] | None = None

    @staticmethod
    def of_file(path: Path, cache: Cache) -> Snapshot:
        """Take a snapshot. A file that the cache knows by its place, size and times is not hashed again."""
        with open(path, "rb") as file:
            status = status_of(file)
            stamp, wait = stamp_of(status), unsettled_ns(status)
            is_large = status.st_size > _LARGEST_COPIED
            if is_large and wait < _LONGEST_WAIT_NS:
                time.sleep(wait / 1e9)
            elif wait:
                return Snapshot(file.read())
            # On Windows a mapping would keep the user from deleting the file.
            is_mapped = is_large and sys.platform != "win32"
            key = key_of("file", stamp)
            known = cache.read(key)
            if known and is_large and not is_mapped and (copy := cache.read(known.manifest)):
                return Snapshot(copy.blobs[0], known.manifest)
            content = map_file(file, status.st_size) if is_mapped else np.frombuffer(file.read(), np.uint8)
            digest = known.manifest if known else _digest_in_parts(content)
            if stamp_of(status_of(file)) != stamp or len(content) != status.st_size:
                return Snapshot(file.read() if is_mapped else content)
        if not known:
            cache.write(key, lambda _: digest)
        snapshot = Snapshot(content, digest)
        snapshot._mapped = (path.absolute(), stamp) if is_mapped else None
        return snapshot

    @property
    def is_large(self) -> bool:
        return self._content.nbytes > _LARGEST_COPIED

    @property
    def is_mapped(self) -> bool:
        """Whether the content is the user's own file."""
        return self._mapped is not None

    def spill(self, cache: Cache) -> None:
        """Let the cache hold large bytes that no file holds, so that they need not stay resident."""
        if self.is_large and not self.is_mapped and cache.capacity:
            image = cache.read(self.digest) or cache.write(self.digest, lambda out: out.add(self._content))
            self._content = image.blobs[0] if image.is_stored else self._content

    def read(self) -> memoryview:
        if self._mapped and not self._is_unchanged(*self._mapped):
            raise StateError(f"{self._mapped[0]} has been overwritten since it was loaded: load it again")
        return self._content.data

    def page_out(self) -> None:
        page_out(self._content)

    def _is_unchanged(self, path: Path, stamp: tuple[int, ...]) -> bool:
        with suppress(OSError):
            if stamp_of(path.stat()) == stamp:
                return True
        reader, writer = os.pipe()
        try:  # Past the end of a shortened file a system call fails, where our own read would be fatal.
            os.write(writer, self._content[-1:].data)
        except OSError:
            return False
        finally:
            os.close(reader)
            os.close(writer)
        return _digest_in_parts(self._content) == self.digest


class Files(NamedTuple):
    """A model's content. `external` is `None` until the files that it names beside `path` are read."""

    label: str
    main: Snapshot
    path: Path | None = None
    external: Mapping[str, Snapshot] | None = None

    @staticmethod
    def of(model: Any, cache: Cache) -> Files:
        if isinstance(model, Files):
            return model
        if isinstance(model, bytes | bytearray | memoryview):
            return Files("the model", Snapshot(bytes(model)))
        if getattr(getattr(type(model), "DESCRIPTOR", None), "full_name", None) == "onnx.ModelProto":
            return Files("the model", Snapshot(_serialized(model)))
        if hasattr(model, "read"):
            return Files._of_stream(model)
        if not isinstance(model, str | os.PathLike):
            kinds = "a path, file, bytes, onnx.ModelProto or nnjit.Graph"
            raise InputError(f"a model is {kinds}, got {type(model).__name__}")
        if isinstance(model, str) and model.startswith("hf://"):
            with importing:
                from nnjit.sources import hub

            main, beside = hub.download(model)
            external = {Path(name).as_posix(): Snapshot.of_file(path, cache) for name, path in beside.items()}
            return Files(model, Snapshot.of_file(main, cache), None, external)
        path = Path(os.fsdecode(model))
        expect("\0" not in str(path), "the model", "a path or bytes", str(path)[:40])
        if path.is_dir():
            with importing:
                from nnjit.sources.package_folder import pack_folder

            return Files(str(path), Snapshot(pack_folder(path)))
        return Files(str(path), Snapshot.of_file(path, cache), path)

    @staticmethod
    def _of_stream(stream: Any) -> Files:
        """Read from the stream's position on. Only a file of the system has a folder for external data."""
        if isinstance(stream, io.TextIOBase):
            raise InputError("a model's file must be opened in binary mode, 'rb'")
        content = Snapshot(bytes(stream.read()))
        if isinstance(raw := getattr(stream, "raw", stream), io.FileIO) and not isinstance(raw.name, int):
            path = Path(os.fsdecode(raw.name))
            return Files(str(path), content, path)
        return Files("the model", content)


class Source:
    """A model's files with its description, which comes from the cache if that knows them."""

    def __init__(self, files: Files, options: LoadOptions, cache: Cache) -> None:
        self.label, self.main, self._path = files.label, files.main, files.path
        self.external = dict(files.external or {})
        self.signature, self._cache = options.signature, cache
        self.custom_ops: Mapping[str, Any] = {
            name: load_library(x, "infer") if isinstance(x, str) else x
            for name, x in options.custom_ops.items()
        }
        self._model: Model | None = None
        self.was_parsed = False
        version = _own_digest(cache) if cache.capacity else ""
        key = key_of(
            version, self.main.digest, self.signature, sorted(self.custom_ops), sorted(self.external)
        )
        image = cache.read(key) or cache.write(key, self._describe)
        self.description = Description.load(image, image.manifest["model"])
        for name in self.description.external_files:
            self._external_data(name)
        self._path = None
        for snapshot in self._snapshots:
            snapshot.spill(cache)
        self.key = key_of(key, sorted((name, part.digest) for name, part in self.external.items()))
        """Identifies the model's content and the code that compiles it."""

    def model(self) -> Model:
        with importing:
            from nnjit.compiler.formats.detect import open_model

        if not (model := self._model):
            progress.report("reading the model")
            self.was_parsed = True
            self._model = model = open_model(
                self.main.read(),
                label=self.label,
                external=self._external_data,
                signature=self.signature,
                custom_ops=self.custom_ops,
            )
        return model

    def tensors(self, subgraph: int) -> tuple[ModelTensor, ...]:
        try:
            found = self.model().tensors(subgraph)
        finally:
            self.forget_model()
        # A view of a mapped file would change with it, and reading one past a new end would be fatal.
        detach = np.array if any(snapshot.is_mapped for snapshot in self._snapshots) else np.asarray
        return tuple(
            x if x.content is None else x._replace(content=read_only(detach(x.content))) for x in found
        )

    def custom_nodes(self) -> list[str]:
        """Return the names of the nodes that the caller's Python functions run."""
        names = [name for name, function in self.custom_ops.items() if callable(function)]
        supplied = {*names, *(name.rpartition(".")[2] for name in names)}
        return [node.name for node in self.description.nodes if node.op in supplied] if supplied else []

    def check_unchanged(self) -> None:
        for snapshot in self._snapshots:
            snapshot.read()

    def page_out(self) -> None:
        for snapshot in self._snapshots:
            snapshot.page_out()

    def forget_model(self) -> bool:
        """Drop a large model, whose weights must not stay resident beside their packed form.

        Say if it did.
        """
        if is_large := any(snapshot.is_large for snapshot in self._snapshots):
            self._model = None
            self.page_out()
        return is_large

    def close(self) -> None:
        self._model, self.main, self.external = None, Snapshot(b""), {}

    @property
    def _snapshots(self) -> list[Snapshot]:
        return [self.main, *self.external.values()]

    def _describe(self, writer: ImageWriter) -> Any:
        with rare_collections():
            return {"model": self.model().describe().store(writer), "programs": []}

    def _external_data(self, location: str) -> memoryview:
        name = Path(location).as_posix()
        if name not in self.external:
            if self._path is None:
                require(not self.external, f"the external data {location!r} is not among the model's files")
                raise ModelError(
                    f"the external data {location!r} cannot be found from a model in memory: "
                    "load the model by its path"
                )
            try:
                path = external_file(self._path, location)
                limits.TENSOR_BYTES.check(path.stat().st_size, f"the external data {location!r}")
                self.external[name] = Snapshot.of_file(path, self._cache)
            except OSError as error:
                raise ModelError(f"the external data {location!r} cannot be read: {error}") from error
        return self.external[name].read()


def _digest_in_parts(content: Array) -> str:
    """Hash a large file on several cores, without leaving it resident."""

    def digest(start: int) -> str:
        part = content[start : start + _LARGEST_COPIED]
        result = digest_of(part.data)
        page_out(part)
        return result

    return key_of(map_on_threads(digest, range(0, len(content), _LARGEST_COPIED)))


def _own_digest(cache: Cache) -> str:
    """Identify nnjit's own code. In a frozen program or a zip archive, only the version does."""

    def digest() -> str:
        return digest_of(b"".join(Path(path).read_bytes() for path, _ in source_stamps()))

    return VERSION + str(cache.recall(key_of(source_stamps()), digest))


def _serialized(proto: Any) -> bytes:
    try:
        return bytes(proto.SerializeToString())
    except Exception as error:  # Its type depends on protobuf's implementation.
        raise InputError(
            "protobuf cannot write this ModelProto, whose limit is 2 GiB. "
            "Save it with save_as_external_data=True, and load it by its path."
        ) from error
