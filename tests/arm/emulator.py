"""Calls functions in an AArch64 Python under QEMU. `setup.sh` fills the folder in NNJIT_ARM_FOLDER.

Emulated LLVM is slow. So code is generated and compiled here, and only linked and run over there.
"""

import atexit
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

from nnjit.runtime.backends import CpuBackend
from nnjit.runtime.image import ImageWriter
from tests.guarded import link, run_fenced, targets_of

FOLDER = os.environ.get("NNJIT_ARM_FOLDER")
CORES = {"neon": "cortex-a53", "neon-dot": "cortex-a76", "neon-i8mm": "max"}
"""For each target, a core of QEMU that has no more than it needs, so that a stray instruction traps."""

_REPOSITORY = Path(__file__).parents[2]


class Emulator:
    def __init__(self, core):
        root, paths = Path(FOLDER, "root"), [_REPOSITORY / "src", _REPOSITORY, Path(FOLDER, "site")]
        # QEMU computes pointer authentication slowly, and nothing here depends on it.
        command = [
            Path(FOLDER, "qemu-aarch64-static"),
            "-L",
            root,
            "-cpu",
            core + ",pauth=off" * (core == "max"),
        ]
        self._process = subprocess.Popen(
            [*command, root / "usr/bin/python3", "-S", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PYTHONHOME": root / "usr", "PYTHONPATH": os.pathsep.join(map(str, paths))},
        )
        atexit.register(self._process.communicate)

    def call(self, function, *arguments):
        """`function` must be importable there. What it raises is raised here."""
        _send((function, arguments), self._process.stdin)
        try:
            result, error = pickle.load(self._process.stdout)
        except EOFError:
            emulator_for.cache_clear()
            raise RuntimeError(f"the emulator ended with status {self._process.wait()}") from None
        if error:
            raise error
        return result


@functools.cache
def emulator_for(target):
    return Emulator(CORES[target])


class EmulatedBackend(CpuBackend):
    """For `Guarded`. Each run links the image anew."""

    def run_fenced(self, image, targets, inputs, control):
        emulator = emulator_for(self.target.name)
        return emulator.call(
            _link_and_run, image.blobs, image.manifest, self.target.name, targets.threads, inputs, control
        )


def _link_and_run(blobs, manifest, target, threads, *arguments):
    writer = ImageWriter()
    assert [*map(writer.add, blobs)] == [*range(len(blobs))]
    return run_fenced(link(writer.finish(manifest), targets_of(CpuBackend(target), threads)), *arguments)


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def _serve():
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = function(*arguments), None
        except Exception as error:
            answer = None, error
        _send(answer, sys.stdout.buffer)


if __name__ == "__main__":
    _serve()
