"""`Runtime`, and `nnjit.load` on a default one."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import IO, TYPE_CHECKING, Any, Self, TypeAlias

from nnjit import progress
from nnjit.errors import (
    BackendError,
    InputError,
    ModelError,
    StateError,
    UnsupportedError,
    expect,
    failure,
    warn,
    wrap_errors,
)
from nnjit.host import SYSTEM, TARGETS, usable_cores
from nnjit.lazy import importing
from nnjit.runtime.backends import (
    Backend,
    BackendInfo,
    CpuBackend,
    Folders,
    NativeBackend,
    Registry,
    Targets,
    call_hook,
    canonical_name,
    search_path,
)
from nnjit.runtime.cache import Cache
from nnjit.runtime.memory import HOST, Allocator, Memory
from nnjit.runtime.network import Network
from nnjit.runtime.profiling import Message, Timeline, message
from nnjit.runtime.runner import Runner, Services
from nnjit.runtime.saved import SavedModel, SavedVariants
from nnjit.runtime.source import Files, LoadOptions, PlacementRule, Source, is_count
from nnjit.runtime.threads import Gate, Pools, Workers, is_worker
from nnjit.runtime.variants import Variants
from nnjit.types import IN_FLOAT32, CustomOp, Description, Precision

if TYPE_CHECKING:
    from onnx import ModelProto

    from nnjit.builder.graph import Graph
    from nnjit.runtime.native import NativeLibrary


ModelLike: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | ModelProto | Graph"
)

DEFAULT_BACKENDS = ("cpu", "reference")


class Runtime:
    """Owns networks, backends and worker threads. Two runtimes share nothing but the cache on disk."""

    def __init__(
        self,
        *,
        plugin_path: Folders = None,
        allocators: Mapping[str, Allocator] | None = None,
        workers: int | None = None,
    ) -> None:
        expect(workers is None or is_count(workers), "workers", "at least 1, or None", workers)
        expect(isinstance(allocators, Mapping | None), "allocators", "a mapping by memory", allocators)
        for name, allocator in (allocators or {}).items():
            if not all(callable(getattr(allocator, method, None)) for method in ("allocate", "free")):
                raise InputError(f"the allocator for memory {name!r} needs the methods allocate and free")
        self._registry = Registry(search_path(plugin_path))
        self._networks: MutableMapping[int, Network] = {}
        self._pools = Pools()
        self._ids = itertools.count()
        self._gate = Gate("the runtime")
        self.counters = self._registry.counters
        self.timeline = Timeline(lambda: [*map(_structure, self.networks.values())])
        pool = Workers(workers or usable_cores())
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
        backends: Sequence[str | os.PathLike[str]] | None = None,
        threads: int | None = None,
        precision: Precision | None = None,
        *,
        hints: Mapping[str, str] | None = None,
        custom_ops: Mapping[str, CustomOp | str | os.PathLike[str]] | None = None,
        signature: str | None = None,
        shapes: Mapping[Any, Sequence[int]] | None = None,
        placement: PlacementRule = "ordered",
    ) -> Network:
        """Load a model from a path, bytes, a `ModelProto` or a `Graph`. The content decides the format.

        Only a path that ends in `.nnjit` can be a saved model.
        """
        options = LoadOptions.of(
            backends, threads, precision, hints, custom_ops, signature, shapes, placement
        )
        return self._load(model, options)

    def unload(self, network: Network | int, /) -> None:
        """Refuse new runs, wait for the accepted ones, and then free the network's memory and code."""
        expect(isinstance(network, Hashable), "network", "a network or its id", network)
        found = network if isinstance(network, Network) else self.networks.get(network)
        if found is None or found._unload != self.unload:
            raise StateError(f"this runtime has no network {network!r}")
        runner = found._runner
        runner.gate.close(inside_a_run=self._is_inside_a_run())
        with runner.unloading:
            if self._networks.get(found.id) is found:
                self._remove(runner)

    def close(self) -> None:
        """Unload every network, stop the workers and close the backends."""
        if self._is_inside_a_run() or is_worker():
            raise StateError("a callback cannot close the runtime that is running it")
        self._gate.close()
        for network in self.networks.values():
            self.unload(network)
        self._services.workers.stop()
        self._pools.close()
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
        model, options = as_file(model, options)
        with progress.shown(label_of(model)):
            return self._gate.call(self._open, model, options)

    def _open(self, model: object, options: LoadOptions) -> Network:
        try:
            variants = open_variants(model, options, self._registry, self._pools)
            network = self._prepare(Runner(next(self._ids), variants, self._services), options)
        except MemoryError as error:
            raise failure("the load", error) from error
        self.counters._add("loads")
        self.timeline._announce(lambda: self._add(network), lambda: _structure(network))
        return network

    def _prepare(self, runner: Runner, options: LoadOptions) -> Network:
        told: list[Backend] = []
        try:
            for backend in runner.variants.targets.backends:
                with wrap_errors(f"before_load of backend {backend.name!r}"):
                    backend.before_load(runner.number)
                told.append(backend)
            if options.placement == "measured":
                variants = quickest(runner.variants, self._pools, self._services.allocators, runner.number)
                runner = Runner(runner.number, variants, self._services)
            _link_first_variant(runner.variants, options)
            for backend in told:
                with wrap_errors(f"after_load of backend {backend.name!r}"):
                    backend.after_load(runner.number)
        except BaseException:
            _free(runner, told)
            raise
        return Network(runner, options, self.unload)

    def _add(self, network: Network) -> None:
        self._networks[network.id] = network

    def _remove(self, runner: Runner) -> None:
        self.timeline._announce(
            lambda: self._networks.pop(runner.number), lambda: message("unload", runner.guid)
        )
        _free(runner, runner.variants.targets.backends)
        self.counters._add("unloads")

    def _is_inside_a_run(self) -> bool:
        return any(network._runner.gate.holds_this_thread for network in self.networks.values())


