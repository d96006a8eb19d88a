"""Other people's libraries give the same results under `python -m nnjit.compat`. Use -s to see their speed.

They are installed into a new environment, unless NNJIT_LIBRARIES_PYTHON names a Python that has them and
nnjit. openWakeWord's models are then expected in `openwakeword-0.4`, in that Python's prefix.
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
OPTIMUM = "optimum-onnx[onnxruntime]==0.1.0"
INSTALLS = {
    "rapidocr": ["rapidocr onnxruntime"],
    "magika": ["magika"],
    "fastembed": ["fastembed"],
    "piper": ["piper-tts"],
    "faster_whisper": ["faster-whisper==1.2.1"],
    "openwakeword": [
        "onnxruntime requests scikit-learn tqdm",
        "--no-deps openwakeword==0.6.0",  # It asks for tflite-runtime, which ends at Python 3.11.
        "--no-deps --target openwakeword-0.4 openwakeword==0.4.0",
    ],
    "silero_vad": ["silero-vad==6.3 onnxruntime"],
    "sentence_transformers": [f"sentence-transformers==5.7.0 {OPTIMUM}"],
    "optimum": [OPTIMUM],
    "optimum_with_io_binding": [OPTIMUM],
    "onnx_asr": [f"onnx-asr==0.12.0 {OPTIMUM}"],
}
"""For each job, the arguments of its calls of `pip install`."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("libraries")


@pytest.fixture
def python(job, folder):
    if given := os.environ.get("NNJIT_LIBRARIES_PYTHON"):
        return given
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    if not python.exists():
        subprocess.check_call([sys.executable, "-m", "venv", folder])
        subprocess.check_call([*install, HERE.parent.parent])
    for arguments in INSTALLS[job]:
        subprocess.check_call([*install, *arguments.split()], cwd=folder)
    return python


@pytest.mark.slow
@pytest.mark.parametrize("job", INSTALLS)
def test_same_results(job, corpus, python, folder):
    def run(runtime, *launcher):
        result = folder / f"{job}-{runtime}.json"
        subprocess.check_call([python, *launcher, HERE / "library_jobs.py", job, corpus, result], cwd=folder)
        report = json.loads(result.read_text())
        assert report["session"].startswith(runtime) and report["numbers"]
        return report

    theirs, ours = run("onnxruntime"), run("nnjit", "-m", "nnjit.compat")
    error = relative_error(np.array(ours["numbers"]), np.array(theirs["numbers"]))
    print(f"\n{job}: {theirs['seconds']:.3f} s on ONNX Runtime, {ours['seconds']:.3f} s on nnjit")
    assert ours["texts"] == theirs["texts"]
    assert error < 1e-4
