"""The tree kernel against the reference, on every target."""

import pytest

from nnjit.compiler.cpu import trees
from nnjit.compiler.formats.onnx.operators.ml.trees import classifier_or_regressor
from nnjit.compiler.ops.movement import transpose
from tests.compilers import CPU_TARGETS
from tests.guarded import Guarded
from tests.ml_writer import COMPARISONS, SPECIAL, random_trees

ORDERED = COMPARISONS[:4]
THRESHOLDS = [*SPECIAL, -33, 1e-35, 3e38, 2.0**24]
VALUES = [*THRESHOLDS, 1.5, 31.5, -32, 64, 1e-30]


def ensemble(rng, count, depth, targets=1, width=1, function="SUM", modes=COMPARISONS):
    def leaf(tree):
        first = tree % (targets - width + 1)
        return dict(enumerate(rng.normal(size=width), first))

    attributes = random_trees(rng, count, depth, leaf, modes=modes, thresholds=THRESHOLDS)
    return lambda x: classifier_or_regressor(x, **attributes, n_targets=targets, aggregate_function=function)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        pytest.param("f4", (23, 3, 1, 1, "SUM", ORDERED), id="small", marks=pytest.mark.slow),
        pytest.param("f4", (11, 2, 3, 1, "MAX", ["BRANCH_EQ", "BRANCH_NEQ", "BRANCH_LT"]), id="sets"),
        pytest.param("f4", (3, 10, 11, 11, "SUM", ORDERED), id="deep"),
        pytest.param("f8", (4, 2, 5, 2, "MIN"), id="double", marks=pytest.mark.slow),
    ],
)
def test_any_number_of_rows(compiler, rng, dtype, settings):
    x = rng.choice(VALUES, (215, 4)).astype(dtype)
    guarded = Guarded(compiler, ensemble(rng, *settings), x, dynamic_axes=(0,))
    for rows in (215, 1, 16, 7):
        guarded.check(x[:rows], tolerance=1e-7)


@pytest.mark.parametrize("compiler", CPU_TARGETS[:1], indirect=True)
def test_fixed_shapes_views_and_bare_leaves(compiler, rng):
    small, bare = ensemble(rng, 2, 2), ensemble(rng, 3, 0)
    x = rng.choice(VALUES, (4, 35))
    Guarded(compiler, lambda x: [f(transpose(x, (1, 0))) for f in (small, bare)], x).check(x, tolerance=1e-7)


@pytest.mark.parametrize("compiler", CPU_TARGETS[:1], indirect=True)
def test_threads_share_rows_and_trees_and_change_no_bit(compiler, rng, monkeypatch):
    monkeypatch.setattr(trees, "_STEPS_PER_TASK", 30)
    monkeypatch.setattr(trees, "_MOST_PARTIAL_TOTALS", 700)
    function, x = ensemble(rng, 45, 3, 2, modes=ORDERED), rng.choice(VALUES, (400, 4)).astype("f4")
    alone, together = (Guarded(compiler, function, x, dynamic_axes=(0,), threads=n) for n in (1, 3))
    assert [step.label for step in together.program.steps][-2:] == ["TreeEnsemble", "sum+cast"]
    for rows in (1, 150, 400):
        assert alone.run(x[:rows])[0].tobytes() == together.check(x[:rows], tolerance=1e-7)[0].tobytes()
