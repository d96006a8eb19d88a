"""The part of `onnx.proto` that nnjit reads, declared to protobuf.

The `onnx` package has these classes too, but importing it takes longer than importing most models.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_MESSAGES = {
    "Model": """int64:ir_version=1 string:producer_name=2 string:producer_version=3 string:domain=4
        int64:model_version=5 string:doc_string=6 Graph:graph=7
        OperatorSetId[]:opset_import=8 Entry[]:metadata_props=14 Function[]:functions=25""",
    "OperatorSetId": "string:domain=1 int64:version=2",
    "Entry": "string:key=1 string:value=2",
    "Graph": """Node[]:node=1 string:name=2 Tensor[]:initializer=5 string:doc_string=10 ValueInfo[]:input=11
        ValueInfo[]:output=12 ValueInfo[]:value_info=13 SparseTensor[]:sparse_initializer=15""",
    "Function": """string:name=1 string[]:input=4 string[]:output=5 Node[]:node=7
        OperatorSetId[]:opset_import=9 string:domain=10 Attribute[]:attribute_proto=11 string:overload=13""",
    "Node": """string[]:input=1 string[]:output=2 string:name=3 string:op_type=4 Attribute[]:attribute=5
        string:domain=7 string:overload=8""",
    "Attribute": """string:name=1 float:f=2 int64:i=3 bytes:s=4 Tensor:t=5 Graph:g=6 float[]:floats=7
        int64[]:ints=8 bytes[]:strings=9 Tensor[]:tensors=10 Type:tp=14 int32:type=20
        string:ref_attr_name=21 SparseTensor:sparse_tensor=22""",
    "Tensor": """int64[]:dims=1 int32:data_type=2 float[]:float_data=4 int32[]:int32_data=5
        bytes[]:string_data=6 int64[]:int64_data=7 string:name=8 bytes:raw_data=9 double[]:double_data=10
        uint64[]:uint64_data=11 Entry[]:external_data=13 int32:data_location=14""",
    "SparseTensor": "Tensor:values=1 Tensor:indices=2 int64[]:dims=3",
    "ValueInfo": "string:name=1 Type:type=2",
    "Type": """TensorType:tensor_type=1 Container:sequence_type=4 Map:map_type=5 Unread:opaque_type=7
        Unread:sparse_tensor_type=8 Container:optional_type=9""",
    "TensorType": "int32:elem_type=1 Shape:shape=2",
    "Container": "Type:elem_type=1",
    "Map": "int32:key_type=1 Type:value_type=2",
    "Shape": "Dimension[]:dim=1",
    "Dimension": "int64:dim_value=1 string:dim_param=2",
    "Unread": "",
}
"""Each field is type:name=number, and [] marks a repeated one."""

EXTERNAL = 1
"""The `data_location` of a tensor that lies in another file."""


class AttributeType(IntEnum):
    FLOAT, INT, STRING, TENSOR, GRAPH = 1, 2, 3, 4, 5
    FLOATS, INTS, STRINGS, TENSORS = 6, 7, 8, 9
    SPARSE_TENSOR, TYPE_PROTO = 11, 13


def _message_classes() -> dict[str, Any]:
    file, fields = descriptor_pb2.FileDescriptorProto(name="onnx.proto"), descriptor_pb2.FieldDescriptorProto
    for message_name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for declaration in declarations.split():
            type, name, number = declaration.replace("=", ":").split(":")
            label = fields.LABEL_REPEATED if type.endswith("[]") else fields.LABEL_OPTIONAL
            field, type = message.field.add(name=name, number=int(number), label=label), type.rstrip("[]")
            if type in _MESSAGES:
                field.type, field.type_name = fields.TYPE_MESSAGE, f".{type}"
            else:
                field.type = fields.Type.Value(f"TYPE_{type.upper()}")
    classes: dict[str, Any] = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return classes


_CLASSES = _message_classes()
Model, Function, Tensor = (_CLASSES[name] for name in ("Model", "Function", "Tensor"))
