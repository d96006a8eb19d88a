"""Builds C programs with an exported library and runs them: here, under QEMU and under Wine."""

import io
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import nnjit
from tests.arm.emulator import FOLDER as ARM_FOLDER
from tests.shipped_models import RESET

STRICT = ["-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror", "-pedantic"]

_HERE = Path(__file__).parent


class Toolchain(NamedTuple):
    compiler: str
    link: tuple = ("net.o", "-pthread")
    launcher: tuple = ()
    system: str = "linux"
    targets: tuple = ()
    is_set_up: bool = True

    def require(self):
        if not self.is_set_up:
            pytest.skip("needs QEMU or Wine: run `make test-export`")
        if not shutil.which(self.compiler):
            pytest.skip(f"needs {self.compiler}")


def qemu(core="max,pauth=off"):
    return f"{ARM_FOLDER}/qemu-aarch64-static", "-L", "/usr/aarch64-linux-gnu", "-cpu", core


_SHARED = ("-L.", "-lnet", "-Wl,-rpath,$ORIGIN")
_ARM = Toolchain("aarch64-linux-gnu-gcc", launcher=qemu(), targets=("neon-dot",), is_set_up=bool(ARM_FOLDER))
TOOLCHAINS = {
    "object": Toolchain("gcc"),
    "shared": Toolchain("gcc", _SHARED),
    "qemu-static": _ARM._replace(link=("net.o", "-pthread", "-static")),
    "qemu-shared": _ARM._replace(link=_SHARED),
    "wine": Toolchain(
        "x86_64-w64-mingw32-gcc",
        ("net.o",),
        (_HERE.parents[1] / "windows/wine",),
        "windows",
        is_set_up="NNJIT_WINDOWS_FOLDER" in os.environ,
    ),
}


def call(*command, folder):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, f"{command} ended with {result.returncode}: {result.stdout}{result.stderr}"
    return result.stdout


class Driver:
    """`driver.c`, linked with the library of a model."""

    def __init__(self, model, folder, toolchain=TOOLCHAINS["object"], **options):
        toolchain.require()
        self.folder, self.launcher = folder, toolchain.launcher
        options.setdefault("targets", toolchain.targets)
        nnjit.export(model, folder, name="net", system=toolchain.system, **options)
        flags = ["-std=c99", *STRICT, "-I.", "-o", "driver.exe"]
        call(toolchain.compiler, *flags, _HERE / "driver.c", *toolchain.link, folder=folder)

    def run(self, requests, like, threads=2):
        """Return each run's outputs or error code. `like` has an array of each output's type and rank."""
        with open(self.folder / "requests", "wb") as file:
            for request in requests:
                file.write(np.int64(request is RESET).tobytes())
                for array in [] if request is RESET else request:
                    file.write(np.array(array.shape, np.int64).tobytes() + array.tobytes())
        command = *self.launcher, "./driver.exe", str(threads), "requests", "answers"
        self.memory_used = int(call(*command, folder=self.folder))
        answers = io.BytesIO((self.folder / "answers").read_bytes())

        def read(dtype, shape):
            return np.frombuffer(answers.read(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)

        word = np.dtype(np.int64)
        return [
            int(read(word, [])) or [read(x.dtype, read(word, [x.ndim])) for x in like]
            for request in requests
            if request is not RESET
        ]
