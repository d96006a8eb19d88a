import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from nnjit.compiler.formats.onnx import OnnxModel
from tests.runtime.support import model

WEIGHTS = np.arange(200 * 300, dtype=np.float32).reshape(200, 300) % 7


@pytest.mark.parametrize("name", ["w", "ww", "www", "wwww"])  # Each alignment.
def test_large_initializers_stay_in_the_file(name):
    data = model(f"g (float[1, 200] x) => (float[1, 300] y) {{ y = MatMul(x, {name}) }}", **{name: WEIGHTS})
    content = OnnxModel(data).tensors(0)[-1].content
    assert np.shares_memory(content, np.frombuffer(data, np.uint8))
    assert_array_equal(nnjit.load(data).run(np.ones((1, 200), np.float32))["y"][0], WEIGHTS.sum(0))
    with pytest.raises(nnjit.ModelError, match="cut short"):
        nnjit.load(data[: len(data) // 2])
