"""The corpus's TFLite and Circle models, on real photos and sounds, against LiteRT and onert."""

import itertools
import wave

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

import nnjit
from nnjit.compiler.formats.detect import open_model
from tests.litert import KERNEL_SETS, litert
from tests.onert import onert

both_backends = pytest.mark.parametrize("backends", [["reference"], None], ids=["reference", "default"])

OBJECTS = ("parrot.jpg", "burger.jpg", "chelsea.png", "coffee.png")
PEOPLE = ("astronaut.png", "person.bmp", "no_person.bmp")


def photos(*names, low=-1, high=1):
    """An 8-bit input takes the pixels as they are, in its own range."""

    def make(folder, info):
        _, height, width, *depth = info.default_shape
        for name in names:
            image = Image.open(folder / name).convert("RGB" if depth == [3] else "L")
            if name.endswith(".bmp"):
                image = image.point(lambda byte: byte ^ 128)  # These hold signed bytes.
            pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32)
            yield (
                pixels + np.iinfo(info.dtype).min if info.quantization else low + pixels * (high - low) / 255
            )

    return make


def samples(path):
    with wave.open(str(path)) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768


def stored(real, info):
    if not info.quantization:
        return real
    steps = np.rint(real / info.quantization.scale) + info.quantization.zero_point
    return steps.clip(np.iinfo(info.dtype).min, np.iinfo(info.dtype).max)


def mel_bands(path, low, high):
    """49 frames of 40 bands, from a second of sound."""
    sound = samples(path)
    frames = sliding_window_view(sound / sound.max(), 480)[::320] * np.hanning(481)[:-1]
    mels, edges = (
        np.log1p(np.fft.rfftfreq(512, 1 / 16000) / 700),
        np.linspace(*np.log1p([low / 700, high / 700]), 42),
    )
    return abs(np.fft.rfft(frames, 512)) @ np.maximum(
        1 - abs(mels[:, None] - edges[1:-1]) / (edges[1] - edges[0]), 0
    )


def cepstra(folder, info):
    cosines = np.cos(np.pi / 40 * np.outer(np.arange(40) + 0.5, np.arange(10))) * np.sqrt(2 / 40)
    for name in ("yes_1000ms.wav", "no_1000ms.wav"):
        yield stored(np.log(mel_bands(folder / name, 20, 4000) + 1e-6) @ cosines, info)


def loudness(folder, info):
    for name in ("yes_1000ms.wav", "no_1000ms.wav"):
        yield stored(6 * np.log1p(4 * mel_bands(folder / name, 125, 7500)), info)


def spectra(folder, info):
    for frame in sliding_window_view(samples(folder / "jfk.wav"), 512)[8000::16000]:
        yield stored(abs(np.fft.rfft(frame)), info)


def speech(folder, info):
    yield samples(folder / "jfk.wav")[: info.shape[1]]


def machine(folder, info):
    yield from stored(np.fromfile(folder / "ad01_normal_id_01.bin", np.float32).reshape(-1, 640)[::5], info)


def words(folder, info):
    yield np.pad([1, 14, 22, 16, 87, 5, 13, 447, 12], (0, 247))


DIGITS = photos(*(f"mnist/sample{digit}.png" for digit in range(10)), low=0)

# Each model's first input, and for a classifier the top classes where they are known.
MODELS = {
    "basic_pitch_f32": (speech, None),
    "deeplabv3_257_f32": (photos("cats_and_dogs.jpg"), None),
    "dtln_1_dynrange": (spectra, None),
    "mediapipe_face_detection_full_sparse_fp16": (photos("astronaut.png"), None),
    "mediapipe_face_detection_short_fp16": (photos("astronaut.png"), None),
    "mediapipe_face_landmark_fp16": (photos("astronaut.png", low=0), None),
    "mediapipe_selfie_segmentation_fp16": (photos("astronaut.png", low=0), None),
    "mlperf_ad01_f32": (machine, None),
    "mlperf_ad01_int8": (machine, None),
    "mlperf_kws_dynrange": (cepstra, [9]),
    "mlperf_kws_int8": (cepstra, [9]),
    "mlperf_resnet8_f32": (photos(*OBJECTS, low=0, high=255), []),
    "mlperf_resnet8_int8": (photos(*OBJECTS), []),
    "mlperf_vww_f32": (photos(*PEOPLE, low=0), [1, 1, 0]),
    "mlperf_vww_int8": (photos(*PEOPLE), [1, 1, 0]),
    "mobilenet_v1_025_128_uint8": (photos(*OBJECTS), [89, 934, 286, 968]),
    "mobilenet_v1_025_224_f32": (photos(*OBJECTS), [89, 934, 286, 968]),
    "mobilenet_v2_224_int8": (photos(*OBJECTS), [89, 934, 286, 968]),
    "mobilenet_v2_224_uint8": (photos(*OBJECTS), [89, 934, 286, 968]),
    "movie_review_f32": (words, []),
    "tflm_dtln_int8": (spectra, None),
    "tflm_micro_speech_int8": (loudness, [2, 3]),
    "tflm_mnist_lstm_f32": (DIGITS, [*range(10)]),
    "tflm_mnist_lstm_int8": (DIGITS, [*range(10)]),
    "tflm_person_detect_int8": (photos(*PEOPLE), [1, 1, 0]),
}
DETECTOR = "ssd_mobilenet_v1_coco_uint8"


def runs_of(net, make, corpus):
    """A list of inputs for each run. Inputs after the first are states, which start at zero."""
    first, *states = net.inputs
    rest = [np.zeros(info.default_shape, info.dtype) for info in states]
    arrays = make(corpus / "inputs", first)
    return [[np.reshape(x, first.default_shape).astype(first.dtype), *rest] for x in arrays]


