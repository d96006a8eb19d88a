"""Runs CUDA kernels on the host, compiled as C++ against the model in emulator.h."""

import ctypes
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from nnjit.compiler.gpu import kernel as kernel_source
from nnjit.compiler.gpu.compiler import GpuCompiler
from nnjit.compiler.gpu.kernel import translation_unit
from nnjit.devices.calls import Agenda, Contents
from nnjit.devices.device import Device
from nnjit.plan.memory import Memory, empty

H100 = Device("an H100", 132, 1024, 227 << 10, 80 << 30, has_warps=True, has_warp_groups=True)
FLAGS = "-std=c++17 -O0 -w -shared -fPIC -fsanitize=alignment -fsanitize-undefined-trap-on-error"


class EmulatedMemory(Memory):
    name = "emulated"
    exports = imports = frozenset()


class EmulatedCompiler(GpuCompiler):
    memories = (EmulatedMemory(),)

    def __init__(self, limits=H100):
        if not shutil.which("g++"):
            pytest.skip("the emulator needs g++")
        super().__init__(limits, "emulator")

    def translate(self, sources):
        header = Path(kernel_source.__file__).with_name("cuda.h")
        text = translation_unit("cuda", sources).replace(header.read_text(), '#include "emulator.h"\n')
        includes = [f"-I{path.parent}" for path in (header, Path(__file__))]
        with tempfile.NamedTemporaryFile() as library:
            command = ["g++", *FLAGS.split(), *includes, "-xc++", "-", "-o", library.name]
            subprocess.run(command, input=text.encode(), check=True)
            return [Path(library.name).read_bytes()]

    def link(self, program, options):
        return Emulation(Contents(program))


class Emulation:
    def __init__(self, contents):
        self.contents, self.weights = contents, [empty(blob.shape, blob.dtype) for blob in contents.weights]
        for aligned, blob in zip(self.weights, contents.weights, strict=True):
            aligned[:] = blob
        for module in contents.modules:
            with tempfile.NamedTemporaryFile(buffering=0) as file:
                file.write(module.tobytes())
                self.library = ctypes.PyDLL(file.name)

    def schedule(self, sizes, offsets):
        return Schedule(self, self.contents.agenda(sizes, offsets))


@dataclass
class Schedule:
    emulation: Emulation
    agenda: Agenda
    scratch = 0

    def launcher(self, arena, scratch):
        return lambda addresses, control: self._run([*addresses, arena])

    def _run(self, bases):
        emulation, fault = self.emulation, np.zeros(1, np.int32)
        bases += [weight.ctypes.data for weight in emulation.weights]
        for call in (call for batch in self.agenda.batches for call in batch):
            values = [*(bases[base] + offset for base, offset in call.places), *call.sizes]
            arguments = (ctypes.c_int64 * 32)(*values, fault.ctypes.data, call.step + 1)
            name, threads, shared_bytes, _ = call.kernel
            emulation.library.launch(emulation.library[name], arguments, call.groups, threads, shared_bytes)
        if fault[0]:
            raise emulation.contents.bad_index(fault[0])
