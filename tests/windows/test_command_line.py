"""The command line, whose pipes have the system's code page and not UTF-8."""

import io
import runpy
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

import nnjit
from tests.windows.support import Product, output_of, start_python

DIGITS = Path(__file__).parents[2] / "examples/digits"
MODEL = r"mes modèles 模型\digits.onnx"


@pytest.fixture(autouse=True)
def _in_a_folder_with_the_example(tmp_path, monkeypatch):
    shutil.copytree(DIGITS, tmp_path / Path(MODEL).parent)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch):
    """Runs it in this process, since a new one takes seconds under Wine, and returns what it prints."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["nnjit", *map(str, arguments)])
        with (
            redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as out,
            pytest.raises(SystemExit) as end,
        ):
            runpy.run_module("nnjit", run_name="__main__")
        assert not end.value.code
        out.seek(0)
        return out.read()

    return command


def test_run_names_a_picture_with_labels_from_notepad():
    """Notepad may begin a file with a byte order mark, and ends its lines with two characters."""
    Path("labels.txt").write_text("\n".join("零一二三四五六七八九"), encoding="utf-8-sig")
    picture = Path(MODEL).with_name("seven.png")
    process = start_python("-m", "nnjit", "run", MODEL, picture, "--labels", "labels.txt", "--top", "10")
    lines = output_of(process).splitlines()
    assert lines[1].split()[1:] == ["7", r"\u4e03"]
    assert ["0", r"\u96f6"] in [line.split()[1:] for line in lines]


def test_run_reads_and_writes_arrays_by_absolute_paths(command, tmp_path):
    product = Product(size=8)
    np.save(x := tmp_path / "entrée 1.npy", product.x)
    command("run", product.save(tmp_path / "model.onnx"), f"x={x}", "--save", y := tmp_path / "結果.npy")
    np.testing.assert_array_equal(np.load(y), product.x @ product.w)


def test_compile_fills_the_cache(command, cache_dir):
    assert str(cache_dir) in command("compile", MODEL)
    with nnjit.load(MODEL) as net:
        assert net.cached


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "profile"),
        (["backends"], "cpu"),
        (["inspect", MODEL], "Conv"),
        (["verify", MODEL], "Every output is within"),
        (["profile", MODEL, "--seconds", "0.1"], "limit"),
        (["bench", MODEL, "--seconds", "0.1", "--callers", "2"], "median"),
    ],
)
def test_tables_and_help_fit_the_code_page(command, arguments, expected):
    assert expected in command(*arguments)


def test_a_failure_is_one_line():
    process = start_python("-m", "nnjit", "run", r"absent 模型\model.onnx")
    (line,) = process.communicate()[1].decode("cp1252").splitlines()
    assert process.returncode == 1
    assert line.startswith(r"error: absent \u6a21\u578b\model.onnx: ")
