"""The package works when it is installed outside the checkout, with only what it declares."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import nnjit

ROOT = Path(__file__).parent.parent


def call(*command, **options):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHON"))
    }
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy of the working tree, so that uncommitted work is tested too."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for file in ROOT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=Snapshot"]):
        call("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """Of a new virtual environment."""
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", folder)
    return folder / ("Scripts" if os.name == "nt" else "bin")


def test_the_package_and_its_metadata_have_one_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["version"] == nnjit.__version__


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_runs_a_corpus_model(source, corpus, repository, scripts, tmp_path):
    pip = [scripts / "python", "-m", "pip", "--quiet"]
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("nnjit-*-py3-none-any.whl")
    call(*pip, "uninstall", "--yes", "nnjit")
    call(*pip, "install", "--no-compile", requirement)

    location = Path(
        call(scripts / "python", "-c", "import nnjit; print(nnjit.__file__)", cwd=tmp_path).strip()
    )
    assert location.is_relative_to(scripts.parent)
    assert location.with_name("py.typed").exists()
    for model, picture, scale, best in [
        ("onnx/mnist.onnx", "mnist/sample7.png", "unit", 7),
        ("tflite/mobilenet_v1_025_224_f32.tflite", "parrot.jpg", "signed", 89),
    ]:
        arguments = [corpus / model, corpus / "inputs" / picture, "--scale", scale, "--top=1", "--json"]
        (output,) = json.loads(call(scripts / "nnjit", "run", *arguments, cwd=tmp_path))["outputs"].values()
        assert output["top"][0][0]["index"] == best