def _structure(network: Network) -> Message:
    return message("structure", network.guid, id=network.id, **network._reports.structure())


def open_variants(
    model: object,
    options: LoadOptions,
    registry: Registry,
    pools: Pools,
    system: str = SYSTEM,
    *,
    overlaps: bool = True,
) -> Variants:
    """Read and describe the model, and choose its backends. Compile nothing yet."""
    if saved := SavedModel.at(model):
        return SavedVariants(saved, _adjusted(saved.description, options), options, registry, pools)
    chosen = registry.choose(options.backends) if options.backends else None
    compiles = chosen is None or any(backend._kind not in ("reference", "plugin") for backend in chosen)
    cache = Cache.from_environment() if compiles else Cache()
    source = Source(Files.of(model, cache), options, cache)
    description = _adjusted(source.description, options)
    settings = description.settings
    backends = chosen or registry.choose(DEFAULT_BACKENDS, settings.backends)
    # The build may wait for the first run, but this must be reported at load.
    if (custom := source.custom_nodes()) and not any(backend.name == "reference" for backend in backends):
        raise UnsupportedError(f"the custom nodes {custom} run only on 'reference', which is not listed")
    memories: dict[str, Memory] = {HOST: Memory()}
    for backend in backends:
        memories = {memory.name: memory for memory in backend.memories} | memories
    target = next((b.target for b in backends if isinstance(b, CpuBackend)), TARGETS["baseline"])
    threads = options.threads or settings.threads or usable_cores()
    hints, precision = _usable_hints(description, options, backends), options.precision or settings.precision
    libraries = _libraries(source, backends)
    targets = Targets(backends, memories, hints, target.name, threads, precision, system, overlaps, libraries)
    return Variants(source, description, targets, cache, pools)


def quickest(variants: Variants, pools: Pools, allocators: Mapping[str, Allocator], number: int) -> Variants:
    """Return the model's variants under the placement that measures quickest."""
    with importing:
        from nnjit.runtime.trials import Trials

    return Trials(variants, pools, allocators, number).quickest()


def _libraries(source: Source, backends: Sequence[Backend]) -> dict[str, NativeLibrary]:
    """Return the native plug-ins by name, which is how a program refers to them."""
    found = {backend.name: backend.library for backend in backends if isinstance(backend, NativeBackend)}
    others = [backend.name for backend in backends if backend.name not in found]
    for library in (x for x in source.custom_ops.values() if not callable(x)):
        if library.name in others or found.setdefault(library.name, library).address != library.address:
            raise BackendError(f"the plug-in {library.path} has the name {library.name!r}, which is taken")
    return found


