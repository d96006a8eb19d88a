"""Weights that a program supplies through `SessionOptions`, put into the model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

import onnx
from onnx import external_data_helper, numpy_helper

from nnjit import ModelError
from nnjit.types import Array


def with_initializers(
    source: str | bytes | os.PathLike[str], arrays: Mapping[str, Array], files: Mapping[str, memoryview]
) -> onnx.ModelProto:
    """Return the model with `arrays` as its initializers of those names, and with all external data read.

    External data comes from `files`, by name, or else from the model's folder. An array that the model has
    no initializer for is ignored, since one set of options may serve several models.
    """
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    folder = None if isinstance(source, bytes) else str(Path(source).parent)
    files = {PurePath(name).as_posix(): data for name, data in files.items()}
    try:
        model = onnx.load_model_from_string(content)
    except Exception as error:
        raise ModelError("the model is damaged, or is not an ONNX file") from error
    for name, tensor in _constants(model.graph):
        if name in arrays:
            _replace(tensor, name, arrays[name])
        elif external_data_helper.uses_external_data(tensor):
            _read_external(tensor, files, folder)
    return model


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield node.output[0] if node.op_type == "Constant" else "", attribute.t
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _constants(subgraph)


def _replace(tensor: onnx.TensorProto, name: str, array: Array) -> None:
    given = numpy_helper.from_array(array, tensor.name)
    if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
        stored = f"{onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)}{list(tensor.dims)}"
        raise ModelError(f"initializer {name!r} must be {stored}, got {array.dtype}{list(array.shape)}")
    tensor.CopyFrom(given)


def _read_external(tensor: onnx.TensorProto, files: Mapping[str, memoryview], folder: str | None) -> None:
    place = external_data_helper.ExternalDataInfo(tensor)
    if (data := files.get(PurePath(place.location).as_posix())) is not None:
        tensor.raw_data = bytes(data[place.offset :][: place.length])
    elif folder:
        external_data_helper.load_external_data_for_tensor(tensor, folder)
    else:
        raise ModelError(f"initializer {tensor.name!r} lies in {place.location!r}, which was not supplied")
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
