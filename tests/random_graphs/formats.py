"""The formats that graphs are grown in."""

from tests.random_graphs.onnx import Onnx

FORMATS = {format.name: format for format in [Onnx()]}
