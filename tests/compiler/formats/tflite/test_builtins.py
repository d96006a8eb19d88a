"""Each operator that LiteRT has, against its reference kernels."""

import numpy as np
import pytest

from nnjit.compiler.formats.tflite import supported_operators
from tests.litert import KERNEL_SETS, REFERENCE, litert
from tests.tflite_cases import CASES, State

TESTED_ELSEWHERE = {
    "test_subgraphs": "ASSIGN_VARIABLE CALL_ONCE IF READ_VARIABLE STABLEHLO_COMPOSITE VAR_HANDLE WHILE",
    "test_tensors": "DENSIFY",
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
def test_operator_matches_litert(load, case):
    # The reference kernel's window lacks its last channel, unlike TensorFlow's and LiteRT's usual one.
    kernels = KERNEL_SETS[1] if case.op == "LOCAL_RESPONSE_NORMALIZATION" else REFERENCE
    writer = case.writer()
    judge = litert(writer.to_bytes(), kernels)
    with load(writer).execution() as execution:
        for index, array in enumerate(case.inputs):
            execution.set_input(index, array)
        for _ in range(2 if any(isinstance(x, State) for x in case.operands) else 1):
            for actual, expected in zip(execution.run().values(), judge(case.inputs), strict=True):
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                rtol, atol = (1e-5, 1e-5) if actual.dtype.kind == "f" else (0, case.steps)
                np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)


def test_every_builtin_has_a_test():
    tested = {case.op for case in CASES}.union(*map(str.split, TESTED_ELSEWHERE.values()))
    assert set(supported_operators()["builtin"]) == tested - {"TFLite_Detection_PostProcess"}
