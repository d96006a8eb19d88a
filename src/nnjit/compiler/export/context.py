"""A library's context: the words, buffers, state and threads of one run at a time, in one block of memory.

It does for a C program what `runtime.context` and `runtime.threads` do for Python.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from nnjit import limits
from nnjit.abi import PoolWord, Slot, Status, Word
from nnjit.compiler.builtins import copy_bytes
from nnjit.compiler.export.contents import Contents, PortWord, ProgramWord
from nnjit.compiler.export.module import LibraryFunction
from nnjit.compiler.export.systems import SEMAPHORE_WORDS
from nnjit.compiler.llvm.index import Index, Size, differs, equals, larger, less, smaller
from nnjit.compiler.llvm.memory import Words
from nnjit.runtime.memory import ALIGNMENT
from nnjit.runtime.native import PluginWord

CONTEXT_ALIGNMENT = 128
"""Cores fetch cache lines in pairs."""


class Result:
    """What the library's functions return."""

    OK = 0
    BAD_ARGUMENT = 1
    OUT_OF_MEMORY = 2
    BAD_SHAPE = 3
    SHAPE_NOT_SET = 4
    BAD_INDEX = 5
    TOO_LARGE = 6
    NOT_KNOWN_YET = 7
    STATE_FULL = 8
    PLUGIN_VERSION = 9
    BAD_PLUGIN = 10
    PLUGIN_NOT_SET = 11
    PLUGIN_FAILED = 12


class Field:
    """The words at the start of a context."""

    FIRST, END, PROGRAM = range(3)
    """The addresses of the rows of this processor's programs, and of the one that the words belong to."""
    THREADS = 3
    BLOCK = 4
    """What to free in the end; 0 in the caller's memory."""
    FREE, LIMIT = 5, 6
    """What is left of the caller's memory."""
    USED = 7
    HAS_RUN = 8
    """Whether the last run with the current shapes succeeded."""
    SIDE = 9
    """0 or 1: which of its two places holds a state that is not changed in place."""
    SHAPES = 10
    """A row for each input, and then for each state."""


class _Buffer:
    ADDRESS, CAPACITY, BLOCK, SIZE = range(4)


class _Worker:
    POOL, INDEX, WORK, THREAD, SEMAPHORE = range(5)
    SIZE = SEMAPHORE + SEMAPHORE_WORDS


class Layout:
    """The offsets of a context's parts, in bytes. The pool comes last, since it grows with the threads."""

    def __init__(self, contents: Contents) -> None:
        self.plugins = 8 * (Field.SHAPES + contents.first_output * contents.most_axes)
        self.buffers = self.plugins + 8 * len(contents.plugins)
        self.words = round_up(self.buffers + 8 * _Buffer.SIZE * contents.most_slots, CONTEXT_ALIGNMENT)
        end = round_up(self.words + 8 * contents.most_words, CONTEXT_ALIGNMENT)
        self.states: list[tuple[int, int]] = []
        """Each state's first place, and the distance to its second."""
        for state, port in zip(contents.states, contents.ports[contents.input_count :], strict=False):
            nbytes = round_up(math.prod(state.largest) * port.dtype.itemsize, ALIGNMENT)
            self.states.append((end, 0 if state.is_shared else nbytes))
            end += nbytes + self.states[-1][1]
        self.pool: int = round_up(end, CONTEXT_ALIGNMENT)

    def workers(self, threads: Size) -> Size:
        return self.pool + 8 * (PoolWord.QUEUES + (threads - 1) * PoolWord.QUEUE_SIZE)

    def nbytes(self, threads: Size) -> Size:
        """Return the size of a context, with the room to align it."""
        return self.workers(threads) + (threads - 1) * (8 * _Worker.SIZE) + CONTEXT_ALIGNMENT


def round_up(size: Size, multiple: int) -> Any:
    return (size + (multiple - 1)) // multiple * multiple


