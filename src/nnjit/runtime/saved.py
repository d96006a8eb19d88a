"""Saved models: images with programs for several machines, which need neither the model nor LLVM.

Users keep these files. What they expect of the runtime is in `docs/saved-format.md`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from nnjit.errors import InputError, ModelError, UnsupportedError, expect
from nnjit.host import SYSTEM, TARGETS, choose_target, runnable_targets, usable_cores
from nnjit.mapping import page_out
from nnjit.runtime.backends import Registry, Targets, canonical_name
from nnjit.runtime.cache import Cache
from nnjit.runtime.image import MAGIC, Image, ImageWriter
from nnjit.runtime.inputs import Feed
from nnjit.runtime.memory import HOST, Memory
from nnjit.runtime.source import LoadOptions, Source
from nnjit.runtime.threads import Pools
from nnjit.runtime.variants import Variant, Variants, can_run
from nnjit.types import VERSION, Description, Pattern, Request, TensorInfo, fits, flat_names

FORMAT_VERSION = 1
SUFFIX = ".nnjit"

Stored: TypeAlias = tuple[Image, Any]
"""A program's manifest, with the image that holds its blobs."""

_RECOMPILE = "nnjit compile MODEL -o FILE.nnjit"


def save(path: Any, description: Description, signature: str | None, programs: Iterable[Stored]) -> Path:
    """Write a saved model. The file appears whole, or else what was there stays."""
    is_named = isinstance(path, str | os.PathLike) and Path(path).suffix == SUFFIX
    expect(is_named, "the path of a saved model", f"one that ends in {SUFFIX}", path)
    partial = Path(f"{os.fspath(path)}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "x+b", buffering=0) as file:
            writer = ImageWriter(file)
            copies = [_copied(image, program, writer) for image, program in programs]
            head = {"saved": FORMAT_VERSION, "writer": VERSION, "signature": signature}
            writer.finish(head | {"model": description.store(writer), "programs": copies})
            if writer.failure:
                raise writer.failure
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) if error.errno else error from None
    finally:
        partial.unlink(missing_ok=True)
    return Path(path)


def check_savable(variants: Variants, *, is_for_c: bool = False) -> None:
    """Refuse a network whose runs call code of the user's. A C library may call native plug-ins."""
    if variants.targets.libraries and not is_for_c:
        raise UnsupportedError(
            f"a saved model cannot call the native plug-ins {[*variants.targets.libraries]}: "
            "leave them out, or export a C library"
        )
    if plugins := [backend.name for backend in variants.targets.backends if backend._kind == "plugin"]:
        raise UnsupportedError(f"a file cannot hold the code of the plug-ins {plugins}: leave them out")
    if custom := variants.source.custom_nodes():
        raise UnsupportedError(f"a file cannot hold the Python functions of the custom nodes {custom}")


def _copied(image: Image, program: Mapping[str, Any], writer: ImageWriter) -> dict[str, Any]:
    """Return a program's manifest after copying its blobs. Equal ones, as of several targets, become one."""

    def copy(number: int) -> int:
        new = writer.add(image.blobs[number])
        page_out(image.blobs[number])
        return new

    steps = [
        (number, step | {"modules": [*map(copy, step["modules"])]} if "modules" in step else step)
        for number, step in program["host_steps"]
    ]
    return {
        **program,
        **{name: copy(program[name]) for name in ("code", "worker", "words", "report")},
        "weights": [(base, copy(blob), memory) for base, blob, memory in program["weights"]],
        "host_steps": steps,
    }


class SavedModel(Source):
    """A saved model, in the place of the model that it was compiled from."""

    def __init__(self, label: str, read: Callable[[], Image]) -> None:
        self.label, self.key, self.was_parsed, self.custom_ops = label, "", False, {}
        try:
            image = read()
            if not image.is_intact():
                raise ValueError("it is damaged")
        except ValueError as error:
            raise ModelError(f"{label} cannot be loaded: {error}") from error
        manifest = image.manifest
        if (version := isinstance(manifest, dict) and manifest.get("saved")) != FORMAT_VERSION:
            found = f"it has version {version}" if version else "it is a part of a cache"
            raise ModelError(f"{label} is no saved model of version {FORMAT_VERSION}: {found}")
        self.signature, self.description = manifest["signature"], Description.load(image, manifest["model"])
        self.programs: list[Stored] = [(image, program) for program in manifest["programs"]]

    @staticmethod
    def at(model: object) -> SavedModel | None:
        """Return the saved model that a caller has named. Nothing else may lead to running a file's code."""
        if isinstance(model, SavedModel):
            return model
        if not isinstance(model, str | os.PathLike) or not os.path.isfile(model):
            return None
        if (path := Path(os.fsdecode(model))).suffix != SUFFIX:
            return None
        with open(path, "rb") as file:
            return SavedModel(str(path), lambda: Image.read(file)) if file.read(len(MAGIC)) == MAGIC else None

    def content(self) -> bytes:
        whole = self.programs[0][0].content
        assert whole is not None
        return whole.tobytes()

    def model(self) -> NoReturn:
        raise UnsupportedError(
            f"{self.label} is a saved model, and this needs the model that it was made from"
        )

    def forget_model(self) -> bool:
        return False

    def close(self) -> None:
        self.programs = []


