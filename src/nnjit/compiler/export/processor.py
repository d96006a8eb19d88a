"""A library's choice among its targets, by the features of the processor that it runs on."""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from nnjit import host
from nnjit.compiler.export.module import LibraryFunction
from nnjit.compiler.llvm.index import Size, differs, less
from nnjit.compiler.llvm.memory import Words

_X86_64_V2 = [((1, 0), 2, bit, 0) for bit in (0, 9, 19, 20, 23)]
"""What even the baseline needs: SSE3, SSSE3, SSE4.1, SSE4.2 and POPCNT."""
_OSXSAVE = (1, 0), 2, 27, 0


def choose_target(k: LibraryFunction) -> None:
    """`choose_target()`: return the number of the best target that runs here, or else -1."""
    check = _check_x86 if k.target.is_x86 else _check_arm
    for number, choice in enumerate(k.contents.choices):
        check(k, choice.features, refusal := f"not{number}")
        k.leave_if(True, number)
        k.label(refusal)
    k.leave_if(True, -1)


def _check_x86(k: LibraryFunction, features: Set[str], refusal: str) -> None:
    """Jump to `refusal` unless the processor has the features, and the system saves their registers."""
    system = k.owner.system_name
    cpuid = k.code(k.contents.code.add(host.CPUID[host.convention_of(system, "x86_64")]))
    registers = k.stack(16)

    def ask(leaf: int, subleaf: int, register: int) -> Size:
        Words(registers.address)[0], Words(registers.address)[1] = leaf, subleaf
        k.call_system(cpuid, registers.address)
        return (registers + 4 * register).load(np.dtype(np.uint32), 1).lane(0)

    needs = [
        *_X86_64_V2,
        *[_OSXSAVE] * bool(features),
        *(host.X86_FEATURES[name] for name in sorted(features)),
    ]
    masks: dict[tuple[int, int, int], int] = {}
    state = 0
    for (leaf, subleaf), register, bit, saved in needs:
        masks[leaf, subleaf, register] = masks.get((leaf, subleaf, register), 0) | 1 << bit
        state |= saved
    if features:
        k.jump(refusal, less(ask(0, 0, 0), 7))
    for question, mask in masks.items():
        k.jump(refusal, differs(k.variable(ask(*question)) & mask, mask))
    if system == "macos":  # It turns the widest registers on when they are first used.
        state &= ~host.ZMM | host.YMM
    if state:
        k.jump(refusal, differs(k.call_system(k.code(k.contents.code.add(host.XGETBV))) & state, state))
    if state & host.TILES:
        k.jump(refusal, system != "linux" or differs(k.call_import("syscall", *host.TILE_REQUEST), 0))


def _check_arm(k: LibraryFunction, features: Set[str], refusal: str) -> None:
    for word, bit, name in (host.ARM_FEATURES[x] for x in sorted(features & host.ARM_FEATURES.keys())):
        if k.owner.system_name == "linux":
            k.jump(refusal, less(k.call_import("getauxval", word) & 1 << bit, 1))
        else:
            answer, text = Words(k.stack(16).address), k.data(k.contents.data.add(name.encode() + b"\0"))
            answer[0], answer[1] = 0, 8
            k.call_import("sysctlbyname", text.address, answer.address, answer.address + 8, 0, 0)
            k.jump(refusal, less(answer[0], 1))
