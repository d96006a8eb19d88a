"""Other people's libraries give the same results after `install()`. Run with -s to see their speed.

They go into a new environment, unless NNJIT_LIBRARIES_PYTHON names a Python that has them and nnjit.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nnjit.measure.agreement import relative_error

HERE = Path(__file__).parent
PACKAGES = {"rapidocr": "rapidocr", "magika": "magika", "fastembed": "fastembed", "piper": "piper-tts"}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if given := os.environ.get("NNJIT_LIBRARIES_PYTHON"):
        return given
    folder = tmp_path_factory.mktemp("libraries")
    subprocess.check_call([sys.executable, "-m", "venv", folder])
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    subprocess.check_call([python, "-m", "pip", "install", "--quiet", HERE.parent.parent, *PACKAGES.values()])
    return python


@pytest.mark.slow
@pytest.mark.parametrize("library", PACKAGES)
def test_same_results(library, corpus, python, tmp_path):
    def run(runtime):
        subprocess.check_call(
            [python, HERE / "library_jobs.py", library, runtime, corpus, tmp_path / runtime]
        )
        report = json.loads((tmp_path / runtime).read_text())
        assert report["session"].startswith(runtime) and report["numbers"]
        return report

    theirs, ours = run("onnxruntime"), run("nnjit")
    error = relative_error(np.array(ours["numbers"]), np.array(theirs["numbers"]))
    print(f"\n{library}: {theirs['seconds']:.3f} s on ONNX Runtime, {ours['seconds']:.3f} s on nnjit")
    assert ours["texts"] == theirs["texts"]
    assert error < 1e-4
