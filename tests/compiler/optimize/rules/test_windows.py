import numpy as np
import pytest

from nnjit.compiler.graph import Graph, TensorType, Value
from nnjit.compiler.ops.movement import pad
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.optimize import optimize
from nnjit.errors import UnsupportedError
from tests.compiler.optimize.support import conv, optimized, pool, weights

IMAGE = ("n", 4, 4, 4)
SPACE = [(0, 0), (1, 2), (0, 1), (0, 0)]


@pytest.mark.parametrize(
    ("build", "folds"),
    [
        (lambda x: conv(pad(x, SPACE), 3, 3), True),
        (lambda x: pool(pad(x, SPACE), "sum", 1), True),
        (lambda x: pool(pad(x, SPACE, fill=-np.inf), "maximum"), True),
        (lambda x: pool(pad(x, SPACE), "maximum"), False),
        (lambda x: conv(pad(x, SPACE, fill=1), 3, 3), False),
        (lambda x: conv(pad(x, [(0, 0), (1, 1), (1, 1), (0, 2)]), 3), False),
        (lambda x: conv(pad(x, [(1, 0), (1, 1), (1, 1), (0, 0)]), 3), False),
    ],
)
def test_a_pad_folds_only_where_the_window_pads_alike(build, folds):
    assert ("Pad" not in optimized(build, IMAGE).kinds) == folds


@pytest.mark.parametrize("function", ["maximum", "sum"])
@pytest.mark.parametrize(
    ("window", "pools"),
    [
        (Window.of([5, 7], pads=[(2, 1), (0, 3)]), 2),
        (Window.of([5, 5], dilations=[2, 1], pads=[(4, 4), (6, 0)]), 2),
        (Window.of([3, 3], pads=[(1, 1), (1, 1)]), 1),
        (Window.of([5, 5], [2, 2]), 1),
        (Window.of([8, 8]), 1),
    ],
)
def test_large_overlapping_pools_separate(window, pools, function):
    result = optimized(lambda x: Pool.of(x, window=window, function=function), ("n", 8, 8, 3))
    assert result.kinds == {"Pool": pools}


@pytest.mark.parametrize(
    ("window", "left"),
    [
        (Window.of([3, 3], None, [4, 3], [(4, 4), (3, 3)]), (1, 3)),
        (Window.of([11, 9], [1, 3], None, [(5, 5), (6, 2)]), (7, 6)),
        (Window.of([2, 3], None, [10, 1], [(5, 5), (9, 0)]), (2, 3)),
    ],
)
def test_taps_that_meet_only_padding_go(window, left):
    convolved = optimized(lambda x: Conv.of(x, weights(*window.kernel, 4, 5), window=window), IMAGE)
    pooled = optimized(lambda x: Pool.of(x, window=window, function="maximum"), IMAGE)
    assert convolved.only(Conv).op.window.kernel == left
    assert np.prod([n.op.window.kernel for n in pooled.nodes], 0).tolist() == list(left)


def test_absurd_padding_is_refused_unless_it_can_be_dropped():
    def graph(taps):
        x, window = Value(TensorType(np.dtype("f"), (1, 8, 8, 4))), Window.of([1, taps], None, [1, 2**24])
        return Graph([x], [Conv.of(x, weights(1, taps, 1, 4), window=window.same((8, 8)), groups=4)])

    optimize(odd := graph(3))
    assert not odd.nodes[0].op.window.is_padded
    with pytest.raises(UnsupportedError, match="bytes of padding"):
        optimize(graph(4))


def test_the_reference_refuses_padding_that_no_tensor_could_hold():
    conv = Conv(Window.of([1, 3], dilations=[1, 2**61]).same((5, 5)))
    with pytest.raises(UnsupportedError, match="a padded input"):
        conv.reference(np.ones((1, 5, 5, 1), "f"), np.ones((1, 3, 1, 1), "f"))


def test_the_reference_pools_a_window_that_is_nearly_all_padding():
    x = np.arange(12, dtype="f").reshape(1, 3, 4, 1)
    pool = Pool(Window.of([2**62 + 1, 2], [2, 2]).same((3, 4)), "sum")
    assert pool.reference(x)[0, ..., 0].tolist() == [[27, 39], [27, 39]]
