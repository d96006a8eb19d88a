"""One interface to nnjit and to the runtimes that it is compared with, each set up to be at its fastest.

This file imports nothing of nnjit at its top, so that a peer's start-up can be measured from it alone.
"""

from __future__ import annotations

import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from nnjit import TensorInfo
    from nnjit.types import Array

Arrays: TypeAlias = "dict[str, Array]"
Call: TypeAlias = "Callable[[Arrays], Any]"

_FEWEST_WEIGHTS = 64
"""A smaller tensor may be an exponent or a resize's scale, which must stay exact."""


class Settings(NamedTuple):
    threads: int = 1
    """For each run."""
    callers: int = 1
    plain: bool = False
    """Use a peer's unoptimised kernels, which show how far right answers can lie apart."""
    exact: bool = False
    """Use ONNX Runtime's slower 8-bit kernels, whose sums do not saturate on AVX2."""
    options: Mapping[str, Any] = {}
    """More keywords for `nnjit.load`."""
    saved: str | None = None
    """The saved model that nnjit loads in the place of the peers' file."""


class Engine(ABC):
    """A model loaded into one runtime."""

    package: ClassVar[str]
    formats: ClassVar[tuple[str, ...]] = ()
    calls: list[Call]
    """One for each concurrent caller, made by `prepare`."""

    @abstractmethod
    def __init__(self, path: str, settings: Settings) -> None: ...

    @abstractmethod
    def caller(self, example: Arrays) -> Call:
        """The call that is timed, for one thread and for inputs like `example`."""

    def named(self, result: Any) -> Arrays:
        """A call's result by output name."""
        return dict(result)

    def prepare(self, inputs: Arrays, callers: int = 1) -> Arrays:
        """Get ready to be timed on `inputs`, and return the answer to them."""
        self.calls = [self.caller(inputs) for _ in range(callers)]
        return self.named(self.calls[0](inputs))

    def version(self) -> str:
        return str(sys.modules[self.package].__version__)


class Nnjit(Engine):
    package = "nnjit"

    def __init__(self, path: str, settings: Settings) -> None:
        import nnjit

        self.network = nnjit.load(settings.saved or path, threads=settings.threads, **settings.options)

    def inputs(self) -> list[TensorInfo]:
        return list(self.network.inputs)

    def caller(self, example: Arrays) -> Call:
        return self.network.run


class OnnxRuntime(Engine):
    package, formats = "onnxruntime", ("onnx",)

    def __init__(self, path: str, settings: Settings) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = settings.threads, 3
        if settings.plain:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if settings.exact:
            options.add_session_config_entry("session.x64quantprecision", "1")
        model = _with_other_rounding(path) if settings.plain else path
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]

    def caller(self, example: Arrays) -> Call:
        return partial(self._session.run, self._names)

    def named(self, result: Any) -> Arrays:
        return dict(zip(self._names, result, strict=True))


def _with_other_rounding(path: str) -> bytes:
    """The model with the last bit of its float weights changed.

    ONNX Runtime's plain float kernels round as its optimised ones do, so alone they would not show what
    one rounding does to a model that goes on to quantise the result.
    """
    import onnx

    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and math.prod(tensor.dims) >= _FEWEST_WEIGHTS:
            changed = onnx.numpy_helper.to_array(tensor) * (1 + 2**-23)
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    return bytes(model.SerializeToString())


class LiteRt(Engine):
    package, formats = "ai_edge_litert", ("tflite",)

    def __init__(self, path: str, settings: Settings) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.BUILTIN_REF if settings.plain else OpResolverType.AUTO
        self._open = partial(
            Interpreter, path, num_threads=settings.threads, experimental_op_resolver_type=kernels
        )

    def caller(self, example: Arrays) -> Call:
        interpreter = self._open()  # One cannot serve two threads.
        indices = {}
        for details, (name, array) in zip(interpreter.get_input_details(), example.items(), strict=True):
            indices[name] = details["index"]
            if tuple(details["shape"]) != array.shape:
                interpreter.resize_tensor_input(details["index"], array.shape)
        interpreter.allocate_tensors()
        outputs = {details["name"]: details["index"] for details in interpreter.get_output_details()}

        def call(inputs: Arrays) -> Arrays:
            for name, index in indices.items():
                interpreter.set_tensor(index, inputs[name])
            interpreter.invoke()
            return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

        return call


class OpenVino(Engine):
    package, formats = "openvino", ("onnx", "tflite")

    def __init__(self, path: str, settings: Settings) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Makes importing it fail.
        import openvino

        config = {
            "INFERENCE_PRECISION_HINT": "bf16" if settings.options.get("precision") == "bfloat16" else "f32",
            "INFERENCE_NUM_THREADS": str(settings.threads * settings.callers),
            "NUM_STREAMS": str(settings.callers),
        }
        self._model = openvino.Core().compile_model(path, "CPU", config)

    def caller(self, example: Arrays) -> Call:
        return partial(self._model.create_infer_request().infer, share_inputs=True, share_outputs=True)

    def named(self, result: Any) -> Arrays:
        return {name: array.copy() for port, array in result.items() for name in port.get_names()}

    def version(self) -> str:
        return super().version().partition("-")[0]


ENGINES: dict[str, type[Engine]] = {
    "nnjit": Nnjit,
    "onnxruntime": OnnxRuntime,
    "litert": LiteRt,
    "openvino": OpenVino,
}


def installed_peers(path: str) -> list[str]:
    """The other runtimes here that may read this file, the format's own first."""
    with open(path, "rb") as file:
        format = "tflite" if file.read(8)[4:] in (b"TFL3", b"CIR0") else "onnx"
    return [name for name, cls in ENGINES.items() if format in cls.formats and find_spec(cls.package)]
