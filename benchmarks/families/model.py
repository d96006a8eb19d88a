"""What a model of the suite is, and two ways to write one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

Inputs = Callable[[np.random.Generator], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Model:
    name: str
    export: Callable[[str], None]
    """Writes the model, with random weights, to a path."""
    inputs: Inputs
    """Draws the inputs of one run. Where the model allows, their sizes vary too."""
    ranks: bool = False
    """Whether the outputs are the columns of a list that is sorted by score."""
    format: str = "onnx"


def normal(**shapes: tuple[int, ...]) -> Inputs:
    return lambda rng: {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def uniform(**shapes: tuple[int, ...]) -> Inputs:
    return lambda rng: {name: rng.random(shape, np.float32) for name, shape in shapes.items()}


def seeded_torch():
    """Import PyTorch, with the seed that makes every export's weights the same."""
    import torch

    torch.manual_seed(0)
    return torch


def save_module(module, inputs: Inputs, path: str, dynamic_axes: Mapping[str, int] = {}, **options) -> None:
    """Export a PyTorch module with the TorchScript exporter, unless the `options` say otherwise."""
    import torch

    example = inputs(np.random.default_rng(0))
    axes = {name: {axis: f"{name}_size"} for name, axis in dynamic_axes.items()}
    options = {"opset_version": 17, "dynamo": False, "dynamic_axes": axes or None} | options
    arguments = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(module.eval(), arguments, path, input_names=list(example), **options)


def save_text(graph: str, weights: Mapping[str, np.ndarray], path: str, opset: int = 17) -> None:
    """Write a graph in ONNX's text syntax."""
    import onnx.parser

    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(header + graph)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path)
