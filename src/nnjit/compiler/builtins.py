"""The kernels that serve every backend: they reserve memory, copy bytes, record launches, fork and wait.

Like all kernels they take (arguments, words, task, scratch). Address `i` is the sum of the words with the
numbers `arguments[2i]` and `arguments[2i + 1]`, and size `j` is the word with the number `arguments[-1 - j]`.
"""

from __future__ import annotations

import numpy as np

from nnjit.abi import Slot, Status, Word
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Index, Size, differs, equals, less
from nnjit.compiler.llvm.memory import Pointer, Words


def reserve(k: IRBuilder) -> None:
    """Ask for memory unless the buffer at address 0 holds size 0. Size 1 is the bytes that it must keep."""
    arguments, words = Words(k.parameter(0)), Words(k.parameter(1))
    _require(k, words, arguments[0], words[arguments[-1]], words[arguments[-2]])


def copy(k: IRBuilder) -> None:
    """Copy size 0 bytes from address 0 to address 1."""
    arguments, words = Words(k.parameter(0)), Words(k.parameter(1))
    source, target = (words[arguments[i]] + words[arguments[i + 1]] for i in (0, 2))
    copy_bytes(k, source, target, words[arguments[-1]])


def record(k: IRBuilder) -> None:
    """Append a GPU launch to the buffer at address 0.

    Sizes 0 and 1 count the sizes and the other addresses. The record is all the sizes, and then each
    address as the number of its base word and its offset.
    """
    arguments, words = Words(k.parameter(0)), Words(k.parameter(1))
    sizes, addresses, start = words[arguments[-1]], words[arguments[-2]], words[Word.RECORDED]
    end = start + sizes + 2 * addresses
    _require(k, words, arguments[0], 8 * end, 8 * start)
    row = Words(words[arguments[0]] + 8 * start)
    with k.loop(0, sizes) as index:
        row[index] = words[arguments[-1 - index]]
    with k.loop(0, 2 * addresses, 2) as index:
        row[sizes + index], row[sizes + index + 1] = arguments[index + 2], words[arguments[index + 3]]
    words[Word.RECORDED] = end


def fork(k: IRBuilder) -> None:
    """Make up to size 0 trips of the task's strand, unless the run times its steps.

    Each task has two more sizes: where its strand lies in the code, and a flag that it sets if trips remain.
    """
    arguments, words, task = Words(k.parameter(0)), Words(k.parameter(1)), k.parameter(2)
    entry, is_paused = arguments[-2 - 2 * task], arguments[-3 - 2 * task]
    words[is_paused] = 0
    with k.when(equals(words[Word.TIMINGS], 0)):
        status = k.call(words[Word.CODE] + words[entry], words.address, words[arguments[-1]], k.parameter(3))
        words[is_paused] = k.select(equals(status, Status.PAUSED), 1, 0)


def join(k: IRBuilder) -> None:
    """Return to the caller while size 0 says that it has left a step to another thread."""
    arguments, words = Words(k.parameter(0)), Words(k.parameter(1))
    k.leave_if(differs(words[arguments[-1]], 0), Status.HOST)


def copy_bytes(k: IRBuilder, source: Size, target: Size, nbytes: Size) -> None:
    assert isinstance(source, Index) and isinstance(target, Index)
    for at, width in k.pieces(nbytes, [64, 4, 1]):
        (Pointer.to(target) + at).store((Pointer.to(source) + at).load(np.dtype(np.uint8), width))


def _require(k: IRBuilder, words: Words, slot: Size, nbytes: Size, kept: Size) -> None:
    with k.when(less(words[slot + Slot.CAPACITY], nbytes)):
        words[Word.DETAILS], words[Word.DETAILS + 1], words[Word.DETAILS + 2] = slot, nbytes, kept
        k.leave_if(True, Status.MEMORY)
