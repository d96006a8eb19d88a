import numpy as np
import pytest

import nnjit
from nnjit.compiler.ops.matmuls import GatherMatMul
from nnjit.compiler.optimize.weights import block_weights
from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f16, f32, scales, u8
from tests.onnx_writer import run, traced

X, LOGITS = f(2, 3, 32), f(6, 4)
TIED = f32([[0, 1, 2, -1], [1, 1, 1, 1], [2, 1, 1, 0]] * 2)
SWIGLU = {"activation_type": "swiglu", "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.8}
GATES, LINEAR, SECOND = f(3, 4, 32, 32) / 5
INTERLEAVED = np.stack([GATES, LINEAR], 2).reshape(4, 64, 32)


def experts(first, *others, logits=LOGITS, k=2, **settings):
    return Case("MoE", X, logits, first, None, SECOND, *others, k=k, fed=(0, 1), **settings)


def quantized(bits=(4, 4), blocks=(), zeros=False, shares=None, tolerance=1e-4, **settings):
    layers, points = [], []
    for outputs, width in zip((64 if "swiglu_fusion" in settings else 32, 32), bits, strict=True):
        layers += [u8(4, outputs, 4 * width), scales(4, outputs, *blocks) * 2.0 ** (5 - width), f(4, outputs)]
        shape = (4, outputs, -(-blocks[0] * width // 8)) if blocks else (4, outputs * width // 8)
        points.append(u8(*shape) if zeros else None)
    widths = {"expert_weight_bits": bits[0], "fc2_expert_weight_bits": bits[1]}
    settings |= {"block_size": 32 // blocks[0]} if blocks else {}
    inputs = [X, TIED, *layers, None, None, None, *points, None, shares]
    return Case("QMoE", *inputs, k=2, fed=(0, 1), tolerance=tolerance, **widths, **settings)


def as_floats(case):
    """The case, to be judged by the same weights in `MoE`."""

    def real(packed, factors, zeros, bits):
        codes, zeros = (np.stack([x & 15, x >> 4], -1) if bits == 4 else x for x in (packed, zeros))
        zeros = zeros.reshape(*factors.shape[:2], -1, 1)[:, :, : factors.shape[2]]
        return ((f32(codes).reshape(*factors.shape, -1) - zeros) * factors[..., None]).reshape(4, -1, 32)

    x, logits, *rest = case.inputs
    first = real(*rest[0:2], rest[9], case.attributes["expert_weight_bits"])
    second = real(*rest[3:5], rest[10], case.attributes["fc2_expert_weight_bits"])
    case.like = Case(
        "MoE", x, logits, first, rest[2], second, rest[5], k=2, normalize_routing_weights=1, **FUSED
    )
    return case


def in_float16(case):
    case.inputs = [np.float16(x) if np.asarray(x).dtype == np.float32 else x for x in case.inputs]
    return case


FUSED = {**SWIGLU, "swiglu_fusion": 1}

CASES = [
    *(experts(GATES, activation_type=name) for name in ("relu", "gelu", "silu", "identity")),
    Case("MoE", X[0], LOGITS[:3], INTERLEAVED, f(4, 64), SECOND, f(4, 32), k=3, **FUSED),
    experts(GATES, logits=TIED, normalize_routing_weights=1, use_sparse_mixer=1),
    experts(
        np.concatenate([GATES, LINEAR], 1), swiglu_fusion=2, **SWIGLU, like=experts(INTERLEAVED, **FUSED),
    ),
    experts(GATES, None, LINEAR, **SWIGLU, like=experts(INTERLEAVED, **FUSED)),
    experts(
        GATES, None, LINEAR, activation_type="silu",
        like=experts(INTERLEAVED, activation_type="swiglu", swiglu_fusion=1),
    ),
    *(quantized((bits, bits), zeros=zeros, **FUSED) for bits in (2, 4, 8) for zeros in (False, True)),
    *(quantized((bits, bits), [2], zeros=zeros, **FUSED) for bits in (2, 4) for zeros in (False, True)),
    as_floats(quantized((8, 8), [2], zeros=True, **FUSED)),  # ONNX Runtime rounds their inputs to 8 bits.
    as_floats(quantized((4, 8), [1], zeros=True, **FUSED)),
    *(
        in_float16(
            quantized(
                (3, 3), [1], weights_prepacked=0, normalize_routing_weights=flag, tolerance=4e-3, **FUSED,
            ),
        )
        for flag in (0, 1)
    ),
    *(quantized(activation_type=name) for name in ("relu", "gelu", "silu", "identity")),
    *(quantized(shares=f(6, 4) + 1, normalize_routing_weights=flag, **FUSED) for flag in (0, 1)),
    Case("MoEGroupRouter", f(2, 3, 16), f(16) / 4, top_k=3, n_group=4, topk_group=2),
    Case(
        "MoEGroupRouter", f(5, 8), f(8), top_k=2, n_group=4, topk_group=3, group_topk=3,
        router_sentinel=-99.0,
    ),
    Case("MoEGroupRouter", np.round(f(9, 8)), f32([0] * 8), top_k=3, n_group=2),
    Case("MoEGroupRouter", f16(5, 8), f(8), top_k=2, outputs=[None, 1, 2]),
    Case("MoEGroupRouter", f(3, 256), f(8), f(8, 256) / 9, top_k=2, outputs=[None, 1, 2]),
]  # fmt: skip


@each(CASES)
def test_operator(case, way):
    case.check(way)


def test_quantized_experts_keep_their_codes_for_a_backend_to_find():
    model, feed = quantized(blocks=[2], zeros=True, **FUSED).model()
    products = [node for node in traced(model, **feed).graph.nodes if isinstance(node.op, GatherMatMul)]
    assert [block_weights(node.inputs[1]).codes.max() for node in products] == [15, 15]


def test_what_only_a_gpu_kernel_has_is_refused_by_name():
    case = quantized(**FUSED)
    with pytest.raises(nnjit.UnsupportedError, match="QMoE with quant_type='fp4'"):
        run(*Case("QMoE", *case.inputs, quant_type="fp4", **case.attributes).model())
    with pytest.raises(nnjit.UnsupportedError, match=r"input 15 \(fc1_global_scale\) is not implemented"):
        run(*Case("QMoE", *case.inputs, f(4), **case.attributes).model())
