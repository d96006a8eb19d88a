"""nnjit's own declarations and decoding, against those of the `onnx` package."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnjit
from nnjit.compiler.formats.onnx import schema
from nnjit.compiler.formats.onnx.tensors import Storage


def test_each_field_is_onnx_s():
    pending, seen = [(schema.Model.DESCRIPTOR, onnx.ModelProto.DESCRIPTOR)], set()
    while pending:
        ours, theirs = pending.pop()
        seen.add((ours, theirs))
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            wire_type = other.TYPE_INT32 if other.enum_type else other.type
            assert (field.number, field.type, field.has_presence) == (
                other.number,
                wire_type,
                other.has_presence,
            )
            if field.message_type and (field.message_type, other.message_type) not in seen:
                pending.append((field.message_type, other.message_type))
    assert all(kind == getattr(onnx.AttributeProto, kind.name) for kind in schema.AttributeType)
    assert schema.EXTERNAL == onnx.TensorProto.EXTERNAL


@pytest.mark.parametrize("code", [*range(1, 14), 16, 17, 22], ids=onnx.TensorProto.DataType.Name)
def test_elements_decode_from_bytes_and_from_a_list(code):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    array = np.array([["é", ""]], object) if dtype.kind == "O" else np.array([[-1, 0, 3]]).astype(dtype)
    for tensor in (numpy_helper.from_array(array), helper.make_tensor("", code, array.shape, array.ravel())):
        data = onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])).SerializeToString()
        decoded = Storage().dense(schema.Model.FromString(data).graph.initializer[0])
        assert decoded.dtype == dtype and decoded.tolist() == array.tolist()


def test_large_weights_that_were_once_external():
    """`onnx.load` brings external data in, and leaves a `data_location` that says so."""
    array = np.arange(1 << 15, dtype=np.float32)
    tensor = numpy_helper.from_array(array, "w")
    tensor.data_location = onnx.TensorProto.DEFAULT
    x, y = (helper.make_tensor_value_info(name, tensor.data_type, array.shape) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "", [x], [y], [tensor])
    with nnjit.load(helper.make_model(graph).SerializeToString(), backends=["reference"]) as network:
        np.testing.assert_array_equal(network.run({"x": array})["y"], 2 * array)
