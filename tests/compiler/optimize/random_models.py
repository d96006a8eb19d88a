"""Small random ONNX models, made of the pieces that the rewrites look for and their near misses.

A float model has only continuous operators, so rounding errors stay small. A quantised one has scales
that are powers of two, so its arithmetic is exact. Open sizes are strings that say how they came about.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Tensor(NamedTuple):
    name: str
    shape: tuple


class RandomModel:
    def __init__(self, seed, *, is_open, is_quantized):
        self.rng, self.is_quantized = np.random.default_rng(seed), is_quantized
        self.nodes, self.initializers = [], []
        shape = [
            self.pick([1, 2]),
            *(self.pick([1, 2, 3, 4, 6, 9, 17]) for _ in range(self.pick([1, 2, 3, 3]))),
        ]
        if is_open:
            shape[0] = "batch"
            shape[-1] = "width" if len(shape) > 2 else shape[-1]
        self.input = Tensor("x", tuple(shape))
        self.tensors = [self.requantize(self.input)]
        pieces = [self.conv, self.conv, self.max_pool, self.matmul, self.binary, self.clip, self.unary]
        pieces += [self.transpose, self.reshape, self.shuffle, self.slice, self.pad, self.concat, self.gather]
        pieces += [self.upsample, self.conv_transpose, self.with_constant]
        if not is_quantized:
            pieces += [self.with_constant, self.batch_norm, self.average_pool, self.reduce, self.softmax]
            pieces += [self.layer_norm, self.gelu, self.attention, self.expand]
        for _ in range(self.rng.integers(3, 14)):
            x = self.tensors[-1] if self.chance(0.7) else self.pick(self.tensors)
            if self.count(x) < 4000 and (y := self.pick(pieces)(x)):
                self.tensors.append(self.requantize(y))
        ends = dict.fromkeys([self.tensors[-1], self.pick(self.tensors[-4:])])
        self.outputs = [self.node("Identity", y) for y in ends]

    def serialize(self):
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.input.shape)],
            [helper.make_tensor_value_info(y.name, TensorProto.FLOAT, None) for y in self.outputs],
            self.initializers,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()

    def feeds(self):
        for sizes in ({"batch": 2, "width": 5}, {"batch": 1, "width": 11})[
            : 1 + ("batch" in self.input.shape)
        ]:
            yield self.rng.standard_normal([sizes.get(n, n) for n in self.input.shape], np.float32)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def count(self, x):
        return math.prod(n if isinstance(n, int) else 8 for n in x.shape)

    def axis(self, x, *, fixed=False):
        axes = [axis for axis, n in enumerate(x.shape) if isinstance(n, int) or not fixed]
        return self.pick(axes) if axes else None

    def const(self, content, dtype=np.float32):
        array = np.asarray(content, dtype)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return Tensor(self.initializers[-1].name, array.shape)

    def node(self, op, *inputs, shape=None, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [x.name if x else "" for x in inputs], [name], **attributes))
        return Tensor(name, inputs[0].shape if shape is None else tuple(shape))

    def requantize(self, x):
        if not self.is_quantized:
            return x
        zero_point = self.pick(
            [(128, np.uint8), (128, np.uint8), (97, np.uint8), (0, np.int8), (-20, np.int8)]
        )
        grid = self.const(self.pick([1 / 32, 1 / 32, 1 / 16])), self.const(*zero_point)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *grid), *grid)

    def weights(self, shape, axis=0):
        if not self.is_quantized:
            return self.const(self.rng.standard_normal(shape) / math.sqrt(math.prod(shape) / shape[axis]))
        scales = self.const(2.0 ** self.rng.integers(-9, -6, shape[axis]))
        zero_points = self.const([self.pick([128, 128, 60])] * shape[axis], np.uint8)
        stored = self.const(self.rng.integers(0, 256, shape), np.uint8)
        return self.node("DequantizeLinear", stored, scales, zero_points, axis=axis)

    def numbers(self, shape=()):
        return self.const(self.rng.integers(-8, 9, shape) / 4)

    def is_image(self, x):
        return len(x.shape) in (3, 4) and isinstance(x.shape[1], int)

    def window(self, x):
        """A padded window that fits any size, and the shape of the space after it."""
        rank, kernel, stride = len(x.shape) - 2, self.pick([1, 3, 3]), self.pick([1, 1, 2])
        space = [n if stride == 1 else (n + 1) // 2 if isinstance(n, int) else f"{n}/2" for n in x.shape[2:]]
        return {
            "kernel_shape": [kernel] * rank,
            "strides": [stride] * rank,
            "pads": [kernel // 2] * 2 * rank,
        }, space

    def conv(self, x):
        if not self.is_image(x):
            return None
        (window, space), depth = self.window(x), x.shape[1]
        groups = self.pick([1, 1, depth, 2 - depth % 2])
        width = self.pick([depth, groups * self.pick([1, 2, 5])])
        w = self.weights([width, depth // groups, *window["kernel_shape"]])
        bias = self.numbers([width]) if self.chance() else None
        return self.node("Conv", x, w, bias, shape=[x.shape[0], width, *space], group=groups, **window)

    def conv_transpose(self, x):
        if not self.is_image(x):
            return None
        rank, width, kernel = len(x.shape) - 2, self.pick([1, 3]), self.pick([2, 4])
        w = self.weights([x.shape[1], width, *[kernel] * rank], axis=1)
        shape = [x.shape[0], width, *map(_doubled, x.shape[2:])]
        window = {"strides": [2] * rank, "pads": [kernel // 4] * 2 * rank}
        return self.node("ConvTranspose", x, w, self.numbers([width]), shape=shape, **window)

    def max_pool(self, x, op="MaxPool"):
        window, space = self.window(x)
        return self.node(op, x, shape=[*x.shape[:2], *space], **window) if self.is_image(x) else None

    def average_pool(self, x):
        return self.max_pool(x, "AveragePool")

    def upsample(self, x):
        if not self.is_image(x):
            return None
        scales = self.const([1, 1] + [2] * (len(x.shape) - 2))
        mode = "nearest" if self.is_quantized else self.pick(["nearest", "linear"])
        return self.node(
            "Resize", x, None, scales, shape=[*x.shape[:2], *map(_doubled, x.shape[2:])], mode=mode
        )

    def matmul(self, x):
        if not isinstance(depth := x.shape[-1], int):
            return None
        width = self.pick([depth, 1, 5, 18])
        y = self.node("MatMul", x, self.weights([depth, width], axis=1), shape=[*x.shape[:-1], width])
        return self.node("Add", self.numbers([width]), y, shape=y.shape) if self.chance() else y

    def batch_norm(self, x):
        if not self.is_image(x):
            return None
        variance = self.const(self.rng.uniform(0.5, 2, x.shape[1]))
        return self.node("BatchNormalization", x, *(self.numbers(x.shape[1:2]) for _ in range(3)), variance)

    def binary(self, x):
        def fits(y):
            return len(y.shape) <= len(x.shape) and all(
                b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)
            )

        operands = [x, self.pick([y for y in self.tensors if fits(y)])][:: self.pick([1, -1])]
        return self.node(self.pick(["Add", "Add", "Mul", "Sub", "Max"]), *operands, shape=x.shape)

    def with_constant(self, x):
        shape = [n if isinstance(n, int) and self.chance(0.4) else 1 for n in x.shape]
        shape = shape[self.rng.integers(len(shape) + 1) :]
        if not self.is_quantized and self.chance(0.2):
            return self.node("Div", x, self.const(self.rng.uniform(0.5, 3, shape)))
        c = self.const(np.full(shape, self.pick([0, 1]))) if self.chance(0.2) else self.numbers(shape)
        return self.node(self.pick(["Add", "Mul", "Sub"]), *[x, c][:: self.pick([1, -1])], shape=x.shape)

    def clip(self, x):
        return (
            self.node("Relu", x) if self.chance() else self.node("Clip", x, self.const(-0.3), self.const(1.7))
        )

    def unary(self, x):
        y = self.node(self.pick(["Sigmoid", "Tanh", "Abs", "Neg"]), x)
        return self.node("Mul", x, self.requantize(y)) if self.chance() else y

    def gelu(self, x):
        erf = self.node("Erf", self.node("Div", x, self.const(self.pick([2**0.5, 2**0.5, 1.5]))))
        return self.node("Mul", self.node("Mul", x, self.node("Add", erf, self.const(1))), self.const(0.5))

    def reduce(self, x, op=None, axis=None):
        axes = {self.axis(x), self.axis(x)} if axis is None else {axis}
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        return self.node(op or self.pick(["ReduceMean", "ReduceMax"]), x, shape=shape, axes=sorted(axes))

    def softmax(self, x):
        return self.node(self.pick(["Softmax", "LogSoftmax"]), x, axis=self.axis(x))

    def layer_norm(self, x):
        axis = self.axis(x)
        centered = self.node(
            "Sub", x, self.reduce(x, "ReduceMean", axis if self.chance(0.8) else self.axis(x))
        )
        variance = self.reduce(self.node("Pow", centered, self.const(2)), "ReduceMean", axis)
        return self.node("Div", centered, self.node("Sqrt", self.node("Add", variance, self.const(0.1))))

    def attention(self, x):
        if len(x.shape) < 2 or self.count(x) > 500:
            return None
        *batch, length, _ = x.shape
        keys = self.node(
            "Transpose", self.node("Tanh", x), perm=[*range(len(batch)), len(batch) + 1, len(batch)]
        )
        scores = self.node(
            "MatMul", self.node("Mul", x, self.const(0.3)), keys, shape=[*batch, length, length]
        )
        scores = self.with_constant(scores) if self.chance() else scores
        return self.node(
            "MatMul", self.node("Softmax", scores, axis=self.pick([-1, -1, -2])), x, shape=x.shape
        )

    def transpose(self, x, order=None):
        order = order or self.rng.permutation(len(x.shape)).tolist()
        return self.node("Transpose", x, shape=[x.shape[axis] for axis in order], perm=order)

    def reshape(self, x):
        axis = self.axis(x)
        before, (size, *after) = x.shape[:axis], x.shape[axis:]
        if len(x.shape) < 5 and self.chance(0.3):
            return self.node("Unsqueeze", x, self.const([axis], np.int64), shape=[*before, 1, size, *after])
        if len(x.shape) < 5 and all(isinstance(n, int) for n in (size, *after)) and size % 2 == 0:
            rest = [2, size // 2, *after]
            return self.node("Reshape", x, self.const([0] * axis + rest, np.int64), shape=[*before, *rest])
        if not after or not all(isinstance(n, int) for n in after[1:]):
            return None
        merged = (
            size * after[0] if isinstance(size, int) and isinstance(after[0], int) else f"({size}*{after[0]})"
        )
        sizes = self.const([0] * axis + [-1, *after[1:]], np.int64)
        return self.node("Reshape", x, sizes, shape=[*before, merged, *after[1:]])

    def shuffle(self, x):
        if not self.is_image(x) or x.shape[1] % 2:
            return None
        sizes = self.node("Shape", x)
        space = self.node("Shape", x, start=2)
        split = self.node("Concat", self.const([-1, 2, x.shape[1] // 2], np.int64), space, axis=0)
        order = [0, 2, 1, *range(3, len(x.shape) + 1)]
        return self.node("Reshape", self.node("Transpose", self.node("Reshape", x, split), perm=order), sizes)

    def slice(self, x):
        if (axis := self.axis(x, fixed=True)) is None:
            return None
        start, step = int(self.rng.integers(x.shape[axis])), self.pick([1, 1, 2, -1])
        bounds = [self.const([n], np.int64) for n in (start, 9999 * step, axis, step)]
        return self.node("Slice", x, *bounds, shape=_resized(x, axis, len(range(x.shape[axis])[start::step])))

    def pad(self, x):
        axis, pads = self.axis(x), np.zeros((2, len(x.shape)), int)
        pads[:, axis] = self.pick([(1, 1), (0, 2), (2, 0)])
        size = x.shape[axis] + 2 if isinstance(x.shape[axis], int) else f"({x.shape[axis]}+2)"
        fill, mode = self.const(self.pick([0, 0, 0.7])), self.pick(["constant", "constant", "edge"])
        return self.node(
            "Pad", x, self.const(pads.ravel(), np.int64), fill, shape=_resized(x, axis, size), mode=mode
        )

    def concat(self, x):
        if (axis := self.axis(x, fixed=True)) is None:
            return None
        alike = [
            y for y in self.tensors if _resized(y, axis, 0) == _resized(x, axis, 0) and len(y.shape) > axis
        ]
        y = self.pick([y for y in alike if isinstance(y.shape[axis], int)])
        return self.node("Concat", x, y, shape=_resized(x, axis, x.shape[axis] + y.shape[axis]), axis=axis)

    def gather(self, x):
        if (axis := self.axis(x, fixed=True)) is None:
            return None
        indices = self.const(self.rng.integers(-x.shape[axis], x.shape[axis], 3), np.int64)
        return self.node("Gather", x, indices, shape=_resized(x, axis, 3), axis=axis)

    def expand(self, x):
        sizes = self.const([3 if n == 1 else 1 for n in x.shape], np.int64)
        return self.node("Expand", x, sizes, shape=[3 if n == 1 else n for n in x.shape])


def _doubled(size):
    return 2 * size if isinstance(size, int) else f"(2*{size})"


def _resized(x, axis, size):
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])