class Context:
    """The context that is the first parameter of a function, unless its address is given."""

    def __init__(self, k: LibraryFunction, address: Size | None = None) -> None:
        self.k, self.layout = k, Layout(k.contents)
        self.address = k.parameter(0) if address is None else k.variable(address)
        self.fields, self.words = Words(self.address), Words(self.address + self.layout.words)
        self.pool, self.plugins = (Words(self.address + x) for x in (self.layout.pool, self.layout.plugins))

    @property
    def program(self) -> Words:
        return Words(self.fields[Field.PROGRAM])

    def port(self, index: Size) -> Words:
        stride = 8 * (PortWord.AXES + self.k.contents.most_axes)
        return self.k.data(self.program[ProgramWord.PORTS] + index * stride)

    def shape(self, index: Size) -> Words:
        return Words(self.address + 8 * (Field.SHAPES + index * self.k.contents.most_axes))

    def buffer(self, number: Size) -> Words:
        return Words(self.address + self.layout.buffers + number * (8 * _Buffer.SIZE))

    def worker(self, index: Size) -> Words:
        return Words(
            self.address + self.layout.workers(self.fields[Field.THREADS]) + index * (8 * _Worker.SIZE)
        )

    def queue(self, index: Size) -> Words:
        return Words(self.pool.address + 8 * (PoolWord.QUEUES + index * PoolWord.QUEUE_SIZE))

    def call_program(self, entry: int, *arguments: Size) -> Index:
        return self.k.call_system(self.k.code(self.program[entry]), *arguments)


def initialize(k: LibraryFunction) -> None:
    """`initialize(context, target, threads)`: make zeroed memory a context."""
    context, contents = Context(k), k.contents
    fields, threads = context.fields, k.parameter(2)
    targets = [[x.rows, x.rows + 8 * ProgramWord.SIZE * x.programs] for x in contents.choices]
    rows = k.data(contents.data.add_words(targets) + 16 * k.parameter(1))
    fields[Field.FIRST], fields[Field.END] = (k.data(rows[i]).address for i in (0, 1))
    fields[Field.THREADS], fields[Field.USED] = threads, context.layout.nbytes(threads)
    shapes = [size for shape in contents.default_shapes() for size in contents.padded(shape)]
    copy_bytes(k, k.data(contents.data.add_words(shapes)).address, context.shape(0).address, 8 * len(shapes))
    context.pool[PoolWord.CLOCK], context.pool[PoolWord.YIELD] = (
        k.address_of(now, 1),
        k.imported(k.system.give_way),
    )
    context.pool[PoolWord.ACQUIRE], context.pool[PoolWord.RELEASE] = (
        k.address_of(sleep, 2),
        k.address_of(wake, 1),
    )
    k.call_own(reset_state, context.address)


