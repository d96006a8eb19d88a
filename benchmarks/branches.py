"""Times a model of two independent branches on one backend, on two in turn, on two at once, and as measured.

python -m benchmarks.branches cuda
"""

import argparse
import itertools
import math
import statistics
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import nnjit
from nnjit.runtime import overlap


def two_towers(batch, features, steps):
    """A convolutional tower for images, and beside it a recurrent one for a sequence of `steps` vectors."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def weight(name, *shape, fan):
        weights.append(numpy_helper.from_array(np.float32(rng.normal(size=shape) * (2 / fan) ** 0.5), name))
        return name

    def add(op, inputs, name, **attributes):
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    x = "image"
    for layer, (given, made) in enumerate(itertools.pairwise([3, *[features] * 8])):
        filters = weight(f"filters{layer}", made, given, 3, 3, fan=9 * given)
        x = add("Relu", [add("Conv", [x, filters], f"image/conv{layer}", pads=[1] * 4)], f"image/relu{layer}")
    seen = add("Flatten", [add("GlobalAveragePool", [x], "image/pool")], "image/features")
    gates = [weight(name, 1, 256, 64, fan=256) for name in ("w", "r")]
    nodes.append(helper.make_node("LSTM", ["signal", *gates], ["", "last"], "signal/lstm", hidden_size=64))
    heard = add("Flatten", ["last"], "signal/features", axis=2)
    joined = add("Concat", [seen, heard], "head/join", axis=1)
    add("MatMul", [joined, weight("classes", features + 64, 10, fan=features)], "head/scores")
    shapes = {"image": [batch, 3, 56, 56], "signal": [steps, batch, 64]}
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    outputs = [helper.make_tensor_value_info("head/scores", TensorProto.FLOAT, [batch, 10])]
    graph = helper.make_graph(nodes, "towers", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return model, {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gpu", choices=["cuda", "opencl"])
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--features", type=int, default=256)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    model, inputs = two_towers(given.batch, given.features, given.steps)
    both, threads = [given.gpu, "cpu"], given.threads
    hints = {node.name: "cpu" for node in model.graph.node if not node.name.startswith("image/")}
    nets = {
        "cpu": nnjit.load(model, ["cpu"], threads),
        given.gpu: nnjit.load(model, both, threads),
        "split, in turn": nnjit.load(model, both, threads, hints=hints),
        "split, at once": nnjit.load(model, both, threads, hints=hints),
    }
    start = time.perf_counter()
    nets["measured"] = nnjit.load(model, both, threads, placement="measured")
    print(f"measuring took {time.perf_counter() - start:.1f} s")
    expected, least = nets["cpu"].run(inputs)["head/scores"], overlap._LEAST_NS
    times = {label: [] for label in nets}
    for _, (label, net) in itertools.product(range(5), nets.items()):
        overlap._LEAST_NS = math.inf if label.endswith("in turn") else least
        np.testing.assert_allclose(net.run(inputs)["head/scores"], expected, rtol=1e-3, atol=1e-3)
        for _ in range(8):
            start = time.perf_counter()
            net.run(inputs)
            times[label].append(time.perf_counter() - start)
    for label, own in times.items():
        print(f"{label:16}{statistics.median(own) * 1e3:9.2f} ms, at best {min(own) * 1e3:.2f}")
    for entry in nets["measured"].placement:
        if entry.node in ("image/conv1", "signal/lstm", "head/scores"):
            print(f"{entry.node:16}{entry.backend:8}{entry.reason}")


if __name__ == "__main__":
    main()
