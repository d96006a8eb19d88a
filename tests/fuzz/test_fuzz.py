from collections import Counter

import pytest

from tests.fuzz import data_dependent
from tests.fuzz.campaign import campaign
from tests.fuzz.mutations import mutant
from tests.fuzz.originals import originals
from tests.onnx_writer import assert_like_peer

TRIALS = range(250)


@pytest.mark.slow
def test_a_mutant_is_refused_or_runs_safely():
    models = originals(with_onnx_suite=False)
    results = list(campaign(models, TRIALS))
    assert [result for result in results if result.is_fault] == []
    outcomes = Counter(result.outcome for result in results)
    assert min(outcomes["ran"], outcomes["refused"]) > len(TRIALS) / 10, (
        "the mutations are too mild or too harsh"
    )
    assert {mutant(models, number).format for number in TRIALS} == set(models)


@pytest.mark.parametrize("original", [*data_dependent.models()], ids=lambda original: original[0])
def test_the_data_dependent_originals_are_sound(original):
    _, model, (x, k) = original
    feeds = [{"x": rows, "k": k} for rows in (x, x[:5] - 9, x[:20] + 1)]
    assert_like_peer(model, *feeds, compiles_once=True)
