"""Times are made up here, so that the winners are known."""

import numpy as np
import pytest

import nnjit
from nnjit.measure import tuning
from nnjit.runtime.trials import StepTime, Trial
from tests.sample_models import save_onnx

pytestmark = pytest.mark.usefixtures("cache_dir")

GRAPH = """g (float[1, 16, 24, 24] x) => (float[1, 16, 24, 24] y) {
    [first] a = Conv<pads = [1, 1, 1, 1]>(x, v)
    [second] y = Conv<pads = [1, 1, 1, 1], group = 16>(a, w)
}"""


@pytest.fixture
def model(rng):
    return lambda name: save_onnx(
        name, GRAPH, v=rng.standard_normal((16, 16, 3, 3), "f"), w=rng.standard_normal((16, 1, 3, 3), "f")
    )


def labels(path, x):
    with nnjit.Runtime() as runtime:
        network, reference = runtime.load(path), runtime.load(path, ["reference"])
        with network.profiler as profiler:
            np.testing.assert_allclose(network.run(x)["y"], reference.run(x)["y"], atol=2e-3)
        return " ".join(event.label for event in profiler.events)


@pytest.fixture
def slow_winograd(monkeypatch):
    def profile(trial):
        steps = []
        (control := nnjit.runtime.steps.Control()).on_step = lambda step, *_: steps.append(step)
        trial._runner.run(trial.feed, None, control)
        return [
            StepTime([name for name, _ in x["nodes"]], 9e6 * ("Winograd" in x["label"]) + 1) for x in steps
        ]

    monkeypatch.setattr(Trial, "profile", profile)
    monkeypatch.setattr(Trial, "sample", lambda trial: sum(step.ns for step in profile(trial)))
    monkeypatch.setattr(tuning, "_SECONDS", 0)


@pytest.mark.usefixtures("slow_winograd")
def test_winners_serve_this_model_and_others_with_its_layers(cli, model, rng, monkeypatch):
    monkeypatch.setattr(tuning, "_CHANGES", [{"algorithm": 99}])
    monkeypatch.setattr("nnjit.compiler.cpu.winograd_scheme.ranked", lambda *given: [*given[-1][:1], None])
    x, tuned = rng.standard_normal((1, 16, 24, 24), "f"), model("tuned.onnx")
    assert "Winograd" in labels(tuned, x)
    result = cli("compile", tuned, "--tune", "--json").json["tuning"]
    assert result["layers"] == 2 and result["changed"] and result["tuned_ms"] < result["untuned_ms"]
    assert nnjit.load(tuned).cached
    assert "Winograd" not in labels(tuned, x) + labels(model("other.onnx"), x)


@pytest.mark.slow
def test_every_change_gives_the_same_answer(cli, model, monkeypatch):
    answers, start = [], Trial.__init__

    def record(trial, runner, inputs, patience):
        start(trial, runner, inputs, patience)
        answers.append(runner.run(trial.feed)[0]["y"])

    monkeypatch.setattr(Trial, "__init__", record)
    monkeypatch.setattr(tuning, "_SECONDS", 0)
    assert "of 2 kinds of layers" in cli("compile", model("m.onnx"), "--tune", "-o", "m.nnjit").out
    assert len(answers) > len(tuning._CHANGES)
    np.testing.assert_allclose(answers, [answers[0]] * len(answers), atol=2e-3)


def test_what_cannot_be_tuned(cli, model, monkeypatch):
    path = model("m.onnx")
    assert "no --target" in cli("compile", path, "--tune", "--target=neon").error
    assert "'cpu'" in cli("compile", path, "--tune", "--backends=reference").error
    monkeypatch.setenv("NNJIT_CACHE_MB", "0")
    assert "turned off" in cli("compile", path, "--tune").error
