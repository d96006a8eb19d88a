"""Inputs and outputs that stay bound from one run to the next."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnjit import Execution, InputError, Network
from nnjit.compat.onnxruntime.values import NodeArg, OrtValue, as_dtype, require_host
from nnjit.types import Array

if TYPE_CHECKING:
    from nnjit.compat.onnxruntime.session import InferenceSession


class IOBinding:
    """Inputs are read in place. A result is copied to its bound output, unless that is an input too: then
    the tensor is carried, and a cache is updated in place.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []
        self._carrying: tuple[object, Execution] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_host(device_type)
        self.bind_ortvalue_input(name, _at_address(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        _check_name(name, [*self._session.get_inputs(), *self._session.get_overridable_initializers()])
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_host(device_type)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, None)
        elif element_type is None or shape is None:
            raise InputError("a buffer_ptr needs its element_type and shape")
        else:
            self.bind_ortvalue_output(name, _at_address(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        _check_name(name, self._session.get_outputs())
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(value._content) for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """The host's memory is always up to date."""

    synchronize_outputs = synchronize_inputs

    def _run_in_place(self, network: Network) -> list[OrtValue] | None:
        """Run with each output that shares an input's buffer as a carried tensor, if there is one."""
        inputs = {_place(value): name for name, value in self._inputs.items()}
        places = {name: _place(value) for name, value in self._targets.items()}
        carry = {name: inputs[place] for name, place in places.items() if place and place in inputs}
        if not carry or len({*carry.values()}) < len(carry) or not all(map(_place, self._inputs.values())):
            return None
        key = network, carry, places, [*self._inputs]
        if not self._carrying or self._carrying[0] != key:
            execution = network.execution(carry=carry)
            for result, given in carry.items():
                execution.set_input(given, array := self._inputs[given].numpy())
                execution.set_output(result, array)
            self._carrying = key, execution
        execution = self._carrying[1]
        for name in self._inputs.keys() - carry.values():
            execution.set_input(name, self._inputs[name].numpy())
        results = execution.run()
        return [
            target if target and name in carry else OrtValue(results[name])
            for name, target in self._targets.items()
        ]

    def _deliver(self, results: Sequence[OrtValue]) -> None:
        for (name, target), result in zip(self._targets.items(), results, strict=True):
            if target and target is not result:
                needed, bound = (f"{value.data_type()} {value.shape()}" for value in (result, target))
                if needed != bound:
                    raise RuntimeError(f"output {name!r} is {needed}, but is bound to {bound}")
                target.update_inplace(result)
        self._results = [
            target or result for target, result in zip(self._targets.values(), results, strict=True)
        ]


def _place(value: OrtValue | None) -> tuple[Any, ...] | None:
    """Return what two values have in common if they are the same tensor of numbers."""
    if not value or not value.is_tensor() or (array := value.numpy()).dtype.hasobject:
        return None
    return value.data_ptr(), array.shape, array.dtype


def _check_name(name: str, known: Sequence[NodeArg]) -> None:
    if name not in (names := [arg.name for arg in known]):
        raise RuntimeError(f"cannot bind {name!r}: the model has {names}")


def _at_address(address: int, element_type: Any, shape: Sequence[int]) -> OrtValue:
    dtype = as_dtype(element_type)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes and not address:
        raise InputError("buffer_ptr is null")
    return OrtValue(
        np.frombuffer(memoryview((ctypes.c_byte * nbytes).from_address(address)), dtype).reshape(shape)
    )
