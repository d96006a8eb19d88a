"""Hands recorded calls to the driver, through the image's native `dispatch`."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnjit.abi import Word
from nnjit.devices.calls import GpuPartition, KernelInfo
from nnjit.devices.cuda.driver import Context
from nnjit.devices.dispatch_table import KernelWord, MapWord, TableWord
from nnjit.devices.tensor_map import TensorMap
from nnjit.runtime.memory import address_of
from nnjit.types import Array

_FUNCTIONS = (
    "cuLaunchKernelEx",
    "cuGraphAddKernelNode",
    "cuGraphExecKernelNodeSetParams",
    "cuTensorMapEncodeTiled",
    "cuTensorMapEncodeIm2col",
)
"""By their words in the table."""
_Native = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)


class Dispatcher:
    """Serves one launcher. `functions` are the partition's kernels, and `fault` is where they report."""

    def __init__(
        self, context: Context, partition: GpuPartition, functions: Sequence[Any], fault: int
    ) -> None:
        api, self._context, self._entry = context.api, context, partition.entry
        self._kernels = [*map(_words_of, partition.kernels, functions)]
        self._words = np.array([base.word for base in partition.bases], np.intp)
        self._bases = np.zeros(self._words.max(initial=0) + 1, np.int64)
        self._early_start = api.CUlaunchAttribute()
        self._early_start.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._early_start.value.programmaticStreamSerializationAllowed = 1
        table = self._table = np.zeros(TableWord.KERNELS + len(functions), np.int64)
        table[: len(_FUNCTIONS)] = [*map(context.address_of, _FUNCTIONS)]
        table[TableWord.FAULT], table[TableWord.BASES] = fault, address_of(self._bases)
        table[TableWord.ATTRIBUTES] = self._early_start.getPtr()
        table[TableWord.ATTRIBUTE_COUNT] = context.starts_early
        table[TableWord.KERNELS :] = [*map(address_of, self._kernels)]

    def prepare(self, row: Array, words: Sequence[int], addresses: Sequence[int]) -> None:
        """Take a run's records, and the addresses of the partition's bases."""
        self._bases[self._words] = addresses
        self._row, self._native = row, _Native(words[Word.CODE] + self._entry)

    def dispatch(self, action: int, target: Any, calls: Array) -> None:
        """Do an `Action` for each row of `calls`, which holds a record's start and its node."""
        table, row, first = map(address_of, (self._table, self._row, calls))
        if status := self._native(table, action, int(target), row, first, len(calls)):
            raise self._context.error(
                _FUNCTIONS[self._table[TableWord.FAILED]], self._context.api.CUresult(status)
            )


def _words_of(kernel: KernelInfo, function: Any) -> Array:
    words = np.zeros(KernelWord.MAPS + len(kernel.maps) * MapWord.SIZE, np.int64)
    words[: KernelWord.MAPS] = int(function), kernel.threads, kernel.shared_bytes, len(kernel.maps)
    rows = words[KernelWord.MAPS :].reshape(-1, MapWord.SIZE)
    for row, form in zip(rows, itertools.starmap(TensorMap, kernel.maps), strict=True):
        # The driver numbers unsigned integers of one and two bytes 0 and 1.
        row[: MapWord.SHAPE] = form.itemsize - 1, len(form.shape), form.pointer, bool(form.sliding)
        steps = [1, *form.sliding[4:], 1] if form.sliding else [1] * len(form.shape)
        for start, sizes in (MapWord.SHAPE, form.shape), (MapWord.STRIDES, form.strides):
            row[start:][: len(sizes)] = sizes
        for start, sizes in (
            (MapWord.BOX, form.box),
            (MapWord.STEPS, steps),
            (MapWord.CORNERS, form.sliding[:4]),
        ):
            row[start:].view(np.int32)[: len(sizes)] = sizes
    return words
