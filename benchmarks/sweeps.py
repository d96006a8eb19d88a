"""Small models of each kind of kernel, and the sizes at which `python -m benchmarks sizes` times them."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

_TYPES = {"float": "float32", "double": "float64"}
_INPUT = re.compile(r"(\w+)\[([^]]*)\] (\w+)")


@dataclass(frozen=True)
class Sweep:
    """A graph in ONNX's text syntax, from `inputs` to `y`. Single letters in its shapes are sizes."""

    name: str
    inputs: str
    body: str
    letters: str
    points: str
    """Each has a size for each letter, as in "1x64 8x64"."""
    constants: dict = field(default_factory=dict)
    """A tuple is the shape of random floats, or of random bytes if the name ends with 8."""

    def sizes(self) -> list[dict[str, int]]:
        return [dict(zip(self.letters, map(int, p.split("x")), strict=True)) for p in self.points.split()]

    def model(self, fixed: dict[str, int]) -> bytes:
        """Return the model, in which the sizes that are not `fixed` are dynamic."""
        import onnx

        inputs = re.sub(r"\b[a-z]\b(?=[^[]*\])", lambda size: str(fixed.get(size[0], size[0])), self.inputs)
        header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
        model = onnx.parser.parse_model(f"{header} sweep ({inputs}) => (y) {{ {self.body} }}")
        rng = np.random.default_rng(0)
        for name, given in self.constants.items():
            array = np.asarray(given)
            if isinstance(given, tuple) and name.endswith("8"):
                array = rng.normal(0, 16, given).clip(-63, 63).astype(np.int8)
            elif isinstance(given, tuple):
                array = rng.standard_normal(given, np.float32) / math.prod(given) ** 0.25
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return model.SerializeToString()

    def feed(self, sizes: dict[str, int]) -> dict[str, np.ndarray]:
        """Integers lie below 64, which suits indices and keeps the peer's 8-bit products exact."""
        rng, feed = np.random.default_rng(0), {}
        for kind, axes, name in _INPUT.findall(self.inputs):
            shape = [sizes.get(axis) or int(axis) for axis in axes.split(",")]
            array = rng.random(shape, np.float32) - 0.4 if kind in _TYPES else rng.integers(0, 64, shape)
            feed[name] = array.astype(_TYPES.get(kind, kind))
        return feed


def _linear(name: str, depth: int, width: int, points: str) -> Sweep:
    return Sweep(name, f"float[m,{depth}] x", "y = MatMul(x, w)", "m", points, {"w": (depth, width)})


def _window(name: str, channels: int, node: str, points: str, *weights: int) -> Sweep:
    letters = "nhw" if points.split()[0].count("x") == 2 else "nw"
    inputs = f"float[n,{channels},{','.join(letters[1:])}] x"
    return Sweep(name, inputs, node, letters, points, {"f": weights} if weights else {})


def _matrix(name: str, body: str, **constants: object) -> Sweep:
    return Sweep(name, "float[m,n] x", body, "mn", _MATRICES, constants)


def _recurrent(op: str, gates: int) -> Sweep:
    weights = {"w": (1, gates * 128, 64), "r": (1, gates * 128, 128)}
    body, points = f"y = {op}<hidden_size=128>(x, w, r)", "1x1 100x1 100x3 50x16 20x256"
    return Sweep(op.lower(), "float[t,n,64] x", body, "tn", points, weights)


_ROWS = "1 2 3 5 8 17 64 300 2048"
_PRODUCTS = (
    "1x1x1 7x9x15 64x64x64 100x100x100 250x250x250 1024x1024x1024 1x2048x2048 4x2048x2048 32x2048x2048 "
    "2048x2048x1 2048x2048x4 2048x512x24 2048x8x2048 1x1000000x1 64x32768x64"
)
_FEW_PRODUCTS = "7x9x15 100x100x100 512x512x512 1x1024x1024 1024x1024x1"
_MAPS = "1x1x1 1x7x7 1x14x14 1x56x56 1x200x300 16x14x14 1x4x2000 1x2000x4"
_PICTURES = "1x32x32 1x64x64 1x240x320"
_SIGNALS = "1x8 1x100 1x3000 1x100000 32x200"
_MATRICES = "1x8 7x15 1x1000000 100x100 128x768 2048x2048 100000x3 30000x31 3x100000"
_SAME = "pads=[1,1,1,1]"

