"""The formats that graphs are grown in."""

from tests.random_graphs.onnx import Onnx
from tests.random_graphs.tflite import TFLite

FORMATS = {format.name: format for format in [Onnx(), TFLite()]}
