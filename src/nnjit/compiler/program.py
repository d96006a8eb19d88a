"""A program while it is being built: steps, and the control flow and size changes between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.compiler import builtins
from nnjit.compiler.graph import Array, Assumptions, Dim, DType, Guard, Origin, TensorType, dims
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.library import Library
from nnjit.compiler.views import Storage, View
from nnjit.host import SYSTEM, Target
from nnjit.runtime.image import ImageWriter
from nnjit.runtime.memory import HOST

THREAD_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
"""Those that a program is tuned for. A run takes the choices of the first that is at least its own."""

THREADS, SCRATCH, SCRATCH_EACH = map(dims.symbol, ("threads", "scratch", "scratch each"))
SLACK = 64
"""What each buffer has beyond its size, so that even an empty tensor has an address."""
SCRATCH_GAP = 4096 + 64  # Threads then share no line, and no prefetcher strays into another's memory.


class Address(NamedTuple):
    storage: Storage
    offset: Dim = 0
    """In bytes."""


class Operand(NamedTuple):
    """A dense tensor that Python reads or writes."""

    type: TensorType
    address: Address


@dataclass
class Step:
    """One call of a kernel, split into `tasks` that may run in any order, or else an `action` of Python's."""

    kernel: str | None
    addresses: Sequence[Address] = ()
    sizes: Sequence[Dim] = ()
    tasks: Dim = 1
    label: str = ""
    """A step without one is bookkeeping, which profiles leave out."""
    origins: Sequence[Origin] = ()
    backend: str = ""
    flops: Dim = 0
    """The arithmetic that the operators define, however the kernel gets there."""
    traffic: Dim = 0
    """The bytes that must be read and written at least."""
    scratch: Dim = 0
    """The bytes that each thread needs for itself."""
    gathers: Sequence[Origin] = ()
    """The node behind each index that the kernel checks."""
    action: Mapping[str, Any] | None = None
    """For `runtime.steps`. Each `Operand` in it becomes a port, and each `Word` a word's number. An
    "entry" is a function's key, which becomes its offset in the code."""


@dataclass(frozen=True)
class Word:
    """In an action: the word that holds this size, or this storage's base address."""

    content: Dim | Storage


class Assign(NamedTuple):
    """Gives symbols new values, all at once."""

    values: Mapping[str, Dim]


class Load(NamedTuple):
    """Gives a symbol the integer at an address."""

    symbol: str
    address: Address
    dtype: DType


class Check(NamedTuple):
    """The place for the guards that can be judged once these symbols are known."""

    symbols: Sequence[str]


class Label(NamedTuple):
    name: str


class Jump(NamedTuple):
    label: Label
    unless: Guard | None = None


class Swap(NamedTuple):
    """Exchanges the buffers of two storages that grow."""

    a: Storage
    b: Storage


Instruction: TypeAlias = Step | Assign | Load | Check | Label | Jump | Swap


class Strand(NamedTuple):
    """A loop that a task of a fork can run too."""

    entry: Dim
    """Where its function lies in the code."""
    head: Label
    after: Label


@dataclass
class Lifetime:
    first: int
    last: int
    lane: str = ""
    """The backend that uses the storage in the background, and so later than these times say."""


class Background(NamedTuple):
    """A step that may run on another thread until `Program.join`."""

    step: int
    shared: Sequence[View]
    """What it reads and writes of other partitions' tensors."""


@dataclass
class _Scope:
    """What holds from some point on, until the end of a branch or a loop's body."""

    symbols: set[str] = field(default_factory=set)
    reserved: set[Storage] = field(default_factory=set)


