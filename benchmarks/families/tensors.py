"""Heavy operators beyond those of image models: 3-D convolution, experts, and matmuls of two inputs."""

import numpy as np

from benchmarks.families.model import Model, save_module, save_text, seeded_torch, uniform

_EXPERTS, _WIDTH, _BLOCK = 16, 512, 32
_clip = uniform(clip=(1, 3, 8, 112, 112))


def _video(architecture: str) -> Model:
    def export(path):
        seeded_torch()
        from torchvision.models import get_model

        save_module(get_model(architecture), _clip, path)

    return Model(architecture, export, _clip)


def quantized_experts(path):
    """A mixture of experts with 4-bit weights: a router, and 4 of 16 experts for each token."""
    graph = f"""experts (float[tokens, {_WIDTH}] x) => (float[tokens, {_WIDTH}] y) {{
        logits = MatMul(x, router)
        y = com.microsoft.QMoE<k=4, activation_type="swiglu", swiglu_fusion=1, swiglu_limit=7.0,
            block_size={_BLOCK}, normalize_routing_weights=1, expert_weight_bits=4>
            (x, logits, up, up_scales, up_bias, down, down_scales) }}"""
    rng = np.random.default_rng(0)
    weights = {"router": rng.standard_normal((_WIDTH, _EXPERTS), "f") / 20}
    weights["up_bias"] = rng.standard_normal((_EXPERTS, 2 * _WIDTH), "f")
    for name, outputs in [("up", 2 * _WIDTH), ("down", _WIDTH)]:
        weights[name] = rng.integers(0, 256, (_EXPERTS, outputs, _WIDTH // 2), np.uint8)
        weights[f"{name}_scales"] = rng.random((_EXPERTS, outputs, _WIDTH // _BLOCK), "f") / 100
    save_text(graph, weights, path, opset=21)


def _tokens(rng):
    return {"x": rng.standard_normal((rng.integers(1, 17), _WIDTH), np.float32)}


def dynamic_matmul(path):
    save_text("product (float[m, k] a, float[k, n] b) => (float[m, n] y) { y = MatMul(a, b) }", {}, path)


def _matrices(rng):
    rows, depth, columns = rng.integers(256, 2049, 3)
    return {"a": rng.random((rows, depth), np.float32), "b": rng.random((depth, columns), np.float32)}


MODELS = [
    _video("r3d_18"),
    _video("r2plus1d_18"),
    Model("quantized_experts", quantized_experts, _tokens),
    Model("dynamic_matmul", dynamic_matmul, _matrices),
]
