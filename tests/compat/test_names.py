"""A drop-in makes public only what the real package has."""

import importlib
import inspect

import pytest


@pytest.mark.parametrize(
    ("ours", "real"),
    [
        ("onnxruntime", "onnxruntime"),
        ("onnxruntime.errors", "onnxruntime.capi.onnxruntime_pybind11_state"),
        ("litert", "ai_edge_litert.interpreter"),
        ("onert.errors", "onert.native.libnnfw_api_pybind.exception"),
        ("onert.native", "onert.native.libnnfw_api_pybind"),
    ],
)
def test_no_name_is_invented(ours, real):
    ours, real = importlib.import_module(f"nnjit.compat.{ours}"), pytest.importorskip(real)
    assert set(ours.__all__) <= set(dir(real))
    for name in ours.__all__:
        if inspect.isclass(cls := getattr(ours, name)) and not issubclass(cls, Exception):
            members = {member for member in vars(cls) if not member.startswith("_")}
            assert members <= set(dir(getattr(real, name))), name
