"""nnjit as an `onnx.backend`, which is the interface of ONNX's own test runner.

Keyword arguments go to `nnjit.load`, so `prepare(model, backends=["reference"])` picks a backend.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import nnjit

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_RUNNER_OPTIONS = ("rtol", "atol")


class BackendRep(base.BackendRep):
    """A loaded model."""

    def __init__(self, network: nnjit.Network) -> None:
        self.network = network

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. Keyword arguments go to `Network.run`."""
        results = self.network.run(inputs, **options)
        names = options.get("outputs") or [info.name for info in self.network.outputs]
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise nnjit.InputError(f"the device must be 'CPU', got {device!r}; choose others with backends=")
        settings = {name: value for name, value in options.items() if name not in _RUNNER_OPTIONS}
        return BackendRep(nnjit.load(model, **settings))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **options)
        with prepared.network:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node on tensors, in the newest opset or in `opset_version`."""
        named = (
            inputs
            if isinstance(inputs, Mapping)
            else dict(zip(filter(None, node.input), inputs, strict=True))
        )
        arrays = {name: np.asarray(array) for name, array in named.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset]
        )
        return cls.run_model(model, arrays, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
