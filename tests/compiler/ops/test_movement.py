import itertools

import numpy as np
import pytest

from nnjit.compiler.graph import Assumptions, Graph, TensorType, Value, constant
from nnjit.compiler.ops import movement
from nnjit.compiler.ops.indexing import gather
from nnjit.errors import InputError, ModelError

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
BOUNDS = [None, -9, -4, -1, 0, 1, 3, 4, 9]


def content(value):
    assert (value.array.dtype, value.array.shape) == (value.dtype, value.shape)
    return value.array


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: movement.reshape(x, [4, -1]), X.reshape(4, -1)),
        (lambda x: movement.unsqueeze(x, 0, -1), X[None, ..., None]),
        (lambda x: movement.squeeze(movement.narrow(x, 1, 2, 1), -2), X[:, 2]),
        (lambda x: movement.transpose(x, [-1, 0, 1]), X.transpose(2, 0, 1)),
        (lambda x: movement.move_axis(x, 0, -1), np.moveaxis(X, 0, -1)),
        (lambda x: movement.broadcast(x, [5, 2, 3, 4]), np.stack([X] * 5)),
        (lambda x: movement.stack([x, -x], -1), np.stack([X, -X], -1)),
        (lambda x: movement.concat(movement.split(x, 2, [1, 0, 3])[::-1], -1), np.roll(X, -1, 2)),
        (lambda x: movement.flip(x, 1), X[:, ::-1]),
        (
            lambda x: movement.pad(x, [(0, 0), (-1, 0), (1, -2)]),
            np.pad(X[:, 1:, :2], [(0, 0), (0, 0), (1, 0)]),
        ),
        (lambda x: gather(x, constant([[2, -3]]), 1), X[:, [[2, 0]]]),
        (lambda x: gather(x, constant(-1), -1), X[..., -1]),
    ],
)
def test_builders_agree_with_numpy(build, expected):
    np.testing.assert_array_equal(content(build(constant(X))), expected, strict=True)


@pytest.mark.parametrize("step", [1, 2, 5, -1, -3])
def test_slices_follow_python(step):
    for start, stop in itertools.product(BOUNDS, BOUNDS):
        result = content(movement.slice_axis(constant(X), -1, start, stop, step))
        np.testing.assert_array_equal(result, X[..., start:stop:step], strict=True)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_of_an_open_axis_is_right_wherever_its_guards_hold(step):
    for start, stop in itertools.product(BOUNDS[::2], BOUNDS[1::2]):
        with Assumptions().active() as build:
            x = Value(TensorType(X.dtype, (build.size("n", 6),)))
            graph = Graph([x], [movement.slice_axis(x, 0, start, stop, step)])
        sizes = [n for n in range(13) if all(guard.holds({"n": n}) for guard in build.guards)]
        assert 6 in sizes
        for n in sizes:
            (result,) = graph.evaluate([X.ravel()[:n]], {"n": n})
            assert result.tolist() == list(range(n))[start:stop:step]


@pytest.mark.parametrize("pads", [[(0, 1), (2, 0), (1, 3)], [(0, 0), (7, 7), (9, 9)]], ids=["short", "long"])
@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric", "edge", "wrap"])
def test_pads_follow_numpy(mode, pads):
    np.testing.assert_array_equal(content(movement.pad(constant(X), pads, mode)), np.pad(X, pads, mode))


def test_a_pad_decomposes_into_concats():
    node = movement.pad(constant(X), [(1, 0), (0, 0), (2, 1)], fill=7).producer
    np.testing.assert_array_equal(content(node.op.decompose(*node.inputs)), node.output.array)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: movement.reshape(x, [5, -1]),
        lambda x: movement.reshape(x, [-1, -1]),
        lambda x: movement.transpose(x, [0, 0, 1]),
        lambda x: movement.squeeze(x, 0),
        lambda x: movement.narrow(x, 2, 3, 2),
        lambda x: movement.broadcast(x, [2, 3, 8]),
        lambda x: movement.concat([x, movement.move_axis(x, 1, 2)], 0),
        lambda x: movement.split(x, 2, [1, 1]),
        lambda x: gather(x, constant(3), 1),
    ],
)
def test_sizes_that_do_not_fit_are_refused(build):
    with pytest.raises(ModelError):
        build(constant(X))


def test_an_index_from_data_is_checked():
    with pytest.raises(InputError, match="index -4 is out of range"):
        content(gather(constant(X), constant([0, -4]), 1))
