"""Inputs and outputs that stay bound from one run to the next."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nnjit import Execution, InputError, Network
from nnjit.compat.onnxruntime.cuda import CudaTensor
from nnjit.compat.onnxruntime.options import RunOptions
from nnjit.compat.onnxruntime.values import OrtValue, cuda_number
from nnjit.types import Array

if TYPE_CHECKING:
    from nnjit.compat.onnxruntime.session import InferenceSession


class IOBinding:
    """A run reads and writes the bound tensors in place.

    An output that is bound to an input's tensor is carried, so that a cache is not copied either.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | int | None] = {}
        """Each output's tensor, or else where to make one: a CUDA device's number, or `None` for the host."""
        self._results: list[OrtValue] = []
        self._carrying: tuple[object, Execution] | None = None
        self._sizing: tuple[Network, Execution] | None = None
        self._steady: tuple[Network, dict[str, Any], dict[str, Any] | None] | None = None
        """The last run's network, feed and `out`, if it copied no tensor and no binding has changed since."""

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
        number = cuda_number(device_type, device_id)
        self.bind_ortvalue_input(name, OrtValue._at(buffer_ptr, shape, element_type, number))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        _check_name(name, self._session._input_names)
        self._inputs[name], self._steady = ortvalue, None

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_name(name, self._session._output_names)
        number, self._steady = cuda_number(device_type, device_id), None
        if buffer_ptr is None:
            self._targets[name] = number
        elif element_type is None or shape is None:
            raise InputError("a buffer_ptr needs its element_type and shape")
        else:
            self._targets[name] = OrtValue._at(buffer_ptr, shape, element_type, number)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        _check_name(name, self._session._output_names)
        self._targets[name], self._steady = ortvalue, None

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(value._usable_on(None)) for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs, self._steady = {}, None

    def clear_binding_outputs(self) -> None:
        self._targets, self._results, self._steady = {}, [], None

    def synchronize_inputs(self) -> None:
        """A run waits for its inputs, and its outputs are complete when it returns."""

    synchronize_outputs = synchronize_inputs

    def _run(self, options: RunOptions | None) -> None:
        if not options and self._repeat():
            return
        if not self._targets:
            raise RuntimeError("no output is bound")
        self._session._check(None, options)
        feed = self._session._unwrap(self._inputs)
        bound = {name: target for name, target in self._targets.items() if isinstance(target, OrtValue)}
        if carry := self._carried(bound):
            results, written = self._run_carrying(feed, carry), set(carry)
        else:
            bound |= self._allocate_on_device(feed)
            results, written = self._run_into(feed, bound, options)
            is_direct = all(feed[name] is value._content for name, value in self._inputs.items())
            is_direct = is_direct and not any(isinstance(target, int) for target in self._targets.values())
            if is_direct and written == bound.keys():
                out = {name: value._content for name, value in bound.items()}
                self._steady = self._session._network, feed, out or None
        for name in bound.keys() - written:
            _check_fit(name, result := OrtValue(results[name]), bound[name])
            bound[name].update_inplace(result)
        self._results = [
            bound.get(name) or OrtValue._on(results[name], target if isinstance(target, int) else None)
            for name, target in self._targets.items()
        ]

    def _repeat(self) -> bool:
        """Run with the last run's arguments, if they still serve. A full run reports a bad input."""
        if not self._steady or self._steady[0] is not self._session._network:
            return False
        network, feed, out = self._steady
        try:
            results = network.run(feed, out=out)
        except InputError:
            return False
        values = []
        for name, target in self._targets.items():
            if isinstance(target, OrtValue) and results[name] is not target._content:
                _check_fit(name, OrtValue(results[name]), target)
            values.append(target if isinstance(target, OrtValue) else OrtValue(results[name]))
        self._results = values
        return True

    def _run_into(
        self, feed: Mapping[str, Any], bound: Mapping[str, OrtValue], options: RunOptions | None
    ) -> tuple[dict[str, Any], set[str]]:
        """Run, and return the results with the names of those that went straight to their bound tensors."""
        session = self._session
        out = {
            name: value._content
            for name, value in bound.items()
            if value._place and value._is_usable_on(session._device)
            if value._tensor().dtype == session._output_types[name]
        }
        try:
            results = session._run(feed, options, out or None)
        except InputError:
            if not out:
                raise
            # ONNX Runtime lets an output overlap an input. Any other fault shows again.
            return session._run(feed, options), set()
        for name in out:
            if results[name] is not out[name]:
                _check_fit(name, OrtValue(results[name]), bound[name])
        return results, set(out)

    def _allocate_on_device(self, feed: Mapping[str, Any]) -> dict[str, OrtValue]:
        """Return new tensors for the outputs that are wanted on the session's device and of known size."""
        network, device = self._session._network, self._session._device
        names = [name for name, target in self._targets.items() if target == device]
        if (
            device is None
            or not names
            or not all(hasattr(feed.get(info.name), "shape") for info in network.inputs)
        ):
            return {}
        if not self._sizing or self._sizing[0] is not network:
            self._sizing = network, network.execution()
        execution, types = self._sizing[1], self._session._output_types
        for info in network.inputs:
            execution.set_input_shape(info.name, feed[info.name].shape)
        shapes: dict[str, Any] = {name: execution.output_shape(name) for name in names}
        return {
            name: OrtValue(CudaTensor(shape, types[name], device))
            for name, shape in shapes.items()
            if shape is not None and None not in shape and not types[name].hasobject
        }

    def _carried(self, bound: Mapping[str, OrtValue]) -> dict[str, str]:
        """Return the outputs that are bound to an input's tensor, each with that input."""
        if not bound:
            return {}
        inputs = {value._place: name for name, value in self._inputs.items()}
        carry = {name: inputs[place] for name, value in bound.items() if (place := value._place) in inputs}
        is_plain = None not in inputs and len({*carry.values()}) == len(carry)
        return carry if is_plain and all(bound[name]._is_usable_on(None) for name in carry) else {}

    def _run_carrying(self, feed: Mapping[str, Any], carry: dict[str, str]) -> dict[str, Any]:
        network = self._session._network
        key = network, carry, [self._inputs[name]._place for name in carry.values()], [*feed]
        if not self._carrying or self._carrying[0] != key:
            execution = network.execution(carry=carry)
            for result, given in carry.items():
                execution.set_input(given, feed[given])
                execution.set_output(result, feed[given])
            self._carrying = key, execution
        execution = self._carrying[1]
        for name in feed.keys() - carry.values():
            execution.set_input(name, feed[name])
        return execution.run()


def _check_name(name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise RuntimeError(f"cannot bind {name!r}: the model has {known}")


def _check_fit(name: str, result: OrtValue, target: OrtValue) -> None:
    needed, bound = result._tensor(), target._tensor()
    if (needed.dtype, needed.shape) != (bound.dtype, bound.shape):
        raise RuntimeError(
            f"output {name!r} is {result.data_type()} {result.shape()}, "
            f"but is bound to {target.data_type()} {target.shape()}"
        )
