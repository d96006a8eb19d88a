"""Puts a call's arguments into the form that the driver reads."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from nnjit.devices.calls import Call
from nnjit.devices.cuda.driver import Context
from nnjit.devices.tensor_map import TensorMap

_MOST_MAPS = 1024
_ALIGNED_ADDRESS = 256


class Arguments:
    """Holds those of the last call of each kernel. The driver copies them, so the next may follow at once."""

    def __init__(self, context: Context, functions: Mapping[str, Any], fault: int) -> None:
        self._context, self._functions, self._fault = context, functions, fault
        self._frames: dict[str, Frame] = {}

    def load(self, call: Call, addresses: Sequence[int]) -> Frame:
        """`addresses` are those of the partition's bases."""
        values = [addresses[base] + offset for base, offset in call.places]
        values += call.sizes
        if call.kernel.checks:
            values += self._fault, call.step + 1
        if (frame := self._frames.get(name := call.kernel.name)) is None:
            frame = self._frames[name] = Frame(self._context, call, self._functions[name], len(values))
        frame.fill(call.groups, values)
        return frame


class Frame:
    """One kernel's arguments, as a graph's `node` takes them and as `launch` does."""

    def __init__(self, context: Context, call: Call, function: Any, count: int) -> None:
        api, kernel, self._context = context.api, call.kernel, context
        self._maps = [_Map(context, x, len(call.places)) for x in itertools.starmap(TensorMap, kernel.maps)]
        self._values = (ctypes.c_int64 * count)()
        start = ctypes.addressof(self._values)
        pointers = [*[0] * len(self._maps), *range(start, start + 8 * count, 8)]
        self._pointers = (ctypes.c_int64 * len(pointers))(*pointers)
        self._function, self._table = function, ctypes.addressof(self._pointers)
        self.node, self._config = api.CUDA_KERNEL_NODE_PARAMS(), api.CUlaunchConfig()
        self.node.func, self.node.kernelParams = function, self._table
        for shape in self.node, self._config:
            shape.gridDimY = shape.gridDimZ = shape.blockDimY = shape.blockDimZ = 1
            shape.blockDimX, shape.sharedMemBytes = kernel.threads, kernel.shared_bytes
        if context.starts_early:
            early = api.CUlaunchAttribute()
            early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            self._config.attrs, self._config.numAttrs = [early], 1

    def fill(self, groups: int, values: Sequence[int]) -> None:
        self.node.gridDimX = self._config.gridDimX = groups
        self._values[:] = [*values]
        for position, tensor_map in enumerate(self._maps):
            self._pointers[position] = tensor_map.address_for(values)

    def launch(self, stream: Any) -> None:
        self._config.hStream = stream
        self._context.call(self._context.api.cuLaunchKernelEx, self._config, self._function, self._table, 0)


class _Map:
    """One tensor map of a kernel. Layers of one shape mostly use the same few buffers, so it keeps many."""

    def __init__(self, context: Context, form: TensorMap, pointers: int) -> None:
        api, self._context, self._rank = context.api, context, len(form.shape)
        self._fields = [form.pointer, *(pointers + n for n in (*form.shape, *form.strides))]
        types, sliding = api.CUtensorMapDataType, [*form.sliding]
        self._type = (
            types.CU_TENSOR_MAP_DATA_TYPE_UINT16
            if form.itemsize == 2
            else types.CU_TENSOR_MAP_DATA_TYPE_UINT8
        )
        self._function = api.cuTensorMapEncodeIm2col if sliding else api.cuTensorMapEncodeTiled
        self._layout = (
            *([sliding[:2], sliding[2:4], *form.box] if sliding else [[*map(api.cuuint32_t, form.box)]]),
            [*map(api.cuuint32_t, [1, *sliding[4:], 1] if sliding else [1] * self._rank)],
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        self._encoded: dict[tuple[int, ...], Any] = {}

    def address_for(self, values: Sequence[int]) -> int:
        """Return where the map for these arguments lies. An empty tensor has none, but nothing reads it."""
        fields = tuple([values[i] for i in self._fields])
        if (encoded := self._encoded.get(fields)) is None:
            if len(self._encoded) >= _MOST_MAPS:
                self._encoded.clear()
            shape, strides, wide = (
                fields[1 : 1 + self._rank],
                fields[1 + self._rank :],
                self._context.api.cuuint64_t,
            )
            tensor = (
                fields[0] if all(shape) else _ALIGNED_ADDRESS,
                [wide(n or 1) for n in shape],
                [*map(wide, strides)],
            )
            encoded = self._context.call(self._function, self._type, self._rank, *tensor, *self._layout)
            self._encoded[fields] = encoded
        return encoded.getPtr()  # type: ignore[no-any-return]
