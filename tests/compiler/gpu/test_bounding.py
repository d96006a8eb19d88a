"""Results whose number a GPU finds last take one launch, if their rows are computed apart."""

import numpy as np
import pytest

import nnjit
from nnjit.compiler.planner import Planner
from tests.compilers import GPU_BACKENDS, gpu_compiler
from tests.runtime.support import model

CONSTANTS = {
    **{name: np.int64([n]) for n, name in enumerate(["zero", "one", "two", "three", "four"])},
    "most": np.int64([6]),
    "limit": np.float32([0.4]),
    "least": np.float32([0.5]),
    "column": np.int64(2),
    "pair": np.int64([0, 2]),
    "flat": np.int64([1, -1, 2]),
    "far": np.int64(1000),
}
APART = {
    "the list": "y = Identity(kept)",
    "boxes and scores": """
        at = Gather <axis = 1> (kept, pair)
        box = GatherND(boxes, at)
        score = GatherND(scores, kept)
        tall = Unsqueeze(score, one)
        numbers = Cast <to = 1> (kept)
        y = Concat <axis = 1> (box, tall, numbers)""",
    "the first four": """
        at = Gather <axis = 1> (kept, column)
        first = Slice(at, zero, four)
        image = Squeeze(boxes, zero)
        box = Gather(image, first)
        y = Softmax(box)""",
    "after a leading axis": "some = Slice(kept, one, three, one) y = Reshape(some, flat)",
    "their number": "n = Shape <end = 1> (kept) y = Add(kept, n)",
}
TOGETHER = {
    "a sum": "y = ReduceSum(kept, zero)",
    "a softmax": "x = Cast <to = 1> (kept) y = Softmax <axis = 0> (x)",
    "a later start": "y = Slice(kept, one, four)",
    "a transpose": "y = Transpose(kept)",
    "twice the rows": "y = Concat <axis = 0> (kept, kept)",
    "a reversal": "back = Neg(one) never = Mul(back, far) y = Slice(kept, back, never, zero, back)",
}


def detector(tail):
    text = f"""g (float[1, 40, 4] boxes, float[1, 3, 40] scores) => (y, other) {{
        kept = NonMaxSuppression(boxes, scores, most, limit, least)
        {tail}
        other = Neg(scores)
    }}"""
    return model(text, **CONSTANTS)


@pytest.fixture(params=GPU_BACKENDS)
def backend(request):
    gpu_compiler(request.param)
    return request.param


@pytest.fixture
def launches(monkeypatch):
    """The number of launches in each program that is compiled."""
    counts, lower = [], Planner.lower_model

    def note(planner, *arguments):
        lower(planner, *arguments)
        actions = (getattr(x, "action", None) or {} for x in planner.program.instructions)
        counts.append(sum(action.get("kind") == "launch" for action in actions))

    monkeypatch.setenv("NNJIT_CACHE_MB", "0")
    monkeypatch.setattr(Planner, "lower_model", note)
    return counts


@pytest.mark.parametrize(
    ("name", "fallback"),
    [
        pytest.param(name, fallback, marks=[pytest.mark.slow] * (name != "boxes and scores"))
        for name in APART | TOGETHER
        for fallback in ([], ["cpu"])
    ],
)
def test_a_detector_gives_as_many_rows_as_it_finds(backend, launches, rng, name, fallback):
    source = detector((APART | TOGETHER)[name])
    with nnjit.Runtime() as runtime:
        net = runtime.load(source, backends=[backend, *fallback])
        assert (launches == [1]) == (name in APART)
        reference = runtime.load(source, backends=["reference"])
        for highest in (1, 0.52, 0.1, 0.7):
            inputs = [rng.random((1, 40, 4), "f"), rng.random((1, 3, 40), "f") * highest]
            for key, wanted in reference.run(inputs).items():
                np.testing.assert_allclose(net.run(inputs)[key], wanted, rtol=1e-5, strict=True)


def test_only_a_row_that_exists_can_have_a_bad_index(backend, launches, rng):
    tail = (
        "at = Gather <axis = 1> (kept, column) off = Add(at, far) [pick] y = Gather <axis = 1> (boxes, off)"
    )
    boxes = rng.random((1, 40, 4), "f")
    with nnjit.Runtime() as runtime:
        net = runtime.load(detector(tail), backends=[backend])
        assert net.run([boxes, np.zeros((1, 3, 40), "f")])["y"].shape == (1, 0, 4)
        with pytest.raises(nnjit.InputError, match="pick"):
            net.run([boxes, np.ones((1, 3, 40), "f")])
    assert launches[0] == 1
