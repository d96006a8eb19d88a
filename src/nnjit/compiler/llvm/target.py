"""The instruction sets that code is generated for, and what this machine has."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from nnjit.errors import InputError


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: frozenset[str] = frozenset()
    """LLVM's names."""
    cpu: str = ""
    """The processor whose timings LLVM schedules for. It adds no feature beyond `features`."""
    vector_bytes: int = 16
    registers: int = 16

    @property
    def lanes(self) -> int:
        """The 32-bit elements in one vector."""
        return self.vector_bytes // 4

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64"

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "f16c" in self.features

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "fma" in self.features


@dataclass(frozen=True)
class Caches:
    """The data cache sizes of one core, in bytes."""

    l1: int = 32 << 10
    l2: int = 512 << 10


_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_AMX = frozenset({"amx-tile", "amx-int8", "amx-bf16"})
_ARMV82 = frozenset({"neon", "lse", "dotprod", "fullfp16"})
_ARCHITECTURE = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())

TARGETS = {
    target.name: target
    for target in [  # best first
        Target("amx", "x86_64", _AVX512 | _AMX | {"avx512vnni", "avx512bf16"}, "x86-64-v4", 64, 32),
        Target("avx512-bf16", "x86_64", _AVX512 | {"avx512vnni", "avx512bf16"}, "x86-64-v4", 64, 32),
        Target("avx512-vnni", "x86_64", _AVX512 | {"avx512vnni"}, "x86-64-v4", 64, 32),
        Target("avx512", "x86_64", _AVX512, "x86-64-v4", 64, 32),
        Target("avx2-vnni", "x86_64", _AVX2 | {"avxvnni"}, "x86-64-v3", 32),
        Target("avx2", "x86_64", _AVX2, "x86-64-v3", 32),
        Target("neon-i8mm", "aarch64", _ARMV82 | {"i8mm"}, "", 16, 32),
        Target("neon-dot", "aarch64", _ARMV82, "", 16, 32),
        Target("neon", "aarch64", frozenset({"neon"}), "", 16, 32),
        # NumPy needs x86-64-v2 as well. Below it, rounding would be a library call.
        Target("baseline", _ARCHITECTURE, cpu="x86-64-v2" if _ARCHITECTURE == "x86_64" else ""),
    ]
}


def choose_target(name: str | None = None) -> Target:
    """The target called `name`, else the one in `NNJIT_TARGET`, else this machine's best."""
    name = name or os.environ.get("NNJIT_TARGET")
    if not name:
        return runnable_targets()[0]
    if name not in TARGETS:
        raise InputError(f"there is no target {name!r}; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]


@functools.cache
def runnable_targets() -> tuple[Target, ...]:
    features = _arm_features() if _ARCHITECTURE == "aarch64" else _reported_features()
    return tuple(t for t in TARGETS.values() if t.architecture == _ARCHITECTURE and t.features <= features)


@functools.cache
def host_caches() -> Caches:
    sizes = _macos_cache_sizes() if sys.platform == "darwin" else _linux_cache_sizes()
    return Caches(sizes.get(1) or Caches.l1, sizes.get(2) or Caches.l2)


def _linux_cache_sizes() -> dict[int, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return sizes


def _macos_cache_sizes() -> dict[int, int]:
    """Return the sizes by level for one performance core. The plain names describe an efficiency core."""
    names = "l1dcachesize", "l2cachesize", "cpusperl2", "logicalcpu", "physicalcpu"
    l1, l2, sharers, threads, cores = values = [_sysctl(f"hw.perflevel0.{name}") for name in names]
    if not all(values):  # Before macOS 12.
        return {1: _sysctl("hw.l1dcachesize"), 2: _sysctl("hw.l2cachesize")}
    return {1: l1, 2: l2 * threads // (sharers * cores)}  # A cluster of cores shares its L2.


def _reported_features() -> set[str]:
    from llvmlite import binding

    try:
        features = {name for name, present in binding.get_host_cpu_features().items() if present}
    except RuntimeError:
        return set()
    return features if not features & _AMX or _may_use_tiles() else features - _AMX


def _may_use_tiles() -> bool:
    """Linux saves the tile registers only for a process that asks: arch_prctl(ARCH_REQ_XCOMP_PERM, 18)."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18)))


def _arm_features() -> set[str]:
    """Asked of the system, because LLVM reads /proc/cpuinfo, which is the host's under emulation."""
    present: dict[str, int] = {}
    if sys.platform == "darwin":
        names = {"lse": "LSE", "dotprod": "DotProd", "fullfp16": "FP16", "i8mm": "I8MM"}
        present = {feature: _sysctl(f"hw.optional.arm.FEAT_{name}") for feature, name in names.items()}
    elif sys.platform in ("linux", "android"):
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.restype, getauxval.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
        bits = {"lse": (16, 8), "fullfp16": (16, 10), "dotprod": (16, 20), "i8mm": (26, 13)}  # AT_HWCAP and 2
        present = {feature: getauxval(word) >> bit & 1 for feature, (word, bit) in bits.items()}
    return {"neon", *(feature for feature, bit in present.items() if bit)}


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value
