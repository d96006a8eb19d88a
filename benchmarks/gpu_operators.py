"""Time single operators on `cuda` against PyTorch, and what it costs to hand over a tensor.

Each time is the host's, with a synchronise. The operators' inputs and outputs lie on the device.
"""

import argparse
import time

import numpy as np
import onnx.parser
import torch
from torch.nn import functional

import nnjit
from benchmarks.report import Table, times

RUNS = 40
_TYPES = {torch.float32: "float", torch.int64: "int64"}


def normal(*shape):
    return torch.randn(shape, device="cuda")


def whole(end, *shape):
    return torch.randint(end, shape, device="cuda")


def suppress(boxes, scores):
    from torchvision.ops import batched_nms

    classes, chosen = (scores[0] > 0.25).nonzero().T
    return batched_nms(boxes[0, chosen], scores[0, classes, chosen], classes, 0.5).cpu()


def cases():
    """Yield a name, ONNX nodes from `a`, `b` and `c` to `y`, PyTorch's function, and the inputs."""
    for rows, length, k in [(32, 128_256, 50), (1, 672_000, 300), (4096, 64, 8), (1, 1 << 20, 1 << 20)]:
        nodes = f"k = Constant<value_ints = [{k}]>() y, i = TopK(a, k)"
        yield f"Top {k} of {rows} × {length}", nodes, lambda a, k=k: a.topk(k)[0], [normal(rows, length)]
    nodes = 'y = ScatterElements<reduction = "add">(a, b, c)'
    inputs = [normal(1 << 18), whole(1 << 18, 1 << 20), normal(1 << 20)]
    yield "Scatter of 2^20 elements", nodes, lambda a, b, c: a.scatter_add(0, b, c), inputs
    nodes = 'y = ScatterND<reduction = "add">(a, b, c)'
    inputs = [normal(20_000, 256), whole(20_000, 100_000, 1), normal(100_000, 256)]
    yield "Scatter of 100,000 rows", nodes, lambda a, b, c: a.index_add(0, b[:, 0], c), inputs
    for rows, length in [(1, 1 << 24), (4096, 4096)]:
        nodes = "axis = Constant<value_int = 1>() y = CumSum(a, axis)"
        yield f"CumSum of {rows} × {length}", nodes, lambda a: a.cumsum(1), [normal(rows, length)]
    for rows, length in [(3000, 400), (64, 1 << 16)]:
        function = lambda a: torch.view_as_real(torch.fft.rfft(a[..., 0]))  # noqa: E731
        yield (
            f"Real FFT of {rows} × {length}",
            "y = DFT<onesided = 1>(a)",
            function,
            [normal(rows, length, 1)],
        )
    yield "Sum of 2^26", "y = ReduceSum(a)", lambda a: a.sum(0, keepdim=True), [normal(1 << 26) + 1]
    nodes = "y = MaxPool<kernel_shape = [3, 3, 3], strides = [2, 2, 2]>(a)"
    yield "3-D MaxPool", nodes, lambda a: functional.max_pool3d(a, 3, 2), [normal(2, 32, 64, 64, 64)]
    inputs = [normal(1, 32, 32, 64, 64), normal(32, 32, 3, 3, 3)]
    yield "3-D Conv", "y = Conv(a, b)", functional.conv3d, inputs


def load(nodes, inputs, result_type="float"):
    ports = (f"{_TYPES[x.dtype]}{list(x.shape)} {name}" for name, x in zip("abc", inputs, strict=False))
    graph = f"g ({', '.join(ports)}) => ({result_type}[] y) {{ {nodes} }}"
    text = f'<ir_version: 10, opset_import: ["" : 21]> {graph}'
    return nnjit.load(onnx.parser.parse_model(text).SerializeToString(), backends=["cuda"])


def bind(net, inputs, result=None, *, imported=True):
    execution = net.execution()
    for index, tensor in enumerate(inputs):
        execution.set_input(index, net.import_buffer(tensor) if imported else tensor)
    execution.set_output(0, result)
    return execution


def median_time(function):
    """In microseconds."""
    durations = []
    for _ in range(RUNS):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return 1e6 * float(np.median(durations))


def compare_operators():
    table = Table("operator, µs", "nnjit", "PyTorch", "ratio", "difference", first_width=28)

    def row(name, execution, function, inputs, difference):
        own, peer = (
            median_time(execution.run),
            median_time(lambda: (function(*inputs), torch.cuda.synchronize())),
        )
        table.row(name, own, peer, times(peer / own), f"{difference:.1e}")

    for name, nodes, function, inputs in cases():
        with load(nodes, inputs) as net:
            wanted = function(*inputs)
            (execution := bind(net, inputs, result := torch.empty(wanted.shape, device="cuda"))).run()
            row(name, execution, function, inputs, float((result - wanted).norm() / wanted.norm()))
    corners = torch.rand(1, 8400, 2, device="cuda") * 600
    inputs = [torch.cat([corners, corners + 80], -1), torch.sigmoid(normal(1, 80, 8400) - 4)]
    nodes = """most = Constant<value_ints = [100]>() limit = Constant<value_floats = [0.5]>()
        least = Constant<value_floats = [0.25]>() y = NonMaxSuppression(a, b, most, limit, least)"""
    with load(nodes, inputs, "int64") as net:
        execution = bind(net, inputs)
        row(
            "NMS of 80 × 8400, to the host",
            execution,
            suppress,
            inputs,
            len(execution.run()["y"]) - len(suppress(*inputs)),
        )


def compare_handovers():
    table, x = Table("run of a small model", "µs", first_width=42), normal(1000)
    with load("y = Relu(a)", [x]) as net:
        for output, result in [("bound", torch.empty_like(x)), ("in NumPy", None)]:
            for name, imported in [("An imported tensor", True), ("A bound tensor", False)]:
                table.row(
                    f"{name}, the output {output}", median_time(bind(net, [x], result, imported=imported).run)
                )
    print()
    table = Table("NumPy input, MB", "nnjit", "PyTorch", "pinned", "PyTorch, pinned", first_width=15)
    for count in (150_528, 32 * 150_528, 1 << 25):
        arrays = [torch.rand(count), torch.rand(count).pin_memory()]
        with load("y = ReduceMax(a)", arrays[:1]) as net:
            pairs = ([lambda x=x: net.run(x.numpy()), lambda x=x: x.cuda().max().item()] for x in arrays)
            table.row(
                f"{4 * count / 1e6:.1f}", *(median_time(function) for pair in pairs for function in pair)
            )


def main():
    argparse.ArgumentParser("python -m benchmarks.gpu_operators", description=__doc__).parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    compare_handovers()
    print()
    compare_operators()


if __name__ == "__main__":
    main()
