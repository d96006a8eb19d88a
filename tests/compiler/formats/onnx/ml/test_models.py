"""Linear models and support vector machines, against ONNX Runtime."""

import inspect

import numpy as np
import onnx
import pytest

from nnjit.compiler.formats.onnx.registry import ML, find_operator
from nnjit.compiler.formats.onnx.syntax import Call
from tests.ml_writer import like_peer, node

TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def test_every_attribute_of_every_version_is_taken():
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.domain == ML]
    assert len({schema.name for schema in schemas}) == 19
    for schema in schemas:
        operator = find_operator(Call("", ML, schema.name, "", schema.since_version, (), (), {}))
        assert set(schema.attributes) <= set(inspect.signature(operator.function).parameters), schema.name


@pytest.fixture
def floats(rng):
    return lambda count: rng.normal(size=count).tolist()


@pytest.fixture
def svc(rng, floats):
    def svc(classes, kernel, *, probability=False, transform="NONE"):
        counts, pairs = rng.integers(1, 4, classes).tolist(), classes * (classes - 1) // 2
        return node(
            "SVMClassifier",
            classlabels_ints=rng.permutation(50)[:classes].tolist(),
            vectors_per_class=counts,
            support_vectors=floats(sum(counts) * 3),
            coefficients=floats(sum(counts) * (classes - 1)),
            rho=floats(pairs),
            kernel_type=kernel,
            kernel_params=[0.3, 0.5, 3.0],
            prob_a=floats(pairs) if probability else None,
            prob_b=floats(pairs) if probability else None,
            post_transform=transform,
        )

    return svc


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_linear_classifiers(rng, floats, dtype):
    nodes = [
        node(
            "LinearClassifier",
            coefficients=floats(3 * rows),
            intercepts=floats(rows),
            post_transform=t,
            **labels,
        )
        for t in TRANSFORMS
        for rows, labels in [
            (1, {"classlabels_ints": [7, 3]}),
            (2, {"classlabels_strings": ["no", "yes"]}),
            (4, {"classlabels_ints": [3, 1, 2, 9]}),
        ]
    ]
    like_peer(nodes, x=(rng.normal(size=(20, 3)) * 2).astype(dtype))


def test_linear_regressors(rng, floats):
    nodes = [
        node(
            "LinearRegressor", coefficients=floats(3 * n), intercepts=intercepts, targets=n, post_transform=t
        )
        for t in TRANSFORMS
        for n, intercepts in [(1, None), (2, floats(2))]
    ]
    identity = {"coefficients": np.eye(3).ravel().tolist(), "targets": 3}
    nodes += [node("LinearRegressor", **identity, post_transform=t) for t in ("PROBIT", "SOFTMAX_ZERO")]
    x = np.float32([[0.2, 0, 0.9], [0.5, 0.01, 1], [0, 0, 0]])
    like_peer(nodes, x=x)


def test_support_vector_regressors(rng, floats):
    machine = {"n_supports": 5, "support_vectors": floats(15), "coefficients": floats(5), "rho": [0.1]}
    nodes = [
        node(
            "SVMRegressor", **machine, kernel_type=kernel, kernel_params=[0.3, 0.5, 2.0], one_class=one_class
        )
        for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
        for one_class in (0, 1)
    ]
    nodes.append(node("SVMRegressor", coefficients=floats(3), rho=[0.5], kernel_params=[0.0] * 3))
    like_peer(nodes, x=rng.normal(size=(20, 3)).astype(np.float32))


def test_a_radial_kernel_is_exact_far_from_the_origin_and_at_infinity(rng):
    vectors = (rng.normal(size=(6, 3)) * 300 + 5000).astype(np.float32)
    x = np.vstack([vectors + rng.normal(size=(6, 3)), [np.inf, 0, 0]]).astype(np.float32)
    machine = {"n_supports": 6, "support_vectors": vectors.ravel().tolist(), "coefficients": [1.0] * 6}
    nodes = [
        node("SVMRegressor", **machine, rho=[0.0], kernel_type="RBF", kernel_params=[gamma, 0, 0])
        for gamma in (0.5, 1e-5)
    ]
    like_peer(nodes, x=x)


def test_support_vector_classifiers(rng, floats, svc):
    nodes = [
        svc(classes, kernel, probability=probability)
        for classes, kernel in [(2, "RBF"), (3, "POLY"), (4, "SIGMOID"), (5, "LINEAR"), (12, "RBF")]
        for probability in (False, True)
    ]
    nodes += [svc(classes, "RBF", transform=t) for classes in (2, 3) for t in ("LOGISTIC", "SOFTMAX")]
    linear = {"coefficients": floats(9), "rho": [0.5], "kernel_params": [0.0] * 3}
    nodes.append(node("SVMClassifier", **linear, classlabels_strings=["a", "b", "c"]))
    like_peer(nodes, x=rng.normal(size=(30, 3)).astype(np.float32))


def test_pairwise_coupling_compiles(rng, svc):
    like_peer(
        [svc(3, "RBF", probability=True)], backends=["cpu"], x=rng.normal(size=(19, 3)).astype(np.float32)
    )
