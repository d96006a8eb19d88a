import numpy as np
import pytest

from tests.compiler.formats.onnx.microsoft.support import Case, each, f, i8, i32, scales
from tests.onnx_writer import distance, run


def attending(directions, read, mixing=None, **settings):
    def each_way(*shape):
        return f(directions, *shape) / 2

    layer = [
        each_way(16, 3 + read),
        each_way(16, 4),
        each_way(32),
        i32([4, 2]),
        *f(2, directions, 2, 4),
        each_way(12),
    ]
    attention = [each_way(4, 6), each_way(5, 6), each_way(6), f(2, 7, 5), i32([3, 7]), mixing]
    return Case("AttnLSTM", f(4, 2, 3), *layer, *attention, hidden_size=4, outputs=3, **settings)


CASES = [
    attending(1, 5),
    attending(1, 5, direction="reverse", input_forget=1),
    attending(2, 2, f(2, 9, 2), direction="bidirectional", clip=0.7),
    attending(
        2,
        5,
        direction="bidirectional",
        activations=["HardSigmoid", "Tanh", "Softsign", "Sigmoid", "LeakyRelu", "Tanh"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)


@pytest.mark.parametrize("settings", [{}, {"clip": 0.5, "activations": ["Sigmoid", "Softsign", "Tanh"] * 2}])
def test_a_dynamically_quantized_lstm_differs_by_the_rounding_of_its_state(settings):
    weights = [i8(2, 6, 20), i8(2, 5, 20), f(2, 40), None, None, None, None]
    parameters = [scales(2) / 2, np.zeros(2, np.int8), scales(2, 20) / 2, np.zeros((2, 20), np.int8)]
    inputs = [f(7, 3, 6), *weights, *parameters]
    case = Case(
        "DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=5, direction="bidirectional", **settings
    )
    for actual, expected in zip(run(*case.model()), case.expected(), strict=True):
        assert distance(actual, expected) < 1 / 255
