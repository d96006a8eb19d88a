"""`install()` changes the whole process, so each case gets a new one."""

import os
import subprocess
import sys

import pytest


def python(*arguments, status=0, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr
    return result


def run(program, *arguments):
    return python("-c", program, *arguments)


def test_imports_give_the_drop_ins():
    result = run("""
import importlib.util
import nnjit.compat

nnjit.compat.install()
nnjit.compat.install()

import ai_edge_litert.schema_py_generated
import onnxruntime

assert onnxruntime.capi.onnxruntime_pybind11_state.Fail is nnjit.Error

import onert
import pyarmnn
import tflite_runtime.interpreter
from ai_edge_litert.interpreter import Interpreter
from onert.native.libnnfw_api_pybind.exception import OnertError
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("tflite_runtime")
assert tflite_runtime.interpreter.Interpreter is Interpreter
sessions = onnxruntime.InferenceSession, Interpreter, pyarmnn.IRuntime, onert.infer.session
for cls in (*sessions, InvalidArgument, OnertError):
    print(cls.__module__.partition(".")[0])
""")
    assert result.stdout.split() == ["nnjit"] * 6 and result.stderr == ""


def test_warns_when_it_comes_too_late():
    result = run("""
import onnxruntime.datasets, nnjit.compat
nnjit.compat.install()
import onnxruntime.datasets
print(onnxruntime.InferenceSession.__module__, onnxruntime.datasets.__name__)
""")
    assert "onnxruntime is already imported" in result.stderr and result.stdout.startswith("nnjit")


def test_optimum_s_imports_need_no_onnx_runtime():
    run("""
import numpy as np
import nnjit.compat
from nnjit.compat import _finder

_finder._real_spec = lambda name, path: None  # As if nothing were installed.
nnjit.compat.install()
from onnxruntime.transformers.io_binding_helper import TypeHelper

types = [TypeHelper.ort_type_to_numpy_type(f"tensor({name})") for name in ("float", "int64", "bool")]
assert types == [np.float32, np.int64, np.bool_] and TypeHelper.__module__.startswith("nnjit")
try:
    import onnxruntime.quantization
except ModuleNotFoundError:
    pass
else:
    raise AssertionError
""")


@pytest.mark.slow
def test_the_quantisation_tools_write_the_same_models(onnx_classifier, tmp_path):
    program = """
import sys
import numpy as np
import onnxruntime
from onnxruntime import quantization
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

class Images(quantization.CalibrationDataReader):
    feeds = iter([{"image": np.random.default_rng(0).random((1, 3, 32, 32), np.float32)}])

    def get_next(self):
        return next(self.feeds, None)

quantization.quant_pre_process(sys.argv[1], "prepared.onnx", skip_symbolic_shape=True)
quantization.quantize_dynamic("prepared.onnx", "dynamic.onnx")
quantization.quantize_static("prepared.onnx", "static.onnx", Images())
print(onnxruntime.InferenceSession.__module__, InvalidArgument.__module__)
"""
    written = []
    for package, launcher in [("onnxruntime", []), ("nnjit", ["-m", "nnjit.compat"])]:
        (folder := tmp_path / package).mkdir()
        modules = python(*launcher, "-c", program, onnx_classifier, cwd=folder).stdout.split()
        assert [name.partition(".")[0] for name in modules] == [package] * 2
        written.append([(folder / f"{name}.onnx").read_bytes() for name in ("prepared", "dynamic", "static")])
    assert written[0] == written[1]


def test_a_script_and_its_spawned_workers_run_on_the_drop_ins(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'kept'")
    (tmp_path / "script.py").write_text("""
import multiprocessing, sys

def package(_):
    import nnjit.compat, onnxruntime
    nnjit.compat.install()  # It would warn if it did not know the hook.
    return onnxruntime.InferenceSession.__module__.partition(".")[0]

if __name__ == "__main__":
    print(sys.modules["sitecustomize"].MARK, "numpy" in sys.modules, *sys.argv, package(0))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.map(package, [0]))
    sys.exit(3)
""")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": path}, "status": 3}
    result = python("-m", "nnjit.compat", "script.py", "--help", **options)
    assert result.stdout.split() == ["kept", "False", "script.py", "--help", "nnjit", "nnjit"]
    assert result.stderr == ""
    assert "usage" in python("-m", "nnjit.compat", status=2).stderr
