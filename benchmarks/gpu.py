"""Time the `cuda` backend against PyTorch, in float16, with all tensors on the device.

The baseline is the faster of eager PyTorch and `torch.compile`, each in a CUDA graph. Each time is the
host's, with a synchronise. Errors are relative to the norm of PyTorch's float32 result.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import nnjit
from benchmarks import export
from benchmarks.gpu_models import CASES, case_named
from benchmarks.report import Table, geometric_mean, times

ROUNDS, RUNS, STAGES = 6, 25, 4


class Result(NamedTuple):
    own: float
    baseline: float
    mode: str
    errors: list[float]
    """Of nnjit, and then of each of PyTorch's modes."""
    steps: str

    @property
    def ratio(self):
        return self.baseline / self.own


def in_cuda_graph(function, *inputs):
    """Return a function that replays `function`, and the tensor that it fills."""
    for _ in range(3):
        function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*inputs)

    def run(alive=(function, inputs)):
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


def profile(net, run):
    with net.profiler as profiler:
        for _ in range(RUNS):
            run()
    return profiler.summary()


def exported(model, inputs, folder, dynamic_axes=None):
    export.save(model, inputs, ["result"], path := Path(folder, "model.onnx"), dynamic_axes)
    return path


@torch.no_grad()
def stages(name, args, device):
    """Yield after each stage of a case, and last its result. It has the `device` alone for what it times."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Each case would start a worker for every core.
    torch.backends.cudnn.allow_tf32 = False
    with torch.device("cuda"):
        model, inputs = case_named(name).build()
    wanted = model.eval()(*inputs.values())
    half = copy.deepcopy(model).half().to(memory_format=torch.channels_last)
    halves = [x.half() if x.is_floating_point() else x for x in inputs.values()]
    halves = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in halves]
    yield

    torch.backends.cudnn.benchmark = True
    with device:
        peers = {"eager": in_cuda_graph(half, *halves)}
    yield

    with tempfile.TemporaryDirectory() as folder:
        net = nnjit.load(exported(model, inputs, folder), backends=["cuda"], precision=args.precision)
        execution = bound_execution(net, inputs, result := torch.full_like(wanted, torch.nan))
        execution.run()
    if not args.eager:
        peers["compiled"] = in_cuda_graph(torch.compile(half, dynamic=False), *halves)
    print(f"{name} is ready", file=sys.stderr)
    yield

    with device:
        own, *others = median_times([execution.run, *(run for run, _ in peers.values())])
        baseline, mode = min(zip(others, peers, strict=True))
        results = [result, *(filled for _, filled in peers.values())]
        errors = [float((x - wanted).norm() / wanted.norm()) for x in results]
        steps = profile(net, execution.run) if args.steps else ""
    yield Result(own, baseline, mode, errors, steps)


def measure(name, args, device, together):
    """Return a case's result, or `None` if it fails. Cases build and compile side by side, stage by stage."""
    remaining, result = stages(name, args, device), None
    for _ in range(STAGES):
        try:
            result = next(remaining, None)
        except Exception:
            traceback.print_exc()
        together.wait()
    return result


def measure_all(args):
    context, count = multiprocessing.get_context("spawn"), len(args.cases)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        each = partial(measure, args=args, device=manager.Lock(), together=manager.Barrier(count))
        return dict(zip(args.cases, pool.map(each, args.cases), strict=True))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    about = f"of {', '.join(CASES)}; or a model of timm and a batch, as in vgg16-8"
    parser.add_argument("cases", nargs="*", default=list(CASES), help=about)
    parser.add_argument("--precision", choices=["float16", "bfloat16"], default="float16", help="of nnjit")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, for a quick look")
    parser.add_argument("--steps", action="store_true", help="show the time of each step")
    args = parser.parse_args()

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in ms\n")
    results = {name: result for name, result in measure_all(args).items() if result}
    headings = "nnjit", "PyTorch", "its mode", "ratio", "nnjit's error", "eager's", "compiled's"
    table = Table("case", *headings, first_width=26)
    for name, x in results.items():
        table.row(name, x.own, x.baseline, x.mode, times(x.ratio), *(f"{error:.1e}" for error in x.errors))
    for label, kinds in {"tuned on": [False], "held out": [True], "all": [False, True]}.items():
        ratios = (x.ratio for name, x in results.items() if case_named(name).is_held_out in kinds)
        table.row(f"geometric mean, {label}", "", "", "", times(geometric_mean(ratios)))
    for name, x in results.items() if args.steps else ():
        print(f"\n{name}\n{x.steps}")
    if failed := [name for name in args.cases if name not in results]:
        sys.exit(f"these cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
