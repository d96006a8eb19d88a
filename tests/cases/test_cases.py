"""Tiny models with right answers, each aimed at a kind of fault that users have met in other runtimes.

A folder holds a model, `case.json` (what must hold, and the tolerances) and one `.npz` file for each of
several consecutive runs. Arrays named `in:NAME` are the inputs; `out0`, `out1` are the outputs in order.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import nnjit
from tests.compilers import GPU_BACKENDS, gpu_compiler

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/case.json"))


@pytest.fixture(scope="module", params=["reference", "default", *GPU_BACKENDS])
def backends(request):
    if request.param in GPU_BACKENDS:
        gpu_compiler(request.param)
    return None if request.param == "default" else list(dict.fromkeys([request.param, "reference"]))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_case(folder, backends):
    case = json.loads((folder / "case.json").read_text())
    (model,) = folder.glob("model.*")
    runs = [dict(np.load(path)) for path in sorted(folder.glob("run*.npz"))]
    assert runs
    with nnjit.load(model, backends=backends) as net:
        for arrays in runs:
            inputs = {name[3:]: array for name, array in arrays.items() if name.startswith("in:")}
            results = list(net.run(inputs).values())
            assert len(results) == len(arrays) - len(inputs)
            for index, result in enumerate(results):
                expected = arrays[f"out{index}"]
                assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
                if expected.dtype.kind in "iu":  # A difference must not wrap around.
                    result, expected = result.astype(np.int64), expected.astype(np.int64)
                np.testing.assert_allclose(result, expected, case["rtol"], case["atol"], err_msg=case["what"])