def _adjusted(description: Description, options: LoadOptions) -> Description:
    names = [info.name for info in description.inputs]
    shapes = {dict(enumerate(names)).get(key, key): shape for key, shape in options.shapes.items()}
    if unknown := [name for name in shapes if name not in names]:
        raise InputError(f"shapes names {unknown}, but the model's inputs are {names}")
    inputs = [
        replace(
            info,
            shape=shapes.get(info.name, info.shape),
            quantization=options.quantizations.get(info.name, info.quantization),
        )
        for info in description.inputs
    ]
    return description.with_inputs(inputs)


def _usable_hints(
    description: Description, options: LoadOptions, backends: Sequence[Backend]
) -> dict[str, str]:
    """A hint for a listed backend that this machine lacks goes with that backend."""
    usable = [backend.name for backend in backends]
    listed = [*map(canonical_name, options.backends or DEFAULT_BACKENDS), *usable, IN_FLOAT32]
    hints = {key: canonical_name(name) for key, name in options.hints.items()}
    for key, name in hints.items():
        if name not in listed:
            raise InputError(f"the hint for {key!r} names {name!r}, which is not among the backends {usable}")
    keys = {key for node in description.nodes for key in (node.name, node.op)} if hints else set()
    if unmatched := [key for key in hints if key not in keys and key not in description.inner_names]:
        warn(f"the hints for {unmatched} match no node and no operator of the model")
    return {key: name for key, name in hints.items() if name in (*usable, IN_FLOAT32)}


def _link_first_variant(variants: Variants, options: LoadOptions) -> None:
    try:
        variants.link_first(options.first_request(variants.description, variants.targets))
    except ModelError as error:
        if not options.shapes:
            raise
        raise InputError(f"the model cannot take the shapes {dict(options.shapes)}: {error}") from error


def _free(runner: Runner, backends: Sequence[Backend]) -> None:
    for backend in backends:
        call_hook(backend, "before_unload", runner.number)
    runner.free()
    for backend in backends:
        call_hook(backend, "after_unload", runner.number)


def as_file(model: object, options: LoadOptions) -> tuple[Any, LoadOptions]:
    """Turn a `Graph`, whose module most loads never need, into ONNX."""
    snapshot = getattr(model, "_snapshot", None)
    return snapshot(options) if snapshot else (model, options)


def label_of(model: object) -> str:
    return str(model) if isinstance(model, str | os.PathLike) else "the model"


class _DefaultRuntime(Runtime):
    """Nobody can close it, so a network that its user drops is freed, unless a plug-in expects its hooks."""

    def _start(self) -> None:
        """Looking for plug-ins can wait until a name calls for one."""
        self._networks = weakref.WeakValueDictionary()
        self._with_plugins: dict[int, Network] = {}

    def _add(self, network: Network) -> None:
        super()._add(network)
        if any(backend._kind == "plugin" for backend in network._runner.variants.targets.backends):
            self._with_plugins[network.id] = network

    def _remove(self, runner: Runner) -> None:
        super()._remove(runner)
        self._with_plugins.pop(runner.number, None)


_default: dict[None, Runtime] = {}
"""A dictionary, whose `setdefault` settles a race without a lock."""


def load(
    model: ModelLike,
    backends: Sequence[str | os.PathLike[str]] | None = None,
    threads: int | None = None,
    precision: Precision | None = None,
    *,
    hints: Mapping[str, str] | None = None,
    custom_ops: Mapping[str, CustomOp | str | os.PathLike[str]] | None = None,
    signature: str | None = None,
    shapes: Mapping[Any, Sequence[int]] | None = None,
    placement: PlacementRule = "ordered",
) -> Network:
    """`Runtime.load` on a runtime that is made on first use."""
    options = LoadOptions.of(backends, threads, precision, hints, custom_ops, signature, shapes, placement)
    return load_with(model, options)


def load_with(model: object, options: LoadOptions) -> Network:
    runtime = _default.get(None) or _default.setdefault(None, _DefaultRuntime())
    return runtime._load(model, options)
