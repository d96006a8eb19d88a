import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import typer

import nnjit
from nnjit.cli.app import _build_app
from nnjit.cli.commands import COMMANDS
from tests.sample_models import onnx_model

MODEL_COMMANDS = ["run", "bench", "inspect", "profile", "verify", "compile"]


def test_no_arguments_list_the_commands(cli):
    result = cli()
    assert result.status == 0
    assert all(command.__name__ in result.out for command in COMMANDS)


def test_python_dash_m():
    output = subprocess.check_output([sys.executable, "-m", "nnjit", "--version"], text=True)
    assert output == f"nnjit {nnjit.__version__}\n"


@pytest.mark.parametrize("command", MODEL_COMMANDS)
def test_a_missing_or_wrong_file_is_one_line(cli, command):
    assert cli(command, "absent.onnx").error == "error: absent.onnx: No such file or directory"
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in cli(command, "pointer.onnx").error


@pytest.mark.parametrize(
    "arguments", [["run"], ["frobnicate"], ["run", "m", "--threads=0"], ["run", "m", "--x"]]
)
def test_wrong_usage_is_one_line(cli, arguments):
    result = cli(*arguments)
    assert result.status == 2 and "--help" in result.error


def test_an_error_of_several_lines_is_one(cli):
    model = onnx_model("g (float[1] x) => (float[1] y) { t = Foo(x) y = Bar(t) }")
    onnx.save(model, "unknown.onnx")
    error = cli("run", "unknown.onnx").error
    assert "Foo" in error and "Bar" in error


@pytest.mark.parametrize(
    "arguments", [["run"], ["verify"], ["profile", "--seconds=0"], ["inspect", "--nodes", "--steps"]]
)
def test_names_from_a_model_stay_text(cli, arguments):
    name = "[bold]\x1b[2J:smile:\n\u202e[/x]"
    model = onnx_model("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = name
    onnx.save(model, "names.onnx")
    result = cli(*arguments, "names.onnx")
    assert result.status == 0
    assert r"[bold]\x1b[2J:smile:\n\u202e[/x]" in result.out
    assert "\x1b" not in result.out
    assert json.dumps(name) in cli(*arguments, "names.onnx", "--json").out


@pytest.mark.parametrize(
    "arguments", [["run"], ["verify"], ["inspect"], ["compile"], ["bench", "--seconds=0"]], ids=" ".join
)
def test_json_has_a_version(cli, onnx_classifier, arguments):
    assert cli(*arguments, onnx_classifier, "--json").json["format_version"] == 1


def test_the_manual_names_every_option():
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text(encoding="utf-8")
    commands = typer.main.get_command(_build_app()).commands.values()
    options = {name for command in commands for p in command.params for name in p.opts if name[0] == "-"}
    assert "--threads" in options and options <= set(re.findall(r"--?\w[\w-]*", page))


def test_a_path_with_spaces_and_another_script(cli, onnx_classifier):
    Path("моя модель 模型.TFLITE").write_bytes(onnx_classifier.read_bytes())
    assert list(cli("run", "моя модель 模型.TFLITE", "--json").json["outputs"]) == ["scores"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_sees_progress_and_a_pipe_does_not(cli, onnx_classifier):
    assert cli("run", onnx_classifier).err == ""
    reader, terminal = os.openpty()
    at_once = "import nnjit.progress; nnjit.progress._QUIET_SECONDS = 0; import nnjit.cli; nnjit.cli.main()"
    command = [sys.executable, "-c", at_once, "run", onnx_classifier, "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        shown = b""
        with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                shown += chunk
        assert "scores" in json.load(process.stdout)["outputs"]
    assert b"model.onnx: " in shown
