"""onert as the judge of Circle models and of its own custom operators. It can crash, so it runs apart."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

_PROGRAM = """
import sys, numpy, onert
model, inputs, outputs = sys.argv[1:]
numpy.savez(outputs, *onert.infer.session(model).infer(list(numpy.load(inputs).values())))
"""


def onert(model, inputs, folder):
    """The outputs of the file or package `model`. `folder` takes the arrays on their way."""
    if importlib.util.find_spec("onert") is None:
        pytest.skip("onert is not installed")
    paths = folder / "inputs.npz", folder / "outputs.npz"
    np.savez(paths[0], *inputs)
    subprocess.run([sys.executable, "-c", _PROGRAM, model, *paths], check=True, timeout=120)
    with np.load(paths[1]) as outputs:
        return list(outputs.values())
