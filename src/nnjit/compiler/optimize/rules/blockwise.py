"""Block-quantised weights keep their own operators where a kernel reads them, and are decoded elsewhere."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nnjit.compiler.graph import Graph, Node, constant
from nnjit.compiler.ops.blockwise import BlockMatMul, GatherBlocks, is_usual_block
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.optimize.driver import Declined, Outcome, Rule, rule
from nnjit.compiler.optimize.weights import block_weights
from nnjit.types import Precision


@rule(BlockMatMul, GatherBlocks)
def decode_blocks(graph: Graph, node: Node, op: BlockMatMul | GatherBlocks) -> Outcome:
    return op.decompose(*node.inputs)


@rule(BlockMatMul)
def allow_rounding(graph: Graph, node: Node, op: BlockMatMul) -> Outcome:
    return None if op.may_round else replace(op, may_round=True).apply(*node.inputs)[0]


@rule(MatMul)
def recognize_blocks(graph: Graph, node: Node, op: MatMul) -> Outcome:
    """Weights that are dequantised by blocks, as `DequantizeLinear` and TFLite spell them."""
    x, w = node.inputs
    if (
        not w.is_constant
        or w.rank != 2
        or w.dtype != np.float32
        or not w.size
        or not (found := block_weights(w))
    ):
        return None
    codes, scales, offsets = (part.T for part in found)
    block, bits = codes.shape[1] // scales.shape[1], 4 if codes.max() < 16 else 8
    if scales.shape[1] == 1 or not is_usual_block(block) or not np.isfinite(offsets).all():
        return Declined("the weights have one scale for each column, or unusual blocks")
    middle = np.full_like(scales, 2 ** (bits - 1))
    zeros = np.rint(np.divide(-offsets, scales, out=middle.copy(), where=scales != 0))
    packed = codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4
    parts = [packed.reshape(*scales.shape, -1), scales]
    if (zeros != middle).any():
        parts.append(zeros.astype(np.uint8) if 0 <= zeros.min() <= zeros.max() < 256 else zeros)
    return BlockMatMul.of(x, *(constant(part.copy()) for part in parts), bits=bits)


def rules(has_kernels: bool, precision: Precision | None) -> list[Rule]:
    if not has_kernels:
        return [decode_blocks]
    return [recognize_blocks, allow_rounding] if precision == "int8" else []
