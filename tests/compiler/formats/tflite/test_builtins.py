"""Each operator that LiteRT has, against its reference kernels."""

import numpy as np
import pytest

import nnjit
from nnjit.compiler.formats.tflite import supported_operators
from tests.litert import KERNEL_SETS, REFERENCE, builtins_with_kernels, litert
from tests.tflite_cases import CASES, State
from tests.tflite_rare_cases import RARE_CASES

TESTED_ELSEWHERE = {
    "test_subgraphs": "ASSIGN_VARIABLE CALL_ONCE IF READ_VARIABLE VAR_HANDLE WHILE STABLEHLO_CASE "
    "STABLEHLO_COMPOSITE",
    "test_tables": "HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE",
    "test_tensors": "DENSIFY",
}
# The reference window of the first lacks its last channel, unlike TensorFlow's. The second has no reference.
JUDGED_BY_USUAL_KERNELS = ("LOCAL_RESPONSE_NORMALIZATION", "aeq.hadamard_rotation")
QUICKLY_COMPILED = ("CAST-saturates", "COMPLEX_ABS", "MUL", "NON_MAX_SUPPRESSION_V5", "STABLEHLO_GATHER")


def assert_matches_litert(net, case):
    kernels = KERNEL_SETS[1] if case.op in JUDGED_BY_USUAL_KERNELS else REFERENCE
    judge = litert(case.writer().to_bytes(), kernels)
    has_state = any(isinstance(x, State) for x in case.operands) or case.op.startswith(("RANDOM", "MULTI"))
    with net.execution() as execution:
        for index, array in enumerate(case.inputs):
            execution.set_input(index, array)
        for _ in range(4 if has_state else 1):
            pairs = list(zip(execution.run().values(), judge(case.inputs), strict=True))
            for actual, expected in pairs[:1] if case.op == "FULLY_CONNECTED" else pairs:  # Not its scratch.
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                if actual.dtype.kind in "fc":
                    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)
                elif case.steps:
                    np.testing.assert_allclose(actual.astype(int), expected.astype(int), 0, case.steps)
                else:
                    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
def test_operator_matches_litert(load, case):
    assert_matches_litert(load(case.writer()), case)


def _rare_runs():
    for case in RARE_CASES:
        marks = () if case.label.startswith(QUICKLY_COMPILED) else pytest.mark.slow
        yield pytest.param(case, ["reference"], id=f"reference-{case.label}")
        yield pytest.param(case, None, id=f"default-{case.label}", marks=marks)


@pytest.mark.parametrize(("case", "backends"), [*_rare_runs()])
def test_rare_operator_matches_litert(case, backends):
    with nnjit.load(case.writer().to_bytes(), backends=backends, threads=1) as net:
        assert_matches_litert(net, case)


def test_every_builtin_has_a_test():
    tested = {case.op for case in (*CASES, *RARE_CASES)}.union(*map(str.split, TESTED_ELSEWHERE.values()))
    assert set(supported_operators()["builtin"]) <= tested


def test_nnjit_has_every_builtin_that_litert_has_a_kernel_for():
    assert set(supported_operators()["builtin"]) == builtins_with_kernels()
