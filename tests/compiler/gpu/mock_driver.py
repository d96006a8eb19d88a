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


def read(address, count, type=ctypes.c_int64):
    return [*(type * count).from_address(address)]


class MockDriver:
    """It counts its `calls`, and those that it lacks do nothing. Once there is a `fault`, all fail."""

    def __init__(self, monkeypatch, capability=90, memory=1 << 30):
        from cuda.bindings import driver

        self.capability, self.memory, self.fault, self.calls = capability, memory, None, Counter()
        self._driver, self._buffers, self._pinned, self._functions, self._held = driver, {}, [], [], {}
        self._graphs, self._callbacks = [], []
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

    def cuGetProcAddress(self, symbol, version, flags):
        """Native code calls the functions that take addresses."""
        entry = self._entry(name := symbol.decode())
        signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * getattr(self, name).__code__.co_argcount)
        self._callbacks.append(signature(lambda *arguments: int(entry(*arguments)[0])))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value, 0

    def cuTensorMapEncodeTiled(self, to, type, rank, address, shape, strides, box, steps, a, b, c, d):
        assert read(steps, rank, ctypes.c_int32) == [1] * rank
        self._encode(
            to, type, rank, address, shape, strides, read(box, rank, ctypes.c_int32), (), (a, b, c, d)
        )

    def cuTensorMapEncodeIm2col(
        self, to, type, rank, address, shape, strides, low, high, n, m, steps, a, b, c, d
    ):
        sliding = [x for start in (low, high, steps + 4) for x in read(start, 2, ctypes.c_int32)]
        self._encode(to, type, rank, address, shape, strides, [n, m], sliding, (a, b, c, d))

    def _encode(self, to, type, rank, address, shape, strides, box, sliding, layout):
        api = self._driver
        kinds = (
            api.CUtensorMapInterleave,
            api.CUtensorMapSwizzle,
            api.CUtensorMapL2promotion,
            api.CUtensorMapFloatOOBfill,
        )
        names = [kind(number).name.rpartition("_")[2] for kind, number in zip(kinds, layout, strict=True)]
        assert names == ["NONE", "128B", "128B", "NONE"] and to % 64 == 0
        itemsize = {"UINT8": 1, "UINT16": 2}[api.CUtensorMapDataType(type).name.rpartition("_")[2]]
        self._held[to] = emulator.layout(
            address, itemsize, read(shape, rank), read(strides, rank - 1), box, sliding
        )

    def cuGraphCreate(self, flags):
        self._graphs.append([])
        return len(self._graphs) - 1

    def cuGraphAddKernelNode(self, node, graph, dependencies, count, parameters):
        ctypes.c_int64.from_address(node).value = len(self._graphs[graph])
        self._graphs[graph].append(self._bind(self._driver.CUDA_KERNEL_NODE_PARAMS(_ptr=parameters)))

    def cuGraphInstantiate(self, graph, flags):
        self._graphs.append([*self._graphs[graph]])
        return len(self._graphs) - 1

    def cuGraphExecKernelNodeSetParams(self, graph, node, parameters):
        self._graphs[graph][node] = self._bind(self._driver.CUDA_KERNEL_NODE_PARAMS(_ptr=parameters))

    def cuGraphLaunch(self, graph, stream):
        for launch in self._graphs[graph]:
            launch()

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        config = self._driver.CUlaunchConfig(_ptr=config)
        assert (config.gridDimY, config.gridDimZ, config.blockDimY, config.blockDimZ) == (1, 1, 1, 1)
        assert (int(config.hStream), config.numAttrs) == (1, self.capability >= 90)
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
