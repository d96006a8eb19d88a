from functools import partial

import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.blockwise import BlockMatMul, GatherBlocks
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.movement import reshape
from nnjit.compiler.ops.quantization import Dequantize
from nnjit.compiler.optimize import choose_block_operators
from tests.compiler.optimize.support import Rewritten, sample, weights


def chosen(build, *inputs, precision=None, has_kernels=True):
    step = partial(choose_block_operators, precision=precision, has_kernels=has_kernels)
    return Rewritten(build, *inputs, steps=[step])


def dequantized_product(x, block, divisor=1, zero=0):
    codes, scales = sample((96 // block, block, 5), np.int8) // divisor, sample((96 // block, 1, 5))
    scales[0, 0, 0] = 0
    blocks = Dequantize.of(constant(codes), constant(scales), constant(zero, np.int8))
    return MatMul.of(x, reshape(blocks, (96, 5)))


@pytest.mark.parametrize(("divisor", "zero", "bits", "arity"), [(16, 0, 4, 3), (16, -20, 4, 4), (1, 3, 8, 4)])
def test_int8_precision_finds_dequantized_blocks(divisor, zero, bits, arity):
    build = partial(dequantized_product, block=32, divisor=divisor, zero=zero)
    node = chosen(build, ("t", 96), precision="int8").only(BlockMatMul)
    assert (node.op, len(node.inputs)) == (BlockMatMul(bits, may_round=True), arity)
    assert chosen(build, ("t", 96)).kinds == {"MatMul": 1}


@pytest.mark.parametrize("block", [24, 96])
def test_other_weights_stay(block):
    assert chosen(partial(dequantized_product, block=block), (2, 96), precision="int8").kinds == {"MatMul": 1}


@pytest.mark.parametrize("zeros", [None, np.uint8, np.float32])
def test_backends_without_kernels_get_plain_operators(zeros):
    def build(tokens):
        points = [constant(sample((256, 2), np.uint8) % 16, zeros)] if zeros else []
        matrix = weights(256, 2, 16, dtype=np.uint8), weights(256, 2), *points
        return BlockMatMul.of(GatherBlocks.of(tokens, *matrix, bits=4), *matrix, bits=4)

    kinds = chosen(build, (np.uint8, ("t",)), has_kernels=False).kinds
    assert "MatMul" in kinds and not {"BlockMatMul", "GatherBlocks"} & set(kinds)
