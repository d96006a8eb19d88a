"""An error speaks of the user's model: its names, its layout and its sizes."""

import re

import numpy as np
import pytest

import nnjit
from nnjit.compiler.formats.reporting import with_sizes
from nnjit.compiler.graph import Assumptions, dims
from tests.onnx_writer import parse, run

WEIGHTS = {"w": np.ones((4, 1, 3, 3), np.float32), "wide": np.ones((4, 5, 1, 1), np.float32)}


def message(graph, feed, **constants):
    with pytest.raises(nnjit.Error) as caught:
        run(parse(graph, **constants), feed)
    return str(caught.value)


@pytest.mark.parametrize("declared", ["1, 1, 2, 2", "n, 1, h, w"])
@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("Conv(image, w)", "a window of [3, 3] does not fit a space of [2, 2]"),
        ("MaxPool<kernel_shape = [7, 7]>(image)", "a window of [7, 7] does not fit a space of [2, 2]"),
        ("Conv(image, wide)", "its weights need 5 input channels, got 1"),
        ("ConvTranspose(image, wide)", "its weights need 4 input channels, got 1"),
        ("Conv<group = 3>(image, wide)", "4 output channels do not split into 3 groups"),
        ("MaxRoiPool<pooled_shape = [1, 1]>(image, w)", "regions of [N, 5]"),
    ],
)
def test_shapes_are_shown_in_the_model_s_layout(declared, node, problem):
    graph = f"g (float[{declared}] image) => (float[] y) {{ [layer] y = {node} }}"
    text = message(graph, np.ones((1, 1, 2, 2), np.float32), **WEIGHTS)
    assert "'layer'" in text and problem in text and "[1, 2, 2, 1]" not in text
    assert re.search(r"'image' float32\[1, 1, (2, 2|\?, \?)\]", text)  # At load, open sizes are unknown.


def test_sizes_that_data_decides_are_shown_as_numbers():
    graph = "g (float[3] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }"
    assert "cannot reshape float32[3] to [2, 2]" in message(graph, [np.ones(3, np.float32), np.int64([2, 2])])


def test_an_input_is_not_called_by_its_number():
    graph = "g (float[3] x, float[2] low) => (float[] y) { y = Clip(x, low) }"
    assert "needs a scalar, got float32[2]." in message(graph, [np.ones(n, np.float32) for n in (3, 2)])


def test_every_form_of_dimension_is_evaluated():
    assumptions = Assumptions()
    n, m = assumptions.size("in0.1", 7), assumptions.size("in0.10", 12)
    found, guess = assumptions.unknown("/a/b(1)#1", actual=-5), assumptions.size("in1.0", 1, guessed=True)
    sizes = [
        n,
        3 - 2 * n * m,
        (n + 2) // 4 * 3 + m,
        dims.maximum(m // n, found) * m,
        found // 2,
        guess // 2 + n,
    ]
    with assumptions.active():
        assert with_sizes(f"float32{sizes}") == "float32[7, -165, 18, 12, -3, ?]"
