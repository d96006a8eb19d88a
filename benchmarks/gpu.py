"""Time the `cuda` backend against PyTorch in a CUDA graph, in float16, with all tensors on the device.

The models have random weights, so nothing is downloaded. Each time is the host's, with a synchronise.
Errors are relative to the norm of PyTorch's float32 result.
"""

import argparse
import copy
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch

import nnjit
from benchmarks import export
from benchmarks.report import Table, geometric_mean, times

MODELS = {"resnet50": "resnet50", "mobilenetv2": "mobilenetv2_100", "minilm": None}
TOKENS, ROUNDS, RUNS = 128, 10, 50


class Encoder(torch.nn.Module):
    """The architecture of all-MiniLM-L6-v2. It widens its own mask, which a CUDA graph can capture."""

    def __init__(self, attention):
        super().__init__()
        self.model = export.random_minilm(attention)

    def forward(self, input_ids, attention_mask, token_type_ids):
        dtype = self.model.dtype
        mask = (1 - attention_mask[:, None, None, :].to(dtype)) * torch.finfo(dtype).min
        return self.model(input_ids, mask.expand(-1, -1, TOKENS, -1), token_type_ids).last_hidden_state


def make_model(name, attention="sdpa"):
    torch.manual_seed(0)
    if name == "minilm":
        return Encoder(attention).eval()
    import timm

    model = timm.create_model(MODELS.get(name, name))
    export.make_lifelike(model, model.default_cfg["input_size"])
    return model.eval()


def make_inputs(name, batch):
    if name != "minilm":
        return {"image": torch.rand(batch, 3, 224, 224)}
    ids = torch.randint(30000, (batch, TOKENS))
    mask = torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS, (batch, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "token_type_ids": ids % 2}


def save(name, path):
    inputs = make_inputs(name, 2)
    export.save(make_model(name, "eager"), inputs, ["result"], path, {key: {0: "batch"} for key in inputs})


def in_cuda_graph(model, inputs, *, compiled=False):
    """A function that runs `model` in float16 and channels last, and the tensor that it fills."""
    model = copy.deepcopy(model).half().to(memory_format=torch.channels_last)
    model = torch.compile(model, dynamic=False) if compiled else model
    inputs = [x.half().contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    for _ in range(3):
        model(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(*inputs)

    def run(alive=(model, inputs)):
        graph.replay()
        torch.cuda.synchronize()

    return run, result


def bound_execution(net, inputs, result):
    execution = net.execution()
    for key, tensor in inputs.items():
        execution.set_input(key, net.import_buffer(tensor))
    execution.set_output(0, net.import_buffer(result))
    return execution


def median_times(functions):
    """In milliseconds. The functions take turns."""
    samples = [[] for _ in functions]
    for _ in range(ROUNDS + 1):
        for function, taken in zip(functions, samples, strict=True):
            for _ in range(RUNS):
                start = time.perf_counter()
                function()
                taken.append(time.perf_counter() - start)
    return [1e3 * statistics.median(taken[RUNS:]) for taken in samples]


@torch.no_grad()
def measure(name, path, batch, args):
    """The times of nnjit and of each peer, then the errors of nnjit and of PyTorch."""
    model, inputs = make_model(name).cuda(), {key: x.cuda() for key, x in make_inputs(name, batch).items()}
    wanted = model(*inputs.values())
    peers = [in_cuda_graph(model, inputs.values(), compiled=c) for c in [False, True][: 1 + args.compile]]
    shapes = {key: tuple(x.shape) for key, x in inputs.items()}
    with nnjit.load(path, backends=["cuda"], precision=args.precision, shapes=shapes) as net:
        execution = bound_execution(net, inputs, result := torch.full_like(wanted, torch.nan))
        durations = median_times([execution.run, *(run for run, _ in peers)])
        if args.steps:
            with net.profiler as profiler:
                for _ in range(RUNS):
                    execution.run()
            print(profiler.summary())
    return durations, [float((x - wanted).norm() / wanted.norm()) for x in (result, peers[0][1])]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="minilm, or models of timm")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--precision", choices=["float16", "bfloat16"], default="float16", help="of nnjit")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--steps", action="store_true", help="show the time of each step")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in ms\n")
    headings = "nnjit", "PyTorch", "ratio", "torch.compile", "ratio", "nnjit's error", "PyTorch's error"
    table, ratios = Table("model, batch", *headings, first_width=20), []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            save(name, path := Path(folder, "model.onnx"))
            for batch in args.batches:
                (own, eager, *rest), errors = measure(name, path, batch, args)
                compiled = rest[0] if rest else None
                ratios.append((eager / own, compiled and compiled / own))
                peers = eager, times(ratios[-1][0]), compiled, times(ratios[-1][1])
                table.row(f"{name}, {batch}", own, *peers, *(f"{error:.1e}" for error in errors))
    eager, compiled = (times(geometric_mean(column)) for column in zip(*ratios, strict=True))
    table.row("geometric mean", "", "", eager, "", compiled)


if __name__ == "__main__":
    main()
