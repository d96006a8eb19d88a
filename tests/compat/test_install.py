"""`install()` changes the whole process, so each case gets a new one."""

import subprocess
import sys


def run(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_imports_give_the_drop_ins():
    result = run("""
import importlib.util
import nnjit.compat

nnjit.compat.install()
nnjit.compat.install()

import ai_edge_litert.schema_py_generated
import onnxruntime
import pyarmnn
import tflite_runtime.interpreter
from ai_edge_litert.interpreter import Interpreter
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("tflite_runtime")
assert tflite_runtime.interpreter.Interpreter is Interpreter
for cls in (onnxruntime.InferenceSession, Interpreter, pyarmnn.IRuntime, InvalidArgument):
    print(cls.__module__.partition(".")[0])
""")
    assert result.stdout.split() == ["nnjit"] * 4 and result.stderr == ""


def test_warns_when_it_comes_too_late():
    result = run("import onnxruntime, nnjit.compat; nnjit.compat.install()")
    assert "onnxruntime is already imported" in result.stderr
