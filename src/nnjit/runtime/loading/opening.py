"""From `load`'s arguments to a network's variants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnjit.cache import Cache
from nnjit.errors import InputError, UnsupportedError
from nnjit.plan.backend import Backend, Targets
from nnjit.plan.compiler import Options
from nnjit.plan.memory import HOST, Memory
from nnjit.runtime.loading.options import LoadOptions
from nnjit.runtime.loading.registry import Registry, canonical_name
from nnjit.runtime.loading.source import Description, Files, Source
from nnjit.runtime.process import host
from nnjit.runtime.variants.shelf import Shelf
from nnjit.runtime.variants.variants import Variants

DEFAULT_BACKENDS = ("cpu", "reference")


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