SWEEPS = [
    _linear("linear", 768, 768, _ROWS),
    _linear("linear_small", 64, 64, "1 3 17 300 100000"),
    _linear("linear_wide", 256, 16384, "1 5 64 512"),
    _linear("linear_large", 2048, 4096, "1 5 64 512"),
    _linear("linear_tall", 4096, 1024, "1 5 64 512"),
    _linear("linear_deep", 16384, 256, "1 5 64 512"),
    _linear("linear_column", 512, 1, "1 17 20000"),
    Sweep("linear_int8", "uint8[m,768] x", "y = MatMulInteger(x, w8)", "m", _ROWS, {"w8": (768, 768)}),
    Sweep("linear_left", "float[512,n] x", "y = MatMul(w, x)", "n", _ROWS, {"w": (512, 512)}),
    Sweep("matmul", "float[m,k] a, float[k,n] b", "y = MatMul(a, b)", "mkn", _PRODUCTS),
    Sweep("matmul_nt", "float[m,k] a, float[n,k] b", "y = Gemm<transB=1>(a, b)", "mkn", _PRODUCTS),
    Sweep("matmul_tn", "float[k,m] a, float[k,n] b", "y = Gemm<transA=1>(a, b)", "mkn", _PRODUCTS),
    Sweep(
        "matmul_tn_vector", "float[k,m] a, float[k,1] b", "y = Gemm<transA=1>(a, b)", "mk", "9x7 2048x2048"
    ),
    Sweep("matmul_float64", "double[m,k] a, double[k,n] b", "y = MatMul(a, b)", "mkn", _FEW_PRODUCTS),
    Sweep("matmul_int8", "uint8[m,k] a, int8[k,n] b", "y = MatMulInteger(a, b)", "mkn", _FEW_PRODUCTS),
    Sweep(
        "matmul_batched",
        "float[b,m,k] p, float[b,k,n] q",
        "y = MatMul(p, q)",
        "bmkn",
        "20000x3x3x3 2000x16x16x16 12x128x64x128 12x1x64x2000 12x1x2000x64 2x500x500x500",
    ),
    Sweep(
        "attention",
        "float[b,8,m,64] q, float[b,8,n,64] k, float[b,8,n,64] v",
        "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)",
        "bmn",
        "1x1x1 1x1x100 1x1x4000 1x4x1000 1x17x17 64x8x8 1x128x128 1x1000x7 1x1024x1024 1x64x20000",
    ),
    Sweep(
        "attention_transposed",
        "float[2,32,n] q, float[2,32,n] k, float[2,32,n] v",
        "t = Transpose<perm=[0,2,1]>(k) s = MatMul(t, q) p = Softmax<axis=1>(s) y = MatMul(v, p)",
        "n",
        "49 400 2304",
    ),
    _window("conv_first", 3, f"y = Conv<{_SAME}, strides=[2,2]>(x, f)", _MAPS, 32, 3, 3, 3),
    _window("conv_pointwise", 128, "y = Conv(x, f)", _MAPS, 128, 128, 1, 1),
    _window("conv_strided", 64, f"y = Conv<{_SAME}, strides=[2,2]>(x, f)", _MAPS, 128, 64, 3, 3),
    _window("conv_winograd", 64, f"y = Conv<{_SAME}>(x, f)", _MAPS, 64, 64, 3, 3),
    _window(
        "conv_winograd_deep", 256, f"y = Conv<{_SAME}>(x, f)", "1x3x3 1x7x7 1x14x14 1x64x64", 256, 256, 3, 3
    ),
    _window("conv_depthwise", 96, f"y = Conv<{_SAME}, group=96>(x, f)", _MAPS, 96, 1, 3, 3),
    _window("conv_tall", 64, "y = Conv<pads=[10,0,10,0], group=64>(x, f)", _PICTURES, 64, 1, 21, 1),
    _window("conv_blur", 3, "y = Conv<pads=[5,5,5,5], group=3>(x, f)", _PICTURES, 3, 1, 11, 11),
    _window(
        "conv_dilated",
        960,
        "y = Conv<pads=[24,24,24,24], dilations=[24,24]>(x, f)",
        "1x33x33 1x65x65",
        256,
        960,
        3,
        3,
    ),
    Sweep(
        "conv_given_filters",
        "float[1,128,h,w] x, float[256,128,3,3] f",
        f"y = Conv<{_SAME}>(x, f)",
        "hw",
        "8x8 64x64",
    ),
    Sweep(
        "conv_1d_int8",
        "uint8[n,1,w] x",
        "y = ConvInteger<strides=[10]>(x, f8)",
        "nw",
        "1x4000 4x32000",
        {"f8": (80, 1, 251)},
    ),
    _window("conv_transposed", 32, f"y = ConvTranspose<{_SAME}, strides=[2,2]>(x, f)", _MAPS, 32, 32, 4, 4),
    _window("conv_1d", 64, "y = Conv<pads=[2,2]>(x, f)", _SIGNALS, 64, 64, 5),
    _window("conv_1d_depthwise", 64, "y = Conv<pads=[7,7], group=64>(x, f)", _SIGNALS, 64, 1, 15),
    Sweep(
        "conv_block",
        "float[n,24,h,w] x",
        f"a = Conv(x, f) b = Relu(a) c = Conv<{_SAME}, group=144>(b, g) d = Relu(c) y = Conv(d, e)",
        "nhw",
        _MAPS,
        {"f": (144, 24, 1, 1), "g": (144, 1, 3, 3), "e": (24, 144, 1, 1)},
    ),
    _window("max_pool", 64, f"y = MaxPool<{_SAME}, kernel_shape=[3,3], strides=[2,2]>(x)", _MAPS),
    _window("max_pool_mask", 1, "y = MaxPool<pads=[4,4,4,4], kernel_shape=[9,9]>(x)", _PICTURES),
    _window("average_pool", 64, f"y = AveragePool<{_SAME}, kernel_shape=[3,3]>(x)", _MAPS),
    _window("max_pool_1d", 64, "y = MaxPool<kernel_shape=[4], strides=[2]>(x)", _SIGNALS),
    _window("global_pool", 64, "y = GlobalAveragePool(x)", _MAPS),
    _matrix("sum_rows", "y = ReduceSum(x, axes)", axes=[1]),
    _matrix("sum_columns", "y = ReduceSum(x, axes)", axes=[0]),
    _matrix("sum_all", "y = ReduceSum(x)"),
    _matrix("max_rows", "y = ReduceMax(x, axes)", axes=[1]),
    _matrix("softmax_rows", "y = Softmax(x)"),
    _matrix("softmax_columns", "y = Softmax<axis=0>(x)"),
    Sweep("layer_norm", "float[m,n] x, float[n] s", "y = LayerNormalization(x, s, s)", "mn", _MATRICES),
    Sweep(
        "instance_norm", "float[n,32,h,w] x", "y = InstanceNormalization(x, s, s)", "nhw", _MAPS, {"s": (32,)}
    ),
    Sweep("bias_gelu", "float[m,n] x, float[n] b", "a = Add(x, b) y = Gelu(a)", "mn", _MATRICES),
    _matrix("transpose", "y = Transpose(x)"),
    Sweep(
        "transpose_heads",
        "float[b,t,h,d] x",
        "y = Transpose<perm=[0,2,1,3]>(x)",
        "bthd",
        "1x1x12x64 1x128x12x64 8x512x16x40 64x64x64x3",
    ),
    _matrix("concat", "y = Concat<axis=1>(x, x)"),
    Sweep("gather_rows", "float[64,n] x, int64[m] i", "y = Gather(x, i)", "mn", _MATRICES),
    Sweep("gather_columns", "float[m,64] x, int64[n] i", "y = Gather<axis=1>(x, i)", "mn", _MATRICES),
    _recurrent("LSTM", 4),
    _recurrent("GRU", 3),
]
