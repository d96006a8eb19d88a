"""Real work in a library: `library_jobs.py LIBRARY onnxruntime|nnjit CORPUS RESULT`."""

import json
import statistics
import sys
import time
from pathlib import Path

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Compilers turn programs into machine code.",
    "Ask not what your country can do for you, but what you can do for your country.",
]


def rapidocr(corpus):
    import numpy as np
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


if __name__ == "__main__":
    library, runtime, corpus, result = sys.argv[1:]
    if runtime == "nnjit":
        import nnjit.compat

        nnjit.compat.install()
    work = globals()[library](Path(corpus))
    texts, numbers = work()
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    session = sys.modules["onnxruntime"].InferenceSession.__module__
    report = {"texts": texts, "numbers": numbers, "seconds": statistics.median(seconds), "session": session}
    Path(result).write_text(json.dumps(report))
