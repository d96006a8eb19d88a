"""The owner of networks, backends and worker threads."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from types import MappingProxyType
from typing import IO, TYPE_CHECKING, Any, Self, TypeAlias

from nnjit.compiler.formats.model import CustomOp
from nnjit.errors import InputError, ModelError, StateError, expect
from nnjit.plan.backend import Backend, failure, wrap_errors
from nnjit.plan.compiler import Precision
from nnjit.plan.memory import Allocator
from nnjit.runtime.loading import plugins
from nnjit.runtime.loading.opening import open_variants
from nnjit.runtime.loading.options import LoadOptions, is_count
from nnjit.runtime.loading.registry import BackendInfo, Registry
from nnjit.runtime.network import Network
from nnjit.runtime.process import host
from nnjit.runtime.process.gate import Gate
from nnjit.runtime.process.workers import Workers, is_worker
from nnjit.runtime.running.engine import Engine, Services, tell
from nnjit.runtime.variants.variants import Variants
from nnjit.runtime.watching import reports
from nnjit.runtime.watching.timeline import Timeline, message

if TYPE_CHECKING:
    from onnx import ModelProto

    from nnjit.runtime.builder.graph import Graph

ModelLike: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | ModelProto | Graph"
)


class Runtime:
    """Two runtimes share nothing but the cache on disk."""

    def __init__(
        self,
        *,
        plugin_path: plugins.Folders = None,
        allocators: Mapping[str, Allocator] | None = None,
        workers: int | None = None,
    ) -> None:
        expect(workers is None or is_count(workers), "workers", "at least 1, or None", workers)
        expect(isinstance(allocators, Mapping | None), "allocators", "a mapping by memory", allocators)
        for name, allocator in (allocators or {}).items():
            if not all(callable(getattr(allocator, method, None)) for method in ("allocate", "free")):
                raise InputError(f"the allocator for memory {name!r} needs the methods allocate and free")
        self._registry = Registry(plugins.search_path(plugin_path))
        self._networks: MutableMapping[int, Network] = {}
        self._ids = itertools.count()
        self._gate = Gate("the runtime")
        self.counters = self._registry.counters
        self.timeline = Timeline(lambda: [reports.structure(net._engine) for net in self.networks.values()])
        pool = Workers(workers or host.usable_cores())
        self._services = Services(dict(allocators or {}), pool, self.timeline, self.counters)
        weakref.finalize(self, pool.stop, 0).atexit = False
        self._start()

    @property
    def networks(self) -> Mapping[int, Network]:
        """The networks that are loaded now, by id."""
        with self.timeline._lock:
            return MappingProxyType(dict(self._networks.items()))

    @property
    def backends(self) -> Mapping[str, BackendInfo]:
        """The backends that work here, by name."""
        self._gate.check()
        return MappingProxyType(self._registry.describe())

    @property
    def unavailable(self) -> Mapping[str, str]:
        """The reason for each built-in backend that cannot work here."""
        self._gate.check()
        self._registry.start_all()
        return MappingProxyType(dict(self._registry.unavailable))

    def load(
        self,
        model: ModelLike,
        backends: Sequence[str] | None = None,
        threads: int | None = None,
        precision: Precision | None = None,
        *,
        hints: Mapping[str, str] | None = None,
        custom_ops: Mapping[str, CustomOp] | None = None,
        signature: str | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> Network:
        """Load a model from a path, bytes, a `ModelProto` or a `Graph`. The content decides the format."""
        options = LoadOptions.of(backends, threads, precision, hints, custom_ops, signature, shapes)
        return self._load(model, options)

    def unload(self, network: Network | int, /) -> None:
        """Refuse new runs, wait for the accepted ones, and then free the network's memory and code."""
        expect(isinstance(network, Hashable), "network", "a network or its id", network)
        found = network if isinstance(network, Network) else self.networks.get(network)
        if found is None or found._runtime is not self:
            raise StateError(f"this runtime has no network {network!r}")
        engine = found._engine
        engine.gate.close(inside_a_run=self._is_inside_a_run())
        with engine.unloading:
            if self._networks.get(found.id) is found:
                self._remove(engine)

    def close(self) -> None:
        """Unload every network, stop the workers and close the backends."""
        if self._is_inside_a_run() or is_worker():
            raise StateError("a callback cannot close the runtime that is running it")
        self._gate.close()
        for network in self.networks.values():
            self.unload(network)
        self._services.workers.stop()
        self._registry.close()

    def __enter__(self) -> Self:
        self._gate.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        self._registry.find_plugins()
        try:
            self._registry.check_memories(self._services.allocators)
        except InputError:
            self._registry.close()
            raise

    def _load(self, model: object, options: LoadOptions) -> Network:
        if snapshot := getattr(model, "_snapshot", None):  # A `Graph`, whose module most loads never need.
            model, options = snapshot(options)
        return self._gate.call(self._open, model, options)

    def _open(self, model: object, options: LoadOptions) -> Network:
        try:
            variants = open_variants(model, options, self._registry)
            network = self._prepare(Engine(next(self._ids), variants, self._services), options)
        except MemoryError as error:
            raise failure("the load", error) from error
        self.counters._add("loads")
        self.timeline._announce(lambda: self._add(network), lambda: reports.structure(network._engine))
        return network

    def _prepare(self, engine: Engine, options: LoadOptions) -> Network:
        variants = engine.variants
        told: list[Backend] = []
        try:
            for backend in variants.targets.backends:
                with wrap_errors(f"before_load of backend {backend.name!r}"):
                    backend.before_load(engine.number)
                told.append(backend)
            _link_first_variant(variants, options)
            for backend in told:
                with wrap_errors(f"after_load of backend {backend.name!r}"):
                    backend.after_load(engine.number)
        except BaseException:
            _free(engine, told)
            raise
        return Network(self, engine, options)

    def _add(self, network: Network) -> None:
        self._networks[network.id] = network

    def _remove(self, engine: Engine) -> None:
        self.timeline._announce(
            lambda: self._networks.pop(engine.number), lambda: message("unload", engine.guid)
        )
        _free(engine, engine.variants.targets.backends)
        self.counters._add("unloads")

    def _is_inside_a_run(self) -> bool:
        return any(network._engine.gate.holds_this_thread for network in self.networks.values())


def _link_first_variant(variants: Variants, options: LoadOptions) -> None:
    try:
        prepared = variants.prepare()
    except ModelError as error:
        if not options.shapes:
            raise
        raise InputError(f"the model cannot take the shapes {dict(options.shapes)}: {error}") from error
    if prepared:
        variants.link(prepared)
    elif all(backend.name != "reference" for backend in variants.targets.backends):
        variants.foresee_placement()  # A node that fits nowhere must fail the load, not a run.


def _free(engine: Engine, backends: Sequence[Backend]) -> None:
    for backend in backends:
        tell(backend, "before_unload", engine.number)
    engine.free()
    for backend in backends:
        tell(backend, "after_unload", engine.number)


def precompile(model: str | os.PathLike[str], target: str | None = None, **options: Any) -> bool:
    """Fill the cache for the processors of `target`, which need not be this one. Takes `load`'s options.

    Returns whether the cache now holds a plan. It does not if the model's plans need real inputs.
    """
    registry = Registry(plugins.search_path(None), target)
    try:
        prepared = open_variants(model, LoadOptions.of(**options), registry).prepare()
    finally:
        registry.close()
    return prepared is not None and prepared.identity is not None
