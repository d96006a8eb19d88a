"""The functions' signatures, against the schemas of the operators that ONNX Runtime has CPU kernels for."""

import inspect

import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema, get_all_opkernel_def

from nnjit.compiler.formats.onnx.registry import MICROSOFT, find_operator
from nnjit.compiler.formats.onnx.syntax import Call
from tests.operator_page import LEFT_OUT

EXCUSED = {name.removeprefix(f"{MICROSOFT}.") for names in LEFT_OUT.values() for name in names}
ON_CPU = {
    k.op_name for k in get_all_opkernel_def() if (k.domain, k.provider) == (MICROSOFT, "CPUExecutionProvider")
}
SCHEMAS = {
    s.name: s for s in get_all_operator_schema() if s.domain == MICROSOFT and s.name in ON_CPU - EXCUSED
}


@pytest.mark.parametrize("name", sorted(SCHEMAS))
def test_a_function_takes_all_that_its_schema_has(name):
    schema, operator = SCHEMAS[name], find_operator(Call("", MICROSOFT, name, "", 1, (), (), {}))
    parameters = inspect.signature(operator.function).parameters
    inputs = [p for p in parameters.values() if p.kind < p.KEYWORD_ONLY]
    assert len(inputs) >= len(schema.inputs) or inputs[-1].kind == inputs[-1].VAR_POSITIONAL
    for attribute in schema.attributes.values():
        parameter = parameters[attribute.name]
        assert parameter.kind == parameter.KEYWORD_ONLY
        default = onnx.AttributeProto.FromString(attribute._default_value)
        if default.type:
            value = onnx.helper.get_attribute_value(default)
            assert parameter.default == (value.decode() if isinstance(value, bytes) else pytest.approx(value))
