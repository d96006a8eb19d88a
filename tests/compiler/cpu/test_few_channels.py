import numpy as np
import pytest

from nnjit.compiler.cpu.few_channels import FewChannels
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import apply, relu
from nnjit.compiler.ops.movement import transpose
from nnjit.compiler.ops.windows import Conv, Pool, Window

SAME = [(1, 1), (1, 1)]


@pytest.fixture(autouse=True)
def uses_the_kernel(monkeypatch):
    emitted, emit = [], FewChannels.emit
    monkeypatch.setattr(FewChannels, "emit", lambda *arguments: emitted.append(emit(*arguments)))
    yield
    assert emitted


@pytest.mark.parametrize(
    ("shape", "columns", "groups", "window"),
    [
        ((2, 301, 1), 1, 1, [(31,), (2,), None, [(15, 3)]]),
        ((2, 5, 7, 2), 1, 1, [(3, 3), None, None, SAME]),
        ((1, 9, 75, 3), 3, 3, [(2, 5), (1, 2), (2, 3), [(0, 2), (4, 1)]]),
        ((1, 6, 21, 3), 2, 1, [(3, 3)]),
        ((1, 4, 5, 19, 2), 2, 2, [(3, 1, 3), (2, 1, 1), None, [(1, 1), (0, 0), (1, 0)]]),
        ((1, 4, 5, 19, 2), 3, 1, [(2, 2, 2)]),
    ],
)
def test_convolution(check, conv, normal, shape, columns, groups, window):
    layer = conv(shape[-1], columns, *window, groups=groups)
    check(lambda x: apply("tanh", layer(x)), normal(*shape), threads=2)


@pytest.mark.parametrize(("function", "dtype"), [("maximum", "uint8"), ("maximum", "f"), ("sum", "f")])
def test_pools_of_any_width(check, normal, function, dtype):
    def picture(width):
        return (-np.abs(normal(2, 5, width, 3)) * 30 - 1).astype("int8").astype(dtype)

    window = Window.of((3, 3), None, None, SAME)
    guarded = check(lambda x: Pool.of(x, window=window, function=function), picture(40), dynamic_axes=(2,))
    for width in (1, 7, 17, 64, 263):
        guarded.check(picture(width))


def test_a_nan_reaches_only_its_own_windows(check, normal):
    x = normal(1, 5, 6, 30, 1)
    x[0, 2, 3, 17] = np.nan
    window = Window.of((3, 1, 2), None, None, [(1, 1), (0, 0), (0, 1)])
    check(lambda x: Pool.of(x, window=window, function="maximum"), x, tolerance=0)


def test_bytes_and_weights_that_come_at_run_time(check, rng, normal):
    window, w = Window.of((3, 3), None, None, SAME), constant(rng.integers(-128, 128, (3, 3, 3, 2), np.int8))
    check(lambda x: Conv.of(x, w, window=window, fill=77), rng.integers(0, 256, (2, 6, 27, 3), np.uint8))
    check(lambda x, w: Conv.of(x, w, window=window), normal(1, 5, 21, 2), normal(3, 3, 2, 3))


def test_planes_are_read_in_place_and_between_other_layers(check, conv, normal):
    blur, grow, shrink = conv(3, 3, (3, 3), groups=3), conv(3, 16, (3, 3)), conv(16, 3, (1, 1))
    guarded = check(lambda x: blur(transpose(x, (0, 2, 3, 1))), normal(1, 3, 9, 37))
    assert [step.scratch for step in guarded.program.steps] == [0]
    check(lambda x: blur(shrink(relu(grow(blur(x))))), normal(1, 60, 131, 3), threads=2)
