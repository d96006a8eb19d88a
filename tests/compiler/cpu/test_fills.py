"""Filling the borders of a buffer."""

import numpy as np

from nnjit.compiler.cpu.elementwise import LoopNest
from nnjit.compiler.graph import TensorType
from nnjit.compiler.ops.terms import literal
from nnjit.compiler.views import View


def test_a_fill_runs_along_the_contiguous_axis():
    """Transposed tiles at dynamic strides gave LLVM's strength reduction minutes of work."""
    planes = View.temporary(TensorType(np.dtype(np.float32), (40, 4, 9)))
    nest = LoopNest.plan(literal(0, np.float32), (), [], planes.narrow(2, 0, 2), 16)
    assert nest.target.strides[nest.along] == 1
