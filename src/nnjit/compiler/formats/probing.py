"""Puts a probe after each of a model's nodes, in a build for the debug callback."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import astuple

from nnjit.compiler.formats.model import Item
from nnjit.compiler.graph import Assumptions, Node, Value, example_contents
from nnjit.compiler.ops.probe import Probe
from nnjit.compiler.ops.sequences import Unpack, pack
from nnjit.types import ModelNode

_main_nodes: ContextVar[Mapping[str, ModelNode] | None] = ContextVar("probed", default=None)


@contextmanager
def probing(nodes: Sequence[ModelNode]) -> Iterator[None]:
    """Make `probe` take effect. A package's `nodes` name their tensors otherwise than its models do."""
    token = _main_nodes.set({node.name: node for node in nodes})
    try:
        _add(Probe(), [])
        yield
    finally:
        _main_nodes.reset(token)


def is_probing() -> bool:
    return _main_nodes.get() is not None


def probe(node: ModelNode, results: Sequence[Item], *, is_inner: bool = False) -> None:
    """Show a node's results each time that it runs. `is_inner` says that it lies in a branch or a loop."""
    fields = astuple(node if is_inner else (_main_nodes.get() or {}).get(node.name, node))
    for slot, item in enumerate(results):
        if isinstance(item, Value):
            _add(Probe(fields, slot), [item])
        elif isinstance(item, list):
            _add(Probe(fields, slot, "items"), item)
        elif item is not None:
            packed = pack(item)
            _add(
                Probe(fields, slot, "array of items"), [Unpack.of(*packed.tensors, shape=packed.layout.shape)]
            )


def _add(op: Probe, inputs: Sequence[Value]) -> None:
    assumptions = Assumptions.current()
    if assumptions.is_eager:  # Such an import is the run.
        op.reference(*example_contents(inputs))
    else:
        node = Node(op, inputs, [op.infer()])
        node.learns = ((),)  # No symbol, but nothing passes a check.
        assumptions.scope.checks.append(node)
