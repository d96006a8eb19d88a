"""Finds strings among constant keys. A string that equals a key has its handle, so a table is enough."""

from __future__ import annotations

import numpy as np

from nnjit.abi import NO_CATEGORY
from nnjit.compiler.cpu.kernel import KernelBuilder, Tensor
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import Dim, Graph, Node, Origin
from nnjit.compiler.llvm.index import smaller
from nnjit.compiler.ops.lookup import FindStrings
from nnjit.compiler.views import Lookup, View


def lower_find_strings(lowering: CpuLowering, op: FindStrings, node: Node, graph: Graph) -> None:
    count, indices = op.table
    # Callers may give bytes in place of strings.
    spelt: dict[str | bytes, int] = {key.encode(errors="surrogatepass"): n for key, n in indices.items()}
    handles = lowering.program.intern([*indices, *spelt])
    table = np.full(max(handles) + 2, count, np.int64)  # The last item is for all later handles.
    table[handles] = [*indices.values(), *spelt.values()]
    strings, target = lowering.in_memory(lowering.view(node.inputs[0])), lowering.destination(node.output)
    origin = node.origins[0] if node.origins else Origin(node.name, op.name)
    check = Lookup(strings, 0, NO_CATEGORY, origin) if op.must_exist else None
    lowering.add_kernel(
        op.name, 0, [target, strings], _emit, strings, View.of_array(table), target, check, count
    )


def _emit(
    k: KernelBuilder, strings: View, table: View, target: View, check: Lookup | None, absent: int
) -> Dim:
    handles, indices, result = (Tensor(k, view) for view in (strings, table, target))
    with k.loops([*map(k.size, target.shape)]) as place:
        handle = handles.at(*place).load(target.dtype, 1)
        index = indices.load([smaller(handle.lane(0), k.size(table.shape[0]) - 1)], 1)
        if check:
            k.refuse_index(index.binary("eq", absent), handle, check)
        result.store(place, index)
    return 1
