"""Compiling ahead of time, for any machine: into the cache, a saved model or a C library."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from nnjit import progress
from nnjit.errors import BackendError, InputError, UnsupportedError, expect
from nnjit.host import SYSTEM, SYSTEMS, choose_target, convention_of
from nnjit.lazy import importing
from nnjit.runtime import saved
from nnjit.runtime.backends import NativeBackend, Registry, search_path
from nnjit.runtime.cache import Cache, key_of
from nnjit.runtime.carrying import carried_pairs
from nnjit.runtime.inputs import Feeder
from nnjit.runtime.runtime import ModelLike, as_file, label_of, open_variants, quickest
from nnjit.runtime.saved import SavedModel, Stored
from nnjit.runtime.source import LoadOptions, is_count
from nnjit.runtime.threads import Gate, Pools
from nnjit.runtime.variants import Variants
from nnjit.types import IN_FLOAT32, Request


class Compiled(NamedTuple):
    path: Path
    """The saved model, or the cache's folder."""
    seconds: Mapping[str, float]
    """By the name of each target."""
    has_code: bool
    """False if the model can be compiled only for real inputs, or if its backends keep no code."""


def compile(
    model: ModelLike,
    path: str | os.PathLike[str] | None = None,
    *,
    targets: Sequence[str] = (),
    systems: Sequence[str] = (),
    inputs: Iterable[Any] = (),
    carry: Mapping[str, str] | None = None,
    **options: Any,
) -> Compiled:
    """Write a saved model to `path`, or else fill the cache. Takes `load`'s options.

    `targets` and `systems` name the machines to compile for, which need not be this one. A saved model
    also serves runs like those on each of `inputs`. With `carry`, it is for executions that carry
    these outputs.
    """
    build = _Build(model, targets, systems, inputs, carry, options)
    if path is not None:
        return Compiled(
            saved.save(path, build.description, build.signature, build.programs()), build.seconds, True
        )
    expect(not build.feeds, "inputs", "left out, unless there is a path to save to", "some")
    if build.saved:
        raise InputError(f"{build.saved.label} is compiled already, and needs no cache")
    cache, has_code = Cache.from_environment(), True
    if not cache.write(key := key_of("probe"), lambda _: None).is_stored:
        raise BackendError(f"the cache {cache.folder} is turned off, read-only, full, or open to other users")
    cache.discard(key)
    for target, system in build.machines:
        with build.variants(target, system) as variants:
            image, _ = variants.first_image(build.request)
        has_code &= image.is_stored and bool(image.manifest["programs"])
    return Compiled(cache.folder, build.seconds, has_code)


def export(
    model: ModelLike,
    folder: str | os.PathLike[str],
    *,
    name: str,
    targets: Sequence[str] = (),
    system: str = SYSTEM,
    inputs: Iterable[Any] = (),
    carry: Mapping[str, str] | None = None,
    capacity: int | None = None,
    **options: Any,
) -> list[Path]:
    """Write the model as a C library with a header, an example and CMake files, and return their paths.

    Its functions begin with `name`. A carried tensor that grows has room for `capacity` positions. The
    other arguments are those of `compile`.
    """
    with importing:
        from nnjit.compiler.export import Sizes, check_name, write_library

    check_name(name)
    expect(capacity is None or is_count(capacity), "capacity", "at least 1, or None", capacity)
    build = _Build(model, targets, [system], inputs, carry, options, is_for_c=True)
    if len({choose_target(target).architecture for target, _ in build.machines}) > 1:
        raise InputError(f"a library is for one architecture, but the targets {list(targets)} have two")
    sizes = Sizes(capacity, build.feeds[0].shapes if build.feeds else None)
    return write_library(
        Path(folder), name, system, build.description, build.request, [*build.programs()], sizes
    )


