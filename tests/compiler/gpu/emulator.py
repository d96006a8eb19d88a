"""Runs CUDA kernels on the host, compiled as C++ against the model in emulator.h."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from nnjit.compiler.gpu import kernel as kernel_source
from nnjit.devices.backend import GpuBackend
from nnjit.devices.calls import GpuPartition
from nnjit.devices.device import Device
from nnjit.runtime.memory import Memory

H100 = Device("an H100", 132, 1024, 227 << 10, 80 << 30, has_warps=True, has_warp_groups=True)
FLAGS = "-std=c++17 -O0 -w -shared -fPIC -fsanitize=alignment -fsanitize-undefined-trap-on-error"


class EmulatedMemory(Memory):
    name = "emulated"
    exports = imports = frozenset()


class EmulatedCompiler(GpuBackend):
    dialect = "cuda"
    memories = (EmulatedMemory(),)

    def __init__(self, limits=H100):
        if not shutil.which("g++"):
            pytest.skip("the emulator needs g++")
        super().__init__("emulator", limits, "emulator")

    def translate(self, sources):
        header = Path(kernel_source.__file__).with_name("cuda.h")
        text = sources[0].replace(header.read_text(), '#include "emulator.h"\n')
        includes = [f"-I{path.parent}" for path in (header, Path(__file__))]
        with tempfile.NamedTemporaryFile() as library:
            command = ["g++", *FLAGS.split(), *includes, "-xc++", "-", "-o", library.name]
            subprocess.run(command, input=text.encode(), check=True)
            return [Path(library.name).read_bytes()]

    def _link(self, step, modules):
        return Emulation(GpuPartition(step), *modules)


class Emulation:
    def __init__(self, partition, module):
        self.partition = partition
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(module.tobytes())
            self.library = ctypes.PyDLL(file.name)

    def launcher(self):
        return self._launch

    def _launch(self, records, words, control):
        bases, fault = [words[base.word] for base in self.partition.bases], np.zeros(1, np.int32)
        for call in (call for batch in self.partition.batches(records, words) for call in batch):
            values = [*(bases[base] + offset for base, offset in call.places), *call.sizes]
            arguments = (ctypes.c_int64 * 32)(*values, fault.ctypes.data, call.step + 1)
            name, threads, shared_bytes, *_ = call.kernel
            self.library.launch(self.library[name], arguments, call.groups, threads, shared_bytes)
        return int(fault[0])
