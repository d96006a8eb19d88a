"""Whole models from Hugging Face and from PyTorch's two exporters, against their sources.

Exports are kept in `NNJIT_MODELS`, and `NNJIT_EXPORT_PYTHON` picks the Python that has PyTorch.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import platformdirs
import pytest

import nnjit
from tests.corpus.test_onnx import speech
from tests.onnx_writer import distance, peer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::nnjit.Warning")]

SCRIPT = """convnext deberta detr distilgpt2 mask_rcnn mobilevit raft recurrent roberta segmenter swin t5 vit
wav2vec2"""
DYNAMO = "detr distilgpt2 llama segmenter vit"
EXPORTS = [*((name, "script") for name in SCRIPT.split()), *((name, "dynamo") for name in DYNAMO.split())]


def exported(name, exporter):
    folder = Path(os.environ.get("NNJIT_MODELS") or platformdirs.user_cache_dir("nnjit-benchmarks"))
    path = folder / f"{name}_{exporter}.onnx"
    if not path.with_suffix(".npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        python, script = (
            os.environ.get("NNJIT_EXPORT_PYTHON", sys.executable),
            Path(__file__).with_name("export_torch.py"),
        )
        subprocess.run([python, "-P", script, name, exporter, path], check=True)
    return path


def download(repository, file):
    return Path(pytest.importorskip("huggingface_hub").hf_hub_download(repository, file))


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_an_export_agrees_with_pytorch(name, exporter):
    path = exported(name, exporter)
    arrays = np.load(path.with_suffix(".npz"))
    with nnjit.load(path) as net:
        for run in sorted({key.partition(":")[0] for key in arrays}):
            outputs = net.run([arrays[f"{run}:in:{i}"] for i in range(len(net.inputs))])
            for index, actual in enumerate(outputs.values()):
                assert distance(actual, arrays[f"{run}:out:{index}"]) <= 1e-4


def test_whisper_transcribes_a_speech(corpus):
    """The decoder is one file for the first step and for those with a cache, and an `If` picks."""
    transformers, repository = pytest.importorskip("transformers"), "Xenova/whisper-tiny"
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(
        str(download(repository, "tokenizer.json"))
    )
    features = transformers.WhisperFeatureExtractor()(
        speech(corpus / "inputs"), sampling_rate=16000, return_tensors="np"
    )
    paths = [download(repository, f"onnx/{name}.onnx") for name in ("encoder_model", "decoder_model_merged")]
    with nnjit.load(paths[0]) as encoder:
        audio = encoder.run(dict(features))["last_hidden_state"]
    assert distance(audio, peer(paths[0]).run(["last_hidden_state"], dict(features))[0]) <= 1e-4

    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    tokens, judge = [*map(tokenizer.token_to_id, prompt)], peer(paths[1])
    with nnjit.load(paths[1]) as decoder:
        feed = {info.name: np.zeros((1, 6, 0, 64), np.float32) for info in decoder.inputs}
        feed |= {
            "input_ids": np.array([tokens]),
            "encoder_hidden_states": audio,
            "use_cache_branch": np.array([False]),
        }
        while tokens[-1] != tokenizer.token_to_id("<|endoftext|>") and len(tokens) < 60:
            outputs = decoder.run(feed)
            assert distance(outputs["logits"], judge.run(["logits"], feed)[0]) <= 1e-4
            tokens.append(int(outputs.pop("logits")[0, -1].argmax()))
            cache = {name.replace("present", "past_key_values"): y for name, y in outputs.items()}
            feed |= {name: y for name, y in cache.items() if name in feed and y.size}
            feed |= {"input_ids": np.array([tokens[-1:]]), "use_cache_branch": np.array([True])}
    words = tokenizer.decode(tokens).lower().replace(",", "").strip(" .")
    assert words == (
        "and so my fellow americans ask not what your country can do for you "
        "ask what you can do for your country"
    )


def test_a_piper_voice_speaks():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (download("rhasspy/piper-voices", voice + suffix) for suffix in ("", ".json"))
    numbers, judge = json.loads(settings.read_text("utf-8"))["phoneme_id_map"], peer(path)
    with nnjit.load(path) as net:
        for phonemes in ("həlˈoʊ wˈɜːld.", "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps."):  # noqa: RUF001
            ids = [numbers[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
            feed = {
                "input": np.array([ids]),
                "input_lengths": np.array([len(ids)]),
                "scales": np.float32([0, 1, 0]),
            }
            (without_noise,) = net.run(feed).values()
            assert distance(without_noise, judge.run(None, feed)[0]) <= 1e-4
            (sound,) = net.run(feed | {"scales": np.float32([0.667, 1, 0.8])}).values()
            assert 0.7 < sound.size / without_noise.size < 1.5 and 0.5 < sound.std() / without_noise.std() < 2


@pytest.mark.parametrize("rewrite", ["fused", "fused and quantised", "4-bit"])
def test_minilm_as_onnx_runtimes_tools_rewrite_it(rewrite, tmp_path):
    from onnxruntime.quantization import matmul_nbits_quantizer, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    source, path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path / "model.onnx"
    if rewrite == "4-bit":
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(source), block_size=32)
        quantizer.process()
        onnx.save(quantizer.model.model, path)
    else:
        fused = optimize_model(onnx.load(source), "bert", 12, 384, opt_level=0).model
        fused.opset_import.add(domain="com.microsoft", version=1)
        onnx.save(fused, path)
    if rewrite == "fused and quantised":
        quantize_dynamic(
            path, path, reduce_range=True, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT}
        )
    assert any(node.domain == "com.microsoft" for node in onnx.load(path).graph.node)
    ids = np.array([[101, 2023, 2003, 1037, 3231, 102], [101, 7592, 102, 0, 0, 0]])
    feed = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
    with nnjit.load(path) as net:
        (actual,) = net.run(feed).values()
    (expected,), (unrounded,) = (peer(model).run(None, feed) for model in (path, source))
    # One 8-bit activation that rounds the other way is a fraction of all that quantising costs.
    assert distance(actual, expected) <= (
        distance(expected, unrounded) / 2 if "quantised" in rewrite else 1e-4
    )