class _Build:
    """One model's compiles for several machines. Those of a saved model are taken from it."""

    def __init__(
        self,
        model: ModelLike,
        targets: Sequence[str],
        systems: Sequence[str],
        inputs: Iterable[Any],
        carry: Mapping[str, str] | None,
        options: Mapping[str, Any],
        *,
        is_for_c: bool = False,
    ) -> None:
        self._is_for_c = is_for_c
        targets, systems = ([x] if isinstance(x, str) else list(x) for x in (targets, systems))
        expect(all(system in SYSTEMS for system in systems), "a system", f"one of {SYSTEMS}", systems)
        expect(isinstance(inputs, list | tuple), "inputs", "a list with the inputs of each run", type(inputs))
        self._model, self._options = as_file(model, LoadOptions.of(**options))
        self.saved = SavedModel.at(self._model)
        self.seconds: dict[str, float] = {}
        named: list[str | None] = [*targets] or [None]
        by_code = {
            (target, convention_of(system, choose_target(target).architecture)): (target, system)
            for target, system in itertools.product(named, systems or [SYSTEM])
        }
        self.machines: list[tuple[str | None, str]] = [*by_code.values()]
        """Each target and system that needs code of its own. `None` is this very machine."""
        if self._options.placement == "measured" and self.machines != [(None, SYSTEM)]:
            raise InputError(
                'placement="measured" times this machine, so it takes no targets and no other system'
            )
        if self.saved:
            self.description, self.signature = self.saved.description, self.saved.signature
        else:
            with self.variants(*self.machines[0], placement="ordered") as variants:
                self.description, self.signature = variants.description, self._options.signature
        self.feeds = [*map(Feeder(self.description, Gate("the compile"), []).read, inputs)]
        carried = carried_pairs(self.description, carry)
        self.request = Request.default(self.description)._replace(carried=carried)

    @contextmanager
    def variants(self, target: str | None, system: str, **changes: Any) -> Iterator[Variants]:
        start, name = time.perf_counter(), choose_target(target).name
        with closing(Registry(search_path(None), target)) as registry, progress.shown(label_of(self._model)):
            options = self._options._replace(**changes)
            pools = Pools()
            variants = open_variants(
                self._model, options, registry, pools, system, overlaps=not self._is_for_c
            )
            yield quickest(variants, pools, {}, 0) if options.placement == "measured" else variants
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start

    def programs(self) -> Iterator[Stored]:
        for machine in self.machines:
            found = self._take(self.saved, *machine) if self.saved else self._compile(*machine)
            if not (first := next(found, None)):
                raise InputError(
                    "this model can be compiled only for real inputs: give some, or their shapes"
                )
            yield first
            yield from found

    def _compile(self, target: str | None, system: str, **changes: Any) -> Iterator[Stored]:
        with self.variants(target, system, **changes) as variants:
            saved.check_savable(variants, is_for_c=self._is_for_c)
            yield from variants.standalone_programs(self.request, self.feeds)
        backends = variants.targets.backends
        on_host = tuple(
            x.library.path if isinstance(x, NativeBackend) else x.name for x in backends if x._kind != "gpu"
        )
        if "cpu" in on_host and len(on_host) < len(backends):  # For machines without the GPU.
            hints = {key: hint for key, hint in self._options.hints.items() if hint == IN_FLOAT32}
            yield from self._compile(target, system, backends=on_host, hints=hints)

    def _take(self, model: SavedModel, target: str | None, system: str) -> Iterator[Stored]:
        wanted = choose_target(target)
        machine = wanted.name, wanted.architecture, convention_of(system, wanted.architecture)
        found = [
            x for x in model.programs if (x[1]["target"], x[1]["architecture"], x[1]["convention"]) == machine
        ]
        if not found:
            held = sorted({program["target"] for _, program in model.programs})
            raise UnsupportedError(
                f"{model.label} has no code for {wanted.name} on {system}; its targets are {held}"
            )
        self.seconds[wanted.name] = 0.0
        return iter(found)