def reset_state(k: LibraryFunction) -> None:
    """`reset_state(context)`: give the states their first shapes and contents."""
    context, contents = Context(k), k.contents
    context.fields[Field.SIDE] = 0
    for number, (state, (offset, _)) in enumerate(zip(contents.states, context.layout.states, strict=True)):
        index, target = contents.input_count + number, context.address + offset
        for axis, size in enumerate(state.shape):
            context.shape(index)[axis] = size
        if state.content is not None:
            k.call_own(copy, k.data(contents.data.add(state.content)).address, target, state.content.nbytes)
        elif nbytes := math.prod(state.shape) * contents.ports[index].dtype.itemsize:
            with k.loop(0, round_up(nbytes, 8) // 8) as word:
                Words(target)[word] = 0
    if any(state.axis is not None for state in contents.states):
        context.words[Word.IS_PREPARED] = 0


def copy(k: LibraryFunction) -> None:
    """`copy(source, target, nbytes)`."""
    copy_bytes(k, *map(k.parameter, range(3)))


def select_program(k: LibraryFunction) -> None:
    """`select_program(context, row)`: prepare the first program from `row` on that serves the shapes."""
    context = Context(k)
    words, failure = context.words, [k.variable(Result.BAD_SHAPE)]
    with k.loop(0, k.contents.input_count * k.contents.most_axes) as index:
        k.leave_if(less(context.shape(0)[index], 0), Result.SHAPE_NOT_SET)
    with k.loop(k.parameter(1), context.fields[Field.END], 8 * ProgramWord.SIZE, failure) as row:
        with k.when(differs(row, context.fields[Field.PROGRAM])):
            _load_program(k, context, row)
        with k.loop(0, k.contents.first_output) as index:
            port = context.port(index)
            with k.loop(0, port[PortWord.RANK]) as axis:
                words[port[PortWord.AXES + axis]] = context.shape(index)[axis]
        words[Word.IS_PREPARED] = 0
        status = context.call_program(ProgramWord.PREPARE, words.address, 0)
        k.leave_if(equals(status, 0), Result.OK)
        failure[0] = k.variable(k.select(equals(status, Status.BAD_SIZE), Result.TOO_LARGE, failure[0]))
    words[Word.IS_PREPARED] = 0
    k.leave_if(True, failure[0])


def _load_program(k: LibraryFunction, context: Context, row: Size) -> None:
    program, words = Words(row), context.words
    forget_program(k, context)
    context.fields[Field.PROGRAM] = row
    k.call_own(
        copy, k.data(program[ProgramWord.WORDS]).address, words.address, 8 * program[ProgramWord.WORD_COUNT]
    )
    words[Word.CODE], words[Word.POOL] = k.code(program[ProgramWord.CODE]), context.pool.address
    words[Word.THREADS] = context.fields[Field.THREADS]
    with k.loop(0, program[ProgramWord.WEIGHT_COUNT]) as index:
        base = k.data(program[ProgramWord.WEIGHTS])[index]
        words[base] = k.data(words[base]).address
    with k.loop(0, program[ProgramWord.SLOT_COUNT]) as number:
        slot = Words(words.at(k.data(program[ProgramWord.SLOTS])[number]).address)
        slot[Slot.NUMBER] = number
        _bind(slot, context.buffer(number))
    for plugin, address, _ in _plugin_calls(k, context):
        words[address] = context.plugins[plugin]


def forget_program(k: LibraryFunction, context: Context) -> None:
    """Release the states that plug-ins keep in the words, which then belong to no program."""
    for _, address, word in _plugin_calls(k, context):
        with k.when(differs(state := context.words[word], 0)):
            release = Words(context.words[address])[PluginWord.RELEASE]
            with k.when(differs(release, 0)):
                k.call_system(release, state)
    context.fields[Field.PROGRAM] = 0


def _plugin_calls(k: LibraryFunction, context: Context) -> Iterator[tuple[Index, Index, Index]]:
    """Emit a loop over the rows of `ProgramWord.CALLS`, if there are plug-ins and a loaded program."""
    if k.contents.plugins:
        with (
            k.when(differs(context.fields[Field.PROGRAM], 0)),
            k.loop(0, context.program[ProgramWord.CALL_COUNT]) as index,
        ):
            call = k.data(context.program[ProgramWord.CALLS] + index * 24)
            yield call[0], call[1], call[2]


def _bind(slot: Words, buffer: Words) -> None:
    slot[Slot.ADDRESS], slot[Slot.CAPACITY] = buffer[_Buffer.ADDRESS], buffer[_Buffer.CAPACITY]


def grow_buffer(k: LibraryFunction) -> None:
    """`grow_buffer(context)`: serve `Status.MEMORY`. A failure leaves the buffer as it was."""
    context = Context(k)
    fields, words = context.fields, context.words
    slot, needed = Words(words.at(words[Word.DETAILS]).address), round_up(words[Word.DETAILS + 1], ALIGNMENT)
    buffer = context.buffer(slot[Slot.NUMBER])
    old, capacity = buffer[_Buffer.ADDRESS], buffer[_Buffer.CAPACITY]
    kept = smaller(words[Word.DETAILS + 2], capacity)
    is_arena = less(slot[Slot.NUMBER], 1)
    k.leave_if(less(limits.TENSOR_BYTES.most, k.select(is_arena, 0, needed)), Result.TOO_LARGE)
    # What is appended to doubles, so that each byte is copied about once.
    found = [k.variable(0), k.variable(k.select(less(0, kept), 2 * needed, needed))]
    with k.when(differs(fields[Field.BLOCK], 0), found):
        block = k.call_import("malloc", found[1] + ALIGNMENT)
        k.leave_if(equals(block, 0), Result.OUT_OF_MEMORY)
        found[0] = k.variable(round_up(block, ALIGNMENT))
        k.call_own(copy, old, found[0], kept)
        k.call_import("free", buffer[_Buffer.BLOCK])
        buffer[_Buffer.BLOCK], fields[Field.USED] = block, fields[Field.USED] + found[1] - capacity
    with k.when(equals(fields[Field.BLOCK], 0), found):
        free = fields[Field.FREE]
        is_last = equals(old + capacity, free)  # Then it grows where it is.
        found[:] = k.variable(k.select(is_last, old, free)), k.variable(k.select(is_last, needed, found[1]))
        k.leave_if(less(fields[Field.LIMIT] - found[0], found[1]), Result.OUT_OF_MEMORY)
        k.call_own(copy, old, found[0], k.select(is_last, 0, kept))
        fields[Field.FREE] = found[0] + found[1]
        fields[Field.USED] = fields[Field.USED] + found[0] + found[1] - free
    buffer[_Buffer.ADDRESS], buffer[_Buffer.CAPACITY] = found
    _bind(slot, buffer)


def start_workers(k: LibraryFunction) -> None:
    """`start_workers(context)`: serve `Status.THREADS`. Runs finish without those that the system refuses."""
    context = Context(k)
    pool, wanted = context.pool, context.words[Word.DETAILS]
    pool[PoolWord.REQUESTED] = larger(pool[PoolWord.REQUESTED], wanted)
    with k.loop(pool[PoolWord.WORKERS], smaller(wanted, context.fields[Field.THREADS] - 1)) as index:
        worker = context.worker(index)
        worker[_Worker.POOL], worker[_Worker.INDEX] = pool.address, index
        worker[_Worker.WORK] = k.code(context.program[ProgramWord.WORK])
        semaphore = k.variable(k.system.create_semaphore(k, worker.at(_Worker.SEMAPHORE).address))
        k.leave_if(equals(semaphore, 0), 0)
        context.queue(index)[0] = semaphore
        worker[_Worker.THREAD] = thread = k.system.start_thread(k, k.address_of(work, 1), worker.address)
        with k.when(equals(thread, 0)):
            k.system.destroy_semaphore(k, semaphore)
            k.leave_if(True, 0)
        pool[PoolWord.WORKERS] = index + 1


def release(k: LibraryFunction) -> None:
    """`release(context)`: end the workers, and free all that the library has allocated."""
    context = Context(k)
    with k.loop(0, context.pool[PoolWord.WORKERS]) as index:
        context.call_program(ProgramWord.STOP, context.pool.address, index)
        k.system.join_thread(k, context.worker(index)[_Worker.THREAD])
        k.system.destroy_semaphore(k, context.queue(index)[0])
    forget_program(k, context)
    with k.when(differs(context.fields[Field.BLOCK], 0)):
        with k.loop(0, k.contents.most_slots) as number:
            k.call_import("free", context.buffer(number)[_Buffer.BLOCK])
        k.call_import("free", context.fields[Field.BLOCK])


def work(k: LibraryFunction) -> None:
    worker = Words(k.parameter(0))
    k.call_system(worker[_Worker.WORK], worker[_Worker.POOL], worker[_Worker.INDEX])


def now(k: LibraryFunction) -> None:
    k.leave_if(True, k.system.nanoseconds(k))


def sleep(k: LibraryFunction) -> None:
    k.system.wait(k, k.parameter(0))


def wake(k: LibraryFunction) -> None:
    k.system.post(k, k.parameter(0))
