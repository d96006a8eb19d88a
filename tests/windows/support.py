"""Models with known answers, and other processes."""

import os
import subprocess
import sys

import numpy as np
import onnx
from numpy.testing import assert_array_equal

from tests.runtime.support import model


class Product:
    """y = x @ w, in small integers so that it is exact. The default weights take 4 MB, which get mapped."""

    def __init__(self, seed=0, size=1024):
        rng = np.random.default_rng(seed)
        self.w, self.x = (rng.integers(-3, 4, (rows, size)).astype("f") for rows in (size, 3))
        text = f"g (float[n, {size}] x) => (float[n, {size}] y) {{ y = MatMul(x, w) }}"
        self.content = model(text, w=self.w)

    def save(self, path, external=None):
        """`external` names a file for the weights, from the model's folder."""
        proto = onnx.load_from_string(self.content)
        path.parent.mkdir(parents=True, exist_ok=True)
        if external:
            (weights,) = proto.graph.initializer
            (data := path.parent / external).parent.mkdir(exist_ok=True)
            data.write_bytes(weights.raw_data)
            onnx.external_data_helper.set_external_data(weights, external)
            weights.ClearField("raw_data")
        path.write_bytes(proto.SerializeToString())
        return path

    def check(self, net, rows=3):
        x = np.resize(self.x, (rows, len(self.w)))
        assert_array_equal(net.run(x)["y"], x @ self.w)


def long_model():
    """Multiplies `x` by the identity 10,000 times. One row takes milliseconds, and 20,000 take minutes."""
    text = """g (float[n, 256] x) => (float[n, 256] y) {
        y = Loop<body = body (int64 i, bool go, float[n, 256] a) => (bool again, float[n, 256] b) {
            again = Identity(go)
            b = MatMul(a, w)
        }>(count, "", x)
    }"""
    return model(text, w=np.eye(256, dtype="f"), count=np.int64(10_000))


def start_python(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | {
        "PYTHONIOENCODING": "cp1252"
    }  # The default in western Europe and the Americas.
    return subprocess.Popen([sys.executable, *map(os.fspath, arguments)], env=environment, **pipes)


def output_of(process):
    """What a process prints before it ends. It must end well, and complain of nothing."""
    out, err = process.communicate()
    assert (process.returncode, err) == (0, b""), err.decode(errors="replace")
    return out.decode("cp1252").strip()
