"""Runs a graph on a compiling backend with every buffer fenced, and judges it by the reference."""

import ctypes
import mmap
from contextlib import contextmanager

import numpy as np

from nnjit.compiler.formats.model import Emitted
from nnjit.compiler.formats.tracing import Example, input_symbol, trace
from nnjit.compiler.graph import dims, is_float
from nnjit.compiler.optimize import optimize
from nnjit.plan.compiler import Options
from nnjit.plan.memory import HOST, Memory

FENCE, POISON = 256, 0xFF  # The bytes 0xFF are NaN in every float type.


def fenced(nbytes):
    """Poisoned bytes after a fence. A page that may not be touched follows at once."""
    size = -(-(nbytes + FENCE) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    whole[:size] = POISON
    return whole[size - nbytes - FENCE : size - nbytes], whole[size - nbytes : size]


@contextmanager
def placed(memory, arrays):
    """The addresses of arrays of bytes. A device gets copies between fences, which come back at the end."""
    if memory.name == HOST:
        yield [array.ctypes.data for array in arrays]
        return
    wholes = [np.pad(array, FENCE, constant_values=POISON) for array in arrays]
    buffers = [memory.allocate(whole.nbytes, FENCE) for whole in wholes]
    tensors = [memory.tensor(buffer, 0, x.shape, x.dtype) for buffer, x in zip(buffers, wholes, strict=True)]
    for whole, tensor in zip(wholes, tensors, strict=True):
        memory.upload(whole, tensor)
    yield [memory._address(tensor) + FENCE for tensor in tensors]
    for array, whole, tensor, buffer in zip(arrays, wholes, tensors, buffers, strict=True):
        memory.download(tensor, whole)
        memory.free(buffer)
        assert (np.r_[whole[:FENCE], whole[-FENCE:]] == POISON).all(), "a kernel wrote outside its buffer"
        array[:] = whole[FENCE:-FENCE]


def run_fenced(executable, program, memory, sizes, inputs, types, control=None):
    """The outputs, whose (dtype, shape) are in `types`."""
    lengths = [dims.evaluate(temporary.nbytes, sizes) for temporary in program.temporaries]
    *offsets, total = np.cumsum([0, *(-(-n // 64) * 64 + FENCE for n in lengths)]).tolist()
    schedule = executable.schedule(sizes, offsets)
    needs = [x.nbytes for x in inputs] + [int(np.prod(shape)) * dtype.itemsize for dtype, shape in types]
    fences, (arena, scratch, *tensors) = zip(*map(fenced, [total, schedule.scratch, *needs]), strict=True)
    for tensor, x in zip(tensors, inputs, strict=False):
        tensor[:] = np.frombuffer(x.tobytes(), np.uint8)

    with placed(memory, [arena, scratch, *tensors]) as addresses:
        schedule.launcher(*addresses[:2])(addresses[2:], control)

    gaps = [arena[offset + n : offset + n + FENCE] for offset, n in zip(offsets, lengths, strict=True)]
    assert all((fence == POISON).all() for fence in (*fences, *gaps)), "a kernel wrote outside its buffer"
    assert all(t.tobytes() == x.tobytes() for t, x in zip(tensors, inputs, strict=False))
    results = zip(tensors[len(inputs) :], types, strict=True)
    return [tensor.view(dtype).reshape(shape).copy() for tensor, (dtype, shape) in results]


class Guarded:
    """`function` maps values to a value or a list of them. With `open_axes`, it serves other sizes too."""

    def __init__(self, compiler, function, *inputs, open_axes=(), threads=1, precision=None, optimized=False):
        def emit(values):
            results = function(*values.values())
            return Emitted({"results": results if isinstance(results, list) else [results]})

        axes = open_axes if isinstance(open_axes, list) else [open_axes] * len(inputs)
        examples = {str(i): Example(x.dtype, x.shape, frozenset(axes[i])) for i, x in enumerate(inputs)}
        self.reference, traced = (trace(emit, examples, ["results"]) for _ in range(2))
        with traced.assumptions.active():
            if optimized:
                optimize(traced.graph)
            refusals = [
                reason for node in traced.graph.nodes if (reason := compiler.unsupported_reason(node))
            ]
            assert not refusals
            self.program = compiler.compile(traced.graph, Options(threads, precision))
        self.memory = getattr(compiler, "memories", [Memory()])[0]
        self._run = getattr(compiler, "run_fenced", run_fenced)
        self.guards = traced.assumptions.guards
        self.executable = compiler.link(self.program, Options(threads, precision))

    def serves(self, *inputs):
        return all(guard.holds(self._sizes(inputs)) for guard in self.guards)

    def run(self, *inputs, control=None):
        assert self.serves(*inputs)
        sizes = self._sizes(inputs)
        types = [(value.dtype, value.type.resolve(sizes)) for value in self.reference.graph.outputs]
        return self._run(self.executable, self.program, self.memory, sizes, inputs, types, control)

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
