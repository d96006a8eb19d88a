"""Optimised results against the unoptimised reference. NNJIT_SLOW=1 tries many more seeds."""

import numpy as np
import pytest

import nnjit
from nnjit.compiler.formats.detect import open_model
from nnjit.compiler.formats.tracing import Example, trace
from nnjit.compiler.optimize import fuse, optimize
from nnjit.compiler.optimize.driver import UNSETTLED
from tests.compiler.optimize.random_models import RandomModel
from tests.compiler.optimize.support import assert_close

kinds = pytest.mark.parametrize(
    ("is_open", "is_quantized"),
    [(False, False), (True, False), (False, True), (True, True)],
    ids=["static", "open", "static quantised", "open quantised"],
)


def seeds(usual, slow):
    many = pytest.param(range(usual, slow), marks=pytest.mark.slow, id="many")
    return pytest.mark.parametrize("seeds", [pytest.param(range(usual), id="some"), many])


def imported(model, x):
    parsed = open_model(model.serialize())
    open_axes = frozenset(axis for axis, size in enumerate(model.input.shape) if isinstance(size, str))
    return trace(parsed.emit, {"x": Example(x.dtype, x.shape, open_axes)}, [y.name for y in model.outputs])


def assert_same(model, results, expected):
    for result, wanted in zip(results, expected, strict=True):
        if model.is_quantized:
            assert_close(result, wanted, 0)
        else:
            np.testing.assert_allclose(result, wanted, atol=1e-4 * np.abs(wanted).max(initial=1), strict=True)


@kinds
@seeds(60, 1000)
def test_rewrites_keep_the_results(seeds, is_open, is_quantized):
    for seed in seeds:
        model = RandomModel(seed, is_open=is_open, is_quantized=is_quantized)
        x = next(model.feeds())
        traced = imported(model, x)
        graph, sizes = traced.graph, traced.assumptions.examples
        expected = graph.evaluate([x], sizes)
        for step in (optimize, fuse):
            try:
                with traced.assumptions.active():
                    assert UNSETTLED not in [refusal.reason for refusal in step(graph)]
                graph.verify()
                assert_same(model, graph.evaluate([x], sizes), expected)
            except Exception as error:
                error.add_note(f"seed {seed}, in {step.__name__}")
                raise


@kinds
@seeds(12, 200)
def test_generated_code_gives_the_reference_results(seeds, is_open, is_quantized):
    for seed in seeds:
        model = RandomModel(seed, is_open=is_open, is_quantized=is_quantized)
        with nnjit.load(model.serialize(), backends=["cpu"]) as net:
            for x in model.feeds():
                traced = imported(model, x)
                expected = traced.graph.evaluate([x], traced.assumptions.examples)
                try:
                    assert_same(model, net.run(x).values(), expected)
                except Exception as error:
                    error.add_note(f"seed {seed}")
                    raise
