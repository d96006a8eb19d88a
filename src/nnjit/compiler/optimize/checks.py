"""What an optimised graph must satisfy before any kernel is made for it."""

from __future__ import annotations

from nnjit import limits
from nnjit.compiler.graph import Graph, dims
from nnjit.compiler.ops.windows import Conv, Pool


def check_padding(graph: Graph) -> None:
    """Kernels write the padding out, so a tiny model could otherwise ask for all memory."""
    for node in graph.nodes:
        if isinstance(node.op, Conv | Pool):
            x = node.inputs[0]
            padded = (n + sum(pair) for n, pair in zip(x.shape[1:-1], node.op.window.pads, strict=True))
            cells = (dims.product(padded) - dims.product(x.shape[1:-1])) * x.shape[-1]
            limits.PADDING_BYTES.check(dims.example(cells) * x.dtype.itemsize, f"node {node.name!r}")
