"""Fixtures and switches that the whole suite shares."""

import os
from pathlib import Path

import numpy as np
import pytest

# Tests report to nobody. These are read when the packages are imported, here or in a child process.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")


def pytest_collection_modifyitems(items):
    if os.environ.get("NNJIT_SLOW") != "1":
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow: set NNJIT_SLOW=1 to run it"))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the suite away from the user's cache, and from what an earlier run left."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NNJIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _patient_fallback_watch(monkeypatch):
    """One pause of a busy machine must not add a warning about slow nodes to what a test sees."""
    monkeypatch.setattr("nnjit.runtime.steps.FallbackWatch._LEAST_NS", 10**12)


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache for one test."""
    monkeypatch.setenv("NNJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def corpus():
    """The folder of public models, photos and sounds."""
    if not (folder := os.environ.get("NNJIT_CORPUS")):
        pytest.skip("set NNJIT_CORPUS to the folder of the model corpus")
    assert Path(folder, "manifest.json").is_file(), f"NNJIT_CORPUS={folder} holds no corpus"
    return Path(folder).resolve()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def onnx_classifier(tmp_path_factory):
    from tests.sample_models import save_onnx_classifier

    return save_onnx_classifier(tmp_path_factory.mktemp("models") / "model.onnx")


@pytest.fixture(scope="session")
def tflite_classifier(tmp_path_factory):
    from tests.sample_models import save_tflite_classifier

    return save_tflite_classifier(tmp_path_factory.mktemp("models") / "model.tflite")
