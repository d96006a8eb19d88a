from collections import Counter

from tests.fuzz.campaign import campaign
from tests.fuzz.mutations import mutant
from tests.fuzz.originals import originals

TRIALS = range(250)


def test_a_mutant_is_refused_or_runs_safely():
    models = originals(with_onnx_suite=False)
    results = list(campaign(models, TRIALS))
    assert [result for result in results if result.is_fault] == []
    outcomes = Counter(result.outcome for result in results)
    assert min(outcomes["ran"], outcomes["refused"]) > len(TRIALS) / 10, (
        "the mutations are too mild or too harsh"
    )
    assert {mutant(models, number).format for number in TRIALS} == set(models)
