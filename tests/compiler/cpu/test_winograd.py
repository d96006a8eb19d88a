import numpy as np
import pytest

from nnjit.compiler.cpu.winograd_scheme import Axis, Scheme
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import relu
from nnjit.compiler.ops.windows import Conv, Window
from tests.compiler.kernels.test_special_values import check_each_result, hard_feature_maps
from tests.compilers import on_the_best_target
from tests.guarded import Guarded

SAME = [(1, 1), (1, 1)]
AS_IT_IS = (1, 1)


@pytest.mark.parametrize(
    ("shape", "columns"), [((2, 15, 22, 35), 43), ((1, 6, 10, 128), 128), ((1, 32, 32, 16), 16)]
)
def test_winograd(check, conv, normal, shape, columns):
    layer = conv(shape[-1], columns, (3, 3), None, None, [(1, 1), (2, 0)])
    guarded = check(lambda x, y: relu(layer(x) + y), normal(*shape), normal(*shape[:-1], columns), threads=2)
    assert "Winograd" in guarded.program.steps[0].label


@pytest.mark.parametrize(("depth", "columns", "groups"), [(74, 96, 2), (15, 48, 3)])
def test_winograd_in_groups(check, conv, normal, force_winograd, depth, columns, groups):
    force_winograd((4, 3), (4, 3))
    layer = conv(depth, columns, (3, 3), None, None, SAME, groups=groups)
    check(layer, normal(1, 7, 13, depth), threads=4)


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize(("left", "right", "largest"), [("uint8", "int8", 127), ("int8", "int16", 226)])
def test_integer_winograd_is_exact_on_full_range_data(check, rng, force_winograd, tile, left, right, largest):
    force_winograd((tile, 3), (tile, 3))
    w = rng.choice([-largest - 1, largest], (3, 3, 62, 21)).astype(right)
    w[..., 0], w[..., 1] = largest, -largest - 1
    x = rng.choice([np.iinfo(left).min, np.iinfo(left).max], (2, 9, 14, 62)).astype(left)
    x[0, :5, :5] = np.iinfo(left).max
    guarded = check(lambda x: Conv.of(x, constant(w), window=Window.of((3, 3), pads=SAME), fill=7), x)
    assert "Winograd" in guarded.program.steps[0].label


def test_integer_winograd_declines_what_would_overflow():
    scheme = Scheme(*[Axis(3, 1, 1, 4, 3)] * 2, whole=True)
    assert scheme.is_exact(227, 2**25 - 1)
    assert not scheme.is_exact(228, 1)
    assert not scheme.is_exact(1, 2**25)


@on_the_best_target
@pytest.mark.parametrize(
    ("window", "down", "across", "groups", "dynamic_axes"),
    [
        (Window.of((7, 1), None, (3, 1), [(9, 9), (0, 0)]), (5, 4), AS_IT_IS, 1, (1,)),
        (Window.of((3, 5), (2, 1), None, [(1, 1), (2, 2)]), AS_IT_IS, (4, 5), 2, ()),
        (Window.of((3, 3), None, (2, 3), [(2, 2), (3, 0)]), (4, 3), (2, 3), 1, ()),
        (Window.of((4, 7), (2, 2), None, [(1, 0), (3, 0)]), (5, 2), (4, 3), 1, (1, 2)),
    ],
    ids=["long and dilated", "one axis", "dilated", "strided"],
)
def test_any_window_keeps_to_itself(
    compiler, rng, normal, force_winograd, window, down, across, groups, dynamic_axes
):
    def layer(x, w):
        return Conv.of(x, w, window=window, groups=groups)

    force_winograd(down, across)
    shape, w = (1, 22, 19, 19 * groups), normal(*window.kernel, 19, 21 if groups == 1 else 32)
    w[rng.random(w.shape) < 0.1] = 0
    guarded = Guarded(
        compiler, lambda x: layer(x, constant(w)), normal(*shape), threads=2, dynamic_axes=dynamic_axes
    )
    edged = normal(*shape)
    edged[:, -1], edged[:, :, -1] = np.nan, 1e9
    for x in [normal(*shape), edged, *hard_feature_maps(rng, shape, groups)]:
        check_each_result(guarded, layer, x, w)
    if dynamic_axes:
        check_each_result(guarded, layer, normal(1, 5, *shape[2:]), w)


@on_the_best_target
def test_integers_are_exact_in_pieces(check, rng, force_winograd):
    force_winograd((3, 4), (3, 2))
    w, window = rng.integers(-128, 128, (7, 4, 18, 21), "int8"), Window.of((7, 4), (1, 2), (2, 1), SAME)
    x = rng.integers(0, 256, (1, 27, 15, 18), "uint8")
    assert (
        "Winograd"
        in check(lambda x: Conv.of(x, constant(w), window=window, fill=7), x).program.steps[0].label
    )
