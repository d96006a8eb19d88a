"""Time parts of the `cuda` backend: its matmul, its attention, new dynamic shapes, and 8-bit models."""

import argparse
import math
import statistics
import tempfile
import timeit
import warnings
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import nnjit
from benchmarks import gpu_models
from benchmarks.gpu import bound_execution, exported, in_cuda_graph, median_times, profile
from benchmarks.report import Table, times

PEAK = 989e12
"""The dense float16 operations a second of an H100 or H200 SXM, by NVIDIA's data sheets."""
REPEATS = 8
"""So many operators follow each other in a run, so that its launch counts for little."""
PRODUCTS = [(2048, 2048, 5632), (4096, 768, 3072), (12608, 768, 3072), (4096, 4096, 4096), (8192, 2048, 8192)]
ATTENTIONS = [
    (8, 12, 12, 512, 64, False), (2, 16, 4, 1024, 128, True), (2, 16, 16, 4096, 64, False),
    (2, 16, 16, 4096, 128, False), (2, 32, 8, 4096, 128, True), (2, 8, 8, 4096, 256, False),
]  # fmt: skip
"""Batch, heads, heads of keys, tokens, channels, and whether it is causal."""


def _chain(op, inputs, constants, others, **attributes):
    """Return an execution of nodes that each take the one before and a list of `others`, and its result."""
    names = [next(iter(inputs)), *(f"y{i}" for i in range(len(others)))]
    nodes = [
        onnx.helper.make_node(op, [x, *rest], [y], **attributes)
        for x, y, rest in zip(names, names[1:], others, strict=False)
    ]
    describe = partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT16)
    graph = onnx.helper.make_graph(
        nodes,
        op,
        [describe(name, shape=list(x.shape)) for name, x in inputs.items()],
        [describe(names[-1], shape=None)],
        [onnx.numpy_helper.from_array(x.cpu().numpy(), name) for name, x in constants.items()],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 23)])
    net = nnjit.load(model.SerializeToString(), backends=["cuda"], precision="float16")
    return bound_execution(net, inputs, result := torch.empty_like(inputs[names[0]])), result


def _compare(table, label, operations, own, peers):
    """Print the rates of nnjit and of the fastest peer, whose results must agree."""
    (execution, result), wanted = own, peers[0][1]
    mine, *others = median_times([execution.run, *(run for run, _ in peers)])
    assert (result - wanted).float().norm() < 0.01 * wanted.float().norm()
    rates = [REPEATS * operations / (1e-3 * taken) for taken in (mine, min(others))]
    table.row(label, *(cell for rate in rates for cell in (rate / 1e12, f"{rate / PEAK:.0%}")))


def _random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.half)


