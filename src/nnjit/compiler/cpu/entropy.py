"""The source of unseeded random numbers. An image imports nothing, so it cannot ask the system."""

from __future__ import annotations

from nnjit.abi import Word
from nnjit.compiler.cpu.kernel import KernelBuilder
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node
from nnjit.compiler.llvm.memory import Words
from nnjit.compiler.llvm.vector import I64
from nnjit.compiler.ops.random import Entropy
from nnjit.compiler.scheduler import Private, read_clock
from nnjit.compiler.views import View

_MULTIPLIER = 0x5851F42D4C957F2D


def lower_entropy(lowering: CpuLowering, op: Entropy, node: Node, graph: Graph) -> None:
    target = lowering.destination(node.output)
    lowering.add_kernel(op.name, 0, [target], emit_entropy, target)


def emit_entropy(k: KernelBuilder, target: View) -> Dim:
    """Count the draws, and stir in the clock and the run's address, to tell processes and threads apart."""
    run = Words(k.parameter(1))
    state = k.splat(run.at(Private.ENTROPY).update("add", _MULTIPLIER), I64, 1)
    for part in (run.address, read_clock(k, Words(run[Word.POOL]))):
        state = (state + k.splat(part, I64, 1)) * _MULTIPLIER
    k.pointer(target).store(state)
    return 1
