"""`from nnjit.compat.litert import Interpreter` in place of LiteRT's or `tflite_runtime`'s."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import nnjit
from nnjit.compat._shared import as_runtime_error, is_saved_model
from nnjit.compat.litert.subgraph import Details, Subgraph, copy_out, details
from nnjit.types import Array, ModelTensor

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]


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
            self._main = Subgraph(self._content, None, self._options)
        except (OSError, nnjit.ModelError) as error:
            raise ValueError(str(error)) from error
        self._subgraphs = {0: self._main}
        self._declared = cache(self._main.network.tensors)

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def invoke(self) -> None:
        try:
            self._main.outputs = self._main.run()
        except nnjit.Error as error:
            raise RuntimeError(str(error)) from error

    def get_input_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.network.inputs))

    def get_output_details(self) -> list[Details]:
        return list(map(self._main.details, self._main.network.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        describe = subgraph.details if (subgraph := self._subgraphs.get(subgraph_index)) else details
        return [describe(tensor.info) for tensor in self._declared(subgraph_index)]

    def num_subgraphs(self) -> int:
        return int(self._main.network.metadata["subgraphs"])

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        self._main.resize(self._main.input(input_index), tensor_size, strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        if (known := self._main.numeric_inputs.get(tensor_index)) and type(value) is np.ndarray:
            target, dtype, shape = known
            if value.dtype is dtype and value.shape == shape:
                target[...] = value
                return
        self._main.write(self._main.input(tensor_index), value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        if not subgraph_index and (name := self._main.numeric_outputs.get(tensor_index)):
            return self._main.outputs[name].copy()
        info, content = self._find(tensor_index, subgraph_index)
        if content is not None:
            return copy_out(content)
        if subgraph_index not in self._subgraphs:
            raise ValueError(
                f"tensor {info.name!r} has no content: subgraph {subgraph_index} is the body of a loop "
                "or a branch, or a signature that has not run"
            )
        return copy_out(self._subgraphs[subgraph_index].read(info))

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor itself, so that a caller can fill or read it with no copy."""
        info, content = self._find(tensor_index, 0)
        return lambda: self._main.view(info) if content is None else content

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
            self._subgraphs[signature["subgraph"]] = Subgraph(self._content, signature_key, self._options)
        return SignatureRunner(self._subgraphs[signature["subgraph"]], signature)

    def _find(self, index: int, subgraph_index: int) -> ModelTensor:
        if (subgraph := self._subgraphs.get(subgraph_index)) and index in subgraph.ends:
            return ModelTensor(subgraph.ends[index])  # The others take a second reading of the file.
        if not 0 <= index < len(tensors := self._declared(subgraph_index)):
            raise ValueError(f"there is no tensor {index}; the subgraph has {len(tensors)}")
        return tensors[index]


class SignatureRunner:
    """Call it with the inputs by name. It resizes them as needed."""

    def __init__(self, subgraph: Subgraph, signature: Mapping[str, Any]) -> None:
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
        with as_runtime_error():
            self._subgraph.outputs = self._subgraph.run()
        return {alias: copy_out(self._subgraph.read(info)) for alias, info in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {alias: self._subgraph.details(info) for alias, info in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {alias: self._subgraph.details(info) for alias, info in self._outputs.items()}


def _read(path: Path) -> bytes | Path:
    """Return what each signature is loaded from. A saved model loads only by its path."""
    return path.absolute() if is_saved_model(path) else path.read_bytes()
