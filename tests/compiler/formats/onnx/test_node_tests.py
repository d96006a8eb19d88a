"""ONNX's own node tests, through `nnjit.onnx_backend`: each passes, or is refused by name."""

import functools
import random
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import nnjit
from nnjit import onnx_backend

pytestmark = pytest.mark.xdist_group("onnx-node-tests")

REFUSED = {
    *("Adagrad", "Adam", "Momentum"),
    *("DequantizePacked", "ImageDecoder"),
}
RANDOM = "test_bernoulli"


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in load_model_tests(kind="node") if not case.name.startswith(RANDOM)]


def content(item):
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return [*map(content, item)] if isinstance(item, list | tuple) else item


def assert_same(actual, expected, case):
    """By the rules of ONNX's runner."""
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected)
        for pair in zip(actual or [], expected or [], strict=True):
            assert_same(*pair, case)
        return
    expected = np.asarray(expected)
    expected = expected.astype(object) if expected.dtype.kind == "U" else expected
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    rtol = max(case.rtol, 2**-6) if expected.dtype == ml_dtypes.bfloat16 else case.rtol
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def passes(case, backends):
    if refused := REFUSED & {node.op_type for node in case.model.graph.node}:
        with pytest.raises(nnjit.UnsupportedError, match=refused.pop()):
            onnx_backend.prepare(case.model, backends=backends)
        return False
    prepared = onnx_backend.prepare(case.model, backends=backends)
    with prepared.network:
        for inputs, outputs in case.data_sets:
            assert_same(list(prepared.run(content(inputs))), content(outputs), case)
    return True


def count_passes(chosen, backends):
    passed, failures = 0, []
    for case in chosen:
        try:
            passed += passes(case, backends)
        except Exception as error:
            failures.append(f"{case.name}: {' '.join(repr(error).split())[:300]}")
    assert not failures, "\n".join([f"{len(failures)} failed:", *failures])
    return passed


@pytest.mark.slow
def test_on_the_reference_backend():
    assert count_passes(cases(), ["reference"]) >= 0.95 * len(cases())


def test_a_sample_on_the_default_backends():
    assert count_passes(random.Random(0).sample(cases(), 80), None) >= 70


@pytest.mark.slow
def test_on_the_default_backends():
    assert count_passes(cases(), None) >= 0.95 * len(cases())