class SavedVariants(Variants):
    """The programs of a saved model that suit this machine best. There will be no others."""

    _most_linked = sys.maxsize

    def __init__(
        self,
        model: SavedModel,
        description: Description,
        options: LoadOptions,
        registry: Registry,
        pools: Pools,
    ) -> None:
        if options.hints or options.custom_ops:
            raise InputError(f"{model.label} is compiled already, so it takes no hints and no custom_ops")
        if options.placement != "ordered":
            raise InputError(f"{model.label} is placed already: measure when you compile it")
        if options.signature not in (None, model.signature):
            raise _lacking(model, f"the signature {options.signature!r}", f"--signature {options.signature}")
        self._programs = _best_programs(model, options, registry)
        first = self._programs[0][1]
        backends = registry.choose(first["backends"])
        memories = {memory.name: memory for backend in backends for memory in backend.memories}
        threads = options.threads or description.settings.threads or usable_cores()
        targets = Targets(
            backends, {HOST: Memory()} | memories, {}, first["target"], threads, first["precision"]
        )
        super().__init__(model, description, targets, Cache(), pools)

    def link_first(self, request: Request) -> None:
        for image, program in self._programs:
            self._link(Variant(image, program, self.targets), [])
        self._programs = []

    def first_for(self, request: Request) -> Variant | None:
        if not (found := next((x for x in self.linked if x.request == request), None)):
            options = " ".join(f"--carry {result}={given}" for result, given in request.carried[:2])
            raise _lacking(self.source, "this carry", options + " ..." * (len(request.carried) > 2))
        return found

    def evaluate(self, feed: Feed) -> NoReturn:
        raise self._refusal(feed.request, feed.shapes)

    def inferred_shapes(self, inputs: Sequence[TensorInfo]) -> dict[str, Pattern | None]:
        request, shapes = Request.default(self.description), [info.shape for info in inputs]
        unknown = {info.name: info.shape and (None,) * len(info.shape) for info in self.description.outputs}
        if any(shape is None or None in shape for shape in shapes):
            return unknown
        sizes: list[Any] = [*shapes, *(content.shape for content in self.description.variables.values())]
        if not any(x.request != request or x.sizes_for(sizes) for x in self.linked):
            raise self._refusal(request, sizes)
        return unknown

    def foresee_placement(self) -> None:
        return None

    def _obtain(self, feed: Feed, tried: Sequence[Variant], observed: Mapping[str, int]) -> tuple[None, bool]:
        return None, False

    def _refusal(self, request: Request, shapes: Sequence[Sequence[int]]) -> InputError:
        label, same = self.source.label, [x for x in self.linked if x.request == request]
        if not same:
            return InputError(
                f"{label} has no program for a run that feeds {list(request.inputs)} in this form and "
                f"asks for {list(request.outputs[:8])}. Load the model, make such a run, and save it."
            )
        names = flat_names(request.inputs, request.structure)
        given = ", ".join(f"{name} {list(shape)}" for name, shape in zip(names, shapes, strict=True))
        fitting = [x for x in same if all(map(fits, shapes, x.patterns))]
        needs = (
            "; ".join([*fitting[0].report["guards"]][:12]) if fitting else f"the shapes {same[0].patterns}"
        )
        return InputError(
            f"{label} has no program for these inputs ({given}). Its first one needs {needs}.\n"
            f"If the model takes them, save it again with such inputs or with --shape: {_RECOMPILE} INPUT..."
        )


def _best_programs(model: SavedModel, options: LoadOptions, registry: Registry) -> list[Stored]:
    """Return the programs for the first backends that work here, and for the best target of those."""
    processor, listed = choose_target(), [*map(canonical_name, options.backends or ())]
    processor = processor if processor in runnable_targets() else runnable_targets()[0]
    if not (usable := [x for x in model.programs if can_run(x[1], processor)]):
        held = dict.fromkeys(
            f"{x['target']} ({x['architecture']}, {x['convention']})" for _, x in model.programs
        )
        lacked = f"{processor.name} on {SYSTEM}, only for {', '.join(held)}"
        raise _lacking(model, lacked, f"--target {processor.name} --system {SYSTEM}")
    if options.precision and not (
        usable := [x for x in usable if x[1]["precision"] in (None, options.precision)]
    ):
        raise _lacking(model, f"the precision {options.precision}", f"--precision {options.precision}")

    def obstacle(needed: Mapping[str, str]) -> str | None:
        if unlisted := [name for name in needed if listed and name not in listed]:
            return f"it needs the backend {unlisted[0]!r}, which is not among {listed}"
        for name, hardware in needed.items():
            if not (backend := registry.get(name)):
                return f"{name!r} is unavailable: {registry.unavailable[name]}"
            if backend._hardware != hardware:
                return f"it needs {hardware}, and {name!r} has {backend._hardware}"
        return None

    if not (working := [x for x in usable if not obstacle(x[1]["backends"])]):
        option = f"--backends {','.join(listed or ['cpu', 'reference'])}"
        raise _lacking(model, f"the backends here: {obstacle(usable[0][1]['backends'])}", option)

    def devices(program: Mapping[str, Any]) -> list[str]:
        return [name for name, hardware in program["backends"].items() if hardware]

    def rank(program: Mapping[str, Any]) -> tuple[int, ...]:
        first = next(iter(program["backends"]))
        order = [*TARGETS, program["target"]].index(program["target"])
        return listed.index(first) if listed else 0, -len(devices(program)), order

    best = min((program for _, program in working), key=rank)
    chosen = [x for x in working if (devices(x[1]), x[1]["target"]) == (devices(best), best["target"])]
    return sorted(chosen, key=lambda stored: stored[1] is not best)


def _lacking(model: Source, what: str, option: str) -> UnsupportedError:
    return UnsupportedError(f"{model.label} has no code for {what}.\nCompile it again: {_RECOMPILE} {option}")
