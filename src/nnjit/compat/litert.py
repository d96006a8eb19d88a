"""`from nnjit.compat.litert import Interpreter` in place of LiteRT's or `tflite_runtime`'s."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import nnjit
from nnjit.compat._shared import as_runtime_error, is_saved_model
from nnjit.lazy import cached_property
from nnjit.types import Array, ModelTensor

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]

Details = dict[str, Any]


class OpResolverType(Enum):
    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> NoReturn:
    """Fails as for a missing library, which programs usually catch and answer by running on the CPU."""
    raise ValueError(f"nnjit cannot load the delegate {library}: it has backends of its own")


class Interpreter:
    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        **tuning: object,
    ) -> None:
        if bool(model_path) == bool(model_content):
            raise ValueError("give either model_path or model_content")
        if unknown := [name for name in tuning if not name.startswith("experimental_")]:
            raise TypeError(f"Interpreter has no argument {unknown[0]!r}")
        if experimental_delegates:
            warnings.warn("delegates are ignored: the model runs on the CPU", nnjit.Warning, stacklevel=2)
        is_reference = experimental_op_resolver_type.name == "BUILTIN_REF"
        self._options = {
            "backends": ["reference"] if is_reference else None,
            "threads": 1 if num_threads is None else num_threads,
        }
        try:
            self._content = _read(Path(model_path)) if model_path else bytes(model_content or b"")
            self._main = _Subgraph(self._content, None, self._options)
        except (OSError, nnjit.ModelError) as error:
            raise ValueError(str(error)) from error
        self._subgraphs = {0: self._main}

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def invoke(self) -> None:
        self._main.invoke()

    def get_input_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.network.inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.network.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        _require_main(subgraph_index)
        return [self._main.details(tensor.info) for tensor in self._main.tensors]

    def num_subgraphs(self) -> int:
        return int(self._main.network.metadata["subgraphs"])

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        self._main.resize(self._main.input(input_index), tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        target = self._main.fed.get(tensor_index)
        is_plain = target is not None and type(value) is np.ndarray
        if is_plain and value.dtype is target.dtype and value.shape == target.shape:  # type: ignore[union-attr]
            target[...] = value  # type: ignore[index]
        else:
            self._main.write(self._main.input(tensor_index), value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        if subgraph_index or (array := self._main.ends.get(tensor_index)) is None:
            _require_main(subgraph_index)
            array = self._main.read(tensor_index)
        return array.copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor itself, so that a caller can fill or read it with no copy."""
        return lambda: self._main.read(tensor_index).view()

    def reset_all_variables(self) -> None:
        for subgraph in self._subgraphs.values():
            subgraph.execution.reset()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        signatures = self._main.network.metadata["signatures"]
        return {
            key: {side: sorted(signatures[key][side]) for side in ("inputs", "outputs")}
            for key in sorted(signatures)
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        signatures = self._main.network.metadata["signatures"]
        if signature_key is None and len(signatures) == 1:
            (signature_key,) = signatures
        if signature_key not in signatures:
            raise ValueError(f"signature_key is {signature_key!r}, but must be one of {sorted(signatures)}")
        signature = signatures[signature_key]
        if signature["subgraph"] not in self._subgraphs:
            self._subgraphs[signature["subgraph"]] = _Subgraph(self._content, signature_key, self._options)
        return SignatureRunner(self._subgraphs[signature["subgraph"]], signature)


class SignatureRunner:
    """Call it with the inputs by name. It resizes them as needed."""

    def __init__(self, subgraph: _Subgraph, signature: Mapping[str, Any]) -> None:
        infos = {info.name: info for info in (*subgraph.network.inputs, *subgraph.network.outputs)}
        self._subgraph = subgraph
        self._inputs, self._outputs = (
            {alias: infos[name] for alias, name in sorted(signature[side].items())}
            for side in ("inputs", "outputs")
        )

    def __call__(self, /, **inputs: Array) -> dict[str, Array]:
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"the signature's inputs are {list(self._inputs)}, got {list(inputs)}")
        for alias, info in self._inputs.items():
            self._subgraph.resize(info, inputs[alias].shape, strict=False)
        self._subgraph.allocate()
        for alias, info in self._inputs.items():
            self._subgraph.write(info, inputs[alias])
        self._subgraph.invoke()
        return {alias: self._subgraph.arrays[info.name].copy() for alias, info in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {alias: self._subgraph.details(info) for alias, info in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {alias: self._subgraph.details(info) for alias, info in self._outputs.items()}


class _Subgraph:
    """An execution, with an array of its own for each input and output."""

    def __init__(self, content: bytes | Path, signature: str | None, options: Mapping[str, Any]) -> None:
        self.network = nnjit.load(content, signature=signature, **options)
        self.execution = self.network.execution()
        self._number = self.network.metadata["signatures"][signature]["subgraph"] if signature else 0
        self._ends = {info.index: info for info in (*self.network.inputs, *self.network.outputs)}
        if None in self._ends:
            raise nnjit.ModelError("the model is not a TFLite file")
        self.arrays = {info.name: _zeros(info, info.default_shape or ()) for info in self._ends.values()}
        self._is_allocated = False
        self.fed: dict[int | None, Array] = {}
        self.ends: dict[int | None, Array] = {}
        """The arrays of the inputs, and of the inputs and outputs, by tensor number while they are allocated.
        """
        self._late: list[nnjit.TensorInfo] = []
        """The outputs whose size only a run tells."""

    @cached_property
    def tensors(self) -> Sequence[ModelTensor]:
        return self.network.tensors(self._number)

    def input(self, index: int) -> nnjit.TensorInfo:
        for info in self.network.inputs:
            if info.index == index:
                return info
        raise ValueError(
            f"tensor {index} is not an input; the inputs are {[i.index for i in self.network.inputs]}"
        )

    def resize(self, info: nnjit.TensorInfo, sizes: Sequence[int], strict: bool) -> None:
        shape, declared = tuple(map(int, sizes)), info.shape or ()
        if strict and (
            len(shape) != len(declared)
            or any(d not in (None, n) for d, n in zip(declared, shape, strict=True))
        ):
            raise RuntimeError(
                f"a strict resize may change only the dynamic dimensions of {declared}, got {shape}"
            )
        if shape != self.arrays[info.name].shape:
            self.arrays[info.name], self._is_allocated = _zeros(info, shape), False
            self.fed, self.ends = {}, {}

    def allocate(self) -> None:
        """As in LiteRT, a new execution begins only after a resize, and with it the variables begin anew."""
        if self._is_allocated:
            return
        self.execution.close()
        self.execution = self.network.execution()
        self._late = []
        with as_runtime_error():
            for info in self.network.inputs:
                self.execution.set_input_shape(info.name, self.arrays[info.name].shape)
                self.execution.set_input(info.name, self.arrays[info.name])
            for info in self.network.outputs:
                shape = self.execution.output_shape(info.name)
                if info in self.network.inputs:
                    continue
                if shape is None or None in shape or info.dtype.hasobject:
                    self._late.append(info)
                else:
                    self.arrays[info.name] = _zeros(info, shape)
                    self.execution.set_output(info.name, self.arrays[info.name])
        self._is_allocated = True
        self.ends = {index: self.arrays[info.name] for index, info in self._ends.items()}
        self.fed = {info.index: self.arrays[info.name] for info in self.network.inputs}

    def invoke(self) -> None:
        if not self._is_allocated:
            self._require_allocated(RuntimeError)
        try:
            results = self.execution.run()
        except nnjit.Error as error:
            raise RuntimeError(str(error)) from error
        for info in self._late:
            self.arrays[info.name] = self.ends[info.index] = results[info.name]

    def write(self, info: nnjit.TensorInfo, value: Any) -> None:
        self._require_allocated(ValueError)
        array, target = np.asarray(value), self.arrays[info.name]
        is_text = target.dtype.hasobject and array.dtype.kind in "OSU"
        if array.shape != target.shape or not (is_text or array.dtype.name == target.dtype.name):
            needed, found = (f"{each.dtype}{list(each.shape)}" for each in (target, array))
            raise ValueError(f"input {info.name!r} must be {needed}, got {found}")
        target[...] = np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array

    def read(self, index: int) -> Array:
        self._require_allocated(ValueError)
        if index in self._ends:
            return self.arrays[self._ends[index].name]
        if not 0 <= index < len(self.tensors):
            raise ValueError(f"there is no tensor {index}; the model has {len(self.tensors)}")
        tensor, content = self.tensors[index]
        if content is not None:
            return content
        if self.network.graph.variables:
            raise ValueError("the inner tensors of a model with state cannot be read")
        inputs = {info.name: self.arrays[info.name] for info in self.network.inputs}
        return np.asarray(self.network.run(inputs, outputs=[tensor.name])[tensor.name])

    def details(self, info: nnjit.TensorInfo) -> Details:
        shape = self.arrays[info.name].shape if info.name in self.arrays else info.default_shape or ()
        signature = (
            shape if None not in (info.shape or ()) else [-1 if n is None else n for n in info.shape or ()]
        )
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

    def _require_allocated(self, error: type[Exception]) -> None:
        if not self._is_allocated:
            raise error("call allocate_tensors() first")


def _read(path: Path) -> bytes | Path:
    """Return what each signature is loaded from. A saved model loads only by its path."""
    return path.absolute() if is_saved_model(path) else path.read_bytes()


def _require_main(subgraph_index: int) -> None:
    if subgraph_index != 0:
        raise ValueError(f"only the tensors of subgraph 0 can be reached, not those of {subgraph_index}")


def _zeros(info: nnjit.TensorInfo, shape: Sequence[Any]) -> Array:
    return np.full([max(size, 0) for size in shape], "" if info.dtype.hasobject else 0, info.dtype)
