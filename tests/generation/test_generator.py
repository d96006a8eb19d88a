import collections
import io
import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnjit
from nnjit.cli.app import execute
from nnjit.generation import Generator
from nnjit.generation.sampling import Sampler
from nnjit.runtime.context import Context
from tests.generation.decoders import WORDS, greedy, logits_after, numbers, write_folder


@pytest.fixture(scope="module", params=["genai", "optimum"])
def folder(request, tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def generator(folder):
    with Generator(folder, threads=2) as generator:
        yield generator


@pytest.fixture
def own_folder(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def assert_logits(found, tokens, tolerance=1e-4):
    assert found.dtype == np.float32
    assert_allclose(found, logits_after(tokens), rtol=0, atol=tolerance)


def test_one_program_serves_prompts_and_tokens(generator, rng):
    tokens = []
    for count in (5, 1, 1, 300, 1, 2):
        tokens += (new := rng.integers(0, len(WORDS), count)).tolist()
        assert_logits(generator.step(new), tokens)
    assert generator.tokens == tuple(tokens)
    assert len(generator._network.variants) == 1
    assert all(plan["is_shared"] for plan in generator._network._runner.variants.linked[0].carried)


def test_a_float16_cache_stays_in_place_too(folder):
    with Generator(folder, cache_dtype="float16") as generator:
        for tokens in ([4, 5, 6], [7], [8] * 70, [9]):
            assert_logits(generator.step(tokens), list(generator.tokens), tolerance=5e-3)
        assert generator._decoder._carried.by_output["present.0.key"].content.dtype == np.float16
        (variant,) = generator._network._runner.variants.linked
    assert all(plan["is_shared"] for plan in variant.carried)


def test_rewind_and_reset(generator):
    generator.step([4, 5, 6, 7, 8])
    generator.rewind(2)
    assert_logits(generator.step([9]), [4, 5, 9])
    generator.reset()
    assert_logits(generator.step([7]), [7])
    with pytest.raises(nnjit.InputError, match="from 0 to 1"):
        generator.rewind(2)


def test_text_is_greedy_and_stops(generator):
    expected = greedy(numbers("a b é"), 12)
    pieces = list(generator.generate("a b é", max_new_tokens=12))
    assert pieces == [f" {WORDS[token]}" for token in expected]
    assert (generator.statistics.new_tokens, generator.statistics.ending) == (12, "max_new_tokens")
    stop = next(token for token in expected if token != expected[0])
    for given in (stop, WORDS[stop]):
        assert (
            numbers("".join(generator.generate("a b é", stop_tokens=[given])))
            == expected[: expected.index(stop)]
        )
        assert generator.statistics.ending == "stop token"


def test_a_chat_reuses_its_past_turns(generator):
    messages = [{"role": "user", "content": "c d"}]
    answer = "".join(generator.generate(messages, max_new_tokens=4))
    assert numbers(answer) == greedy(numbers("<user> c d <bot>"), 4)
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "e"}]
    second = "".join(generator.generate(messages, max_new_tokens=3))
    assert numbers(second) == greedy(numbers(f"<user> c d <bot> {answer} <user> e <bot>"), 3)
    assert (generator.statistics.reused_tokens, generator.statistics.prompt_tokens) == (8, 11)


def test_a_seed_repeats_a_sample(generator):
    texts = ["".join(generator.generate("a", max_new_tokens=20, temperature=0.9, seed=n)) for n in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((1, None, 1), [0.1, 0.5, 0.15, 0.25]),
        ((1, 2, 1), [0, 2 / 3, 0, 1 / 3]),
        ((0.5, None, 0.8), [0, 0.8, 0, 0.2]),
    ],
)
def test_samples_follow_the_distribution(options, shares):
    sampler, logits = Sampler(*options, seed=0), np.log(np.float32([0.1, 0.5, 0.15, 0.25]))
    counts = collections.Counter(sampler.pick(logits) for _ in range(4000))
    assert_allclose([counts[token] / 4000 for token in range(4)], shares, atol=0.03)


def test_bad_input_leaves_it_usable(folder):
    with Generator(folder, max_length=6) as generator:
        generator.step([4, 5])
        for tokens, words in [
            ([24], "outside the vocabulary"),
            ([-1], "outside"),
            ([], "one or more"),
            ([1.5], "float"),
        ]:
            with pytest.raises(nnjit.InputError, match=words):
                generator.step(tokens)
        with pytest.raises(nnjit.InputError, match="7 tokens, and max_length is 6"):
            generator.generate("a b c d e f g")
        for wrong in [
            {"temperature": -1},
            {"top_p": 0},
            {"top_k": 0},
            {"stop_tokens": ["a b"]},
            {"seed": -1},
        ]:
            with pytest.raises(nnjit.InputError):
                generator.generate("a", **wrong)
        assert_logits(generator.step([6]), [4, 5, 6])
        assert len(list(generator.generate("a b"))) == 4 and generator.statistics.ending == "max_length"
    with pytest.raises(nnjit.InputError, match="at most the model's 400"):
        Generator(folder, max_length=401)


def test_ctrl_c_inside_a_step_keeps_none_of_its_tokens(generator, monkeypatch):
    generator.step([4, 5])
    run = Context.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Context, "run", interrupted)
        generator.step([6, 7, 8])
    assert_logits(generator.step([9]), [4, 5, 9])


def test_an_overtaken_text_does_not_go_on(generator):
    pieces = generator.generate("a b")
    next(pieces)
    generator.reset()
    with pytest.raises(nnjit.StateError, match="used for something else"):
        next(pieces)


def test_tokens_need_no_tokenizer(own_folder):
    (own_folder / "tokenizer.json").unlink()
    with Generator(own_folder) as generator:
        with pytest.raises(nnjit.ModelError, match=r"no tokenizer\.json"):
            generator.generate("a")
        assert_logits(generator.step([4]), [4])


def test_a_template_runs_in_a_sandbox(own_folder):
    (own_folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with Generator(own_folder) as generator, pytest.raises(nnjit.InputError, match="unsafe"):
        generator.generate([{"role": "user", "content": "a"}])


def test_an_unknown_layout_is_named(onnx_classifier, tmp_path):
    with pytest.raises(FileNotFoundError):
        Generator(tmp_path / "absent")
    with pytest.raises(nnjit.UnsupportedError, match=r"none of .*model\.onnx"):
        Generator(tmp_path)
    shutil.copy(onnx_classifier, tmp_path / "model.onnx")
    with pytest.raises(nnjit.UnsupportedError, match="one input must be the tokens"):
        Generator(tmp_path)
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": "../m.onnx"}}}))
    with pytest.raises(nnjit.ModelError, match="outside itself"):
        Generator(tmp_path)


def test_the_command_answers_and_chats(folder, capsys, monkeypatch):
    assert execute(["generate", str(folder), "c d", "-n", "4"]) == 0
    out, err = capsys.readouterr()
    assert numbers(out) == greedy(numbers("<user> c d <bot>"), 4)
    assert "4 new tokens at" in err
    monkeypatch.setattr("sys.stdin", io.StringIO(f"c d\n\n{'a ' * 500}\ne\n"))
    assert execute(["generate", str(folder), "-n", "4"]) == 0
    lines, err = capsys.readouterr()
    first, second = lines.splitlines()
    assert first == out.rstrip() and "max_length" in err
    assert numbers(second) == greedy(numbers(f"<user> c d <bot> {first} <user> e <bot>"), 4)
