"""Operators and types that no code generator has a kernel for, written with those that each has."""

from __future__ import annotations

import numpy as np

from nnjit.compiler.graph import Graph, Node, Op, is_float
from nnjit.compiler.ops.caches import UpdateSlice, WriteCache
from nnjit.compiler.ops.elementwise import cast
from nnjit.compiler.ops.fourier import Fourier
from nnjit.compiler.ops.matmuls import Attention, GatherMatMul, MatMul
from nnjit.compiler.ops.random import Random
from nnjit.compiler.ops.regions import RoiAlign
from nnjit.compiler.ops.windows import Conv, Pool
from nnjit.compiler.optimize.driver import Outcome, rule


@rule(Fourier, Random, UpdateSlice, WriteCache)
def spell_out(graph: Graph, node: Node, op: Op) -> Outcome:
    return op.decompose(*node.inputs)


@rule(Conv, GatherMatMul, MatMul, Pool, Attention, RoiAlign)
def compute_in_float32(graph: Graph, node: Node, op: Op) -> Outcome:
    dtype = node.output.dtype
    if not is_float(dtype) or dtype.itemsize >= 4:
        return None
    return cast(op.apply(*(cast(x, np.float32) if x.dtype == dtype else x for x in node.inputs))[0], dtype)
