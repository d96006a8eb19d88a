"""An ONNX file as a `Model`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from nnjit.compiler.formats.model import Emitted, ExternalData, Item, Model
from nnjit.compiler.formats.onnx import schema
from nnjit.compiler.formats.onnx.emitter import Emitter
from nnjit.compiler.formats.onnx.library import Library
from nnjit.compiler.formats.onnx.syntax import Reader, domain_name, tensor_info, text, versions
from nnjit.compiler.formats.onnx.tensors import Storage
from nnjit.compiler.formats.onnx.wire import without_weights
from nnjit.compiler.graph import Value
from nnjit.compiler.ops.maps import DeclareMaps
from nnjit.errors import ModelError, require
from nnjit.types import CustomOp, ModelNode, ModelTensor, TensorInfo

if TYPE_CHECKING:
    from onnx import ModelProto


class OnnxModel(Model):
    """A parsed ONNX file, which errors call `label`. Its `external` data is read here, once."""

    format = "onnx"
    layout = "NCHW"

    def __init__(
        self,
        data: bytes | memoryview,
        *,
        label: str = "the model",
        external: ExternalData = None,
        custom_ops: Mapping[str, CustomOp] = {},
    ) -> None:
        proto = _parse(data, label)
        storage = Storage(external, data)
        reader = Reader(storage, versions(proto.opset_import))
        functions = {
            (domain_name(f.domain), text(f.name), text(f.overload)): reader.function(f)
            for f in proto.functions
        }
        self._library = Library(dict(custom_ops), functions)
        self._body = body = reader.graph(proto.graph)
        self._library.check(body, label)
        require(not body.captures, f"{label} reads {list(body.captures)[:8]}, which nothing in it defines")
        require(len(set(body.inputs)) == len(body.inputs), f"{label} has two inputs of one name")
        require(all(body.inputs) and all(body.outputs), f"{label} has an input or output without a name")

        self.external_files = tuple(storage.files)
        fed = (info for info in proto.graph.input if text(info.name) not in body.constants)
        self.inputs = tuple(tensor_info(info.name, info.type) for info in fed)
        self.outputs = tuple(tensor_info(info.name, info.type, is_output=True) for info in proto.graph.output)
        self.overridable = tuple(
            TensorInfo(name, value.array.shape, value.dtype)
            for name in body.inputs
            if (value := body.constants.get(name))
        )
        self.nodes = tuple(ModelNode(call.name, call.op, call.inputs, call.outputs) for call in body.calls)
        inner = (x for call in body.calls for graph in call.bodies for x in graph.walk())
        self.inner_names = tuple(sorted({name for call in inner for name in (call.name, call.op)}))
        self.metadata, self.header = _metadata(proto), _header(proto)

    def tensors(self, subgraph: int) -> list[ModelTensor]:
        constants = self._body.constants.items()
        stored = [ModelTensor(TensorInfo(name, x.array.shape, x.dtype), x.array) for name, x in constants]
        return [*super().tensors(subgraph), *stored]

    def emit(self, inputs: Mapping[str, Item]) -> Emitted:
        maps = {
            info.name: DeclareMaps(*info.map_types).apply(given)[0]
            for info in self.inputs
            if info.map_types and isinstance(given := inputs[info.name], Value)
        }
        tensors = Emitter(self._library).emit(self._body, {**inputs, **maps})
        del tensors[""]
        return Emitted(tensors)


def _parse(data: bytes | memoryview, label: str) -> ModelProto:
    try:
        proto: ModelProto = schema.Model.FromString(without_weights(memoryview(data)))
    except (DecodeError, ValueError) as error:
        raise ModelError(f"{label} is cut short or damaged, or is not an ONNX or TFLite model.") from error
    require(proto.graph.output, f"{label} has no graph with outputs: it is damaged, or is not a model.")
    # The versions come after the graph, so a file that is cut there still parses.
    require(proto.opset_import, f"{label} does not say which ONNX opset it uses: it seems to be cut short.")
    return proto


def _header(proto: ModelProto) -> dict[str, Any]:
    return {
        **{name: text(getattr(proto, name)) for name in ("producer_name", "domain", "doc_string")},
        "model_version": proto.model_version,
        "graph_name": text(proto.graph.name),
        "graph_doc_string": text(proto.graph.doc_string),
        "metadata_props": {text(entry.key): text(entry.value) for entry in proto.metadata_props},
    }


def _metadata(proto: ModelProto) -> dict[str, Any]:
    """The header's fields, and the file's own entries under their keys."""
    header = {
        name: text(getattr(proto, name)) for name in ("producer_name", "producer_version", "doc_string")
    }
    return {
        **{name: value for name, value in header.items() if value},
        "ir_version": proto.ir_version,
        "opsets": {domain or "ai.onnx": version for domain, version in versions(proto.opset_import).items()},
        **{text(entry.key): text(entry.value) for entry in proto.metadata_props},
    }
