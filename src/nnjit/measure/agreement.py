"""How far two answers lie apart."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnjit import Network

FLOAT_TOLERANCE = 1e-4
NARROW_TOLERANCE = 3e-2
"""For a load that allows a 16-bit float type inside."""


def relative_error(found: Any, expected: Any) -> float:
    """The L2 norm of the difference over that of `expected`; infinite if they differ in kind.

    8-bit results may be one step off, since no two engines round alike.
    """
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return max(map(relative_error, found, expected), default=0.0)
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        found, expected = (np.array([entries[key] for key in expected]) for entries in (found, expected))
    if not isinstance(found, np.ndarray) or not isinstance(expected, np.ndarray):
        return 0.0 if found is None and expected is None else math.inf
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "OSU":
        return 0.0 if np.array_equal(found, expected) else math.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    a, b = found.astype(wide).ravel(), expected.astype(wide).ravel()
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(a[finite] - b[finite])
    if expected.dtype in (np.int8, np.uint8):
        difference[difference == 1] = 0
    if not difference.any():
        return 0.0
    scale = float(np.linalg.norm(b[finite]))
    return float(np.linalg.norm(difference)) / scale if scale else math.inf


def largest_error(found: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    """Over all outputs, matched by name, or by position where two engines name them differently."""
    if found.keys() <= expected.keys():
        return max((relative_error(found[name], expected[name]) for name in found), default=0.0)
    return relative_error(list(found.values()), list(expected.values()))


def is_quantized(network: Network) -> bool:
    """Whether the model rounds its activations, as far as its inputs, outputs and operators show."""
    if any(info.quantization for info in (*network.inputs, *network.outputs)):
        return True
    words = "quantize", "qlinear", "integer", "qgemm", "nbits"
    return any(word in node.op.lower() for node in network.graph.nodes for word in words)
