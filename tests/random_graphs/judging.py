"""Running a case with nnjit, and telling a fault from a difference in rounding."""

import contextlib
import math
import os
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np

import nnjit
from tests.random_graphs.graph import Graph

_TOLERANCE = 1e-4
"""For floats and complex numbers, as a share of the tensor's largest item. Other types must be exact."""
_MARGIN = 3
"""How much further than a rough run of the peer nnjit may stray."""
_ROUGH_RUNS = 8


class Fault(NamedTuple):
    kind: str
    """What a smaller case must share with this one to count as the same fault."""
    detail: str


def find_fault(case, backends=None):
    """Return what nnjit does wrong in this case, or `None`."""
    try:
        results = list(_run_with_nnjit(case, backends))
    except Exception as error:
        return _fault_from(error) if _peer_accepts(case) else None
    return next(filter(None, (compare(case, run, outputs) for run, outputs in results)), None)


def compare(case, run, outputs):
    """Return the fault in the outputs of one run, or `None`."""
    for index, (y, actual) in enumerate(zip(case.graph.outputs, outputs, strict=True)):
        expected = y.arrays[run]
        if not _agrees(actual, expected) and not _is_excused(case, run, index, actual):
            found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
            if found != wanted:
                return Fault("wrong type", f"{y.name} in run {run} is {found}, not {wanted}")
            return Fault("wrong answer", f"{y.name} in run {run} is off by {_distance(actual, expected):.3g}")
    return None


def _run_with_nnjit(case, backends):
    """Yield each run and its outputs, from a fresh load and then from one that finds the cache filled."""
    model = case.format.serialize(case.graph)
    caches = mock.patch("nnjit.compiler.cpu.compiler.host_caches", return_value=case.caches)
    with mock.patch.dict(os.environ, NNJIT_TARGET=case.target), caches, warnings.catch_warnings():
        warnings.simplefilter("ignore", nnjit.Warning)  # Some nodes are known to run slowly.
        for runs in ((*case.runs, case.runs[0]), case.runs[-1:]):
            with nnjit.Runtime() as runtime:
                net = runtime.load(model, backends, threads=case.threads)
                for run in runs:
                    yield run, list(net.run(case.graph.feeds(run)).values())


def _fault_from(error):
    """Return a fault whose kind is the function in which the first exception arose."""
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    frames = [f for f in traceback.extract_tb(cause.__traceback__) if f.name not in ("require", "expect")]
    return Fault(f"{type(cause).__name__} in {frames[-1].name}", f"{type(error).__name__}: {error}")


def _peer_accepts(case):
    try:
        peer = case.format.peer(case.graph)
        for run in case.runs:
            peer(case.graph.feeds(run))
    except Exception:
        return False
    return True


def _agrees(actual, expected):
    return _distance(actual, expected) <= (_TOLERANCE if expected.dtype.kind in "fc" else 0)


def _distance(actual, expected):
    """Return the largest difference as a share of the largest item. Masks and infinities must match."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return math.inf
    wide = np.promote_types(expected.dtype, np.float64)
    actual, expected = actual.astype(wide), expected.astype(wide)
    is_ordinary = np.abs(expected) < 1e20
    if not np.allclose(actual[~is_ordinary], expected[~is_ordinary], _TOLERANCE) or np.isnan(actual).any():
        return math.inf
    gaps = np.abs(actual[is_ordinary] - expected[is_ordinary])
    return gaps.max(initial=0) / np.abs(expected[is_ordinary]).max(initial=0.1)


def _is_excused(case, run, index, actual):
    """Return whether rounding moves the peer's own result as far, or another peer sides with nnjit."""
    y = case.graph.outputs[index]
    graph, expected = Graph(case.graph.nodes, (y,)).pruned(), y.arrays[run]
    gap = _distance(actual, expected)
    for attempt in range(_ROUGH_RUNS):
        with contextlib.suppress(Exception):  # A rough run may get sizes that no longer fit.
            rough = _run_roughly(case.format, graph, run, attempt)
            is_resized = rough.shape != expected.shape
            if gap <= _MARGIN * _distance(rough, expected) and (gap < math.inf or is_resized):
                return True
    with contextlib.suppress(Exception):
        for peer in case.format.other_peers(graph):
            if _agrees(actual, np.asarray(peer(graph.feeds(run))[0])):
                return True
    return False


def _run_roughly(format, graph, run, attempt):
    """Return the graph's output, with errors added after each node.

    Attempts come in pairs with opposite errors, so that one of the two tips each near tie.
    """
    rng, sign = np.random.default_rng(attempt // 2), (-1) ** attempt
    arrays = dict(zip(graph.inputs, graph.feeds(run), strict=True))
    for node in graph.nodes:
        feeds = [arrays[x] for x in Graph.of(node).inputs]
        results = format.run_roughly(node, feeds, lambda shape: sign * rng.uniform(-1, 1, shape))
        arrays.update(zip(node.outputs, results, strict=True))
    return arrays[graph.outputs[0]]
