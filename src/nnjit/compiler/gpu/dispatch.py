"""The native function that hands recorded calls to the CUDA driver. Python would take 20 µs for each."""

from __future__ import annotations

from collections.abc import Sequence

from nnjit.compiler.gpu.kernel import Source
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Size, differs, equals, larger
from nnjit.compiler.llvm.memory import Pointer, Words
from nnjit.devices.calls import Record
from nnjit.devices.dispatch_table import Action, KernelWord, MapWord, TableWord

_HALF = 1 << 32
_MAP_BYTES, _MOST_RANK = 128, 5
_ALIGNED_ADDRESS = 256
_LAYOUT = 0, 3, 2, 0
"""The driver's numbers for no interleaving, a swizzle of 128 bytes, as many in L2, and zeros outside."""


def emit_dispatch(k: IRBuilder, sources: Sequence[Source]) -> None:
    """`dispatch(table, action, target, records, calls, count)`: return 0, or the driver's first other status.

    `calls` holds two words for each: where its record starts, and its node.
    """
    table, action, target = Words(k.parameter(0)), k.parameter(1), k.parameter(2)
    # Generous, so that most partitions share the code.
    most_maps = max(4, *(len(x.maps) for x in sources))
    most_values = max(128, *(x.arguments + 2 for x in sources))
    maps, values = k.stack(_MAP_BYTES * most_maps), Words(k.stack(8 * most_values).address)
    pointers, form = Words(k.stack(8 * (most_maps + most_values)).address), Words(k.stack(72).address)
    # A kernel's maps come before its values, so it takes the last of them.
    for slot in range(most_maps):
        pointers[slot] = (maps + slot * _MAP_BYTES).address
    with k.loop(0, most_values) as number:
        pointers[most_maps + number] = values.at(number).address

    with k.loop(0, k.parameter(5)) as number:
        call = Words(k.parameter(4) + 16 * number)
        record = Words(k.parameter(3) + 8 * call[0])
        kernel = Words(table[TableWord.KERNELS + record[Record.KERNEL]])
        _gather(k, table, record, values)
        first = most_maps - kernel[KernelWord.MAP_COUNT]
        with k.loop(first, most_maps) as place:
            own = Words(kernel.at(KernelWord.MAPS + (place - first) * MapWord.SIZE).address)
            _encode(k, table, own, record, values, maps + place * _MAP_BYTES)

        # Two 32-bit fields share a word: the grid's three sides, a group's three, and the shared bytes.
        shape = [record[Record.GROUPS] + _HALF, 1 + kernel[KernelWord.THREADS] * _HALF, 1 + _HALF]
        shape.append(kernel[KernelWord.SHARED_BYTES])
        function, arguments = kernel[KernelWord.FUNCTION], pointers.at(first).address
        with k.when(equals(action, Action.LAUNCH)):  # CUlaunchConfig
            _fill(form, [*shape, target, table[TableWord.ATTRIBUTES], table[TableWord.ATTRIBUTE_COUNT]])
            _call(k, table, Action.LAUNCH, form.address, function, arguments, 0)
        _fill(form, [function, *shape, arguments, 0, 0, 0])  # CUDA_KERNEL_NODE_PARAMS
        with k.when(equals(action, Action.ADD)):
            _call(k, table, Action.ADD, call.at(1).address, target, 0, 0, form.address)
        with k.when(equals(action, Action.UPDATE)):
            _call(k, table, Action.UPDATE, target, call[1], form.address)


def _gather(k: IRBuilder, table: Words, record: Words, values: Words) -> None:
    """Write a call's addresses and sizes, and then what a kernel takes if it checks indices."""
    places, addresses, bases = record[Record.PLACES], record[Record.ADDRESSES], Words(table[TableWord.BASES])
    with k.loop(0, addresses) as number:
        values[number] = bases[record[places + 2 * number]] + record[places + 2 * number + 1]
    with k.loop(Record.SIZES, places) as word:
        values[addresses + word - Record.SIZES] = record[word]
    end = addresses + places - Record.SIZES
    values[end], values[end + 1] = table[TableWord.FAULT], record[Record.STEP] + 1


def _encode(k: IRBuilder, table: Words, form: Words, record: Words, values: Words, target: Pointer) -> None:
    """Make a tensor map. An empty tensor has none, but nothing reads it."""
    rank, sizes = form[MapWord.RANK], Words(record.at(Record.SIZES).address)
    shape, strides = (Words(k.stack(8 * _MOST_RANK).address) for _ in range(2))
    with k.loop(0, rank, 1, address := [values[form[MapWord.POINTER]]]) as axis:
        size = sizes[form[MapWord.SHAPE + axis]]
        shape[axis] = larger(size, 1)
        address[0] = k.variable(k.select(differs(size, 0), address[0], _ALIGNED_ADDRESS))
    with k.loop(0, rank - 1) as axis:
        strides[axis] = sizes[form[MapWord.STRIDES + axis]]
    tensor = target.address, form[MapWord.TYPE], rank, address[0], shape.address, strides.address
    layout = form.at(MapWord.STEPS).address, *_LAYOUT
    with k.when(equals(form[MapWord.IS_SLIDING], 0)):
        _call(k, table, TableWord.ENCODE_TILED, *tensor, form.at(MapWord.BOX).address, *layout)
    with k.when(differs(form[MapWord.IS_SLIDING], 0)):
        corners, box = [form.at(MapWord.CORNERS + i).address for i in range(2)], form[MapWord.BOX]
        _call(k, table, TableWord.ENCODE_WINDOWS, *tensor, *corners, box % _HALF, box // _HALF, *layout)


def _fill(form: Words, fields: Sequence[Size]) -> None:
    for number, field in enumerate(fields):
        form[number] = field


def _call(k: IRBuilder, table: Words, function: int, *arguments: Size) -> None:
    status = k.from_int(k.call_system(table[function], *arguments))
    table[TableWord.FAILED] = function
    k.leave_if(differs(status, 0), status)
