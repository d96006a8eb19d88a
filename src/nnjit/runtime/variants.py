"""A network's compiled programs: which one serves a run, and where a missing one comes from."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit import progress
from nnjit.abi import MOST_THREADS, Word
from nnjit.errors import BackendError, InputError, ModelError, UnsupportedError, warn, wrap_errors
from nnjit.host import SYSTEM, TARGETS, Target, convention_of, runnable_targets
from nnjit.lazy import cached_property, importing
from nnjit.mapping import Code, page_out
from nnjit.runtime import probes, threads
from nnjit.runtime.backends import Targets
from nnjit.runtime.cache import Cache, key_of
from nnjit.runtime.image import Image, ImageWriter
from nnjit.runtime.inputs import Feed
from nnjit.runtime.memory import HOST, Allocation, Memory, address_of, give_back_memory, rare_collections
from nnjit.runtime.source import Source
from nnjit.runtime.steps import FallbackWatch, Port, link_step
from nnjit.types import Array, Description, Pattern, Request, Structure, TensorInfo, fits, nest

if TYPE_CHECKING:
    from nnjit.compiler.batching.proof import Proof as Proof
    from nnjit.compiler.compile import Compilation

MOST_VARIANTS = 16
_MOST_QUIET_RECOMPILES = 4
_SLOTS = 8
"""The variants of one request that the cache holds. Numbered keys need no index for writers to race on."""


class Weights:
    """The constants of a network's variants, of which equal ones are resident once."""

    def __init__(self) -> None:
        self._blobs = weakref.WeakValueDictionary[tuple[int, int], Array]()
        self._uploads = weakref.WeakValueDictionary[tuple[str, int], _Upload]()

    def blob(self, image: Image, number: int) -> Array:
        own = image.blobs[number]
        known = self._blobs.setdefault(image.fingerprint(number), own)
        if known is own or not np.array_equal(known, own):
            return own
        page_out(own)
        image.blobs[number] = known
        return known

    def upload(self, blob: Array, memory: Memory) -> Allocation:
        key = memory.name, id(blob)
        return self._uploads.get(key) or self._uploads.setdefault(key, _Upload(blob, memory))

    def close(self) -> None:
        for upload in list(self._uploads.values()):
            upload.free()


class _Upload(Allocation):
    def __init__(self, blob: Array, memory: Memory) -> None:
        super().__init__(memory, memory, max(blob.nbytes, 1))
        self._blob = blob  # So that no other blob can take its identity.
        with wrap_errors(f"copying a constant to memory {memory.name!r}"):
            memory.upload(blob, memory.tensor(self.buffer, 0, blob.shape, blob.dtype))
        page_out(blob)


def can_run(program: Mapping[str, Any], processor: Target) -> bool:
    """Whether a processor of this target can run a program's code, under this machine's system."""
    platform = processor.architecture, convention_of(SYSTEM, processor.architecture)
    return (program["architecture"], program["convention"]) == platform and processor.features.issuperset(
        program["features"]
    )


