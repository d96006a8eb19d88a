import math

import numpy as np
import pytest

from nnjit.measure.agreement import largest_error, relative_error


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        (np.float32([3, 4.5]), np.float32([3, 4]), 0.1),
        (np.float32([np.nan, np.inf, 2]), np.float32([np.nan, np.inf, 1]), 1),
        (np.float32([np.nan, 1]), np.float32([1, 1]), math.inf),
        (np.float32([-np.inf]), np.float32([np.inf]), math.inf),
        (np.float32([1]), np.float32([0]), math.inf),
        (np.zeros((1, 2)), np.zeros(2), math.inf),
        (np.zeros(0), np.zeros(0), 0),
        (np.uint8([0, 11]), np.uint8([1, 10]), 0),
        (np.uint8([8]), np.uint8([10]), 0.2),
        (np.int64([9]), np.int64([10]), 0.1),
        (np.array(["a"], object), np.array(["b"], object), math.inf),
        ([np.ones(1)], [np.ones(1), np.ones(1)], math.inf),
        (None, None, 0),
    ],
)
def test_relative_error(found, expected, error):
    assert relative_error(found, expected) == pytest.approx(error)


def test_outputs_match_by_name_or_else_by_position():
    one, two = np.ones(1), np.full(1, 2.0)
    assert largest_error({"a": one, "b": two}, {"b": two, "a": one}) == 0
    assert largest_error({"a": one, "b": one}, {"x": one, "y": two}) == 0.5
