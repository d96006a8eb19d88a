"""A layer's epilogue, and the changes to it that its kernel calls for."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.cpu.layer import Layer
from nnjit.compiler.graph import Array
from nnjit.compiler.llvm.vector import F32, I32
from nnjit.compiler.lowering import Lowering
from nnjit.compiler.ops.fused import Fused
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.views import View

EXACT_ADDEND = 2**23  # Two integers below this add exactly in float32.


class LayerEpilogue:
    """The layer's result is `term(sums, *operands)`."""

    def __init__(self, lowering: Lowering, layer: Layer) -> None:
        self._layer, node = layer, layer.node
        views = (lowering.in_memory(lowering.view(value)) for value in layer.extras)
        self.operands = [layer.feature_map(view.broadcast(node.output.shape)) for view in views]
        term = node.op.epilogue if isinstance(node.op, Fused) else input_term(0, node.output.dtype)
        # An operand may be stored in a narrower type than its own.
        self.term = term.substitute(
            {
                index: input_term(index, view.dtype).cast(value.dtype)
                for index, (view, value) in enumerate(zip(self.operands, layer.extras, strict=True), 1)
            }
        )

    def add_operand(self, content: Array) -> Term:
        view = View.of_array(content).broadcast(self._layer.node.output.shape)
        self.operands.append(self._layer.feature_map(view))
        return input_term(len(self.operands), content.dtype)

    def correct_sums(self, corrected: Term) -> None:
        """`corrected` makes the sums that the layer means from input 0, those that its kernel gives."""
        self.term = self.term.substitute({0: corrected})

    def take_float_sums(self) -> None:
        """For integer sums given as float32. Where it would convert them back, after a bias, it need not."""
        integers, floats = input_term(0, I32), input_term(0, F32)
        shortcuts = {integers: floats.cast(I32), floats.cast(I32).cast(F32): floats}
        for index, bias in enumerate(self._layer.extras, 1):
            is_bias = bias.is_constant and bias.dtype == I32
            if is_bias and np.abs(bias.array, dtype="d").max() < EXACT_ADDEND:
                biased = (floats.cast(I32) + input_term(index, I32)).cast(F32)
                shortcuts[biased] = floats + self.add_operand(bias.array.astype(F32))
        self.term = self.term.rewrite(lambda term: shortcuts.get(term, term))