def matmul(args):
    """A matmul and the one that leads back to its input's shape take turns."""
    table = Table("rows × depth × columns", "nnjit, TFLOP/s", "of peak", "cuBLAS", "of peak", first_width=24)
    for m, k, n in PRODUCTS:
        x, weights = _random(m, k), {"up": _random(n, k) / math.sqrt(k), "down": _random(k, n) / math.sqrt(n)}
        order = [*weights] * (REPEATS // 2)
        own = _chain(
            "MatMul", {"x": x}, {name: w.T for name, w in weights.items()}, [[name] for name in order]
        )
        peer = in_cuda_graph(
            partial(reduce, torch.nn.functional.linear, [weights[name] for name in order]), x
        )
        _compare(table, f"{m} × {k} × {n}", 2 * m * k * n, own, [peer])


def attention(args):
    """The peer is the faster of PyTorch's FlashAttention and its cuDNN. Hidden scores do not count."""
    table = Table(
        "batch, heads, tokens, channels", "nnjit, TFLOP/s", "of peak", "PyTorch", "of peak", first_width=34
    )
    for batch, heads, key_heads, tokens, channels, is_causal in ATTENTIONS:
        inputs = {
            name: _random(batch, n, tokens, channels)
            for name, n in zip("qkv", [heads, key_heads, key_heads], strict=True)
        }
        own = _chain("Attention", inputs, {}, [["k", "v"]] * REPEATS, is_causal=int(is_causal))
        attend = partial(
            torch.nn.functional.scaled_dot_product_attention,
            is_causal=is_causal,
            enable_gqa=heads != key_heads,
        )
        repeated, peers = (
            partial(
                reduce, lambda q, kv, attend=attend: attend(q, *kv), [(inputs["k"], inputs["v"])] * REPEATS
            ),
            [],
        )
        for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
            with sdpa_kernel(backend):
                peers.append(in_cuda_graph(repeated, inputs["q"]))
        grouping, masking = f" over {key_heads}" * (heads != key_heads), ", causal" * is_causal
        label = f"{batch}, {heads}{grouping}, {tokens}, {channels}{masking}"
        _compare(table, label, 4 * batch * heads * tokens**2 * channels / (1 + is_causal), own, peers)


def _bound(net, inputs, width):
    return bound_execution(net, inputs, torch.empty(*inputs["input_ids"].shape, width, device="cuda"))


def shapes(args):
    """What a shape costs that a network has not seen, and how it then runs beside one given at load."""
    model, example = gpu_models.padded_text(2, 16)
    axes = {name: {0: "batch", 1: "length"} for name in example}

    def inputs_of(batch, length):
        return {name: torch.ones(batch, length, dtype=torch.int64, device="cuda") for name in example}

    with tempfile.TemporaryDirectory() as folder:
        load = partial(
            nnjit.load, exported(model, example, folder, axes), backends=["cuda"], precision="float16"
        )
        net, extras = load(), []
        execution = _bound(net, inputs_of(32, 512), 384)
        execution.run()
        table = Table("MiniLM: batch, tokens", "dynamic, ms", "given at load", "ratio", first_width=22)
        for shape in (1, 16), (1, 128), (8, 100), (32, 128), (16, 384):
            given = load(shapes=dict.fromkeys(example, shape))
            dynamic, fixed = median_times([_bound(x, inputs_of(*shape), 384).run for x in (net, given)])
            table.row(str(shape)[1:-1], dynamic, fixed, times(dynamic / fixed))
    for shape in dict.fromkeys(
        map(tuple, np.random.default_rng(0).integers((1, 8), (33, 512), (200, 2)).tolist())
    ):
        for name, tensor in inputs_of(*shape).items():
            execution.set_input(name, net.import_buffer(tensor))
        execution.set_output(0, net.import_buffer(torch.empty(*shape, 384, device="cuda")))
        torch.cuda.synchronize()
        first, *later = (timeit.timeit(execution.run, number=1) for _ in range(4))
        extras.append(1e3 * (first - statistics.median(later)))
    median, most, worst = (f"{x:.2f}" for x in np.percentile(extras, [50, 90, 100]))
    print(f"\nA new shape adds {median} ms at the median, {most} at the 90th percentile, {worst} at most.")


def int8(args):
    """Models that ONNX Runtime has quantised, beside their float originals in float16."""
    from onnxruntime import quantization

    table = Table(
        "case", "int8, ms", "float16", "ratio", "results that differ from the CPU's", first_width=16
    )
    for name in "resnet50-32", "mobilenetv2-32":
        with torch.device("cuda"):
            model, inputs = gpu_models.CASES[name].build()
        images = inputs["image"].cpu().numpy()
        with tempfile.TemporaryDirectory() as folder:
            original, quantised = (
                exported(model, inputs, folder, {"image": {0: "batch"}}),
                Path(folder, "int8.onnx"),
            )
            calibration = SimpleNamespace(get_next=partial(next, iter([{"image": images[:2]}]), None))
            quantization.quantize_static(original, quantised, calibration, per_channel=True)
            load = partial(nnjit.load, shapes={"image": images.shape})
            nets = load(quantised, backends=["cuda"]), load(original, backends=["cuda"], precision="float16")
            wanted = load(quantised, backends=["cpu"]).run(images)["result"]
        results = [torch.empty(wanted.shape, device="cuda") for _ in nets]
        runs = [bound_execution(net, inputs, result).run for net, result in zip(nets, results, strict=True)]
        narrow, wide = median_times(runs)
        table.row(name, narrow, wide, times(wide / narrow), int((results[0].cpu().numpy() != wanted).sum()))
        if args.steps:
            print(profile(nets[0], runs[0]))


PARTS = {part.__name__: part for part in (matmul, attention, shapes, int8)}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_parts", description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    parser.add_argument("--steps", action="store_true", help="show the time of each step of an 8-bit model")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in args.parts:
        print()
        with torch.no_grad():
            PARTS[name](args)


if __name__ == "__main__":
    main()
