"""`load`'s options, checked and copied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from nnjit.compiler.formats.model import CustomOp, Quantization
from nnjit.errors import expect
from nnjit.plan.compiler import Precision
from nnjit.runtime.boundary.feeding import checked_shape


class LoadOptions(NamedTuple):
    backends: tuple[str, ...] | None = None
    threads: int | None = None
    precision: Precision | None = None
    hints: Mapping[str, str] = {}
    custom_ops: Mapping[str, CustomOp] = {}
    signature: str | None = None
    shapes: Mapping[str, tuple[int, ...]] = {}
    quantizations: Mapping[str, Quantization] = {}
    """Of the inputs of an `nnjit.Graph`, which its ONNX form cannot hold."""

    @staticmethod
    def of(
        backends: Any = None,
        threads: Any = None,
        precision: Any = None,
        hints: Any = None,
        custom_ops: Any = None,
        signature: Any = None,
        shapes: Any = None,
    ) -> LoadOptions:
        """Check and copy what a caller gave."""
        if backends is not None:
            backends = (backends,) if isinstance(backends, str) else backends
            is_list = isinstance(backends, Sequence) and all(isinstance(name, str) for name in backends)
            expect(is_list and backends, "backends", "a list of at least one name", backends)
        expect(threads is None or is_count(threads), "threads", "at least 1, or None", threads)
        precisions = get_args(Precision)
        expect(precision in (None, *precisions), "precision", f"one of {precisions}", precision)
        expect(signature is None or isinstance(signature, str), "signature", "a name", signature)
        for name, given in [("hints", hints), ("custom_ops", custom_ops), ("shapes", shapes)]:
            is_named = isinstance(given, Mapping) and all(isinstance(key, str) for key in given)
            expect(given is None or is_named, name, "a mapping by name", given)
        hints, custom_ops = dict(hints or {}), dict(custom_ops or {})
        expect(all(isinstance(name, str) for name in hints.values()), "hints", "names of backends", hints)
        expect(all(map(callable, custom_ops.values())), "custom_ops", "functions", custom_ops)
        shapes = {name: checked_shape(shape, name) for name, shape in (shapes or {}).items()}
        backends, threads = backends and tuple(backends), threads and int(threads)
        return LoadOptions(backends, threads, precision, hints, custom_ops, signature, shapes)


def is_count(number: object) -> bool:
    return isinstance(number, int | np.integer) and not isinstance(number, bool) and bool(number >= 1)
