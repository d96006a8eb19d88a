"""The functions that a library exports. Its header documents them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from nnjit.abi import MOST_THREADS, Status, Word
from nnjit.compiler.export import context as own
from nnjit.compiler.export.contents import PortWord, ProgramWord
from nnjit.compiler.export.context import CONTEXT_ALIGNMENT, Context, Field, Layout, Result, round_up
from nnjit.compiler.export.module import Generator, LibraryFunction, Module
from nnjit.compiler.export.processor import choose_target
from nnjit.compiler.llvm.index import Index, differs, equals, is_below, larger, less, smaller
from nnjit.compiler.llvm.memory import Pointer, Words
from nnjit.runtime import native
from nnjit.runtime.native import PluginWord


def add_functions(module: Module, name: str) -> None:
    for function, (generate, parameters) in FUNCTIONS.items():
        if module.contents.plugins or "plugin" not in function:
            module.define(f"{name}_{function}", generate, parameters)


def _is_supported(k: LibraryFunction) -> None:
    k.leave_if(less(-1, k.call_own(choose_target)), 1)


def _create(k: LibraryFunction) -> None:
    target, threads = k.call_own(choose_target), [k.int_parameter(0)]
    k.leave_if(less(smaller(target, threads[0]), 0), 0)
    with k.when(equals(threads[0], 0), threads):
        threads[0] = k.variable(larger(k.system.cores(k), 1))
    count = smaller(threads[0], MOST_THREADS)
    block = k.call_import("calloc", Layout(k.contents).nbytes(count), 1)
    k.leave_if(equals(block, 0), 0)
    context = Context(k, round_up(block, CONTEXT_ALIGNMENT))
    context.fields[Field.BLOCK] = block
    k.call_own(own.initialize, context.address, target, count)
    k.leave_if(True, context.address)


def _create_in(k: LibraryFunction) -> None:
    target, memory, size = k.call_own(choose_target), k.parameter(0), k.parameter(1)
    nbytes = Layout(k.contents).nbytes(1)
    for is_unfit in (less(target, 0), equals(memory, 0), less(size, nbytes)):
        k.leave_if(is_unfit, 0)
    context = Context(k, round_up(memory, CONTEXT_ALIGNMENT))
    with k.loop(0, (nbytes - CONTEXT_ALIGNMENT) // 8) as index:
        context.fields[index] = 0
    context.fields[Field.FREE] = context.address + nbytes - CONTEXT_ALIGNMENT
    context.fields[Field.LIMIT] = memory + size
    k.call_own(own.initialize, context.address, target, 1)
    k.leave_if(True, context.address)


def _destroy(k: LibraryFunction) -> None:
    with k.when(differs(k.parameter(0), 0)):
        k.call_own(own.release, k.parameter(0))


def _reset(k: LibraryFunction) -> None:
    with k.when(differs(k.parameter(0), 0)):
        k.call_own(own.reset_state, k.parameter(0))


def _memory_used(k: LibraryFunction) -> None:
    k.leave_if(equals(k.parameter(0), 0), 0)
    k.leave_if(True, Context(k).fields[Field.USED])


def _set_plugin(k: LibraryFunction) -> None:
    context, plugin, (major, minor) = Context(k), Words(k.parameter(1)), native.VERSION
    for address in (context.address, plugin.address):
        k.leave_if(equals(address, 0), Result.BAD_ARGUMENT)
    version = plugin[PluginWord.VERSION]
    k.leave_if(differs(k.from_int(version), major), Result.PLUGIN_VERSION)
    k.leave_if(less(minor, version // (1 << 32)), Result.PLUGIN_VERSION)
    for field in (PluginWord.NAME, PluginWord.RUN):
        k.leave_if(equals(plugin[field], 0), Result.BAD_PLUGIN)
    for number, name in enumerate(k.contents.plugins):
        text = k.data(k.contents.data.add(native.text_of(name))).address
        with k.when(differs(k.call_own(_are_equal, text, plugin[PluginWord.NAME]), 0)):
            own.forget_program(k, context)
            context.plugins[number] = plugin.address
            context.words[Word.IS_PREPARED] = context.fields[Field.HAS_RUN] = 0
            k.leave_if(True, Result.OK)
    k.leave_if(True, Result.BAD_PLUGIN)


def _are_equal(k: LibraryFunction) -> None:
    """`are_equal(a, b)`: return 1 if two C strings are equal."""
    at = [k.variable(0)]
    with k.repeat(at) as again:
        a, b = ((Pointer.to(k.parameter(i)) + at[0]).load(np.dtype(np.uint8), 1).lane(0) for i in (0, 1))
        k.leave_if(differs(a, b), 0)
        at[0] = k.variable(at[0] + 1)
        again.append(differs(a, 0))
    k.leave_if(True, 1)


def _plugin_error(k: LibraryFunction) -> None:
    k.leave_if(equals(k.parameter(0), 0), 0)
    k.leave_if(True, Context(k).words[Word.MESSAGE])


def _set_input_shape(k: LibraryFunction) -> None:
    contents, given = k.contents, Words(k.parameter(2))
    context, index = _indexed(k, contents.input_count, Result.BAD_ARGUMENT)
    rows = [[len(pattern), *contents.padded(pattern)] for pattern in contents.input_patterns]
    row = k.data(contents.data.add_words(rows) + index * (8 + 8 * contents.most_axes))
    with k.loop(0, row[0]) as axis:
        k.leave_if(equals(given.address, 0), Result.BAD_ARGUMENT)
        declared, size = row[1 + axis], given[axis]
        k.leave_if(differs(k.select(less(declared, 0), larger(size, 0), declared), size), Result.BAD_SHAPE)
    with k.loop(0, row[0]) as axis, k.when(differs(context.shape(index)[axis], given[axis])):
        context.shape(index)[axis] = given[axis]
        context.words[Word.IS_PREPARED] = context.fields[Field.HAS_RUN] = 0


def _output_shape(k: LibraryFunction) -> None:
    context, index = _indexed(k, k.contents.output_count, Result.BAD_ARGUMENT)
    _prepare(k, context)
    port, shape = context.port(k.contents.first_output + index), Words(k.parameter(2))
    with k.when(differs(port[PortWord.IS_LATE], 0)):
        k.leave_if(less(context.fields[Field.HAS_RUN], 1), Result.NOT_KNOWN_YET)
    with k.loop(0, port[PortWord.RANK]) as axis:
        k.leave_if(equals(shape.address, 0), Result.BAD_ARGUMENT)
        shape[axis] = context.words[port[PortWord.AXES + axis]]


def _output_data(k: LibraryFunction) -> None:
    context, index = _indexed(k, k.contents.output_count, 0)
    k.leave_if(less(context.fields[Field.HAS_RUN], 1), 0)
    port = context.port(k.contents.first_output + index)
    k.leave_if(True, context.words[port[PortWord.BASE]] + context.words[port[PortWord.OFFSET]])


def _run(k: LibraryFunction) -> None:
    context = Context(k)
    fields = context.fields
    k.leave_if(equals(context.address, 0), Result.BAD_ARGUMENT)
    fields[Field.HAS_RUN] = context.words[Word.MESSAGE] = 0
    for number in range(len(k.contents.plugins)):
        k.leave_if(equals(context.plugins[number], 0), Result.PLUGIN_NOT_SET)
    _prepare(k, context)
    is_first_try = [k.variable(1)]
    with k.repeat(is_first_try) as again:
        _bind_ports(k, context)
        status = _finish(k, context)
        with k.when(equals(status, Status.DONE)):
            fields[Field.SIDE], fields[Field.HAS_RUN] = 1 - fields[Field.SIDE], 1
            for shape, axis, length, _ in _growing(k, context):
                shape[axis], context.words[Word.IS_PREPARED] = length, 0
            k.leave_if(True, Result.OK)
        k.leave_if(equals(status, Status.BAD_INDEX), Result.BAD_INDEX)
        k.leave_if(equals(status, Status.BAD_SIZE), Result.TOO_LARGE)
        k.leave_if(equals(status, Status.PLUGIN_FAILED), Result.PLUGIN_FAILED)
        # A guard on data has failed, which another program may not have.
        following = fields[Field.PROGRAM] + 8 * ProgramWord.SIZE
        row = k.select(differs(is_first_try[0], 0), fields[Field.FIRST], following)
        _leave_on_error(k, k.call_own(own.select_program, context.address, row))
        is_first_try[0] = k.variable(0)
        again.append(differs(fields[Field.PROGRAM], 0))


def _bind_ports(k: LibraryFunction, context: Context) -> None:
    contents, words = k.contents, context.words
    sides = [(1, 0, contents.input_count), (2, contents.first_output, contents.output_count)]
    for parameter, first, count in sides:
        addresses = Words(k.parameter(parameter))
        with k.loop(0, count) as index:
            port = context.port(first + index)
            with k.when(equals(port[PortWord.IS_LATE], 0)), k.when(less(0, words[port[PortWord.NBYTES]])):
                k.leave_if(equals(addresses.address, 0), Result.BAD_ARGUMENT)
                k.leave_if(equals(addresses[index], 0), Result.BAD_ARGUMENT)
                words[port[PortWord.BASE]] = addresses[index]
    side = context.fields[Field.SIDE]
    for number, (offset, distance) in enumerate(context.layout.states):
        for (_, first, count), place in zip(sides, (side, 1 - side), strict=True):
            words[context.port(first + count + number)[PortWord.BASE]] = (
                context.address + offset + place * distance
            )
    for _, _, length, capacity in _growing(k, context):
        k.leave_if(less(capacity, length), Result.STATE_FULL)


def _growing(k: LibraryFunction, context: Context) -> Iterator[tuple[Words, int, Index, int]]:
    """Yield each state that grows: its shape, the axis, its length after this run, and its capacity."""
    contents = k.contents
    for number, state in enumerate(contents.states):
        if (axis := state.axis) is not None:
            port = context.port(contents.first_output + contents.output_count + number)
            length = context.words[port[PortWord.AXES + axis]]
            yield context.shape(contents.input_count + number), axis, length, state.largest[axis]


def _finish(k: LibraryFunction, context: Context) -> Index:
    """Run the program, serve it until it ends, and return its last status."""
    state: list[Any] = [k.variable(0), k.variable(0)]  # whether it is resumed, and the status
    with k.repeat(state) as again:
        status = context.call_program(ProgramWord.RUN, context.words.address, state[0])
        with k.when(equals(status, Status.MEMORY)):
            _leave_on_error(k, k.call_own(own.grow_buffer, context.address))
        with k.when(equals(status, Status.THREADS)):
            k.call_own(own.start_workers, context.address)
        state[:] = k.variable(1), status
        again.append(differs(is_below(status - 1, Status.THREADS), 0))
    return k.variable(state[1])


def _prepare(k: LibraryFunction, context: Context) -> None:
    with k.when(less(context.words[Word.IS_PREPARED], 1)):
        _leave_on_error(k, k.call_own(own.select_program, context.address, context.fields[Field.FIRST]))


def _indexed(k: LibraryFunction, count: int, failure: int) -> tuple[Context, Index]:
    """Return the first two parameters, a context and an index below `count`, after checking them."""
    k.leave_if(equals(k.parameter(0), 0), failure)
    k.leave_if(equals(is_below(index := k.int_parameter(1), count), 0), failure)
    return Context(k), index


def _leave_on_error(k: LibraryFunction, result: Index) -> None:
    k.leave_if(differs(result, Result.OK), result)


FUNCTIONS: dict[str, tuple[Generator, int]] = {
    "is_supported": (_is_supported, 0),
    "create": (_create, 1),
    "create_in": (_create_in, 2),
    "destroy": (_destroy, 1),
    "run": (_run, 3),
    "reset": (_reset, 1),
    "set_input_shape": (_set_input_shape, 3),
    "output_shape": (_output_shape, 3),
    "output_data": (_output_data, 2),
    "memory_used": (_memory_used, 1),
    "set_plugin": (_set_plugin, 2),
    "plugin_error": (_plugin_error, 1),
}
"""By what follows the library's name, each function's generator and its number of parameters."""
