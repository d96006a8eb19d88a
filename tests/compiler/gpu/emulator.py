"""Runs CUDA kernels on the host, compiled as C++ against the model in emulator.h."""

import ctypes
import itertools
import re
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
from nnjit.devices.tensor_map import TensorMap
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
        return [*map(build, sources)]

    def _link(self, step, modules):
        return Emulation(GpuPartition(step), *modules)


def build(source):
    """Return a shared library of the kernels. Beside each lie its numbers of maps, arguments and groups."""
    header = Path(kernel_source.__file__).with_name("cuda.h")
    text = source.replace(header.read_text(), '#include "emulator.h"\n')
    for cluster, name, parameters in re.findall(r"^KERNEL\(.*?\)(?: CLUSTER\((\d)\))? (\w+)(.*)", text, re.M):
        maps, count = (
            len(re.findall(kinds, parameters)) for kinds in ("TENSOR_MAP", r"POINTER|CONSTANT|i64 ")
        )
        text += f"int {name}_counts[] = {{{maps}, {count}, {cluster or 1}}};\n"
    includes = [f"-I{path.parent}" for path in (header, Path(__file__))]
    with tempfile.NamedTemporaryFile() as library:
        command = ["g++", *FLAGS.split(), *includes, "-xc++", "-", "-o", library.name]
        subprocess.run(command, input=text.encode(), check=True)
        return Path(library.name).read_bytes()


class Module:
    def __init__(self, content):
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            self._library = ctypes.PyDLL(file.name)

    def counts(self, name):
        return [*(ctypes.c_int * 3).in_dll(self._library, f"{name}_counts")]

    def launch(self, name, layouts, values, groups, threads, shared_bytes):
        arguments = (ctypes.c_int64 * 48)(*(x.ctypes.data for x in layouts), *values)
        self._library.launch(
            self._library[name], arguments, groups, self.counts(name)[2], threads, shared_bytes
        )


class Emulation:
    def __init__(self, partition, module):
        self.partition, self.module = partition, Module(module.tobytes())

    def launcher(self):
        return self._launch

    def _launch(self, records, words, control):
        bases, fault = [words[base.word] for base in self.partition.bases], np.zeros(1, np.int32)
        for call in (call for batch in self.partition.batches(records, words) for call in batch):
            pointers, kernel, layouts = (
                [bases[base] + offset for base, offset in call.places],
                call.kernel,
                [],
            )
            for x in itertools.starmap(TensorMap, kernel.maps):
                shape, strides = ([call.sizes[i] for i in places] for places in (x.shape, x.strides))
                layouts.append(layout(pointers[x.pointer], x.itemsize, shape, strides, x.box, x.sliding))
            values = [*pointers, *call.sizes, fault.ctypes.data, call.step + 1]
            self.module.launch(kernel.name, layouts, values, call.groups, kernel.threads, kernel.shared_bytes)
        return int(fault[0])


def layout(start, itemsize, shape, strides, box, sliding=()):
    """Return the fields of a `Layout`, after the checks that the driver makes of a tensor map."""
    assert len(shape) <= 5 and max(box) <= 256 and all(n >= 0 and n % 16 == 0 for n in (start, *strides))
    padded = (n for row in (box, shape, [itemsize, *strides]) for n in [*row, *[1] * (5 - len(row))])
    return np.array([start, itemsize, *padded, *(sliding or [0] * 6)])


def emulated_if(is_quick, *values):
    """Return a case for each compiler. Unless it `is_quick`, the emulator's needs NNJIT_SLOW=1."""
    return [
        pytest.param("emulator", *values, marks=[pytest.mark.slow] * (not is_quick)),
        pytest.param("cuda", *values),
    ]


slow_on_the_emulator = pytest.mark.parametrize("compiler", emulated_if(False), indirect=True)
