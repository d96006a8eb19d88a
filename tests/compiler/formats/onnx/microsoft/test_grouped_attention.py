import numpy as np
import onnxruntime
import pytest

from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f16, i32, i64, scales, u8
from tests.onnx_writer import peer

ANGLES = {"cos": np.cos(f(24, 8)), "sin": np.sin(f(24, 8)), "do_rotary": 1}
HEADS = {"num_heads": 4, "kv_num_heads": 2}
OPTIONAL = (
    "cos",
    "sin",
    "places",
    "bias",
    "sinks",
    "key_scale",
    "value_scale",
    "q_norm",
    "k_norm",
    "lengths",
)


def grouped(queries, ends, capacity=0, *, total=None, held=None, qkv=None, past=None, outputs=3, **named):
    """A step after which the sequences have the lengths `ends`, and their caches hold `held` positions."""
    batch, optional = len(ends), [named.pop(name, None) for name in OPTIONAL]
    qkv = qkv or [f(batch, queries, 64), *f(2, batch, queries, 32)]
    past = f(2, batch, 2, capacity, 16) if past is None else past
    counts = [queries] * batch if optional[-1] is None else optional[-1]

    def defined(results):
        caches = [cache[i, :, :n] for cache in results[1:3] for i, n in enumerate(held or ends)]
        return [*(results[0][i, :n] for i, n in enumerate(counts)), *caches, *results[3:]]

    inputs = [*qkv, *past, i32(ends) - 1, i32(total or max(ends)), *optional]
    return Case(
        "GroupQueryAttention", *inputs, outputs=outputs, fed=range(7), defined=defined, **HEADS, **named
    )


def quantized(granularity, bits, shape):
    past = u8(2, 1, 2, 4, 2 * bits).astype(np.int8 if bits == 8 else np.uint8)
    key_scale, value_scale = scales(2, *shape) * (1 if bits == 8 else 16)
    types = {"k_quant_type": granularity, "v_quant_type": granularity, "kv_cache_bit_width": bits}
    return grouped(3, [7], past=past, key_scale=key_scale, value_scale=value_scale, **types, **ANGLES)


def normalized():
    def norm(x, weights, epsilon):
        heads = x.reshape(1, 3, -1, 16)
        return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weights).reshape(x.shape)

    q, (k, v), (q_norm, k_norm) = f(1, 3, 64), f(2, 1, 3, 32), f(2, 16)
    like = grouped(3, [3], qkv=[norm(q, q_norm, 0.5), norm(k, k_norm, 0.25), v], **ANGLES)
    epsilons = {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    return grouped(3, [3], qkv=[q, k, v], q_norm=q_norm, k_norm=k_norm, like=like, **epsilons, **ANGLES)


SLIDING = {"local_window_size": 3, "sliding_window_cache": 1}

CASES = [
    grouped(5, [5, 3]),
    grouped(5, [5, 5], past=[None, None], local_window_size=2),
    grouped(3, [3], local_window_size=0),
    grouped(3, [7], 4, **ANGLES),
    grouped(1, [7, 4], 6, **ANGLES),
    grouped(1, [5, 4], 9, bias=f(2, 1, 1, 5)),
    grouped(
        1, [7, 7], 6, qkv=[f(2, 1, 128), None, None], rotary_interleaved=1, local_window_size=3, softcap=2.0,
        **ANGLES,
    ),
    grouped(3, [3, 3], places=i64([[5, 9, 7], [1, 2, 3]]), **ANGLES),
    grouped(3, [7], 4, places=i64([[5, 9, 7]]), **ANGLES),
    grouped(1, [7, 4], 6, places=i64([[5], [9]]), **ANGLES),
    grouped(4, [4, 2], causal=0),
    grouped(3, [7], 4, causal=0, **ANGLES),
    grouped(3, [7], 4, sinks=f(4), bias=f(1, 4, 3, 7), local_window_size=4),
    grouped(3, [3, 3], smooth_softmax=1, softcap=0.5),
    *(
        grouped(
            3, [3, 2], 5, bias=f(1, 1, 3, 3), sinks=f(4), softcap=0.5, local_window_size=2, qk_output=stage,
            outputs=4,
        )
        for stage in (1, 2)
    ),
    *(grouped(n, [5], 5, qkv=[f(1, n, 64), *f(2, 1, 0, 32)], **ANGLES) for n in (1, 3, 5)),
    grouped(3, [6, 2, 4], 9, total=9, lengths=i32([3, 2, 0]), **ANGLES),
    grouped(3, [3, 2], 5, lengths=i32([1, 2]), **ANGLES),
    grouped(1, [9, 2], 3, held=[3, 2], **SLIDING, **ANGLES),
    grouped(1, [9, 8, 5], 5, held=[3, 5, 5], bias=f(1, 4, 1, 9), sinks=f(4), **SLIDING),
    grouped(8, [8], 4, held=[4], **SLIDING, **ANGLES),
    grouped(6, [13], 5, held=[4], bias=f(1, 1, 6, 13), **SLIDING, **ANGLES),
    grouped(4, [9, 6], 4, total=12, held=[3, 4], lengths=i32([4, 1]), **SLIDING),

    *(quantized("PER_TENSOR", bits, [1]) for bits in (8, 4)),
    *(quantized("PER_CHANNEL", bits, [1, 2, 1, 16]) for bits in (8, 4)),
    grouped(3, [7], qkv=[f16(1, 3, 64), *f16(2, 1, 3, 32)], past=f16(2, 1, 2, 4, 16), tolerance=2e-3),
    normalized(),
]  # fmt: skip


def sparse(tensors, ends):
    offsets = i32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
    columns = i32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
    angles = np.linspace(0, 99, 512, dtype=np.float32).reshape(64, 8)
    inputs = [*tensors, offsets, columns, i32(max(ends)), i32(ends), np.cos(angles), np.sin(angles)]

    def defined(results):
        return [
            x for i, n in enumerate(ends) for x in (results[0][i], results[1][i, :, :n], results[2][i, :, :n])
        ]

    settings = {"sparse_block_size": 16, "do_rotary": 1, **HEADS}
    return Case("SparseAttention", *inputs, outputs=3, fed=range(5), defined=defined, **settings)


def in_place(case):
    """ONNX Runtime's results, with each present bound to the memory of its past."""
    model, feed = case.model()
    session = peer(model)
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return case.defined(binding.copy_outputs_to_cpu())


@pytest.mark.parametrize(("queries", "ends"), [(60, [60, 60]), (1, [50, 33]), (5, [35])])
def test_block_sparse_attention(queries, ends, way):
    """ONNX Runtime gets the sequences one by one, since in a batch it misreads all but the longest."""
    batch = len(ends)
    tensors = [f(batch, queries, 64), *f(2, batch, queries, 32), *f(2, batch, 2, 64, 16)]
    alone = (in_place(sparse([x[i : i + 1] for x in tensors], [n])) for i, n in enumerate(ends))
    sparse(tensors, ends).check(way, [x for results in alone for x in results])


@each(CASES)
def test_operator(case, way):
    case.check(way)
