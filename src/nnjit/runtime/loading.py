"""From `load`'s arguments to a network's variants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np

from nnjit.cache import Cache
from nnjit.errors import InputError, UnsupportedError
from nnjit.formats.model import CustomOp, Quantization
from nnjit.plan.backend import Backend, Targets
from nnjit.plan.compiler import Options, Precision
from nnjit.plan.memory import HOST, Memory
from nnjit.runtime import host
from nnjit.runtime.feeding import checked_shape
from nnjit.runtime.registry import Registry, canonical_name
from nnjit.runtime.shelf import Shelf
from nnjit.runtime.source import Description, Files, Source
from nnjit.runtime.variants import Variants

DEFAULT_BACKENDS = ("cpu", "reference")


class LoadOptions(NamedTuple):
    backends: tuple[str, ...] | None = None
    threads: int | None = None
    precision: Precision | None = None
    hints: Mapping[str, str] = {}
    custom_ops: Mapping[str, CustomOp] = {}
    signature: str | None = None
    shapes: Mapping[str, tuple[int, ...]] = {}
    quantizations: Mapping[str, Quantization] = {}
    """Of the inputs of an `nnjit.Graph`, which its ONNX form cannot hold."""

    @staticmethod
    def of(
        backends: Any = None,
        threads: Any = None,
        precision: Any = None,
        hints: Any = None,
        custom_ops: Any = None,
        signature: Any = None,
        shapes: Any = None,
    ) -> LoadOptions:
        """Check and copy what a caller gave."""
        if backends is not None:
            backends = (backends,) if isinstance(backends, str) else backends
            is_list = isinstance(backends, Sequence) and all(isinstance(name, str) for name in backends)
            _expect(is_list and backends, "backends", "a list of at least one name", backends)
        _expect(threads is None or is_count(threads), "threads", "at least 1, or None", threads)
        _expect(
            precision in (None, *get_args(Precision)), "precision", f"one of {get_args(Precision)}", precision
        )
        _expect(signature is None or isinstance(signature, str), "signature", "a name", signature)
        for name, given in [("hints", hints), ("custom_ops", custom_ops), ("shapes", shapes)]:
            is_named = given is None or (
                isinstance(given, Mapping) and all(isinstance(k, str) for k in given)
            )
            _expect(is_named, name, "a mapping by name", given)
        hints, custom_ops = dict(hints or {}), dict(custom_ops or {})
        _expect(all(isinstance(name, str) for name in hints.values()), "hints", "names of backends", hints)
        _expect(all(map(callable, custom_ops.values())), "custom_ops", "functions", custom_ops)
        shapes = {name: checked_shape(shape, name) for name, shape in (shapes or {}).items()}
        return LoadOptions(
            backends and tuple(backends),
            threads and int(threads),
            precision,
            hints,
            custom_ops,
            signature,
            shapes,
        )


def open_variants(model: object, options: LoadOptions, registry: Registry) -> Variants:
    """Read and describe the model and choose its backends. Builds nothing yet."""
    chosen = registry.choose(options.backends) if options.backends else None
    compiles = chosen is None or any(backend._is_native for backend in chosen)
    cache = Cache.from_environment() if compiles else Cache.disabled()
    source = Source(Files.of(model, cache), options.signature, options.custom_ops, cache)
    description = _adjusted(source.description, options)
    settings = description.settings
    backends = chosen or registry.choose(DEFAULT_BACKENDS, settings.backends)
    _check_custom_ops(description, options, backends)
    threads = options.threads or settings.threads or host.usable_cores()
    memories: dict[str, Memory] = {HOST: Memory()}
    for backend in backends:
        memories = {memory.name: memory for memory in backend.memories} | memories
    hints = _usable_hints(description, options, backends)
    targets = Targets(backends, memories, hints, Options(threads, options.precision or settings.precision))
    return Variants(source, description, targets, Shelf(cache, source, targets))


def is_count(number: object) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool) and bool(number >= 1)


def _adjusted(description: Description, options: LoadOptions) -> Description:
    names = [info.name for info in description.inputs]
    if unknown := [name for name in options.shapes if name not in names]:
        raise InputError(f"shapes names {unknown}, but the model's inputs are {names}")
    inputs = [
        replace(
            info,
            shape=options.shapes.get(info.name, info.shape),
            quantization=options.quantizations.get(info.name, info.quantization),
        )
        for info in description.inputs
    ]
    return description._replace(inputs=tuple(inputs))


def _usable_hints(
    description: Description, options: LoadOptions, backends: Sequence[Backend]
) -> dict[str, str]:
    """A hint for a listed backend that this machine lacks goes with that backend."""
    usable = [backend.name for backend in backends]
    listed = [*map(canonical_name, options.backends or DEFAULT_BACKENDS), *usable]
    hints = {key: canonical_name(name) for key, name in options.hints.items()}
    for key, name in hints.items():
        if name not in listed:
            raise InputError(f"the hint for {key!r} names {name!r}, which is not among the backends {usable}")
    keys = {key for node in description.nodes for key in (node.name, node.op)} if hints else set()
    if unmatched := [key for key in hints if key not in keys]:
        host.warn(f"the hints for {unmatched} match no node and no operator of the model")
    return {key: name for key, name in hints.items() if name in usable}


def _check_custom_ops(description: Description, options: LoadOptions, backends: Sequence[Backend]) -> None:
    """The build may wait for the first run, but this must be reported at load."""
    supplied = {*options.custom_ops, *(name.rpartition(".")[2] for name in options.custom_ops)}
    custom = [node.name for node in description.nodes if node.op in supplied]
    if custom and not any(backend.name == "reference" for backend in backends):
        raise UnsupportedError(f"the custom nodes {custom} run only on 'reference', which is not listed")


def _expect(condition: object, name: str, wanted: str, given: object) -> None:
    if not condition:
        raise InputError(f"{name} must be {wanted}, got {given!r}")
