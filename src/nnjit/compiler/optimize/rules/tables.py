"""A costly function from 8 bits to 8 bits becomes a look-up."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.graph import Graph, Node, Value, constant
from nnjit.compiler.graph.values import dependency_order
from nnjit.compiler.ops.elementwise import Map
from nnjit.compiler.ops.indexing import Gather
from nnjit.compiler.ops.movement import reshape
from nnjit.compiler.ops.quantization import Quantize
from nnjit.compiler.optimize.driver import Declined, Outcome, rule
from nnjit.compiler.optimize.matching import is_8_bit, is_cheap, is_elementwise, is_literal

_ENTRIES = 256
_LONGEST_CHAIN = 32


def _is_lookup(node: Node) -> bool:
    if not isinstance(node.op, Gather):
        return False
    table, indices = node.inputs
    return table.is_constant and table.shape == (_ENTRIES,) and is_8_bit(indices)


def _is_costly(node: Node) -> bool:
    return _is_lookup(node) or (isinstance(node.op, Map) and not is_cheap(node.op.term))


@rule(Quantize)
def look_up_in_table(graph: Graph, node: Node, op: Quantize) -> Outcome:
    if not is_8_bit(node.output):
        return None
    chain, sources = [node], set[Value]()
    for member in chain:
        for x in member.inputs[_is_lookup(member) :]:
            if is_literal(x) or x.producer in chain:
                continue
            if x.is_constant or len(chain) > _LONGEST_CHAIN:
                return None
            if x.producer and (_is_lookup(x.producer) or (is_elementwise(x.producer) and not is_8_bit(x))):
                chain.append(x.producer)
            elif is_8_bit(x):
                sources.add(x)
            else:
                return None
    if not any(map(_is_costly, chain)):
        return None
    if len(sources) != 1:
        return Declined("it is a function of several tensors")
    (source,) = sources
    # Negative indices count from the end, which is just where the bytes of a negative int8 point.
    results = {source: constant(np.arange(_ENTRIES, dtype=np.uint8).view(source.dtype))}
    for member in dependency_order([node], lambda x: x.producer not in chain):
        inputs = [reshape(x, ()) if is_literal(x) else results.get(x, x) for x in member.inputs]
        (results[member.output],) = member.op.apply(*inputs)
    return Gather.of(results[node.output], source, axis=0)
