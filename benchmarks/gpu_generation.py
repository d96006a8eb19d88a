"""Time the `Generator` on a GPU against PyTorch with a static cache in a CUDA graph.

The model has the shape of Llama 3.2 1B and random 4-bit weights, in the layout that ONNX Runtime GenAI's
builder writes for CUDA. PyTorch gets the same weights in float16, with merged projections, a cache no longer
than the run needs, and the faster of two forms of attention. Both pick each token greedily and hand it to the
host. An error is that of the last logits, relative to the norm of PyTorch's in float32.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from benchmarks.report import Table, times
from nnjit.generation import Generator

BLOCK, HEAD_SIZE, CONTEXT, EPSILON, ROUNDS = 32, 64, 8192, 1e-5, 3


class Sizes(NamedTuple):
    layers: int = 16
    heads: int = 32
    key_heads: int = 8
    hidden: int = 8192
    vocabulary: int = 128_256

    @property
    def width(self):
        return self.heads * HEAD_SIZE


def random_weights(sizes):
    """Return the codes [columns, blocks, bytes] and the scales [columns, blocks] of each matrix, by name."""
    rng, width = np.random.default_rng(0), sizes.width
    layer = {
        "qkv": (width + 2 * sizes.key_heads * HEAD_SIZE, width),
        "out": (width, width),
        "gate": (sizes.hidden, width),
        "up": (sizes.hidden, width),
        "down": (width, sizes.hidden),
    }
    shapes = {f"{name}{i}": shape for i in range(sizes.layers) for name, shape in layer.items()}
    return {
        name: (
            rng.integers(0, 2**64, (columns, depth // BLOCK, BLOCK // 16), np.uint64).view(np.uint8),
            (rng.standard_normal((columns, depth // BLOCK), np.float32) / (5 * depth**0.5)).astype("f2"),
        )
        for name, (columns, depth) in (shapes | {"table": (sizes.vocabulary, width)}).items()
    }


def rotations():
    angles = np.outer(np.arange(CONTEXT), 500_000 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
    return np.cos(angles).astype("f2"), np.sin(angles).astype("f2")


def write_folder(folder, sizes, weights):
    nodes, inputs, outputs = [], [], []

    def node(op, *given, results=1, **attributes):
        names = [f"{op}{len(nodes)}.{i}" for i in range(results)] if isinstance(results, int) else results
        is_own = op in ("MatMulNBits", "GroupQueryAttention", "GatherBlockQuantized") or op.startswith("Skip")
        nodes.append(helper.make_node(op, given, names, domain="com.microsoft" * is_own, **attributes))
        return names[0] if len(names) == 1 else names

    def project(x, name, results=1):
        columns, blocks = weights[name][1].shape
        form = {"K": blocks * BLOCK, "N": columns, "bits": 4, "block_size": BLOCK}
        return node("MatMulNBits", x, name, f"{name}.scales", results=results, **form)

    def add_and_normalize(x, y):
        total = f"total{len(nodes)}"
        names = [f"{total}.normalized", "", "", total]
        return total, node("SkipSimplifiedLayerNormalization", x, y, "gain", results=names, epsilon=EPSILON)[
            0
        ]

    last = node("Cast", node("Sub", node("ReduceSum", "attention_mask", "axes", keepdims=0), "one"), to=6)
    length = node("Cast", node("Gather", node("Shape", "attention_mask"), "one"), to=6)
    table = node("Reshape", "table", "rows")
    x = node("GatherBlockQuantized", table, "input_ids", "table.scales", bits=4, block_size=BLOCK)
    y = node("SimplifiedLayerNormalization", x, "gain", epsilon=EPSILON)
    for i in range(sizes.layers):
        pasts, presents = (
            [f"{stem}.{i}.key", f"{stem}.{i}.value"] for stem in ("past_key_values", "present")
        )
        for side, names, positions in [(inputs, pasts, "past"), (outputs, presents, "total")]:
            shape = ["batch", sizes.key_heads, positions, HEAD_SIZE]
            side += [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, shape) for name in names]
        form = {"num_heads": sizes.heads, "kv_num_heads": sizes.key_heads, "do_rotary": 1}
        given = project(y, f"qkv{i}"), "", "", *pasts, last, length, "cos", "sin"
        node("GroupQueryAttention", *given, results=[f"attended{i}", *presents], **form)
        x, y = add_and_normalize(x, project(f"attended{i}", f"out{i}"))
        gate = project(y, f"gate{i}")
        hidden = node("Mul", node("Mul", gate, node("Sigmoid", gate)), project(y, f"up{i}"))
        x, y = add_and_normalize(x, project(hidden, f"down{i}"))
    project(y, "table", ["logits"])

    constants = {"axes": np.int64([1]), "one": np.int64(1), "rows": np.int64([sizes.vocabulary, -1])}
    constants |= dict(zip(["cos", "sin"], rotations(), strict=True), gain=np.ones(sizes.width, "f2"))
    for name, (codes, scales) in weights.items():
        constants |= {name: codes, f"{name}.scales": scales}
    fed = [("input_ids", ["batch", "new"]), ("attention_mask", ["batch", "total"])]
    graph = helper.make_graph(
        nodes,
        "llama",
        [helper.make_tensor_value_info(name, onnx.TensorProto.INT64, shape) for name, shape in fed] + inputs,
        [
            helper.make_tensor_value_info(
                "logits", onnx.TensorProto.FLOAT16, ["batch", "new", sizes.vocabulary]
            ),
            *outputs,
        ],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(
        helper.make_model(graph, opset_imports=opsets), folder / "model.onnx", save_as_external_data=True
    )
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))


def fused_attention(q, keys, values, mask):
    return functional.scaled_dot_product_attention(q[None], keys[None], values[None], mask, enable_gqa=True)[
        0
    ]


def grouped_attention(q, keys, values, mask):
    """The queries of a group's heads are the rows of one matmul."""
    rows = q.reshape(len(keys), -1, HEAD_SIZE)
    scores = torch.baddbmm(
        mask.repeat(len(q) // len(keys), 1) if len(mask) > 1 else mask, rows, keys.mT, alpha=HEAD_SIZE**-0.5
    )
    return (scores.softmax(-1) @ values).reshape(q.shape)


def run_layer(attention, x, matrices, cache, places, cos, sin, mask):
    (qkv, out, gate_and_up, down), key_heads = matrices, cache.shape[1]
    heads = functional.linear(functional.rms_norm(x, x.shape[1:], eps=EPSILON), qkv)
    heads = heads.reshape(len(x), -1, HEAD_SIZE).transpose(0, 1)
    turned = torch.addcmul(heads[:-key_heads] * cos, heads[:-key_heads].roll(HEAD_SIZE // 2, -1), sin)
    cache[0].index_copy_(1, places, turned[-key_heads:])
    cache[1].index_copy_(1, places, heads[-key_heads:])
    x = torch.addmm(x, attention(turned[:-key_heads], *cache, mask).transpose(0, 1).reshape(x.shape), out.T)
    gate, up = functional.linear(functional.rms_norm(x, x.shape[1:], eps=EPSILON), gate_and_up).chunk(2, -1)
    return torch.addmm(x, functional.silu(gate) * up, down.T)


class Llama:
    def __init__(self, sizes, weights, dtype, device):
        def decoded(*names):
            codes, scales = (
                torch.cat([torch.from_numpy(weights[x][i]).to(device) for x in names]) for i in (0, 1)
            )
            steps = torch.stack([codes & 15, codes >> 4], -1).flatten(2).float() - 8
            return (steps * scales[..., None]).flatten(1).to(dtype)

        self.sizes, self.table = sizes, decoded("table")
        self.layers = [
            (decoded(f"qkv{i}"), decoded(f"out{i}"), decoded(f"gate{i}", f"up{i}"), decoded(f"down{i}"))
            for i in range(sizes.layers)
        ]
        cos, sin = (torch.from_numpy(x).to(self.table) for x in rotations())
        self.cos, self.sin = torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)

    def new_caches(self, length):
        return [self.table.new_zeros(2, self.sizes.key_heads, length, HEAD_SIZE) for _ in self.layers]

    def logits(self, layer, tokens, places, caches):
        x, cos, sin = self.table[tokens], self.cos[places], self.sin[places]
        is_seen = torch.arange(caches[0].shape[2], device=x.device) <= places[:, None]
        mask = torch.where(is_seen, 0, -torch.inf).to(x.dtype)
        for matrices, cache in zip(self.layers, caches, strict=True):
            x = layer(x, matrices, cache, places, cos, sin, mask)
        return functional.linear(functional.rms_norm(x[-1], x.shape[1:], eps=EPSILON), self.table)

    def read(self, tokens, caches):
        tokens = torch.tensor(tokens, device=self.table.device)
        places = torch.arange(len(tokens), device=tokens.device)
        return self.logits(partial(run_layer, fused_attention), tokens, places, caches)


def time_pytorch(model, layer, prompt, count):
    """Return the seconds that a token takes."""
    caches = model.new_caches(len(prompt) + count)
    first = model.read(prompt, caches).argmax()[None]
    token, place = first.clone(), torch.tensor([len(prompt)], device=first.device)

    def step():
        token.copy_(model.logits(layer, token, place, caches).argmax())
        place.add_(1)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    durations = []
    for _ in range(ROUNDS):
        token.copy_(first), place.fill_(len(prompt)).item()
        start = time.perf_counter()
        for _ in range(count):
            graph.replay()
            token.item()
        durations.append(time.perf_counter() - start)
    return min(durations) / count


def time_nnjit(generator, prompt, count):
    """Return the seconds that the prompt takes, those that a token takes, and the last logits."""
    durations = []
    for _ in range(ROUNDS):
        generator.reset()
        start = time.perf_counter()
        logits = generator.step(prompt)
        middle = time.perf_counter()
        for _ in range(count):
            logits = generator.step([logits.argmax()])
        durations.append((middle - start, (time.perf_counter() - middle) / count))
    return *map(min, zip(*durations, strict=True)), logits


@torch.no_grad()
def compare(generator, sizes, weights, args):
    narrow, wide = (Llama(sizes, weights, dtype, "cuda") for dtype in (torch.float16, torch.float32))
    layers = [partial(run_layer, attention) for attention in (fused_attention, grouped_attention)]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; tokens a second\n")
    headings = (
        "nnjit",
        "PyTorch",
        "ratio",
        "torch.compile",
        "ratio",
        "nnjit's prompt",
        "nnjit's error",
        "PyTorch's error",
    )
    table = Table("prompt", *headings, first_width=6)
    for length in args.prompts:
        prompt = np.random.default_rng(1).integers(0, sizes.vocabulary, length).tolist()
        reading, own, logits = time_nnjit(generator, prompt, args.tokens)
        eager = min(time_pytorch(narrow, layer, prompt, args.tokens) for layer in layers)
        compiled = (
            time_pytorch(narrow, torch.compile(layers[1], dynamic=False), prompt, args.tokens)
            if args.compile
            else None
        )
        tokens = generator.tokens
        wanted, rounded = (
            x.read(tokens, x.new_caches(len(tokens))).float().cpu().numpy() for x in (wide, narrow)
        )
        errors = (f"{np.linalg.norm(x - wanted) / np.linalg.norm(wanted):.1e}" for x in (logits, rounded))
        peers = (cell for x in (eager, compiled) for cell in (x and 1 / x, times(x and x / own)))
        table.row(str(length), 1 / own, *peers, length / reading, *errors)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_generation", description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[64, 2048], help="their lengths")
    parser.add_argument("--tokens", type=int, default=128, help="how many follow each prompt")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    args, sizes = parser.parse_args(), Sizes()
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), sizes, weights := random_weights(sizes))
        with Generator(folder, backends=[args.backend], precision="float16") as generator:
            compare(generator, sizes, weights, args)


if __name__ == "__main__":
    main()
