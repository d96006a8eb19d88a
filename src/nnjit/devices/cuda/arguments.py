"""The arguments of a sequence of calls, worked out for all of them at once from a run's records."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.devices.calls import FLOPS_PER_BATCH, Call
from nnjit.devices.cuda.driver import Context
from nnjit.devices.tensor_map import TensorMap
from nnjit.runtime.memory import address_of
from nnjit.types import Array

_GROUPS, _FLOPS, _SIZES = 4, 5, 6
"""Positions in a record. The words before them say which kernel it calls."""
_NO_BASE, _FAULT, _ONE = -3, -2, -1
"""The positions of three numbers that follow the bases' addresses."""
_MOST_MAPS = 4096
_ALIGNED_ADDRESS = 256

_Form: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...]]


class _Map(NamedTuple):
    """A tensor map's place among the pointers, and those of its address and sizes among the values."""

    position: int
    fields: Array
    form: _Form


class Arguments:
    """Serves all records that call the same kernels on the same buffers as those in `row`.

    Each *value* is a word of the records plus a base's address. A call's values are its number of groups,
    and then its arguments.
    """

    def __init__(
        self,
        context: Context,
        batches: list[list[Call]],
        row: Array,
        functions: Mapping[str, Any],
        fault: int,
    ) -> None:
        self._context, self.batches, self._length, self._fault = context, batches, len(row), fault
        calls = [call for batch in batches for call in batch]
        fixed, flops, words, bases, starts = (list[int]() for _ in range(5))
        at = 0
        for call in calls:
            places, checks = at + _SIZES + len(call.sizes), call.kernel.checks
            end = places + 2 * len(call.places)
            starts.append(len(words))
            flops.append(at + _FLOPS)
            fixed += [*range(at, at + _GROUPS), *range(places, end, 2)]
            words += [at + _GROUPS, *range(places + 1, end, 2), *range(at + _SIZES, places)]
            bases += [_NO_BASE, *(base for base, _ in call.places), *[_NO_BASE] * len(call.sizes)]
            words += [at + 2, at + 2] * checks  # the step
            bases += [_FAULT, _ONE] * checks
            at = end
        self._fixed, self._flops, self._words, self._bases = (
            np.array(x, np.intp) for x in (fixed, flops, words, bases)
        )
        self._signature = self._sign(row)
        self._faults, self._starts = np.flatnonzero(self._bases == _FAULT), starts
        self._owners = np.repeat(np.arange(len(calls)), np.diff([*starts, len(words)]))
        self._values = np.zeros(len(words), np.int64)
        self._encoded: dict[tuple[bytes, _Form], Any] = {}
        self._describe(calls, functions)

    def fits(self, row: Array) -> bool:
        return len(row) == self._length and self._sign(row) == self._signature

    def values(self, row: Array, addresses: Sequence[int]) -> Array:
        values: Array = row[self._words] + np.array([*addresses, 0, 0, 1], np.int64)[self._bases]
        values[self._faults] = self._fault
        return values

    def differing(self, values: Array, others: Array) -> list[int]:
        """Return the numbers of the calls for which they differ."""
        return [*dict.fromkeys(self._owners[values != others].tolist())]

    def parameters(self, values: Array, calls: Iterable[int]) -> list[Any]:
        """Return the kernel nodes' parameters. They hold only until this is called again."""
        self._values[:] = values
        if len(self._encoded) > _MOST_MAPS:
            self._encoded.clear()
        for number in calls:
            self._parameters[number].gridDimX = values.item(self._starts[number])
            for position, fields, form in self._maps[number]:
                key = values[fields].tobytes(), form
                if key not in self._encoded:
                    self._encoded[key] = _encode(self._context, values[fields].tolist(), *form)
                self._pointers[position] = self._encoded[key].getPtr()
        return [self._parameters[number] for number in calls]

    def _sign(self, row: Array) -> tuple[bytes, int]:
        """Much more work would need to be cut into other batches."""
        return row[self._fixed].tobytes(), int(row[self._flops].sum()) // FLOPS_PER_BATCH

    def _describe(self, calls: Sequence[Call], functions: Mapping[str, Any]) -> None:
        """Give each call its parameters, which point at its maps and then at its values."""
        self._pointers = np.zeros(len(self._values) + sum(len(x.kernel.maps) for x in calls), np.int64)
        self._parameters, self._maps = list[Any](), list[list[_Map]]()
        table, at, positions = address_of(self._pointers), 0, []
        for call, (start, end) in zip(
            calls, itertools.pairwise([*self._starts, len(self._values)]), strict=True
        ):
            parameters, kernel = self._context.api.CUDA_KERNEL_NODE_PARAMS(), call.kernel
            parameters.func, parameters.sharedMemBytes = functions[kernel.name], kernel.shared_bytes
            parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1
            parameters.blockDimX, parameters.kernelParams = kernel.threads, table + 8 * (at + 1)
            self._parameters.append(parameters)
            self._maps.append([])
            sizes, first = start + 1 + len(call.places), at + 1 + len(kernel.maps)
            for position, x in enumerate(itertools.starmap(TensorMap, kernel.maps), at + 1):
                fields = np.array([start + 1 + x.pointer, *(sizes + n for n in (*x.shape, *x.strides))])
                self._maps[-1].append(_Map(position, fields, (x.itemsize, tuple(x.box), tuple(x.sliding))))
            positions += [at, *range(first, at := first + end - start - 1)]
        self._pointers[positions] = address_of(self._values) + 8 * np.arange(len(self._values))


def _encode(
    context: Context, fields: Sequence[int], itemsize: int, box: Sequence[int], sliding: Sequence[int]
) -> Any:
    """Return the map of an address, a shape and strides. An empty tensor has none, but nothing reads it."""
    api, rank, (address, *sizes) = context.api, len(fields) // 2, fields
    types = api.CUtensorMapDataType
    tensor = (
        types.CU_TENSOR_MAP_DATA_TYPE_UINT16 if itemsize == 2 else types.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        rank,
        address if all(sizes[:rank]) else _ALIGNED_ADDRESS,
        [api.cuuint64_t(max(size, 1)) for size in sizes[:rank]],
        [*map(api.cuuint64_t, sizes[rank:])],
    )
    layout = (
        [*map(api.cuuint32_t, [1, *sliding[4:], 1] if sliding else [1] * rank)],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if sliding:
        return context.call(api.cuTensorMapEncodeIm2col, *tensor, sliding[:2], sliding[2:4], *box, *layout)
    return context.call(api.cuTensorMapEncodeTiled, *tensor, [*map(api.cuuint32_t, box)], *layout)
