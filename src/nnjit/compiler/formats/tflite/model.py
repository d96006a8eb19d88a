"""A TFLite or Circle file as a `Model`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjit import limits
from nnjit.compiler.formats.model import Emitted, Item, Model
from nnjit.compiler.formats.tflite import operators  # noqa: F401 - fills the registry
from nnjit.compiler.formats.tflite.emitter import Emitter, model_node
from nnjit.compiler.formats.tflite.operators.random import counter_of
from nnjit.compiler.formats.tflite.records import File, Subgraph
from nnjit.compiler.formats.tflite.support import check_support, reachable
from nnjit.compiler.formats.tflite.tensors import Tensor
from nnjit.compiler.graph import Array, Assumptions, Value
from nnjit.errors import InputError, ModelError, expect, require
from nnjit.types import CustomOp, ModelTensor, TensorInfo


class TFLiteModel(Model):
    """The subgraph of `signature`, or else the first."""

    layout = "NHWC"

    def __init__(
        self,
        data: bytes | memoryview,
        *,
        label: str = "the model",
        signature: str | None = None,
        custom_ops: Mapping[str, CustomOp] = {},
        node_prefix: str = "",
    ) -> None:
        self._custom_ops = custom_ops
        try:
            self._file = File(data, node_prefix)
            self.subgraph = self._chosen_subgraph(signature, label)
            check_support(self._file, self.subgraph, custom_ops, label)
            self.inputs = tuple(map(_input_info, self.subgraph.inputs))
            require(len(set(self.subgraph.inputs)) == len(self.inputs), "it lists an input twice")
            self._tables: dict[str, tuple[Array, Array]] = {}
            with Assumptions().active():
                self.variables = self._initial_variables()
        except ModelError as error:
            raise ModelError(f"{label} is truncated or damaged: {error}") from error.__cause__
        self.format = "circle" if self._file.is_circle else "tflite"
        self.outputs = tuple(map(_output_info, self.subgraph.outputs))
        self.nodes = tuple(map(model_node, self.subgraph.operators))
        bodies = (body for body in reachable(self._file, self.subgraph) if body is not self.subgraph)
        inner = {name for body in bodies for each in body.operators for name in (each.name, each.op)}
        self.inner_names = tuple(sorted(inner))
        self.metadata = _metadata(self._file)

    def emit(self, inputs: Mapping[str, Item]) -> Emitted:
        given = {name: item for name, item in inputs.items() if isinstance(item, Value)}
        variables = {name: given[name] for name in self.variables}
        emitter = Emitter(self._file, self._custom_ops, variables, tables=dict(self._tables))
        values = emitter.emit(self.subgraph, {tensor: given[tensor.name] for tensor in self.subgraph.inputs})
        return Emitted({tensor.name: value for tensor, value in values.items()}, variables)

    def tensors(self, subgraph: int) -> list[ModelTensor]:
        subgraphs = self._file.subgraphs
        expect(subgraph in range(len(subgraphs)), "subgraph", f"from 0 to {len(subgraphs) - 1}", subgraph)
        return [
            ModelTensor(x.info, x.content if x.is_constant and not x.is_variable else None)
            for x in subgraphs[subgraph].tensors
        ]

    def _chosen_subgraph(self, signature: str | None, label: str) -> Subgraph:
        if signature is None:
            return self._file.subgraphs[0]
        if signature not in self._file.signatures:
            known = ", ".join(map(repr, self._file.signatures)) or "none"
            raise InputError(f"{label} has no signature {signature!r}; it has {known}")
        return self._file.signatures[signature].subgraph

    def _initial_variables(self) -> dict[str, Array]:
        """Variable tensors and generators start at zero. CALL_ONCE fills resource variables and tables."""
        emitter = Emitter(self._file, self._custom_ops, {}, declares_variables=True, tables=self._tables)
        for operator in self.subgraph.operators:
            if "init_subgraph" in operator.options:
                emitter.call(operator.options["init_subgraph"], [])
        require(all(x.is_constant for x in emitter.variables.values()), "a variable starts with no content")
        everywhere = [
            each for subgraph in reachable(self._file, self.subgraph) for each in subgraph.operators
        ]
        read = {tensor for operator in self.subgraph.operators for tensor in operator.inputs}
        tensors = (read | set(self.subgraph.outputs)) - set(self.subgraph.inputs)
        return {
            **{t.name: t.content for t in self.subgraph.tensors if t.is_variable and t in tensors},
            **{name: value.array for name, value in emitter.variables.items()},
            **{name: np.zeros((), np.uint64) for each in everywhere if (name := counter_of(each))},
        }


def _input_info(tensor: Tensor) -> TensorInfo:
    """A dynamic dimension with no recorded size has size 1 until it is resized."""
    for shape in (tensor.shape, tensor.signature):
        limits.check_tensor(shape, tensor.dtype.itemsize, f"input {tensor.name!r}")
    return dataclasses.replace(tensor.info, default_shape=tuple(1 if n < 0 else n for n in tensor.shape))


def _output_info(tensor: Tensor) -> TensorInfo:
    """Old files record an unknown shape as they do a scalar's."""
    return tensor.info if tensor.has_rank else dataclasses.replace(tensor.info, shape=None)


def _metadata(file: File) -> dict[str, Any]:
    """Plain data. Of the file's own entries, those that are text."""
    texts = {name: bytes(data[:4096]).rstrip(b"\0").decode("latin-1") for name, data in file.metadata.items()}
    return {
        **{name: text for name, text in texts.items() if text.isascii() and text.isprintable()},
        "description": file.description,
        "version": file.version,
        "subgraphs": len(file.subgraphs),
        "signatures": {
            name: {
                "subgraph": signature.subgraph.index,
                "inputs": {alias: tensor.name for alias, tensor in signature.inputs.items()},
                "outputs": {alias: tensor.name for alias, tensor in signature.outputs.items()},
            }
            for name, signature in file.signatures.items()
        },
    }
