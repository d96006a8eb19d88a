"""Measures what one core can do at most, as the yardstick for each step."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnjit.compiler.cpu import integers
from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.library import machine_code
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import F32
from nnjit.host import SYSTEM, Target, choose_target, host_caches
from nnjit.mapping import Code

_SUMS, _ROUNDS = 12, 1 << 18


class Limits(NamedTuple):
    """All per second. The cache is the one beyond the core's own, where large tensors live."""

    flops: float
    integer_ops: float
    cache_bandwidth: float
    memory_bandwidth: float


@functools.cache
def measure_limits() -> Limits:
    target = choose_target()
    return Limits(
        flops=_rate(Arithmetic.plain(target, F32)),
        integer_ops=_rate(_of_integers(target)),
        cache_bandwidth=_bandwidth(target, 4 * host_caches().l2),
        memory_bandwidth=_bandwidth(target, 256 << 20),
    )


def _rate(arithmetic: Arithmetic) -> float:
    operations = 2 * _SUMS * _ROUNDS * arithmetic.lanes * arithmetic.group
    return operations / _seconds(arithmetic.target, functools.partial(_multiply, arithmetic), 4096)


def _bandwidth(target: Target, nbytes: int) -> float:
    return nbytes / _seconds(target, functools.partial(_read, nbytes), nbytes)


def _of_integers(target: Target) -> Arithmetic:
    """The one that multiplies any weights at full speed."""
    weights = np.zeros((8, 1), np.int8)
    options = [*integers.of_bytes(target, weights), integers.of_int16(target)]
    return next(option for option in options if option.keeps_all(weights))


def _multiply(arithmetic: Arithmetic, k: IRBuilder, data: Pointer) -> None:
    size = k.target.vector_bytes
    sums = [(data + i * size).load(arithmetic.sums, arithmetic.lanes) for i in range(_SUMS)]
    with k.loop(0, _ROUNDS, 1, sums) as round:
        row = data + round % 2 * 1024
        rights = [(row + j * size).load(arithmetic.sums, arithmetic.lanes) for j in range(2)]
        for i in range(0, _SUMS, 2):
            left = (row + 256 + 4 * i).load(arithmetic.sums, arithmetic.lanes, 0)
            sums[i : i + 2] = [arithmetic.accumulate(sums[i + j], left, rights[j]) for j in range(2)]
    for i, total in enumerate(sums):
        (data + 2048 + i * size).store(total)


def _read(nbytes: int, k: IRBuilder, data: Pointer) -> None:
    total = [k.full(0, F32, 64)]
    with k.loop(0, nbytes, 256, total) as offset:
        total[0] += (data + offset).load(F32, 64)
    data.store(total[0])


def _seconds(target: Target, generate: Callable[[IRBuilder, Pointer], None], nbytes: int) -> float:
    k = IRBuilder(target, 2, SYSTEM, is_exported=True)
    generate(k, Pointer.to(k.parameter(0)))
    function = Code(machine_code(k)).function(0)
    data = np.ones(nbytes // 4 + 16, np.float32)
    address, times = -(-data.ctypes.data // 64) * 64, []
    for _ in range(12):
        start = time.perf_counter()
        function(address, 0)
        times.append(time.perf_counter() - start)
    return min(times)
