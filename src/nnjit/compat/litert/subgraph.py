"""A subgraph that a program can invoke, with the tensors that LiteRT would keep for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import nnjit
from nnjit.compat._shared import as_runtime_error
from nnjit.types import Array, DType

Details = dict[str, Any]
_UNALLOCATED = "call allocate_tensors() first"


class Subgraph:
    """It owns an array for each input, and keeps the outputs of the last run. Strings are `str` within."""

    def __init__(self, content: bytes | Path, signature: str | None, options: Mapping[str, Any]) -> None:
        self.network = network = nnjit.load(content, signature=signature, **options)
        self.execution = network.execution()
        self.ends = {info.index: info for info in (*network.inputs, *network.outputs)}
        if None in self.ends:
            raise nnjit.ModelError("the model is not a TFLite file")
        self._inputs, self.outputs = (
            {info.name: _zeros(info, info.default_shape or ()) for info in infos}
            for infos in (network.inputs, network.outputs)
        )
        self._deallocate()

    def _deallocate(self) -> None:
        self.run: Callable[[], dict[str, Array]] = _refuse_run
        """Returns the new `outputs`."""
        self.numeric_inputs: dict[int | None, tuple[Array, DType, tuple[int, ...]]] = {}
        self.numeric_outputs: dict[int | None, str] = {}
        """These two, by tensor number, spare `set_tensor` and `get_tensor` all other checks."""
        self._bindable: set[str] = set()
        """The outputs that are not bound yet, and whose sizes are known before a run."""

    def input(self, index: int) -> nnjit.TensorInfo:
        for info in self.network.inputs:
            if info.index == index:
                return info
        raise ValueError(
            f"tensor {index} is not an input; the inputs are {[i.index for i in self.network.inputs]}"
        )

    def resize(self, info: nnjit.TensorInfo, sizes: Sequence[int], strict: bool) -> None:
        shape = tuple(map(int, sizes))
        if strict and not _is_declared(info, shape):
            raise RuntimeError(
                f"a strict resize may change only the dynamic dimensions of {info.shape}, got {shape}"
            )
        if shape != self._inputs[info.name].shape:
            self._inputs[info.name] = _zeros(info, shape)
            self._deallocate()

    def allocate(self) -> None:
        """As in LiteRT, a new execution begins only after a resize, and with it the variables begin anew."""
        if self.run is not _refuse_run:
            return
        network, inputs = self.network, self._inputs
        self.execution.close()
        self.execution = network.execution()
        with as_runtime_error():
            for name, array in inputs.items():
                self.execution.set_input_shape(name, array.shape)
                self.execution.set_input(name, array)
            for info in network.outputs:
                if (shape := self.execution.output_shape(info.name)) is not None and None not in shape:
                    self.outputs[info.name] = _zeros(info, shape)
                    self._bindable.add(info.name)
        # A plain run is the quickest call, but it has no state and takes only the declared shapes.
        is_plain = all(_is_declared(info, inputs[info.name].shape) for info in network.inputs)
        is_plain = is_plain and not network.graph.variables
        self.run = partial(network.run, [*inputs.values()]) if is_plain else self.execution.run
        for index, info in self.ends.items():
            if info.dtype.hasobject:
                continue
            if (own := inputs.get(info.name)) is not None:
                self.numeric_inputs[index] = own, own.dtype, own.shape
            else:
                self.numeric_outputs[index] = info.name

    def write(self, info: nnjit.TensorInfo, value: Any) -> None:
        self._require_allocated()
        array, target = np.asarray(value), self._inputs[info.name]
        is_text = target.dtype.hasobject and array.dtype.kind in "OSU"
        if array.shape != target.shape or not (is_text or array.dtype.name == target.dtype.name):
            needed, found = (f"{each.dtype}{list(each.shape)}" for each in (target, array))
            raise ValueError(f"input {info.name!r} must be {needed}, got {found}")
        target[...] = _decoded(array) if is_text else array

    def read(self, info: nnjit.TensorInfo) -> Array:
        """Return a tensor as it is now. One that is no input or output is computed from the inputs."""
        self._require_allocated()
        if (array := self._held(info)) is not None:
            return array
        if self.network.graph.variables:
            raise ValueError("the inner tensors of a model with state cannot be read")
        return np.asarray(self.network.run(self._inputs, outputs=[info.name])[info.name])

    def view(self, info: nnjit.TensorInfo) -> Array:
        """Return what `read` does, and have later runs write an output to that same memory if they can."""
        array = self.read(info)
        if info.index in self.numeric_outputs and info.name in self._bindable:
            self._bindable.remove(info.name)
            self.execution.set_output(info.name, array)
            self.run = self.execution.run
        return array.view()

    def details(self, info: nnjit.TensorInfo) -> Details:
        return details(info, None if (array := self._held(info)) is None else array.shape)

    def _held(self, info: nnjit.TensorInfo) -> Array | None:
        return self._inputs.get(info.name, self.outputs.get(info.name))

    def _require_allocated(self) -> None:
        if self.run is _refuse_run:
            raise ValueError(_UNALLOCATED)


def _refuse_run() -> NoReturn:
    raise RuntimeError(_UNALLOCATED)


def details(info: nnjit.TensorInfo, shape: Sequence[Any] | None = None) -> Details:
    """Describe a tensor as LiteRT does. Without `shape`, it has the one in the file."""
    shape = info.default_shape or () if shape is None else shape
    signature = [-1 if n is None else n for n in info.shape] if info.shape and None in info.shape else shape
    quantization = info.quantization
    scales = np.array(quantization.scale if quantization else [], np.float32, ndmin=1)
    zero_points = np.array(quantization.zero_point if quantization else [], np.int32, ndmin=1)
    return {
        "name": info.name,
        "index": info.index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(signature, np.int32),
        "dtype": np.bytes_ if info.dtype.hasobject else info.dtype.type,
        "quantization": (float(scales[0]), int(zero_points[0])) if len(scales) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": (quantization and quantization.axis) or 0,
            "block_size": 0,
        },
        "sparsity_parameters": {},
    }


def copy_out(array: Array) -> Array:
    """Return a copy for the caller, in which strings are bytes."""
    if not array.dtype.hasobject:
        return array.copy()
    items = [x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in array.flat]
    return np.array(items, object).reshape(array.shape)


def _decoded(array: Array) -> Array:
    """Return strings as `str`, as the model's constants are. Bytes that are not UTF-8 survive."""
    items = [
        x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in array.ravel().tolist()
    ]
    return np.array(items, object).reshape(array.shape)


def _is_declared(info: nnjit.TensorInfo, shape: Sequence[int]) -> bool:
    declared = info.shape or ()
    return len(shape) == len(declared) and all(d in (None, n) for d, n in zip(declared, shape, strict=True))


def _zeros(info: nnjit.TensorInfo, shape: Sequence[Any]) -> Array:
    sizes = tuple(max(size, 0) for size in shape)
    if info.dtype.hasobject:
        return np.full(sizes, "", object)
    array = nnjit.empty(sizes, info.dtype)
    array.fill(0)
    return array
