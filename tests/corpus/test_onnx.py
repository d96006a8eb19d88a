"""The corpus's ONNX models, on real photos and sounds, against ONNX Runtime."""

import functools
import itertools
import wave

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx.numpy_helper import from_array, to_array
from PIL import Image

import nnjit
from tests.onnx_writer import distance, peer

both_backends = pytest.mark.parametrize("backends", [["reference"], None], ids=["reference", "default"])

OBJECTS = ("parrot.jpg", "burger.jpg", "chelsea.png")
IMAGENET = {"mean": (124, 116, 104), "spread": (58.4, 57.1, 57.4)}


def photos(names, *sizes, mode="RGB", mean=0, spread=1, dtype=np.float32):
    def make(folder):
        for name, size in itertools.product(names, sizes):
            image = Image.open(folder / name).convert(mode).resize(size, Image.Resampling.BILINEAR)
            yield [((np.atleast_3d(image) - np.array(mean)) / spread).transpose(2, 0, 1)[None].astype(dtype)]

    return make


def speech(folder):
    with wave.open(str(folder / "jfk.wav")) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / np.float32(32768)


def spectra(folder):
    for frame in sliding_window_view(speech(folder), 512)[8000:24000:1000]:
        yield [np.float32(abs(np.fft.rfft(frame)))[None, None], np.zeros((1, 2, 128, 2), np.float32)]


def chunks(folder, rate=16000):
    step = 512 * rate // 16000
    for chunk in sliding_window_view(speech(folder)[:: 16000 // rate], step + step // 8)[: 30 * step : step]:
        yield [chunk[None].copy(), np.zeros((2, 1, 128), np.float32), np.array(rate)]


# Each model's runs, and for a classifier their top classes.
MODELS = {
    "dtln_1": (spectra, None),
    "mnist": (photos([f"mnist/sample{digit}.png" for digit in range(10)], (28, 28), mode="L"), [*range(10)]),
    "ppocr_cls": (photos(["text.png"], (192, 48), (101, 48), mean=127.5, spread=127.5), None),
    "shufflenet_v2_int8": (photos(OBJECTS, (224, 224), **IMAGENET), [88, 933, 285]),
    "silero_vad": (lambda folder: [*chunks(folder), *chunks(folder, 8000)], None),
    "squeezenet_fp16": (photos(OBJECTS, (224, 224), mean=IMAGENET["mean"], dtype=np.float16), None),
    "super_resolution": (photos(["chelsea.png"], (224, 224), mode="L", spread=255), None),
    "ultraface_rfb_320": (photos(["astronaut.png"], (320, 240), mean=127, spread=128), None),
    "yolox_nano": (photos(["cats_and_dogs.jpg"], (416, 416)), None),
    "yunet_n_dynamic": (photos(["astronaut.png"], (320, 320), (160, 224)), None),
}
STATEFUL = ("dtln_1", "silero_vad")


def answers(run, name, folder):
    """Each output over all runs. A model with a state gets its last output back as its second input."""
    results = []
    for inputs in MODELS[name][0](folder):
        if name in STATEFUL and results:
            inputs[1] = results[-1][-1]
        results.append(run(inputs))
    return [np.concatenate([y.ravel() for y in column]) for column in zip(*results, strict=True)]


@functools.cache
def peer_answers(corpus, name, rounds_otherwise):
    """With and without ONNX Runtime's rewrites.

    With VNNI both are exact in integers. A third, with its scales one bit off, shows what rounding does.
    """
    path = corpus / "onnx" / f"{name}.onnx"
    sessions = [peer(path, optimized=optimized) for optimized in (False, True)]
    if rounds_otherwise:
        model = onnx.load(path)
        for tensor in (x for x in model.graph.initializer if x.data_type == onnx.TensorProto.FLOAT):
            tensor.CopyFrom(from_array(np.nextafter(to_array(tensor), np.float32(np.inf)), tensor.name))
        sessions.append(peer(model.SerializeToString()))
    names = [info.name for info in sessions[0].get_inputs()]
    return [
        answers(
            lambda inputs, s=s: s.run(None, dict(zip(names, inputs, strict=True))), name, corpus / "inputs"
        )
        for s in sessions
    ]


@both_backends
@pytest.mark.parametrize("name", MODELS)
def test_model_agrees_with_onnx_runtime(corpus, name, backends):
    with nnjit.load(corpus / "onnx" / f"{name}.onnx", backends) as net:
        ours = answers(lambda inputs: list(net.run(inputs).values()), name, corpus / "inputs")
        assert backends or {entry.backend for entry in net.placement} == {"cpu"}
    # The reference backend computes quantised layers in float.
    peers, classes = peer_answers(corpus, name, bool(backends) and "int8" in name), MODELS[name][1]
    for actual, *expected in zip(ours, *peers, strict=True):
        spread = max(itertools.starmap(distance, itertools.combinations(expected, 2)))
        assert min(distance(actual, y) for y in expected) <= max(1e-4, spread * (2 if "int8" in name else 1))
    if classes:
        assert ours[0].reshape(len(classes), -1).argmax(1).tolist() == classes
