"""The class that built-in backends and plug-ins derive from."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from nnjit import deadline
from nnjit.compiler.graph import Node
from nnjit.compiler.partition import NodeView, Partition, origins_of
from nnjit.compiler.program import Program, Step
from nnjit.errors import BackendError, Error
from nnjit.plan.compiler import Compiler, Control, Executable, Launch, Options, Timing
from nnjit.plan.memory import Memory

BACKEND_API = (1, 0)

Kernel: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], object]


class Backend:
    """Runs the nodes that it accepts. Each runtime makes its own instance, with no arguments."""

    name: str
    api_version: tuple[int, int] = BACKEND_API
    """A plug-in states the version that it was written for."""
    memories: Sequence[Memory] = (Memory(),)
    """Where its inputs and outputs may lie, best first."""
    device: str = ""
    version: str = ""

    def supports(self, node: NodeView) -> bool | str:
        """`True` to accept the node, or else the reason for refusing it."""
        raise NotImplementedError

    def compile(self, partition: Partition) -> Kernel | Program:
        """A function `kernel(inputs, outputs)` that fills the outputs before it returns.

        It gets a tensor for each of the partition's inputs and outputs, in one of `memories`. Runs on
        several threads may call it at once. Only built-in backends return a program.
        """
        raise NotImplementedError

    def before_load(self, network: int) -> None: ...
    def after_load(self, network: int) -> None: ...
    def before_unload(self, network: int) -> None: ...
    def after_unload(self, network: int) -> None: ...
    def after_run(self, network: int) -> None: ...
    def close(self) -> None: ...

    # The rest is between the runtime and the built-in backends.

    _is_native = False
    """Whether its programs hold their own constants, and take addresses in place of tensors."""

    @property
    def _fingerprint(self) -> str | None:
        """What a cached plan depends on; `None` forbids caching."""
        return None

    def _unsupported_reason(self, node: Node) -> str | None:
        if node.learns:
            return "the sizes of its results depend on data"
        if any(value.dtype.hasobject for value in (*node.inputs, *node.outputs)):
            return "strings run only on 'reference'"
        answer = self.supports(NodeView(node))
        if isinstance(answer, str):
            return answer or "not supported"
        return None if answer else "not supported"

    def _lower(self, partition: Partition) -> Program:
        compiled = self.compile(partition)
        if isinstance(compiled, Program):
            return compiled
        if not callable(compiled) and not partition._rejected:
            raise TypeError(f"compile returned {type(compiled).__name__}, not a function")
        label = "+".join(dict.fromkeys(node.op for node in partition.nodes))
        step = Step(self.name, (), (), 1, label, origins_of(partition._nodes))
        return Program((step,), (), (), {"kernel": compiled, "inputs": len(partition.inputs)})

    def _link(self, program: Program, options: Options) -> Executable:
        return _PluginCode(self.name, program.details["kernel"], program.details["inputs"])


class CompilingBackend(Backend):
    """A `Compiler` as a backend. One that runs on a device also has `memories` and `device`."""

    _is_native = True

    def __init__(self, name: str, compiler: Compiler) -> None:
        self.name, self.compiler = name, compiler
        self.memories = getattr(compiler, "memories", self.memories)
        self.device = getattr(compiler, "device", compiler.fingerprint)

    def supports(self, node: NodeView) -> bool | str:
        return self._unsupported_reason(node._node) or True

    def compile(self, partition: Partition) -> Program:
        return self.compiler.compile(partition._as_graph(), partition._options)

    def close(self) -> None:
        self.compiler.close()

    @property
    def _fingerprint(self) -> str:
        return self.compiler.fingerprint

    def _unsupported_reason(self, node: Node) -> str | None:
        return self.compiler.unsupported_reason(node)

    def _link(self, program: Program, options: Options) -> Executable:
        return self.compiler.link(program, options)


class Targets(NamedTuple):
    """Where and how a network may run."""

    backends: tuple[Backend, ...]
    memories: Mapping[str, Memory]
    hints: Mapping[str, str]
    options: Options

    @property
    def homes(self) -> dict[str, str]:
        """The memory that holds each backend's weights and temporaries."""
        return {backend.name: backend.memories[0].name for backend in self.backends}


@contextmanager
def wrap_errors(activity: str) -> Iterator[None]:
    """Turn a foreign exception into a `BackendError` that says what failed."""
    try:
        yield
    except (Error, TimeoutError):
        raise
    except Exception as error:
        raise failure(activity, error) from error


def failure(activity: str, error: Exception) -> BackendError:
    cause = "out of memory" if isinstance(error, MemoryError) else type(error).__name__
    return BackendError(f"{activity} failed: {cause}" + (f": {error}" if str(error) else ""))


def check_deadline(control: Control) -> None:
    if control.deadline is not None:
        deadline.check(control.deadline)


class _PluginCode(NamedTuple):
    """A plug-in's function as an executable of one step that needs no working memory."""

    backend: str
    kernel: Kernel
    inputs: int
    scratch: int = 0

    def schedule(self, sizes: Mapping[str, int], offsets: Sequence[int]) -> Any:
        return self

    def launcher(self, arena: int, scratch: int) -> Launch:
        return self._launch

    def _launch(self, tensors: Sequence[Any], control: Control | None) -> None:
        start = time.perf_counter_ns()
        with wrap_errors(f"a run on backend {self.backend!r}"):
            self.kernel(tensors[: self.inputs], tensors[self.inputs :])
        if control and control.timings is not None:
            control.timings.append(Timing(0, start, time.perf_counter_ns() - start))
