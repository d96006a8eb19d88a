"""Models and mock devices for the runtime's tests."""

import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import nnjit

PATIENCE = 60
"""Seconds to wait for what must happen; only a broken runtime takes that long."""
X = np.float32([[-2, -1, 1, 2]])


def model(text, **weights):
    """From a graph in ONNX's text syntax."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "test": 1]> {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in weights.items())
    return proto.SerializeToString()


def affine(shape="1, 4"):
    """y = relu(2x) + 1."""
    text = f"""affine (float[{shape}] x) => (float[{shape}] y) {{
        [scale] doubled = Mul(x, two)
        [clip] positive = Relu(doubled)
        [shift] y = Add(positive, one)
    }}"""
    return model(text, two=np.float32(2), one=np.float32(1))


def affine_of(x):
    return np.maximum(2 * np.asarray(x, np.float32), 0) + 1


WEIGHTS = np.float32(np.arange(16).reshape(4, 4) % 5 - 2)


def layers(rows="n"):
    """Two products with a Relu between them, so that the cpu backend needs an arena."""
    text = f"""layers (float[{rows}, 4] x) => (float[{rows}, 4] y) {{
        [first] hidden = MatMul(x, w)
        [relu] active = Relu(hidden)
        [second] y = MatMul(active, w)
    }}"""
    return model(text, w=WEIGHTS)


def layers_of(x):
    return np.maximum(x @ WEIGHTS, 0) @ WEIGHTS


HELD = model("held (float[1, 4] x) => (float[1, 4] y) { [hold] y = test.Hold(x) }")
NONZERO = model("""nonzero (float[n] x) => (int64[1, m] where, float[1, m] doubled) {
    [sign] positive = Relu(x)
    [find] where = NonZero(positive)
    [pick] picked = Gather(x, where)
    [double] doubled = Add(picked, picked)
}""")


class Hold:
    """A custom operator that notes each input's first element, and returns only once it is released."""

    def __init__(self):
        self.entered, self.released, self.seen = threading.Semaphore(0), threading.Event(), []

    def __call__(self, inputs, attributes):
        self.seen.append(float(inputs[0].flat[0]))
        self.entered.release()
        assert self.released.wait(PATIENCE)
        if np.isnan(inputs[0]).any():
            raise ArithmeticError("NaN")
        return [inputs[0] + 1]

    def load(self, runtime, backends=("reference",)):
        return runtime.load(HELD, backends, custom_ops={"Hold": self})

    def wait_for(self, runs=1):
        assert all(self.entered.acquire(timeout=PATIENCE) for _ in range(runs))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_refusing(net):
    return "closed" in repr(net)


def run_script(source, *arguments):
    """The output of a fresh interpreter, which must exit cleanly and silently."""
    opening = "import sys, numpy as np, nnjit\n"
    command = [sys.executable, "-c", opening + textwrap.dedent(source), *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2]
    )
    assert (result.returncode, result.stderr) == (0, ""), f"exit {result.returncode}: {result.stderr}"
    return result.stdout.strip()


class Opaque:
    """A mock device's buffer or tensor, which NumPy cannot read."""

    def __init__(self, array):
        self.hidden = array

    def __dlpack_device__(self):
        return 12, 0

    def __dlpack__(self, **options):
        raise BufferError("not on the host")


class Device(nnjit.Memory):
    def __init__(self, name, exports=(), imports=()):
        self.name, self.exports, self.imports = name, set(exports), set(imports)
        self.uploads = self.downloads = self.live = 0

    def allocate(self, nbytes, alignment):
        self.live += 1
        return Opaque(super().allocate(nbytes, alignment))

    def free(self, buffer):
        self.live -= 1

    def extent(self, buffer):
        return super().extent(buffer.hidden)

    def tensor(self, buffer, offset, shape, dtype):
        return Opaque(super().tensor(buffer.hidden, offset, shape, dtype))

    def _address(self, tensor):
        return super()._address(tensor.hidden)

    def upload(self, array, tensor):
        self.uploads += 1
        tensor.hidden[...] = array

    def download(self, tensor, array):
        self.downloads += 1
        array[...] = tensor.hidden

    def export_tensor(self, tensor, mechanism):
        return tensor.hidden

    def import_tensor(self, handle, mechanism, shape, dtype):
        return Opaque(handle)

    def import_dlpack(self, source):
        return (source, source.hidden.shape, source.hidden.dtype) if isinstance(source, Opaque) else None


FUNCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "neg": np.negative, "MatMul": np.matmul}


def mock_backend(name, ops=FUNCTIONS, memories=None, **members):
    """A backend class that runs `ops` in NumPy."""

    def supports(self, node):
        return node.op in ops or f"no {node.op} here"

    def compile(self, partition):
        def kernel(inputs, outputs):
            known = {view: getattr(x, "hidden", x) for view, x in zip(partition.inputs, inputs, strict=True)}
            for node in partition.nodes:
                known[node.outputs[0]] = FUNCTIONS[node.op](*map(known.get, node.inputs))
            for view, output in zip(partition.outputs, outputs, strict=True):
                getattr(output, "hidden", output)[...] = known[view]

        return kernel

    defaults = {"name": name, "supports": supports, "compile": compile, "plain_compile": compile}
    return type(name, (nnjit.Backend,), defaults | ({"memories": memories} if memories else {}) | members)


OFFERED = {}
"""The classes that the plug-in files of the `make_runtime` fixture offer."""


class Allocator:
    def __init__(self, spoil=lambda buffer: buffer):
        self.given, self.freed, self._spoil = [], [], spoil

    def allocate(self, nbytes, alignment):
        self.given.append(self._spoil(nnjit.empty(nbytes + 1, np.uint8)[:nbytes]))
        return self.given[-1]

    def free(self, buffer):
        self.freed.append(buffer)

    @property
    def is_balanced(self):
        return sorted(map(id, self.given)) == sorted(map(id, self.freed))
