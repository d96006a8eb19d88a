"""What this machine has: its instruction sets, its caches and the cores that the process may use."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nnjit.errors import InputError
from nnjit.mapping import Code

_PROCESS = Path("/proc/self")


_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


class Caches(NamedTuple):
    """The data cache sizes of one core, in bytes."""

    l1: int = 32 << 10
    l2: int = 512 << 10


class Target(NamedTuple):
    """An instruction set that code is generated for."""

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


_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_AMX = frozenset({"amx-tile", "amx-int8", "amx-bf16"})
_ARMV82 = frozenset({"neon", "lse", "dotprod", "fullfp16"})
SYSTEMS = ("linux", "windows", "macos")
SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
_MACHINE = (platform.machine() if sys.platform == "win32" else os.uname().machine).lower()
ARCHITECTURE = {"amd64": "x86_64", "arm64": "aarch64"}.get(_MACHINE, _MACHINE)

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
        Target("baseline", ARCHITECTURE, cpu="x86-64-v2" if ARCHITECTURE == "x86_64" else ""),
    ]
}

_TYPICAL_CACHES = {  # L1 and L2, in KiB
    "amx": (48, 2048), "avx512-bf16": (32, 1024), "avx512-vnni": (32, 1024), "avx512": (32, 1024),
    "avx2-vnni": (48, 1280), "neon-i8mm": (64, 512), "neon-dot": (32, 256), "neon": (32, 256),
}  # fmt: skip

YMM, ZMM, TILES = 0x6, 0xE6, 0x60000
X86_FEATURES = {  # the leaf of CPUID, its register from EAX to EDX, the bit, and the state in XCR0
    "fma": ((1, 0), 2, 12, YMM), "movbe": ((1, 0), 2, 22, 0), "f16c": ((1, 0), 2, 29, YMM),
    "bmi": ((7, 0), 1, 3, 0), "avx2": ((7, 0), 1, 5, YMM), "bmi2": ((7, 0), 1, 8, 0),
    "avx512f": ((7, 0), 1, 16, ZMM), "avx512dq": ((7, 0), 1, 17, ZMM), "avx512cd": ((7, 0), 1, 28, ZMM),
    "avx512bw": ((7, 0), 1, 30, ZMM), "avx512vl": ((7, 0), 1, 31, ZMM), "avx512vnni": ((7, 0), 2, 11, ZMM),
    "amx-bf16": ((7, 0), 3, 22, TILES), "amx-tile": ((7, 0), 3, 24, TILES),
    "amx-int8": ((7, 0), 3, 25, TILES), "avxvnni": ((7, 1), 0, 4, YMM),
    "avx512bf16": ((7, 1), 0, 5, ZMM), "lzcnt": ((0x8000_0001, 0), 2, 5, 0),
}  # fmt: skip
CPUID = {
    convention: bytes.fromhex(f"{enter} 53 418b00 418b4808 0fa2 418900 41895804 41894808 4189500c 5b c3")
    for convention, enter in [("posix", "4989f8"), ("windows", "4989c8")]
}
"""Functions that load EAX and ECX from four 32-bit words, run CPUID, and store EAX to EDX there."""
XGETBV = bytes.fromhex("31c9 0f01d0 c3")
TILE_REQUEST = (158, 0x1023, 18)
"""Linux saves the tile registers only for a process that asks: arch_prctl(ARCH_REQ_XCOMP_PERM, 18)."""
ARM_FEATURES = {  # on Linux AT_HWCAP or AT_HWCAP2, and the bit; on macOS the name for sysctl
    "lse": (16, 8, "hw.optional.arm.FEAT_LSE"),
    "fullfp16": (16, 10, "hw.optional.arm.FEAT_FP16"),
    "dotprod": (16, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": (26, 13, "hw.optional.arm.FEAT_I8MM"),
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
    features = _arm_features() if ARCHITECTURE == "aarch64" else _x86_features()
    return tuple(t for t in TARGETS.values() if t.architecture == ARCHITECTURE and t.features <= features)


def convention_of(system: str, architecture: str) -> str:
    """Return the calling convention of a system. Code for Arm follows rules that suit them all."""
    return "windows" if system == "windows" and architecture == "x86_64" else "posix"


@functools.cache
def host_caches() -> Caches:
    sizes = _macos_cache_sizes() if sys.platform == "darwin" else _linux_cache_sizes()
    return Caches(sizes.get(1) or Caches().l1, sizes.get(2) or Caches().l2)


@functools.cache
def processor_name() -> str:
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        return (
            next(line for line in lines if line.startswith(("model name", "CPU part")))
            .partition(":")[2]
            .strip()
        )
    return platform.machine()


def typical_caches(target: str) -> Caches:
    """Return the sizes to tune for when the processor is not this one."""
    return Caches(*(kibibytes << 10 for kibibytes in _TYPICAL_CACHES.get(target, ())))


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


def _x86_features() -> set[str]:
    """Return the features that the processor has, and whose registers the system saves."""
    code, registers = Code(CPUID[convention_of(SYSTEM, "x86_64")]), (ctypes.c_uint32 * 4)()

    def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
        registers[:] = [leaf, 0, subleaf, 0]
        code.function(0)(ctypes.addressof(registers), 0)
        return registers[:]

    last = cpuid(0)[0]
    leaves = {at: cpuid(*at) for at in [(1, 0), (7, 0), (7, 1), (0x8000_0001, 0)] if at[0] != 7 or last >= 7}
    has_xgetbv = leaves[1, 0][2] >> 27 & 1
    saved = Code(XGETBV).function(0)(0, 0) if has_xgetbv else 0
    saved |= ZMM * (sys.platform == "darwin")  # macOS turns them on when they are first used.
    features = {
        name
        for name, (leaf, register, bit, state) in X86_FEATURES.items()
        if leaf in leaves and leaves[leaf][register] >> bit & 1 and saved & state == state
    }
    return features if not features & _AMX or _may_use_tiles() else features - _AMX


def _may_use_tiles() -> bool:
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*map(ctypes.c_long, TILE_REQUEST))


def _arm_features() -> set[str]:
    """Asked of the system, because LLVM reads /proc/cpuinfo, which is the host's under emulation."""
    present: dict[str, int] = {}
    if sys.platform == "darwin":
        present = {feature: _sysctl(name) for feature, (_, _, name) in ARM_FEATURES.items()}
    elif sys.platform in ("linux", "android"):
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.restype, getauxval.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
        present = {feature: getauxval(word) >> bit & 1 for feature, (word, bit, _) in ARM_FEATURES.items()}
    return {"neon", *(feature for feature, bit in present.items() if bit)}


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value


def usable_cores() -> int:
    """Return the number of cores that this process may use, by its affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for kind, folder in _cpu_cgroups():
        with suppress(OSError, ValueError):  # Without a quota, the file is absent or says "max".
            text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[kind])
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _cpu_cgroups() -> Iterator[tuple[str, Path]]:
    """Yield the file system type and the folder of this process's CPU cgroup, and of each one above it."""
    try:
        groups, mounts = (os.fsdecode((_PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    own = {
        "cgroup" if controllers else "cgroup2": PurePosixPath(path)
        for controllers, path in re.findall(r"^\d+:([^:]*):(.*)", groups, re.MULTILINE)
        if not controllers or "cpu" in controllers.split(",")
    }
    for line in mounts.splitlines():
        if " - cgroup" not in line:
            continue
        _, _, _, root, point, *_, kind, _, options = map(_unescape, line.split(" "))
        if kind in own and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container has only a part of the hierarchy mounted, and its process may lie outside that.
            parts = own[kind].relative_to(root).parts if own[kind].is_relative_to(root) else ()
            for depth in range(1 if ".." in parts else len(parts) + 1):
                yield kind, Path(point, *parts[:depth])


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
