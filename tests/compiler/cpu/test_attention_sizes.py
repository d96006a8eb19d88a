"""Attention whose heads are too wide, or too dynamic, for the decoding kernels."""

import numpy as np
import pytest

from tests.onnx_writer import assert_like_peer
from tests.sample_models import onnx_model


@pytest.mark.parametrize(("declared", "widths"), [("d", (3, 20, 5)), (1030, (1030,) * 3)])
def test_one_compile_serves_any_number_of_queries(rng, declared, widths):
    model = onnx_model(f"""
        g (float[2,n,{declared}] q, float[2,{declared},m] k, float[2,m,{declared}] v) => (float[2,n,?] y) {{
            scores = MatMul(q, k)
            weights = Softmax<axis = -1>(scores)
            y = MatMul(weights, v)
        }}""")
    feeds = [
        {
            name: np.float32(rng.normal(size=shape) / 8)
            for name, shape in {"q": (2, n, d), "k": (2, d, 7), "v": (2, 7, d)}.items()
        }
        for n, d in zip((1, 19, 2), widths, strict=True)
    ]
    assert_like_peer(model.SerializeToString(), *feeds, backends=["cpu"], compiles_once=True)
