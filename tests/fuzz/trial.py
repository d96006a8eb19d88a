"""Load and run one mutant, with its arenas and inputs against pages that may not be touched."""

import functools
import math
import traceback

import numpy as np

import nnjit
from tests.guarded import fenced

_LARGEST_RUN = 2**24
"""Bytes. A mutant that asks for more is only loaded, since it may honestly take long."""
_HOSTILE = {
    "f": [np.nan, np.inf, -np.inf, 0, 3e38],
    "i": [0, -1, 99, -99, 2**31 - 1, -(2**31)],
    "u": [0, 255],
}


class FencedAllocator:
    def allocate(self, nbytes, alignment):
        return fenced(-(-nbytes // alignment) * alignment)[1]

    def free(self, buffer):
        pass


@functools.cache
def _runtime():
    """One serves all trials, since its search for plug-ins takes as long as a trial."""
    return nnjit.Runtime(allocators={"host": FencedAllocator()})


def attempt(mutant, number, backends):
    """An outcome ("ran", "loaded", "refused" or "failed"), and for a failure its traceback."""
    rng = np.random.default_rng(number)
    try:
        with _runtime().load(mutant.data, backends, threads=1) as net:
            shapes = [[size or 1 for size in info.shape or ()] for info in (*net.inputs, *net.outputs)]
            if max(map(math.prod, shapes), default=0) * 8 > _LARGEST_RUN:
                return "loaded", ""
            given = [*mutant.original.inputs, *[None] * len(net.inputs)]
            net.run([_input(*pair, rng) for pair in zip(net.inputs, given, strict=False)], timeout=5)
    except nnjit.BackendError as error:
        # It is ours, but it may wrap a fault in a backend that a shape rule should have prevented.
        is_fault = error.__cause__ and not isinstance(error.__cause__, nnjit.Error | MemoryError | OSError)
        return ("failed", traceback.format_exc()) if is_fault else ("refused", "")
    except (nnjit.Error, TimeoutError):
        return "refused", ""
    except Exception:
        return "failed", traceback.format_exc()
    return "ran", ""


def _input(info, given, rng):
    """The original's input as far as it still fits, now and then with hostile items."""
    if info.kind != "tensor" or info.dtype.kind == "O":
        return given
    given = (
        given
        if isinstance(given, np.ndarray | np.generic) and given.dtype.kind != "O" and given.size
        else np.ones(1)
    )
    sizes = [*given.shape, *[2] * 32]
    shape = (
        given.shape
        if info.shape is None
        else [sizes[i] if n is None else n for i, n in enumerate(info.shape)]
    )
    with np.errstate(all="ignore"):
        content = np.resize(
            given if given.dtype == info.dtype else given.astype("d").astype(info.dtype), shape
        )
        if content.size and content.dtype.kind in _HOSTILE and rng.random() < 0.2:
            content.flat[rng.integers(content.size, size=2)] = rng.choice(
                _HOSTILE[content.dtype.kind], 2
            ).astype(content.dtype)
    array = fenced(content.nbytes)[1].view(content.dtype).reshape(shape)
    array[...] = content
    return array
