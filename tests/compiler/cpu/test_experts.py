import numpy as np
import pytest

from nnjit.compiler.graph import constant
from nnjit.compiler.ops.matmuls import GatherMatMul
from nnjit.compiler.ops.movement import move_axis, reshape
from nnjit.compiler.ops.quantization import Dequantize
from nnjit.errors import InputError

EXPERTS, DEPTH, COLUMNS = 5, 64, 83


@pytest.mark.parametrize("stored", ["float32", "float16", "4 bits", "8 bits", "an input"])
def test_each_row_meets_its_own_matrix(check, normal, rng, stored):
    floats = normal(EXPERTS, DEPTH, COLUMNS)
    codes = rng.integers(0, 16 if stored == "4 bits" else 256, (EXPERTS, COLUMNS, 2, DEPTH // 2), np.uint8)
    scales = normal(EXPERTS, COLUMNS, 2, 1)

    def layer(x, chosen, matrices):
        if "bits" in stored:
            blocks = Dequantize.of(constant(codes), constant(scales), constant(8, np.uint8))
            matrices = move_axis(reshape(blocks, (EXPERTS, COLUMNS, DEPTH)), 1, 2)
        elif stored != "an input":
            matrices = constant(floats.astype(stored).astype("f"))
        return GatherMatMul.of(x, matrices, chosen)

    def inputs(tokens, lowest=-EXPERTS):
        return normal(tokens, 1, DEPTH), rng.integers(lowest, EXPERTS, (tokens, 2)), floats

    guarded = check(layer, *inputs(3), dynamic_axes=[(0,), (0,), ()], threads=2)
    for given in [inputs(1), inputs(19), inputs(131, lowest=EXPERTS - 2)]:
        guarded.check(*given)
    if "bits" in stored:
        assert max(blob.nbytes for blob in guarded.program.weights) < 1.2 * floats.size * int(stored[0]) / 8


def test_wide_matrices_take_several_tasks_and_bad_indices_are_refused(check, normal):
    matrices, x = constant(normal(2, 1100, 301)), normal(3, 1100)
    guarded = check(lambda x, chosen: GatherMatMul.of(x, matrices, chosen), x, np.int32([1, 0, 1]), threads=2)
    with pytest.raises(InputError, match="index 2"):
        guarded.run(x, np.int32([1, 2, 0]))
