import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import X, layers_of


@pytest.mark.parametrize("version", [0, 1])
def test_every_released_pickle_opens(version):
    """Version 0 was written by the first release. Never write these files again."""
    layers, built = pickle.loads((Path(__file__).parent / f"stored/networks-{version}.pickle").read_bytes())
    assert_array_equal(layers.run(X)["y"], layers_of(X))
    assert (layers.threads, layers.inputs[0].shape) == (2, (1, 4))
    assert [entry.backend for entry in layers.placement] == ["cpu", "reference", "cpu"]
    assert built.inputs[0].quantization == nnjit.Quantization(0.5, 1)
    assert_array_equal(built.run(np.int8([[1, 2, 3, 4]]))["y"], [[-1, -2, -3, -4]])