def rewritten(data, change):
    model, builder = schema.ModelT.InitFromPackedBuf(data, 0), flatbuffers.Builder()
    change(model)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def mend_bias_axes(model):
    for tensor in model.subgraphs[0].tensors:
        if len(tensor.shape) == 1 and tensor.quantization:
            tensor.quantization.quantizedDimension = 0


def distance(first, second, output):
    """The relative L2 error of one output over all runs."""
    a, b = (np.array([outputs[output] for outputs in runs], np.float64) for runs in (first, second))
    assert a.shape == b.shape
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def assert_agrees(data, backends, runs, *, is_float, peer_data=None, kernel_sets=KERNEL_SETS):
    """Returns our outputs by run, and LiteRT's by kernel set and run. Each run starts from fresh state."""
    with nnjit.load(data, backends) as net:
        assert backends or {entry.backend for entry in net.placement} == {"cpu"}
        ours = [list(net.run(inputs).values()) for inputs in runs]
    peers = [[litert(peer_data or data, kernels)(inputs) for inputs in runs] for kernels in kernel_sets]
    for output in range(len(ours[0])):
        spread = max((distance(a, b, output) for a, b in itertools.combinations(peers, 2)), default=0)
        error = min(distance(ours, peer, output) for peer in peers)
        assert error <= (max(spread, 1e-4) if is_float else 2 * spread)
    return ours, peers


def test_every_model_is_tested(corpus):
    assert {path.stem for path in (corpus / "tflite").iterdir()} == {*MODELS, DETECTOR}


@both_backends
@pytest.mark.parametrize("name", MODELS)
def test_model_agrees_with_litert(corpus, name, backends):
    data, (make, classes) = (corpus / "tflite" / f"{name}.tflite").read_bytes(), MODELS[name]
    runs = runs_of(open_model(data), make, corpus)
    ours, peers = assert_agrees(
        data,
        backends,
        runs,
        is_float=name.endswith(("f32", "fp16")),
        peer_data=rewritten(data, mend_bias_axes) if name == "tflm_person_detect_int8" else data,
        # Only XNNPACK has the selfie model's custom operator.
        kernel_sets=KERNEL_SETS[-1:] if "selfie" in name else KERNEL_SETS,
    )
    if classes is not None:
        top = [int(outputs[0].argmax()) for outputs in ours]
        assert top[: len(classes)] == classes
        assert all(label in [peer[run][0].argmax() for peer in peers] for run, label in enumerate(top))


@both_backends
def test_the_denoiser_s_integer_lstms_are_exact_from_frame_to_frame(corpus, backends):
    def keep_lstms(model):
        graph, model.signatureDefs = model.subgraphs[0], []
        graph.operators = graph.operators[:2]
        graph.outputs = graph.operators[-1].outputs

    data = rewritten((corpus / "tflite" / "tflm_dtln_int8.tflite").read_bytes(), keep_lstms)
    judge = litert(data)
    with nnjit.load(data, backends) as net, net.execution() as execution:
        for inputs in runs_of(net, spectra, corpus):
            execution.set_input(0, inputs[0])
            np.testing.assert_array_equal(*execution.run().values(), *judge(inputs))


@both_backends
def test_the_detector_finds_what_litert_finds(corpus, backends):
    """Of two anchors with nearly one score, either may win. So numbers are compared ahead of the decoder."""
    data = (corpus / "tflite" / f"{DETECTOR}.tflite").read_bytes()
    with nnjit.load(data, backends) as net:
        assert backends or {entry.backend for entry in net.placement} == {"cpu"}
        runs = runs_of(net, photos("cats_and_dogs.jpg", "astronaut.png", "coffee.png"), corpus)
        for inputs in runs:
            boxes, classes, scores, count = net.run(inputs).values()
            expected = litert(data, KERNEL_SETS[1])(inputs)
            assert count == expected[3] and expected[2].max() > 0.5
            for box, label, score in zip(
                *(output[expected[2] > 0.55] for output in expected[:3]), strict=True
            ):
                matches = (
                    (classes == label) & (abs(boxes - box).max(-1) < 0.05) & (abs(scores - score) < 0.05)
                )
                assert matches.sum() == 1

    def drop_decoder(model):
        model.subgraphs[0].outputs = model.subgraphs[0].operators.pop().inputs[:2]

    assert_agrees(rewritten(data, drop_decoder), backends, runs, is_float=False)


@both_backends
@pytest.mark.parametrize("judge", ["litert", "onert"])
def test_circle_convolutions(corpus, backends, judge, tmp_path):
    """The file uses nothing that Circle adds, so LiteRT runs it once it is labelled TFLite."""
    path = corpus / "circle" / "test_onnx.circle"
    x = np.float32(Image.open(corpus / "inputs" / "chelsea.png").resize((224, 224))).T[None].copy() / 255
    if judge == "onert":
        (expected,) = onert(path, [x], tmp_path)
    else:
        (expected,) = litert(rewritten(path.read_bytes(), lambda model: setattr(model, "version", 3)))([x])
    (actual,) = nnjit.load(path, backends).run(x).values()
    assert distance([[actual]], [[expected]], 0) <= 1e-4


@both_backends
def test_circle_loop(corpus, backends):
    path = corpus / "circle" / "while_000.circle"
    net = nnjit.load(path, backends)
    assert {entry.backend for entry in net.placement} == {backends[0] if backends else "cpu"}
    for start, end in [(3, 3), (10, 11)]:  # It counts up while the counter equals 10.
        assert net.run([np.int32(start), np.ones((2, 3), np.float32)]) == {"ofm1": end}
