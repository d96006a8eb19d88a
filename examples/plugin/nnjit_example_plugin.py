"""An accelerator in miniature: a matrix unit and a vector unit, which compute only in their own memory.

The host can read that memory in place, and the units cannot read the host's. So an edge from one unit to
the other is direct, an edge to the host is an export, and an edge from the host is a copy.
"""

import mmap

import numpy as np

import nnjit


class MappedMemory(nnjit.Memory):
    """Pages from the operating system. Tensors are NumPy arrays over them, as the base class makes them."""

    name = "mapped"
    alignment = 256
    exports = frozenset({"host pointer"})
    imports = frozenset()

    def allocate(self, nbytes, alignment):
        return mmap.mmap(-1, nbytes)


class Unit(nnjit.Backend):
    """Runs the operators in `functions` on float32 tensors."""

    api_version = (1, 0)
    version = "1.0"
    memories = (MappedMemory(),)

    def supports(self, node):
        if node.op not in self.functions:
            return f"the {self.name} unit has no {node.op}"
        if any(tensor.dtype != np.float32 for tensor in node.inputs):
            return f"the {self.name} unit computes only in float32"
        return True

    def compile(self, partition):
        # Number the tensors now, so that the kernel keeps nothing of the graph alive.
        results = [node.outputs[0] for node in partition.nodes]
        slots = {tensor: slot for slot, tensor in enumerate([*partition.inputs, *results])}
        outputs_at = {tensor: position for position, tensor in enumerate(partition.outputs)}
        program = [
            (self.functions[node.op], [slots[x] for x in node.inputs], outputs_at.get(node.outputs[0]))
            for node in partition.nodes
        ]

        def kernel(inputs, outputs):
            tensors = list(inputs)
            for function, operands, position in program:
                out = None if position is None else outputs[position]
                tensors.append(function(*(tensors[slot] for slot in operands), out=out))

        return kernel


class MatrixBackend(Unit):
    name = "matrix"
    device = "example matrix unit"

    def __init__(self):
        self.functions = {"MatMul": np.matmul}


class VectorBackend(Unit):
    name = "vector"
    device = "example vector unit"

    def __init__(self):
        self.functions = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum}
