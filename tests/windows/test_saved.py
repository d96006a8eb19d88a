"""Saved models, including one that was compiled on Linux."""

from pathlib import Path

import numpy as np

import nnjit
from tests.windows.support import Product


def test_a_released_file_runs():
    """The model adds each input to a total that starts at (1, 2, 3)."""
    path = Path(__file__).parents[1] / "stored/stateful-x86_64-1.nnjit"
    with nnjit.load(path, threads=2) as net, net.execution() as execution:
        execution.set_input(0, np.float32([1, 2, -1]))
        assert [execution.run()["y"].tolist() for _ in range(2)] == [[2, 4, 2], [3, 6, 1]]


def test_a_network_saves_and_loads_again(tmp_path):
    product = Product(size=8)
    with nnjit.load(product.save(tmp_path / "model.onnx")) as net:
        net.save(tmp_path / "model.nnjit")
    with nnjit.load(tmp_path / "model.nnjit") as net:
        product.check(net)
