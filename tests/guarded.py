"""Runs a graph on a compiling backend with every buffer fenced, and judges it by the reference."""

import ctypes
import functools
import mmap
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np

from nnjit.compiler import arena, compile, program
from nnjit.compiler.assembly import add_support
from nnjit.compiler.formats.model import Emitted
from nnjit.compiler.formats.tracing import Example, input_symbol, trace
from nnjit.compiler.llvm.library import Library
from nnjit.compiler.optimize import optimize
from nnjit.host import TARGETS
from nnjit.runtime.backends import CpuBackend, Targets
from nnjit.runtime.cache import Cache
from nnjit.runtime.context import Workspace
from nnjit.runtime.image import ImageWriter
from nnjit.runtime.inputs import Feed
from nnjit.runtime.memory import HOST, Memory, Resident
from nnjit.runtime.steps import Control
from nnjit.runtime.threads import Pools
from nnjit.runtime.variants import Variant, Weights
from nnjit.types import Request, is_float

FENCE, POISON = 256, 0xFF  # The bytes 0xFF are NaN in every float type.
POOLS = Pools()


def fenced(nbytes):
    """Return a fence, and the poisoned bytes after it. A page that may not be touched follows at once."""
    size = -(-(nbytes + FENCE) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    whole[:size] = POISON
    return whole[size - nbytes - FENCE : size - nbytes], whole[size - nbytes : size]


class Fences:
    """An allocator that fences each buffer of one memory, and checks the fences afterwards."""

    def __init__(self, memory):
        self.memory, self._fences, self._wholes = memory, [], []

    def allocate(self, nbytes, alignment=1):
        if self.memory.name == HOST:
            before, content = fenced(nbytes + -nbytes % alignment)
            self._fences += [before, content[nbytes:]]
            return content[:nbytes]
        shape, dtype = (nbytes + 2 * FENCE,), np.dtype(np.uint8)
        self._wholes.append(whole := Resident(self.memory, self.memory.allocate(*shape, FENCE), shape, dtype))
        self.memory.upload(np.full(shape, POISON, dtype), whole.tensor)
        return self.memory.tensor(whole.buffer, FENCE, (nbytes,), dtype)

    def free(self, buffer):
        pass

    def tensor(self, shape, dtype, content=None):
        buffer = self.allocate(int(np.prod(shape)) * dtype.itemsize)
        if content is not None:
            self.memory.upload(np.asarray(content, order="C"), self.memory.tensor(buffer, 0, shape, dtype))
        return (
            buffer.view(dtype).reshape(shape)
            if self.memory.name == HOST
            else Resident(self.memory, buffer, shape, dtype)
        )

    def check(self):
        for whole in self._wholes:
            content = np.asarray(whole)
            self._fences += [content[:FENCE], content[-FENCE:]]
            self.memory.free(whole.buffer)
        assert all((fence == POISON).all() for fence in self._fences), "a kernel wrote outside its buffer"


def targets_of(backend, threads=1, precision=None):
    memories = {HOST: Memory()} | {memory.name: memory for memory in backend.memories}
    target = backend.target.name if isinstance(backend, CpuBackend) else "baseline"
    return Targets((backend,), memories, {}, target, threads, precision)


def link(image, targets):
    variant = Variant(image, image.manifest, targets)
    variant.link(Weights(), POOLS, (), lambda message: None)
    return variant


def run_fenced(variant, inputs, control=None):
    """Return the outputs, or `None` if a guard fails."""
    fences = {name: Fences(memory) for name, memory in variant.targets.memories.items()}
    home = fences[variant.targets.backends[0].memories[0].name]
    given, control = [home.tensor(x.shape, x.dtype, x) for x in inputs], control or Control()
    control.destinations = lambda _, shape, dtype, memory: fences[memory].tensor(shape, dtype)
    context = Workspace(variant.targets.memories, fences).context_for(variant)
    results = context.run(Feed(variant.request, given), control)
    results = results and [np.array(result) for result in results]
    assert all(np.asarray(after).tobytes() == x.tobytes() for after, x in zip(given, inputs, strict=True))
    for allocator in fences.values():
        allocator.check()
    return results


def traced(function, inputs, dynamic_axes=()):
    """Return the trace of a function from values to a value or a list of them, and its examples."""

    def emit(values):
        results = function(*values.values())
        return Emitted({"results": results if isinstance(results, list) else [results]})

    axes = dynamic_axes if isinstance(dynamic_axes, list) else [dynamic_axes] * len(inputs)
    examples = {str(i): Example(x.dtype, x.shape, frozenset(axes[i])) for i, x in enumerate(inputs)}
    return trace(emit, examples, ["results"]), [*examples.values()]


@functools.cache
def _kernel_cache():

    return Cache.from_environment()


class Guarded:
    """Compiles `function` of values. With `dynamic_axes`, it serves other sizes too.

    Each temporary gets a buffer of its own, so that a fence surrounds it.
    """

    def __init__(
        self, backend, function, *inputs, dynamic_axes=(), threads=1, precision=None, optimized=False
    ):

        (self.reference, _), (subject, examples) = (traced(function, inputs, dynamic_axes) for _ in range(2))
        self.backend, self.targets = backend, targets_of(backend, threads, precision)
        home, writer, programs = backend.memories[0].name, ImageWriter(), []
        names = tuple(map(str, range(len(inputs))))
        residents = (tuple(enumerate([home] * len(inputs))), (("results", home),)) if home != HOST else ()
        request = Request(names, (True,) * len(inputs), ("results",), None, *residents)

        class Apart(program.Program):
            def is_late(self, storage):
                programs[:] = [self]
                return storage.root.space == "temporary"

        with (
            subject.assumptions.active(),
            mock.patch.dict(os.environ, NNJIT_COMPILE_PROCESSES="0"),
            mock.patch.object(compile, "Program", Apart),
            mock.patch.object(program, "SLACK", 1),
            mock.patch.object(arena, "share_buffers", lambda blocks: [*range(len(blocks))]),
            Library(_kernel_cache()) as library,
        ):
            if optimized:
                optimize(subject.graph)
            support = add_support(library, TARGETS[self.targets.target], "posix")
            manifest = compile.compile_graph(
                subject, examples, request, self.targets, library, support, writer, []
            )
        manifest["report"] = writer.add_document(manifest["report"])
        self.image, self.guards, (built,) = writer.finish(manifest), subject.assumptions.guards, programs
        self.manifest = self.image.manifest
        self.program = SimpleNamespace(
            steps=[
                step
                for step in built.instructions
                if getattr(step, "label", None) and isinstance(step, program.Step)
            ],
            temporaries=[storage for storage in built.lifetimes if storage is not built.records],
            weights=[self.image.blobs[number] for _, number, _ in manifest["weights"]],
            kernels=[kernel for _, step in manifest["host_steps"] for kernel in step.get("kernels", ())],
        )

    @functools.cached_property
    def variant(self):
        return link(self.image, self.targets)

    def serves(self, *inputs):
        sizes = self._sizes(inputs)
        return all(guard.holds(sizes) for guard in self.guards if guard.symbols <= sizes.keys())

    def run(self, *inputs, control=None):
        if hasattr(self.backend, "run_fenced"):
            results = self.backend.run_fenced(self.image, self.targets, inputs, control)
        else:
            results = run_fenced(self.variant, inputs, control)
        assert results is not None, "a guard has failed"
        return results

    def check(self, *inputs, tolerance=1e-5):
        """Floats may be off by `tolerance` of the largest result; all else must be exact."""
        results = self.run(*inputs)
        for result, wanted in zip(
            results, self.reference.graph.evaluate(inputs, self._sizes(inputs)), strict=True
        ):
            if is_float(wanted.dtype):
                result, wanted = result.astype(np.float64), wanted.astype(np.float64)
                largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * largest, strict=True)
            else:
                np.testing.assert_array_equal(result, wanted, strict=True)
        return results

    @staticmethod
    def _sizes(inputs):

        return {input_symbol(i, axis): n for i, x in enumerate(inputs) for axis, n in enumerate(x.shape)}
