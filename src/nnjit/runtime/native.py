"""Plug-ins that are native libraries: loading one, and calling it from Python.

`include/nnjit_plugin.h` is their interface. Runs call them from the image, by `compiler.native`.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from nnjit.errors import BackendError, UnsupportedError
from nnjit.runtime.cache import stamp_of
from nnjit.runtime.memory import address_of
from nnjit.types import Array, DType, dtype_named

VERSION = (1, 0)
SYMBOL = "nnjit_plugin_info"
TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9,
    "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16,
}  # fmt: skip
_TEXT = 8
_MOST_AXES = 32


class PluginWord:
    """The words of an `nnjit_plugin`."""

    VERSION, NAME, SUPPORTS, INFER, RUN, RELEASE = range(6)


class Tensor(NamedTuple):
    """What an `nnjit_tensor` says."""

    type: int
    shape: Sequence[Any]
    content: Array | None = None
    is_constant: bool = False

    @staticmethod
    def of(array: Array, *, is_constant: bool = False) -> Tensor:
        return Tensor(TYPES[array.dtype.name], array.shape, np.require(array, None, ["C", "A"]), is_constant)


class Node(NamedTuple):
    """What an `nnjit_node` says."""

    op: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attributes: Mapping[str, Tensor]


def attributes_of(given: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the attributes that C can express. Those inside another get names such as "window.pads"."""
    return dict(_flattened(given, ""))


def text_of(text: str | bytes) -> Array:
    return np.frombuffer((text.encode() if isinstance(text, str) else text) + b"\0", np.uint8)


class NativeLibrary:
    """A loaded plug-in, which stays loaded until the process ends. `needs` is the function for its role."""

    def __init__(self, path: str, needs: str) -> None:
        self.path = path
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise BackendError(f"the plug-in {path} cannot be loaded: {error}") from error
        try:
            self._info = info = _Plugin.in_dll(library, SYMBOL)
        except ValueError:
            raise BackendError(f"{path} is no plug-in: it does not export the symbol {SYMBOL!r}") from None
        if info.major != VERSION[0] or info.minor > VERSION[1]:
            raise BackendError(
                f"the plug-in {path} was built for version {info.major}.{info.minor} of nnjit_plugin.h, "
                f"and this nnjit has {VERSION[0]}.{VERSION[1]}. Build it with this nnjit's header."
            )
        if missing := [field for field in ("name", needs, "run") if not getattr(info, field)]:
            raise BackendError(f"the plug-in {path} does not set {' and '.join(missing)} in its {SYMBOL}")
        self.name: str = _decoded(info.name)
        self.address, self.stamp = ctypes.addressof(info), stamp_of(os.stat(path))

    def refusal(self, node: Node) -> str | None:
        answer = self._info.supports(_Node.of(node))
        return None if answer is None else _decoded(answer) or "not supported"

    def infer(self, node: Node) -> list[tuple[DType, list[int]]]:
        """Return the type and the shape of each output."""
        blank = _Node.of(node._replace(outputs=[Tensor(0, [0] * _MOST_AXES)] * len(node.outputs)))
        outputs, names = blank.outputs[: len(node.outputs)], {number: name for name, number in TYPES.items()}
        for output in outputs:
            output.rank = 0
        if (problem := self._info.infer(blank)) is not None:
            raise UnsupportedError(f"the plug-in {self.name!r} refuses it: {_decoded(problem)}")
        if any(x.type not in names or not 0 <= x.rank <= _MOST_AXES for x in outputs):
            raise BackendError(
                f"the plug-in {self.name!r} gave an output of {node.op} no valid type and rank"
            )
        return [(dtype_named(names[x.type]), x.shape[: x.rank]) for x in outputs]

    def run(self, node: Node) -> None:
        """Run a node once, with a state that is not kept."""
        state = c_void_p()
        try:
            if (problem := self._info.run(_Node.of(node), state)) is not None:
                raise BackendError(f"the plug-in {self.name!r} failed in {node.op}: {_decoded(problem)}")
        finally:
            self.release(state.value or 0)

    def release(self, state: int) -> None:
        if state and self._info.release:
            self._info.release(state)


def _flattened(given: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, value in given.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, str | bytes):
            yield prefix + name, Tensor(_TEXT, [len(text := text_of(value)) - 1], text, True)
        elif (array := _numbers(value)) is not None:
            yield prefix + name, Tensor.of(array, is_constant=True)


def _numbers(value: Any) -> Array | None:
    if not isinstance(value, np.ndarray):
        items = np.array(value, object)
        if not all(isinstance(item, int | float | np.integer | np.floating) for item in items.flat):
            return None
        return items.astype(
            np.float64 if any(isinstance(x, float | np.floating) for x in items.flat) else np.int64
        )
    return value if value.dtype.name in TYPES else None


def _decoded(text: bytes) -> str:
    return text.decode(errors="replace")


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int64),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
        ("is_constant", c_int64),
    )

    @staticmethod
    def of(tensor: Tensor) -> _Tensor:
        rank, data = len(tensor.shape), None if tensor.content is None else address_of(tensor.content)
        return _Tensor(tensor.type, rank, (c_int64 * rank)(*tensor.shape), data, tensor.is_constant)


class _Attribute(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", _Tensor))


class _Node(ctypes.Structure):
    _fields_ = (
        ("op", c_char_p),
        ("input_count", c_int64),
        ("inputs", POINTER(_Tensor)),
        ("output_count", c_int64),
        ("outputs", POINTER(_Tensor)),
        ("attribute_count", c_int64),
        ("attributes", POINTER(_Attribute)),
    )

    @staticmethod
    def of(node: Node) -> _Node:
        """Return a structure that is valid while `node` keeps the contents alive."""
        attributes = [_Attribute(name.encode(), _Tensor.of(value)) for name, value in node.attributes.items()]
        fields: list[Any] = []
        for tensors in (node.inputs, node.outputs):
            fields += len(tensors), (_Tensor * len(tensors))(*map(_Tensor.of, tensors))
        return _Node(node.op.encode(), *fields, len(attributes), (_Attribute * len(attributes))(*attributes))


class _Plugin(ctypes.Structure):
    _fields_ = (
        ("major", c_int32),
        ("minor", c_int32),
        ("name", c_char_p),
        ("supports", ctypes.CFUNCTYPE(c_char_p, POINTER(_Node))),
        ("infer", ctypes.CFUNCTYPE(c_char_p, POINTER(_Node))),
        ("run", ctypes.CFUNCTYPE(c_char_p, POINTER(_Node), POINTER(c_void_p))),
        ("release", ctypes.CFUNCTYPE(None, c_void_p)),
    )
