"""A stage's tensors and temporaries as blocks, and their validated places in the arenas."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nnjit.compiler.arena import Block, arrange, validate
from nnjit.compiler.graph import Dim, Expr, dims
from nnjit.plan.backend import Targets
from nnjit.plan.memory import ALIGNMENT
from nnjit.plan.plan import Move, Plan, Stage
from nnjit.runtime.bounded import Bounded

_PACKINGS_KEPT = 16
_SMALLEST_STEP = 1024


class Packing(NamedTuple):
    arenas: Mapping[str, int]
    """The bytes needed in each memory."""
    tensors: Mapping[int, int]
    """The offset of each tensor that lies in an arena."""
    temporaries: Mapping[int, Sequence[int]]
    """The offsets of each call's temporaries, by its position in the stage."""


class _Claim(NamedTuple):
    """A block whose size is open. Its owner is a tensor's index, or for a temporary its call's position."""

    memory: str
    is_tensor: bool
    owner: int
    name: str
    nbytes: Dim
    first: int
    last: int


class Packer:
    """Blocks of an open size get a little more room than they need, so similar sizes share one packing."""

    def __init__(self, plan: Plan, stage: Stage, targets: Targets) -> None:
        self._claims: dict[str, list[_Claim]] = defaultdict(list)
        self._memories = targets.memories
        claims = list(_claims(plan, stage, targets.homes))
        for claim in claims:
            self._claims[claim.memory].append(claim)
        self._open_sizes = list(dict.fromkeys(c.nbytes for c in claims if isinstance(c.nbytes, Expr)))
        self._recent: Bounded[tuple[int, ...], Packing] = Bounded(_PACKINGS_KEPT)

    def pack(self, sizes: Mapping[str, int]) -> Packing:
        rooms = tuple(_room_for(dims.evaluate(nbytes, sizes)) for nbytes in self._open_sizes)
        return self._recent.get(rooms) or self._recent.put(rooms, self._arrange(rooms))

    def _arrange(self, rooms: Sequence[int]) -> Packing:
        room_of = dict(zip(self._open_sizes, rooms, strict=True))
        arenas: dict[str, int] = {}
        tensors: dict[int, int] = {}
        temporaries: dict[int, list[int]] = {}
        for memory, claims in self._claims.items():
            alignment = max(self._memories[memory].alignment, ALIGNMENT)
            blocks = [
                Block(name, room_of[nbytes] if isinstance(nbytes, Expr) else nbytes, alignment, first, last)
                for _, _, _, name, nbytes, first, last in claims
            ]
            arrangement = arrange(blocks)
            validate(blocks, arrangement)
            arenas[memory] = (arrangement.nbytes // ALIGNMENT + 1) * ALIGNMENT
            for claim, offset in zip(claims, arrangement.offsets, strict=True):
                if claim.is_tensor:
                    tensors[claim.owner] = offset
                else:
                    temporaries.setdefault(claim.owner, []).append(offset)
        return Packing(arenas, tensors, temporaries)


def _room_for(nbytes: int) -> int:
    """Rounded up to four significant bits, which adds less than an eighth to a large block."""
    step = max(1 << nbytes.bit_length() >> 4, _SMALLEST_STEP)
    return nbytes + -nbytes % step


def _claims(plan: Plan, stage: Stage, homes: Mapping[str, str]) -> Iterator[_Claim]:
    """Time counts the moves and the steps of all calls."""
    lives: dict[int, list[int]] = {}
    """Times at which a tensor is written or read. A tensor and its exports share one list."""
    stored: list[int] = []
    now = 0
    for position, task in enumerate(stage.tasks):
        last = now
        if isinstance(task, Move):
            touched: Sequence[int] = (task.source, task.target)
            if task.mechanism:
                lives[task.target] = lives.setdefault(task.source, [])
            else:
                stored.append(task.target)
        else:
            touched, last = (*task.inputs, *task.outputs), now + len(task.program.steps)
            stored += task.outputs
            for number, t in enumerate(task.program.temporaries):
                name = f"temporary {number} of partition {position}"
                yield _Claim(
                    homes[task.backend], False, position, name, t.nbytes, now + t.first, now + t.last
                )
        for index in touched:
            lives.setdefault(index, []).extend((now, last))
        now = last + 1
    for index in sorted(set(stored) - set(stage.lasting)):
        tensor, times = plan.tensors[index], lives[index]
        yield _Claim(tensor.memory, True, index, tensor.name, tensor.type.nbytes, min(times), max(times))
