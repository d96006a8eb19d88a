"""Turns a partition into steps, and generates the function of each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nnjit.compiler.cpu.choices import Tuning
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine
from nnjit.compiler.cpu.nest_tasks import Work, emit_loop_nest, with_parallel_reductions
from nnjit.compiler.cpu.specification import Specification
from nnjit.compiler.graph import Assumptions, Dim, Graph, Node, Op, Value, dims, product
from nnjit.compiler.lowering import Lowering
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.fused import core_of
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.placement import is_in_float32
from nnjit.compiler.program import THREAD_COUNTS, Program, Step
from nnjit.compiler.views import Storage, View
from nnjit.runtime.memory import HOST

_TASKS_PER_THREAD = 3


class Kernel(NamedTuple):
    """How the CPU computes one operator."""

    lower: Callable[[CpuLowering, Any, Node, Graph], None]
    """Takes the operator, without any epilogue, and adds its steps."""
    unsupported_reason: Callable[[Any, Node], str | None] = lambda op, node: None


class _Generated(NamedTuple):
    """A generated function, and how a step with its specification calls it."""

    key: str
    addresses: Sequence[tuple[int | Storage, Dim]]
    """Each is in a numbered storage of the specification, or in a constant of the generator's own."""
    sizes: Sequence[Dim]
    tasks: Dim
    scratch: Dim
    gathers: Sequence[int]


def placeholder(name: str) -> Dim:
    """Return a size that each step gives its kernel, so that layers of different sizes can share the code.

    A generator must ask nothing about it that would need a guard.
    """
    Assumptions.current().examples[f"?{name}"] = 128
    return dims.symbol(f"?{name}")


class CpuLowering(Lowering):
    forks_loops = True

    def __init__(
        self,
        program: Program,
        machine: Machine,
        kernels: Mapping[type[Op], Kernel],
        hints: Mapping[str, str],
        tuning: Tuning,
    ) -> None:
        super().__init__(program, "cpu", HOST)
        self.machine, self._kernels = machine, kernels
        self._hints, self.tuning = hints, tuning
        self.waiting: dict[Value, Any] = {}
        """For each value that has not been computed yet, what its only reader needs to do so."""

    @property
    def wanted_tasks(self) -> Dim:
        """The number of tasks into which the threads would like a step cut."""
        return self.program.by_thread_count([1, *(_TASKS_PER_THREAD * n for n in THREAD_COUNTS[1:])])

    def is_in_float32(self, node: Node) -> bool:
        return is_in_float32(node, self._hints)

    def machine_for(self, node: Node) -> Machine:
        return self.machine._replace(precision=None) if self.is_in_float32(node) else self.machine

    def add_kernel(
        self,
        label: str,
        flops: Dim,
        views: Sequence[View],
        generate: Callable[..., Dim],
        *arguments: Any,
        other_bytes: Dim = 0,
        sizes: Mapping[str, Dim] | None = None,
    ) -> None:
        """Add the step of `generate(k, *arguments)`, which emits one task and returns the number of tasks.

        `views` are what it reads and writes. The first is a result, and the step is skipped if that is empty.
        Steps with equal arguments share one function, which is generated once. `sizes` are this step's values
        for the `placeholder`s in the arguments.
        """
        given = Specification(generate, self.machine, arguments, near_bytes=self.machine.near_bytes)
        if (kernel := self.program.memo.get(given.key)) is None:
            kernel = self.program.memo[given.key] = self._generate(generate, arguments, given)
        starts, origins = (
            [(storage, start) for storage, (_, start) in given.storages.items()],
            [*given.origins],
        )

        def bound(size: Dim) -> Dim:
            if not sizes:
                return size
            own = {name: dims.symbol(name) for name in dims.symbols_in([size])}
            return dims.evaluate(size, own | dict(sizes))  # type: ignore[no-any-return]

        addresses = []
        for place, offset in kernel.addresses:
            storage, start = starts[place] if isinstance(place, int) else (place, 0)
            addresses.append(self.address(storage, bound(start + offset)))
        tasks = bound(kernel.tasks) * dims.minimum(views[0].type.size, 1)
        work = flops, sum(view.nbytes for view in views) + other_bytes, bound(kernel.scratch)
        gathers = [origins[number] for number in kernel.gathers]
        call = kernel.key, addresses, [*map(bound, kernel.sizes)], tasks
        self.program.add(Step(*call, label, self.origins, self.backend, *work, gathers))

    def emit_map(self, term: Term, axes: tuple[int, ...], sources: Sequence[View], target: View) -> None:
        label = Map(term).name
        if term.function == "input" and sources[term.value].storage.space != "counting":
            bits = np.dtype(f"u{term.dtype.itemsize}")  # A copy serves any type, as its bits.
            sources, target = [replace(sources[term.value], dtype=bits)], replace(target, dtype=bits)
            term = input_term(0, bits)
        for work in with_parallel_reductions(self.machine, Work(term, axes, tuple(sources), target)):
            flops = product(work.sources[0].shape) * sum(bool(t.args) for t in work.term.walk())
            self.add_kernel(label, flops, [work.target, *work.sources], emit_loop_nest, work)

    def emit_node(self, node: Node, graph: Graph) -> None:
        core = core_of(node)
        self._kernels[type(core)].lower(self, core, node, graph)

    def _generate(
        self, generate: Callable[..., Dim], arguments: Sequence[Any], given: Specification
    ) -> _Generated:
        k, guards = KernelBuilder(self.machine), len(Assumptions.current().guards)
        tasks, addresses = generate(k, *arguments), []
        for storage, offset in k.addresses:
            number, start = given.storages.get(storage, (storage, 0))
            addresses.append((number, offset - start))
        assert not any("?" in str(guard) for guard in [*Assumptions.current().guards][guards:])
        sizes, gathers = [*k.sizes], [given.origins[origin] for origin in k.gathers]
        return _Generated(self.program.library.add(k), addresses, sizes, tasks, k.scratch_bytes, gathers)