class Program:
    """Collects instructions, their kernels and their weights, and learns how long each storage lives.

    A size is *early* if it follows from the inputs' shapes, and *late* if data decides it. A temporary of an
    early size lies in an arena. Any other has a buffer that grows when it must.
    """

    def __init__(
        self,
        target: Target,
        memories: Sequence[str],
        library: Library,
        writer: ImageWriter,
        early: Iterable[str],
        system: str = SYSTEM,
    ) -> None:
        self.target, self.system, self.library, self.writer = target, system, library, writer
        self.early = {*early, *THREADS.symbols, *SCRATCH.symbols}
        self.instructions: list[Instruction] = []
        self.step_count = len(memories)
        """The program will start with a step for each arena, which reserves it."""
        self.lifetimes: dict[Storage, Lifetime] = {}
        self.tuned: dict[tuple[int, ...], str] = {}
        self.memo: dict[Hashable, Any] = {}
        """What a backend has worked out for one layer, by all that it depends on."""
        self.early_scratch: dict[Dim, None] = {}
        self.has_late_scratch = False
        self.objects: list[Any] = []
        self._handles: dict[str | bytes, int] = {}
        self.functions: list[Any] = []
        """What an image cannot hold: plug-ins' kernels and custom operators."""
        self.arenas = {(name, ""): Storage("arena", memory=name) for name in memories}
        """By memory and lane."""
        self.host_arena = self.arenas[HOST, ""]
        self.overlaps: list[list[Any]] = []
        """Each background step, the step that joins it, and the word that is set in between."""
        self.is_in_background = False
        self.strands: list[Strand] = []
        self.contended: set[str] = set()
        """The symbols that strands change while other threads run."""
        self.plugin_calls: list[list[Any]] = []
        """For each call of a native plug-in: its name, and the words for its address and for the state."""
        self.records = Storage("temporary", memory=HOST, grows=True)
        """The GPU launches that wait for the end of their partition."""
        self._scope = _Scope(set(self.early))
        self._touched: list[Storage] = []
        self._time = self._names = 0
        self._builtins: dict[object, str] = {}
        self.mark_reserved(self.records)  # The kernel that records does that.

    def fresh_name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def builtin(self, generate: Callable[[IRBuilder], None]) -> str:
        if generate not in self._builtins:
            generate(k := IRBuilder(self.target, 4, self.system))
            self._builtins[generate] = self.library.add(k)
        return self._builtins[generate]

    def keep(self, function: object) -> int:
        self.functions.append(function)
        return len(self.functions) - 1

    def by_thread_count(self, values: Sequence[int]) -> Dim:
        """Return a size that is the value for each of `THREAD_COUNTS`."""
        if len(set(values)) == 1:
            return values[0]
        name = self.tuned.setdefault(tuple(values), f"tuned{len(self.tuned)}")
        Assumptions.current().examples[name] = values[1]
        return self.declare_early(name)

    def declare_early(self, name: str) -> Dim:
        """Return a new symbol that has its value before a run's first step."""
        self.early.add(name)
        self._scope.symbols.add(name)
        return dims.symbol(name)

    def constant(self, array: Array, *, is_dense: bool = False) -> View:
        """Return the view of a constant. Strings and maps become handles."""
        if array.dtype.hasobject:
            handles = np.array(self.intern(array.reshape(-1).tolist()), np.int64).reshape(array.shape)
            return View.dense(View.of_array(handles).storage, TensorType(array.dtype, array.shape))
        if is_dense:
            return View.dense(
                Storage("blob", array.nbytes, content=array), TensorType(array.dtype, array.shape)
            )
        return View.of_array(array)

    def intern(self, objects: Iterable[Any]) -> list[int]:
        """Return the handles of constant objects. Equal strings have one handle, in the runs too."""
        handles = []
        for item in objects:
            fresh = len(self.objects)
            handles.append(self._handles.setdefault(item, fresh) if isinstance(item, str | bytes) else fresh)
            self.objects += [item] * (handles[-1] == fresh)
        return handles

    def knows(self, view: View) -> bool:
        """Whether all sizes of `view` have their values at this point."""
        needed = dims.symbols_in([*view.shape, *view.strides, view.offset, view.storage.nbytes])
        return needed <= self._scope.symbols

    def is_late(self, storage: Storage) -> bool:
        root = storage.root
        return root.space == "temporary" and (root.grows or not dims.symbols_in([root.nbytes]) <= self.early)

    def address(self, storage: Storage, offset: Dim, memory: str, origins: Sequence[Origin] = ()) -> Address:
        """Return an address for the instruction that is added next, which the storage then lives through."""
        root = storage.root
        root.memory = root.memory or memory
        self.store(root)
        self._keep(root)
        if self.is_late(storage) and storage not in self._scope.reserved:
            self.mark_reserved(storage)
            self._reserve(storage, storage.nbytes + SLACK, storage.kept, origins)
        return Address(storage, offset)

    def store(self, storage: Storage) -> None:
        """Move a constant's content to the image."""
        if storage.content is not None:
            storage.index, storage.content = self.writer.add(storage.content), None

    def operand(self, view: View, memory: str = HOST, origins: Sequence[Origin] = ()) -> Operand:
        """Return a dense view as an operand of the action that is added next."""
        return Operand(
            view.type, self.address(view.storage, view.offset * view.dtype.itemsize, memory, origins)
        )

    def mark_reserved(self, storage: Storage) -> None:
        """Say that a late storage is large enough from here on."""
        self._scope.reserved.add(storage)

    def add(self, instruction: Instruction) -> None:
        if isinstance(instruction, Step):
            self._provide_scratch(instruction)
            self.step_count += 1
        elif isinstance(instruction, Check):
            self._scope.symbols.update(instruction.symbols)
        self.instructions.append(instruction)
        self._time += 1

    def insert(self, position: int, instructions: Sequence[Instruction]) -> None:
        """Add instructions that use no storage, before some whose steps nothing has numbered."""
        self.instructions[position:position] = instructions
        self.step_count += sum(isinstance(x, Step) for x in instructions)

    def copy(self, source: View, target: View, origins: Sequence[Origin]) -> None:
        """Add a copy between dense views in the host's memory."""
        addresses = [self.operand(view, HOST, origins).address for view in (source, target)]
        self.add(Step(self.builtin(builtins.copy), addresses, [target.type.nbytes], origins=origins))

    def label(self) -> Label:
        return Label(self.fresh_name("at"))

    @contextmanager
    def conditional(self) -> Iterator[None]:
        """Add instructions that may not run. What they learn or reserve is forgotten afterwards."""
        outer = self._scope
        self._scope = _Scope(set(outer.symbols), set(outer.reserved))
        yield
        self._scope = outer

    @contextmanager
    def repeated(self, *kept: Storage) -> Iterator[None]:
        """Add instructions that run any number of times. `kept`, and all that they use from before, lasts."""
        start, mark, roots = self._time, len(self._touched), {storage.root for storage in kept}
        yield
        for root in set(self._touched[mark:]):
            life = self.lifetimes[root]
            if life.first < start or root in roots:
                life.first, life.last = min(life.first, start), self._time

    @contextmanager
    def in_any_order(self) -> Iterator[None]:
        """Add instructions that may run at the same time, so that none of their storages share bytes."""
        start, mark = self._time, len(self._touched)
        yield
        for root in set(self._touched[mark:]):
            life = self.lifetimes[root]
            life.first, life.last = min(life.first, start), self._time

    def add_lane(self, backend: str, memory: str) -> None:
        """Give a backend an arena of its own for its background partitions, before any step is added."""
        assert not self.instructions
        if (memory, backend) not in self.arenas:
            self.arenas[memory, backend] = Storage("arena", memory=memory)
            self.step_count += 1

    @contextmanager
    def in_lane(self, backend: str, shared: Iterable[View]) -> Iterator[None]:
        """Add a background partition, whose own temporaries share bytes only with each other."""
        start, mark, roots = self._time, len(self._touched), {view.storage.root for view in shared}
        self.is_in_background = True
        yield
        self.is_in_background = False
        for root in set(self._touched[mark:]) - roots:
            if self.lifetimes[root].first >= start and (root.memory, backend) in self.arenas:
                self.lifetimes[root].lane = backend

    def join(self, background: Background) -> None:
        """Wait for a background step. Its inputs and outputs live until then."""
        addresses = [self.operand(view).address for view in background.shared]
        is_running = dims.symbol(self.fresh_name("running"))
        self.overlaps.append([background.step, self.step_count, Word(is_running)])
        self.add(Step(self.builtin(builtins.join), addresses, [is_running]))

    def reserve_arena(self, arena: Storage, nbytes: Dim) -> Step:
        """Return the step that makes an arena large enough, for the start of the program."""
        if arena is self.host_arena:
            nbytes = SCRATCH + THREADS * SCRATCH_EACH
        return Step(self.builtin(builtins.reserve), [Address(arena)], [nbytes, 0])

    def _keep(self, root: Storage) -> None:
        if root.imported_from:
            self._keep(root.imported_from.root)
        elif root.space == "temporary":
            self.lifetimes.setdefault(root, Lifetime(self._time, self._time)).last = self._time
            self._touched.append(root)

    def _reserve(self, storage: Storage, nbytes: Dim, kept: Dim, origins: Sequence[Origin]) -> None:
        """It takes no time of its own, so that all operands of the next step are alive together."""
        self.instructions.append(
            Step(self.builtin(builtins.reserve), [Address(storage)], [nbytes, kept], origins=origins)
        )
        self.step_count += 1

    def _provide_scratch(self, step: Step) -> None:
        if dims.symbols_in([step.scratch]) <= self.early:
            self.early_scratch[step.scratch] = None
        else:
            self.has_late_scratch = True
            self.instructions.append(
                Assign({str(SCRATCH_EACH): dims.maximum(SCRATCH_EACH, step.scratch + SCRATCH_GAP)})
            )
            self._reserve(self.host_arena, SCRATCH + THREADS * SCRATCH_EACH, SCRATCH, step.origins)
