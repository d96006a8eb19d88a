"""nnjit's operators against ONNX Runtime's CPU kernels, so that a new release shows what is missing."""

from collections import defaultdict

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema, get_all_opkernel_def

from nnjit.compiler.formats.onnx import standard, supported_operators
from nnjit.compiler.formats.onnx.registry import find_operator
from nnjit.compiler.formats.onnx.syntax import Call
from nnjit.compiler.formats.onnx.upgrades import upgrade_attributes
from tests.operator_page import LEFT_OUT

EXCUSED = {name for names in LEFT_OUT.values() for name in names}


def cpu_kernels():
    """The ranges of opsets that each operator has a kernel for, by domain and name."""
    ranges = defaultdict(set)
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            ranges[kernel.domain, kernel.op_name].add(kernel.version_range)
    return ranges


def lacks(schema):
    """What nnjit would refuse of a node that has every input and attribute of one version."""
    domain, version, attributes = schema.domain, schema.since_version, dict.fromkeys(schema.attributes)
    attributes = attributes if domain else upgrade_attributes(schema.name, version, attributes)
    call = Call("", domain, schema.name, "", version, ("x",) * len(schema.inputs), (), attributes)
    if not (operator := find_operator(call)):
        return [] if standard.definition_of(call) else ["the operator"]
    inputs = [f"input {i.name}" for index, i in enumerate(schema.inputs) if index >= operator._arity[1]]
    return inputs + [f"attribute {name}" for name in attributes if name not in operator._attributes]


@pytest.mark.parametrize("domain", ["", "ai.onnx.ml", "com.microsoft"], ids=lambda name: name or "ai.onnx")
def test_every_version_of_every_kernel_is_implemented(domain):
    kernels = {name: ranges for (home, name), ranges in cpu_kernels().items() if home == domain}
    schemas = [
        schema
        for schema in get_all_operator_schema()
        if schema.domain == domain
        and any(first <= schema.since_version <= last for first, last in kernels.get(schema.name, ()))
    ]
    assert kernels and {schema.name for schema in schemas} == kernels.keys()
    missing = {
        f"{schema.name}-{schema.since_version}": parts
        for schema in schemas
        if f"{domain}.{schema.name}" not in EXCUSED and (parts := lacks(schema))
    }
    assert not missing


def test_what_is_left_out_is_a_kernel_that_nnjit_lacks():
    kernels = {f"{domain}.{name}" for domain, name in cpu_kernels()}
    built_in = {f"{domain}.{name}" for domain, names in supported_operators().items() for name in names}
    assert kernels - built_in >= EXCUSED