class Variant:
    """One program of an image. It serves every input for which its guards hold, once it is linked."""

    def __init__(self, image: Image, program: Mapping[str, Any], targets: Targets) -> None:
        self.image, self.program, self.targets = image, program, targets
        self.request = Request.of(program["request"])
        self.structure: Structure = tuple(program["structure"])
        self.is_flat = all(form is True for form in self.structure)
        self.patterns = [tuple(pattern) for pattern in program["patterns"]]
        self.inputs, self.outputs = ([*map(Port.of, program[side])] for side in ("inputs", "outputs"))
        self.carried: Sequence[Mapping[str, Any]] = program["carried"]
        shared = [plan for plan in self.carried if plan["is_shared"]]
        self.fed, self.placed = (
            [(i, port) for i, port in enumerate(ports) if all(plan[side] != i for plan in shared)]
            for side, ports in [("input", self.inputs), ("output", self.outputs)]
        )
        """The ports that each run binds, with their positions. The others are carried, and stay in place."""
        self.slots: dict[int, str] = dict(program["buffers"])
        self.objects: Array = program["objects"]
        if not can_run(program, runnable_targets()[0]):
            names = ", ".join(target.name for target in runnable_targets())
            raise BackendError(f"this processor cannot run the target {program['target']!r}; it runs {names}")
        self.code = Code(image.blobs[program["code"]])
        self.prepare, self.run = (self.code.function(program["entries"][name]) for name in ("prepare", "run"))
        self.words = image.blobs[program["words"]].view(np.int64).copy()
        """What each context's words start as."""
        self.words[Word.CODE], self.words[Word.THREADS] = (
            self.code.address,
            min(targets.threads, MOST_THREADS),
        )

    @cached_property
    def handles(self) -> dict[str | bytes, int]:
        """The handle of each constant string."""
        return {item: n for n, item in enumerate(self.objects.tolist()) if isinstance(item, str | bytes)}

    @cached_property
    def report(self) -> Any:
        """The steps' descriptions, the placement, the edges and the transfers, which no plain run needs."""
        return self.image.document(self.program["report"])

    def link(
        self, weights: Weights, pools: threads.Pools, functions: Sequence[Any], warn: Callable[[str], None]
    ) -> None:
        """Place the constants in their memories, and load what devices will run."""
        image, program, self._functions = self.image, self.program, functions
        self.constants: dict[int, Any] = {}
        self.resident: list[tuple[str, Array | Allocation]] = [(HOST, image.blobs[program["code"]])]
        for base, number, memory in program["weights"]:
            blob = weights.blob(image, number)
            upload = None if memory == HOST else weights.upload(blob, self.targets.memories[memory])
            self.constants[base] = upload.buffer if upload else blob
            self.words[base] = upload.address if upload else address_of(blob)
            self.resident.append((memory, upload or blob))
        self.steps = {n: link_step(step, image, self.targets, functions) for n, step in program["host_steps"]}
        self.pool = pools.get(image.blobs[program["worker"]], program["entries"])
        self.fallbacks = FallbackWatch(dict(program["fallbacks"]), warn)
        self.words[Word.POOL], self.words[Word.STARTED] = self.pool.address, bool(self.fallbacks.nodes)
        for message in program["warnings"]:
            warn(message)

    @property
    def calls_user_code(self) -> bool:
        return bool(self._functions)

    def set_shapes(self, words: Any, shapes: Sequence[Sequence[int]]) -> bool:
        """Write the inputs' sizes into `words`, and return whether the guards on them hold."""
        if not all(map(fits, shapes, self.patterns)):
            return False
        for port, shape in zip(self.inputs, shapes, strict=True):
            for word, size in zip(port.shape, shape, strict=True):
                if words[word] != size:
                    words[word], words[Word.IS_PREPARED] = size, 0
        return bool(words[Word.IS_PREPARED]) or not self.prepare(address_of(words.obj), 0)

    def set_words(self, words: Any, values: Mapping[int, int]) -> bool:
        """Write other sizes that `prepare` reads, and return whether the guards still hold."""
        for word, value in values.items():
            if words[word] != value:
                words[word], words[Word.IS_PREPARED] = value, 0
        return bool(words[Word.IS_PREPARED]) or not self.prepare(address_of(words.obj), 0)

    def sizes_for(self, shapes: Sequence[Sequence[int]]) -> Sequence[int] | None:
        """Return the words of a run on inputs of these shapes, or `None` if a guard refuses them."""
        words: Any = self.words.copy().data
        return words if self.set_shapes(words, shapes) else None


