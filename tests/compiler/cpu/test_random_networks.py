"""Random convolutional networks, at sizes where tiling matters, against the reference backend.

Each case also draws a target, a thread count and cache sizes. NNJIT_SLOW=1 tries many more seeds.
"""

import os

import numpy as np
import pytest

import nnjit
from nnjit.compiler.formats.onnx import OnnxModel
from nnjit.host import Caches, runnable_targets
from nnjit.runtime.backends import CpuBackend
from tests.guarded import Guarded
from tests.onnx_writer import parse, run

STEP = 2.0**-4  # of 8-bit activations. With powers of two for scales, their results are exact.
CASES = 400 if os.environ.get("NNJIT_SLOW") == "1" else 6


class Network:
    """A value is its name, its channels, and its height and width for each feed."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.lines, self.constants = [], {}
        self.target, self.threads = self.pick(*runnable_targets()).name, self.pick(1, 1, 2, 3, 4, 7, 16)
        self.caches = Caches(self.pick(1, 8, 48) << 10, self.pick(4, 16, 64, 256, 2048) << 10)
        self.narrow, self.is_open = self.pick(None, None, None, np.uint8, np.int8), rng.random() < 0.35
        sides = 1, 2, 3, 7, 8, 13, 14, 24, 28, 37, 56, 61
        shapes = [(self.pick(1, 1, 2, 3), self.pick(*sides), self.pick(*sides)) for _ in range(3)]
        shapes, depth = shapes if self.is_open else shapes[:1], self.pick(1, 3, 3, self.channels())
        self.feeds = [rng.standard_normal((n, depth, h, w), "f") for n, h, w in shapes]

        x = self.rounded(("x", depth, np.array(shapes)[:, 1:]))
        for _ in range(rng.integers(2, 6)):
            x = self.pick(self.layer, self.layer, self.layer, self.layer, self.residual, self.branches)(x)
        last = self.classifier(x) if rng.random() < 0.25 else x[0]
        n, h, w = "nhw" if self.is_open else shapes[0]
        self.text = f"g (float[{n},{depth},{h},{w}] x) => ({last}) {{\n{''.join(self.lines)}}}"
        self.model = parse(self.text, **self.constants)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def channels(self):
        return self.pick(1, 2, 5, 8, 16, 16, 19, 24, 32, 32, 40, 64, 64, 67, 96, 128)

    def node(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        self.lines.append(f"v{len(self.lines)} = {op} {f'<{listed}>' * bool(listed)} ({', '.join(names)})\n")
        return f"v{len(self.lines) - 1}"

    def constant(self, array):
        self.constants[f"c{len(self.constants)}"] = array
        return f"c{len(self.constants) - 1}"

    def rounded(self, x):
        if not self.narrow:
            return x
        grid = np.float32(STEP), self.narrow(np.iinfo(self.narrow).min + self.pick(0, 100, 128))
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x[0], *grid), *grid), *x[1:]

    def weights(self, shape, depth, axis):
        if not self.narrow and self.rng.random() < 0.8:
            return (self.rng.standard_normal(shape) / depth**0.5).astype(self.pick("f", "f", "e")).astype("f")
        spread = self.pick(18, 32, 90)  # It decides how x86 without VNNI multiplies.
        steps = np.clip(self.rng.normal(0, spread, shape), -128, 127).astype(np.int8)
        scale = np.full(shape[axis], 2.0 ** -round(np.log2(spread * depth**0.5)), "f")
        return self.node("DequantizeLinear", steps, scale, axis=axis)

    def window(self, sizes, keeps_size, is_pool):
        kernel = np.array(self.pick([1, 1], [1, 1], [3, 3], [3, 3], [5, 5], self.rng.integers(1, 5, 2)))
        strides = self.pick([1, 1], [1, 1], [2, 2], self.rng.integers(1, 5, 2))
        strides = np.array([1, 1] if keeps_size else strides)
        dilations = np.array([1, 1] if is_pool or self.rng.random() < 0.8 else self.rng.integers(1, 7, 2))
        reach = (kernel - 1) * dilations
        pads = np.array([reach // 2, reach - reach // 2])
        if not keeps_size:
            other = self.pick(pads, pads, 0 * pads, self.rng.integers(0, kernel if is_pool else 6, (2, 2)))
            pads = other if (sizes + other.sum(0) > reach).all() else pads
        attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
        result = (sizes + pads.sum(0) - reach - 1) // strides + 1
        return {name: value.ravel().tolist() for name, value in attributes.items()}, result

    def layer(self, x, columns=None, keeps_size=False):
        name, depth, sizes = x
        kind = self.pick("dense", "dense", "dense", "grouped", "depthwise", "depthwise", "pool")
        kind = kind if columns in (None, depth) else "dense"
        window, sizes = self.window(sizes, keeps_size, kind == "pool")
        if kind == "pool":
            op = "MaxPool" if self.narrow else self.pick("MaxPool", "AveragePool")
            return self.rounded((self.node(op, name, **window), depth, sizes))
        divisors = [n for n in range(1, depth + 1) if depth % n == 0]
        groups = {"dense": 1, "depthwise": depth, "grouped": self.pick(*divisors)}[kind]
        columns = depth if kind == "depthwise" else columns or -(-self.channels() // groups) * groups
        shape = (columns, depth // groups, *window["kernel_shape"])
        w, bias = self.weights(shape, np.prod(shape[1:]), 0), self.rng.integers(-8, 9, columns) * STEP
        name = self.node("Conv", name, w, bias.astype("f"), group=groups, **window)
        activation = self.pick(None, "Relu", *([] if self.narrow else ["HardSwish", "Tanh"]))
        return self.rounded((self.node(activation, name) if activation else name, columns, sizes))

    def residual(self, x):
        inner = self.layer(x, keeps_size=True)
        return self.rounded((self.node("Add", self.layer(inner, x[1], keeps_size=True)[0], x[0]), *x[1:]))

    def branches(self, x):
        parts = [self.layer(x, keeps_size=True) for _ in range(self.pick(1, 2))]
        parts.insert(self.pick(0, 1), self.pick(x, parts[0]))
        joined = self.node("Concat", *(part[0] for part in parts), axis=1)
        return self.rounded((joined, sum(part[1] for part in parts), x[2]))

    def classifier(self, x):
        w = self.weights((x[1], self.pick(1, 10, 100, 257)), x[1], 1)
        return self.node("MatMul", self.node("Transpose", x[0], perm=[0, 2, 3, 1]), w)


@pytest.mark.parametrize("seed", range(CASES))
def test_kernels_keep_to_their_buffers(seed, monkeypatch):
    network = Network(seed)
    compiler, model = CpuBackend(network.target), OnnxModel(network.model)
    monkeypatch.setattr("nnjit.compiler.cpu.compiler.host_caches", lambda: network.caches)

    def emit(x):
        return model.emit({"x": x}).tensors[model.outputs[0].name]

    axes = (0, 2, 3) if network.is_open else ()
    guarded = Guarded(
        compiler, emit, network.feeds[0], dynamic_axes=axes, threads=network.threads, optimized=True
    )
    for x in filter(guarded.serves, network.feeds):
        guarded.check(x, tolerance=0 if network.narrow else 1e-4)
    compiler.close()


@pytest.mark.parametrize("seed", range(1000, 1000 + CASES))
def test_temporaries_share_an_arena(seed, monkeypatch):
    network = Network(seed)
    monkeypatch.setenv("NNJIT_TARGET", network.target)
    monkeypatch.setattr("nnjit.compiler.cpu.compiler.host_caches", lambda: network.caches)
    with nnjit.Runtime() as runtime, runtime.load(network.model, ["cpu"], network.threads) as net:
        for x in network.feeds:
            (result,), (wanted,) = net.run({"x": x}).values(), run(network.model, {"x": x})
            tolerance = 0 if network.narrow else 1e-4 * np.abs(wanted).max()
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance, strict=True)
