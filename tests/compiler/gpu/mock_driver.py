"""A CUDA driver whose memory is the host's, and whose graphs run on the emulator."""

import ctypes
import functools
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np

from nnjit.devices.cuda.nvrtc import Nvrtc
from tests.compiler.gpu import emulator


class Refusal(Exception):
    """Ends a call with the status of that name."""


class MockDriver:
    """It counts its `calls`, and those that it lacks do nothing. Once there is a `fault`, all fail."""

    def __init__(self, monkeypatch, capability=90, memory=1 << 30):
        from cuda.bindings import driver

        self.capability, self.memory, self.fault, self.calls = capability, memory, None, Counter()
        self._driver, self._buffers, self._pinned, self._functions, self._held = driver, {}, [], [], {}
        entries = {name: self._entry(name) for name in vars(driver) if re.match("cu[A-Z]", name)}
        monkeypatch.setattr("cuda.bindings.driver", SimpleNamespace(**vars(driver) | entries))
        monkeypatch.setattr(Nvrtc, "translate", lambda _, sources: [*map(self._build, sources)])
        monkeypatch.setattr("nnjit.devices.cuda.backend._MOST_MODULES", 1)

    def _entry(self, name):
        def call(*arguments):
            self.calls[name] += 1
            try:
                if self.fault:
                    raise Refusal(self.fault)
                result = getattr(self, name, lambda *arguments: 1)(*arguments)
            except Refusal as refusal:
                return getattr(self._driver.CUresult, f"CUDA_ERROR_{refusal}"), None, None
            return self._driver.CUresult.CUDA_SUCCESS, *(result if type(result) is tuple else [result])

        call.__name__ = name
        return call

    @staticmethod
    @functools.cache
    def _build(source):
        library = emulator.build(source)
        return len(library).to_bytes(8, "little") + library

    def cuDriverGetVersion(self):
        return 13000

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGetName(self, length, device):
        return b"a mock GPU"

    def cuDeviceTotalMem(self, device):
        return self.memory

    def cuDeviceGetAttribute(self, attribute, device):
        major, minor = divmod(self.capability, 10)
        known = {"MAJOR": major, "MINOR": minor, "COUNT": 2, "BLOCK": 1024, "OPTIN": 227 << 10}
        return known[attribute.name.rpartition("_")[2]]

    def cuMemGetInfo(self):
        return self.memory - sum(x.nbytes for x in self._buffers.values()), self.memory

    def cuMemAlloc(self, nbytes):
        if nbytes > self.cuMemGetInfo()[0]:
            raise Refusal("OUT_OF_MEMORY")
        buffer = np.zeros(nbytes + 256, np.uint8)
        self._buffers[address := buffer.ctypes.data + -buffer.ctypes.data % 256] = buffer
        return address

    def cuMemFree(self, address):
        del self._buffers[address]

    def cuMemHostAlloc(self, nbytes, flags):
        self._pinned.append(np.zeros(nbytes, np.uint8))
        return self._pinned[-1].ctypes.data

    def cuMemHostGetFlags(self, address):
        raise Refusal("INVALID_VALUE")

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        ctypes.memmove(target, source, nbytes)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync

    def cuModuleLoadData(self, address):
        return emulator.Module(ctypes.string_at(address + 8, ctypes.c_int64.from_address(address).value))

    def cuModuleGetFunction(self, module, name):
        self._functions.append((module, name.decode()))
        return len(self._functions)

    def cuTensorMapEncodeTiled(self, type, rank, address, shape, strides, box, *rest, sliding=()):
        sizes = ([*map(int, row)] for row in (shape, strides, box))
        layout = emulator.layout(address, 2 if type.name.endswith("16") else 1, *sizes, sliding)
        self._held[layout.ctypes.data] = layout
        return SimpleNamespace(getPtr=lambda: layout.ctypes.data)

    def cuTensorMapEncodeIm2col(self, *arguments):
        *tensor, lower, upper, channels, pixels, steps = arguments[:10]
        return self.cuTensorMapEncodeTiled(
            *tensor, [channels, pixels], sliding=[*lower, *upper, *map(int, steps[1:3])]
        )

    def cuGraphCreate(self, flags):
        return []

    def cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        graph.append(self._bind(parameters))
        return len(graph) - 1

    def cuGraphInstantiate(self, graph, flags):
        return [*graph]

    def cuGraphExecKernelNodeSetParams(self, graph, node, parameters):
        graph[node] = self._bind(parameters)

    def cuGraphLaunch(self, graph, stream):
        for launch in graph:
            launch()

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        sizes = {name: getattr(config, name) for name in ("gridDimX", "blockDimX", "sharedMemBytes")}
        self._bind(SimpleNamespace(func=function, kernelParams=arguments, **sizes))()

    def _bind(self, parameters):
        """Return a launch with copies of the arguments."""
        module, name = self._functions[int(parameters.func) - 1]
        maps, count, _ = module.counts(name)
        pointers = (ctypes.c_int64 * (maps + count)).from_address(int(parameters.kernelParams))
        layouts = [self._held[pointer] for pointer in pointers[:maps]]
        values = [ctypes.c_int64.from_address(pointer).value for pointer in pointers[maps:]]
        sizes = parameters.gridDimX, parameters.blockDimX, parameters.sharedMemBytes
        return functools.partial(module.launch, name, layouts, values, *sizes)