class Variants:
    """A bounded set of variants. Runs that find theirs take no lock, and the first is never dropped."""

    _most_linked = MOST_VARIANTS

    def __init__(
        self, source: Source, description: Description, targets: Targets, cache: Cache, pools: threads.Pools
    ) -> None:
        self.source, self.description, self.targets = source, description, targets
        self.linked: tuple[Variant, ...] = ()
        backends = [(backend.name, backend._fingerprint) for backend in targets.backends]
        is_repeatable = all(fingerprint for _, fingerprint in backends) and not source.custom_ops
        self._cache, self._kernel_cache = cache if is_repeatable else Cache(), cache
        architecture = TARGETS[targets.target].architecture
        platform = targets.target, architecture, convention_of(targets.system, architecture)
        shapes = [info.shape for info in description.inputs]
        self._key = key_of(
            source.key, backends, platform, targets.precision, sorted(targets.hints.items()), shapes
        )
        self._weights, self._pools = Weights(), pools
        self.warn_once = partial(_warn_once, source.label, set())
        """No method, since variants hold it, and a circle would keep a dropped network alive."""
        self._recompiles = 0
        self._foreseen: Sequence[tuple[str, str, str]] | None = None
        self._after_fork()
        threads.reset_after_fork(self)

    def first_image(self, request: Request) -> tuple[Image, list[Any]]:
        """Return the image for likely inputs, and its functions. It has no program if it needs real ones."""
        if image := self._cache.read(key := key_of(self._key, request)):
            return image, []
        try:
            return self._build(self._cache, key, request, None)
        except InputError as error:  # No caller has given an input yet, so a constant is at fault.
            raise ModelError(str(error)) from error

    def discard_images(self, feed: Feed) -> None:
        """Have the next load compile anew what it needs at first, and for a run like this one."""
        for key in [key_of(self._key, feed.request), *self._slot_keys(feed)]:
            self._cache.discard(key)

    def link_first(self, request: Request) -> None:
        is_waiting = self.first_for(request) is None
        if is_waiting and all(backend.name != "reference" for backend in self.targets.backends):
            self.foresee_placement()  # A node that fits nowhere must fail the load, not a run.

    def first_for(self, request: Request) -> Variant | None:
        """Return a variant for a request, which is built for likely inputs unless one is linked."""
        with self._building:
            if linked := next((x for x in self.linked if x.request == request), None):
                return linked
            image, functions = self.first_image(request)
            programs = image.manifest["programs"]
            return self._link(Variant(image, programs[0], self.targets), functions) if programs else None

    def next_to_try(
        self, feed: Feed, tried: Sequence[Variant], latest: Variant | None, observed: Mapping[str, int]
    ) -> tuple[Variant | None, bool]:
        """Return a variant that is linked, else one from the cache, else a new one, and whether it is new."""
        variant = self._untried(feed, tried, latest)
        return (variant, False) if variant else self._obtain(feed, tried, observed)

    def link_for(self, feed: Feed) -> None:
        """Do now any compile that a run on inputs of these shapes would wait for."""
        tried = [variant for variant in self.linked if variant.request == feed.request]
        if not any(variant.sizes_for(feed.shapes) for variant in tried):
            self._obtain(feed, tried, {})

    def prove_independent_rows(self, shapes: Sequence[tuple[int, ...]] | None, most: int) -> Proof:
        """Return the proof that up to `most` rows of these shapes, or of likely ones, can run as a batch."""
        with self.compiling():
            with importing:
                from nnjit.compiler.batching.proof import prove

            try:
                return prove(self.source.model(), self.description, shapes, most)
            except UnsupportedError as error:
                raise UnsupportedError(f"requests cannot be batched: {error}") from error

    def evaluate(self, feed: Feed) -> tuple[list[Array], Structure]:
        """Return the results of a run that no variant can serve."""
        with self.compiling() as compilation:
            results = compilation.evaluate(feed.request, feed.arrays)
        self.warn_once("a run was evaluated in NumPy, slowly: its path fits no compiled variant")
        return results

    def main(self) -> Variant | None:
        """Return the first variant for the model's own outputs."""
        outputs = Request.default(self.description).outputs
        return next(
            (v for v in self.linked if v.request.outputs == outputs and v.request.debugged is None), None
        )

    def declared_outputs(self) -> tuple[TensorInfo, ...]:
        """Return the model's outputs. Where no input is dynamic, the compiler knows better than the file."""
        outputs, first = self.description.outputs, next(iter(self.linked), None)
        if first is None or first.program["reads_data"] or any(None in pattern for pattern in first.patterns):
            return outputs
        ports = nest(first.structure, zip(first.outputs, first.program["output_patterns"], strict=True))
        return tuple(
            replace(info, shape=tuple(port[1]), dtype=port[0].dtype)
            if isinstance(port, tuple) and not info.map_types
            else info
            for info, port in zip(outputs, ports, strict=True)
        )

    def linked_shapes(self, inputs: Mapping[str, Pattern | None]) -> dict[str, Pattern | None] | None:
        """Return the outputs' shapes, if a linked variant serves all inputs of these shapes."""
        shapes: list[Any] = [*inputs.values(), *(x.shape for x in self.description.variables.values())]
        if any(shape is None or None in shape for shape in shapes):
            return None
        request = Request.default(self.description)
        for variant in self.linked:
            is_plain = variant.request == request and variant.is_flat and not variant.program["reads_data"]
            if is_plain and (words := variant.sizes_for(shapes)):
                return {
                    n: port.shape_in(words)[: 1 if n in variant.program["lists"] else None]
                    for n, port in zip(request.outputs, variant.outputs, strict=False)
                }
        return None

    def inferred_shapes(self, inputs: Sequence[TensorInfo]) -> dict[str, Pattern | None]:
        """Return what follows for the outputs from the shapes of inputs that no linked variant serves."""
        with self.compiling() as compilation:
            return compilation.output_shapes(inputs)

    def standalone_programs(self, first: Request, feeds: Iterable[Feed]) -> Iterator[tuple[Image, Any]]:
        """Yield the program for likely inputs, and then those that each feed needs, without linking them.

        They bypass the cache, whose images may be tuned for other cache sizes.
        """
        known: set[str] = set()
        for feed in [None, *feeds]:
            request = feed.request._replace(carried=first.carried) if feed else first
            # For a feed, the second build rests on its contents, if that differs from resting on its shapes.
            for _ in range(2 if feed else 1):
                image, _ = self._build(Cache(), "", request, feed.arrays if feed else None, known)
                for program in image.manifest["programs"]:
                    known.add(program["signature"])
                    yield image, program

    def foresee_placement(self) -> Sequence[tuple[str, str, str]] | None:
        """Guess the placement while the build waits for real inputs.

        Custom operators are spared made-up ones.
        """
        if self._foreseen is None and not self.source.custom_ops:
            with self.compiling() as compilation:
                self._foreseen = compilation.foresee_placement()
        return self._foreseen

    @contextmanager
    def compiling(self) -> Iterator[Compilation]:
        """Lend the compiler, with the parsed model. A large model is forgotten afterwards."""
        with importing, wrap_errors("loading the compiler"):
            from nnjit.compiler.compile import Compilation

        try:
            with progress.shown(self.source.label), rare_collections():
                model = self.source.model()
                with wrap_errors(f"compiling {self.source.label}"):
                    yield Compilation(model, self.description, self.targets, self.source.page_out)
        finally:
            if self.source.forget_model():
                give_back_memory()

    def close(self) -> None:
        self.linked = ()
        self._weights.close()
        self.source.close()

    def _untried(self, feed: Feed, tried: Sequence[Variant], latest: Variant | None) -> Variant | None:
        ordered = (latest, *self.linked) if latest else self.linked
        return next((v for v in ordered if v.request == feed.request and v not in tried), None)

    def _obtain(
        self, feed: Feed, tried: Sequence[Variant], observed: Mapping[str, int]
    ) -> tuple[Variant | None, bool]:
        """Return a variant from the cache or else a new one, if that would differ, and whether it is new."""
        with self._building:
            if linked_meanwhile := self._untried(feed, tried, None):
                return linked_meanwhile, False
            keys = self._slot_keys(feed)
            signatures = {variant.program["signature"] for variant in tried}
            for image in filter(None, map(self._cache.read, keys)):
                variant = Variant(image, image.manifest["programs"][0], self.targets)
                if variant.program["signature"] not in signatures and variant.sizes_for(feed.shapes):
                    return self._link(variant, []), False
            self._recompiles += bool(observed)
            if self._recompiles > _MOST_QUIET_RECOMPILES:
                self.warn_once(
                    "new values of the inputs keep causing compiles: see the guards in Network.variants"
                )
            key = next((key for key in keys if not self._cache.has(key)), keys[hash(feed.shapes) % _SLOTS])
            image, functions = self._build(self._cache, key, feed.request, feed.arrays, signatures, observed)
            if not (programs := image.manifest["programs"]):
                return None, True
            return self._link(Variant(image, programs[0], self.targets), functions), True

    def _slot_keys(self, feed: Feed) -> list[str]:
        fixed = self.description.fixed_sizes(feed.request, feed.shapes)
        return [key_of(self._key, feed.request, fixed, slot) for slot in range(_SLOTS)]

    def _build(
        self,
        cache: Cache,
        key: str,
        request: Request,
        arrays: Sequence[Any] | None,
        known: Container[str] = (),
        observed: Mapping[str, int] = {},
    ) -> tuple[Image, list[Any]]:
        functions: list[Any] = []

        def build(writer: ImageWriter) -> Any:
            with self.compiling() as compilation, probes.collected_in(None):  # It may run parts in NumPy.
                program = compilation.compile(
                    request, arrays, known, observed, writer, functions, self._kernel_cache
                )
            self.source.check_unchanged()
            writer.is_worth_keeping = not functions and (arrays is None or program is not None)
            return {"model": self.description.store(writer), "programs": [program] if program else []}

        return cache.write(key, build), functions

    def _link(self, variant: Variant, functions: Sequence[Any]) -> Variant:
        variant.link(self._weights, self._pools, functions, self.warn_once)
        if len(self.linked) >= self._most_linked:
            self.linked = (self.linked[0], *self.linked[2:])
        self.linked += (variant,)
        return variant

    def _after_fork(self) -> None:
        self._building = threading.RLock()


def _warn_once(label: str, warned: set[str], message: str) -> None:
    if message not in warned:
        warned.add(message)
        warn(f"{label}: {message}")
