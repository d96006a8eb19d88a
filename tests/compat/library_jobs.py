"""Real work in a library: `library_jobs.py JOB CORPUS RESULT`. Nothing here knows of nnjit.

A job loads its models and returns a function, which gives texts and numbers. Exported models are kept in the
working folder.
"""

import json
import sys
import time
import wave
from pathlib import Path

import numpy as np

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Compilers turn programs into machine code.",
    "Ask not what your country can do for you, but what you can do for your country.",
]


def speech(corpus):
    """Eleven seconds at 16 kHz, as 16-bit samples."""
    with wave.open(str(corpus / "inputs/jfk.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16)


def downloaded(name):
    from huggingface_hub import snapshot_download

    files = ["config.json", "*_config.json", "*token*.json", "*.txt", "vocab.json", "normalizer.json"]
    files += ["modules.json", "1_Pooling/config.json", "model.safetensors"]
    return snapshot_download(name, allow_patterns=files, ignore_patterns=["onnx/*", "coreml/*"])


def exported(name, task):
    from optimum.exporters.onnx import main_export

    if not (folder := Path(name.replace("/", "--"))).is_dir():
        main_export(downloaded(name), "partial", task, do_validation=False)
        Path("partial").rename(folder)
    return folder


def rapidocr(corpus):
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (960, 200), "white")
    ImageDraw.Draw(page).multiline_text((20, 20), "\n".join(SENTENCES), "black", font_size=24, spacing=30)
    reader = RapidOCR()

    def work():
        results = [reader(picture) for picture in (np.asarray(page), corpus / "inputs/astronaut.png")]
        return [text for r in results for text in r.txts or ()], [
            float(s) for r in results for s in r.scores or ()
        ]

    return work


def magika(corpus):
    from magika import Magika

    files = [*sorted((corpus / "inputs").glob("*.*")), corpus / "manifest.json", Path(__file__)]
    detector = Magika()

    def work():
        results = detector.identify_paths(files)
        return [str(result.output.label) for result in results], [result.score for result in results]

    return work


def fastembed(corpus):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import hf_hub_download

    name = "Xenova/all-MiniLM-L6-v2"
    files = [
        "onnx/model.onnx",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "config.json",
    ]
    *_, config = (hf_hub_download(name, file) for file in files)
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    model = TextEmbedding(name, specific_model_path=str(Path(config).parent))
    return lambda: ([], [float(x) for vector in model.embed(SENTENCES * 4) for x in vector])


def piper(corpus):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    stem = "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", stem + end) for end in (".onnx", ".onnx.json"))
    )
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: (
        [],
        [
            x
            for part in voice.synthesize(SENTENCES[0], without_noise)
            for x in part.audio_float_array.tolist()
        ],
    )


def sentence_transformers(corpus):
    """It exports the model as it loads, which runs the model too."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(downloaded("sentence-transformers/all-MiniLM-L6-v2"), backend="onnx")
    return lambda: ([], model.encode(SENTENCES * 4))


def optimum(corpus, use_io_binding=False):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    folder = exported("distilbert/distilgpt2", "text-generation-with-past")
    model = ORTModelForCausalLM.from_pretrained(folder, use_io_binding=use_io_binding)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(SENTENCES[1], return_tensors="pt")

    def work():
        result = model.generate(
            **prompt, max_new_tokens=16, pad_token_id=0, output_logits=True, return_dict_in_generate=True
        )
        return tokenizer.batch_decode(result.sequences), result.logits[-1]

    return work


def optimum_with_io_binding(corpus):
    return optimum(corpus, use_io_binding=True)


def faster_whisper(corpus):
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    sound, options = np.float32(speech(corpus) / 32768), VadOptions(min_silence_duration_ms=100)
    return lambda: (
        [str(get_speech_timestamps(sound, options))],
        get_vad_model()(sound[: len(sound) // 512 * 512].copy()),
    )


def silero_vad(corpus):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    sound, model = torch.from_numpy(np.float32(speech(corpus) / 32768)), load_silero_vad(onnx=True)
    return lambda: ([str(get_speech_timestamps(sound, model))], model.audio_forward(sound, 16000))


def openwakeword(corpus):
    """The models are those of an older release, which had them in its wheel. Nothing is downloaded."""
    from openwakeword import Model

    models = Path(sys.prefix, "openwakeword-0.4/openwakeword/resources/models")
    model = Model(
        [str(models / f"{word}_v0.1.onnx") for word in ("alexa", "hey_jarvis", "timer")],
        inference_framework="onnx",
        melspec_model_path=str(models / "melspectrogram.onnx"),
        embedding_model_path=str(models / "embedding_model.onnx"),
    )

    def work():
        np.random.seed(0)  # It fills its buffers from noise.
        model.reset()
        scores = [[*frame.values()] for frame in model.predict_clip(speech(corpus))]
        features = model.preprocessor.get_features()
        return [], np.concatenate([np.ravel(scores), features.ravel() / abs(features).max()])

    return work


def onnx_asr(corpus):
    from onnx_asr import load_model
    from onnx_asr.preprocessors.resampler import Resampler

    folder = exported("openai/whisper-tiny", "automatic-speech-recognition-with-past")
    model, sound = load_model("whisper", folder), np.float32(speech(corpus) / 32768)
    resampler, lengths = Resampler(16000, {}), np.int64([len(sound[::2])])
    return lambda: (
        [model.recognize(sound), model.recognize(sound[::2], sample_rate=8000)],
        resampler(sound[None, ::2], lengths, 8000)[0],
    )


if __name__ == "__main__":
    job, corpus, result = sys.argv[1:]
    work = globals()[job](Path(corpus))
    texts, numbers = work()
    seconds = []
    while len(seconds) < 3 or sum(seconds) < 3:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    session = sys.modules["onnxruntime"].InferenceSession.__module__
    report = {"texts": texts, "numbers": np.asarray(numbers).ravel().tolist(), "session": session}
    Path(result).write_text(json.dumps({**report, "seconds": min(seconds)}))
