"""The benchmark's models, and their inputs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.store import Store, Unavailable, corpus_file
from nnjit import InputError, TensorInfo
from nnjit.cli.pictures import PictureOptions, read_picture
from nnjit.measure.engines import Arrays
from nnjit.measure.samples import complete_inputs, sample_shape


@dataclass(frozen=True)
class Case:
    name: str
    find: Callable[[Store], Path]
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For the inputs with open axes, at batch 1."""
    values: Callable[[int], Arrays] = lambda batch: {}
    """The inputs that cannot be random, for a batch size."""
    is_recorded: bool = False
    """Whether real inputs and their float64 answers lie beside the model."""

    def recorded(self, name: str) -> Arrays:
        """Return the arrays of that name, such as `real_inputs` or `real_answers`."""
        return dict(np.load(self.find(Store()).with_name(f"{name}.npz")))

    def inputs(self, infos: Sequence[TensorInfo], batch: int = 1) -> Arrays:
        if self.is_recorded:
            if batch != 1:
                raise Unavailable("its batch size is fixed")
            return self.recorded("real_inputs")
        shapes = {info.name: self.shapes.get(info.name) or sample_shape(info) for info in infos}
        first = infos[0]
        if batch != 1 and first.shape[0] not in (None, batch):
            raise Unavailable(f"its batch size is fixed at {first.shape[0]}")
        for info in infos:
            if info.shape[:1] == (None,):
                shapes[info.name] = (batch, *shapes[info.name][1:])
        given = self.values(batch)
        if len(shapes[first.name]) == 4:
            # Detectors rank their boxes, and on noise the order would be a matter of rounding.
            with suppress(Unavailable, InputError):
                photo = corpus_file("inputs/cats_and_dogs.jpg")
                given[first.name] = read_picture(photo, first, shapes[first.name], PictureOptions())
        return complete_inputs(infos, given, shapes)


def _corpus(file: str, **more) -> Case:
    path = Path(file)
    return Case(path.stem, lambda store: corpus_file(f"{path.suffix[1:]}/{file}"), **more)


def _written(name: str, graph: str, **shapes: tuple[int, ...]) -> Case:
    return Case(name, lambda store: store.written(name, graph, shapes))


def _timm(name: str) -> Case:
    return Case(name.partition(".")[0], lambda store: store.timm(name))


def _large(name: str) -> Case:
    return Case(name, lambda store: store.large(name), is_recorded=True)


def _sentences(name: str, find: Callable[[Store], Path], length: int) -> Case:
    def tokens(batch: int) -> Arrays:
        ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    return Case(name, find, values=tokens)


def _voice_state(batch: int) -> Arrays:
    return {"state": np.zeros((2, batch, 128), np.float32), "sr": np.array(16000)}


_PERCEPTRON = """g (float[n, 30] x) => (float[n, 3] y) {
    a = Gemm(x, w, b)
    h = Relu(a)
    scores = MatMul(h, v)
    y = Softmax(scores)
}"""

_FIRST = [
    _timm("resnet18.a1_in1k"),
    _timm("resnet50.a1_in1k"),
    _sentences("minilm_128", Store.minilm, 128),
    _corpus("deeplabv3_257_f32.tflite"),
    _corpus("mobilenet_v1_025_224_f32.tflite"),
]

SUITES = {
    "first": _FIRST,
    "float": [
        *_FIRST,
        _sentences("minilm_16", Store.minilm, 16),
        _corpus("yolox_nano.onnx"),
        _corpus("ultraface_rfb_320.onnx"),
        _corpus("silero_vad.onnx", shapes={"input": (1, 576)}, values=_voice_state),
        _corpus("mediapipe_face_landmark_fp16.tflite"),
        _corpus("mlperf_resnet8_f32.tflite"),
    ],
    "large": [
        *map(_large, ["bert_base", "vit_b16", "whisper_base_encoder", "wav2vec2_base", "detr"]),
        *map(_large, ["lstm_1", "lstm_16", "unet"]),
    ],
    "encoders": [*map(_large, ["minilm_text", "bert_base", "vit_b16"])],
    "int8": [
        Case("resnet50_qdq", lambda store: store.timm_qdq("resnet50.a1_in1k")),
        _sentences("minilm_q_128", Store.minilm_quantized, 128),
        _corpus("mobilenet_v2_224_int8.tflite"),
        _corpus("ssd_mobilenet_v1_coco_uint8.tflite"),
        _corpus("mlperf_vww_int8.tflite"),
        _corpus("mlperf_kws_int8.tflite"),
    ],
    # The format's own runtime takes about 50 µs or less for each.
    "tiny": [
        _written("relu", "g (float[1, 16] x) => (float[1, 16] y) { y = Relu(x) }"),
        _written("relu_dynamic", "g (float[n, 16] x) => (float[n, 16] y) { y = Relu(x) }"),
        _written("perceptron", _PERCEPTRON, w=(30, 64), b=(64,), v=(64, 3)),
        _corpus("mnist.onnx"),
        _corpus("dtln_1.onnx"),
        _corpus("movie_review_f32.tflite"),
        _corpus("mlperf_ad01_f32.tflite"),
        _corpus("mlperf_ad01_int8.tflite"),
        _corpus("dtln_1_dynrange.tflite"),
        _corpus("tflm_dtln_int8.tflite"),
        _corpus("tflm_micro_speech_int8.tflite"),
        _corpus("tflm_mnist_lstm_f32.tflite"),
        _corpus("tflm_mnist_lstm_int8.tflite"),
    ],
    # Other families, which show whether the rules carry over. Replace a model once it has guided tuning.
    "unseen": [
        _timm("efficientnet_b0"),
        _timm("xcit_tiny_12_p16_224"),
        _timm("vit_tiny_patch16_224"),
        _timm("resnext26ts"),
        _timm("dpn68"),
        _timm("inception_v3"),
        _timm("repvit_m0_9"),
        _corpus("yunet_n_dynamic.onnx", shapes={"input": (1, 3, 320, 320)}),
        _corpus("dtln_1.onnx"),
        _corpus("mediapipe_selfie_segmentation_fp16.tflite"),
    ],
    "mlperf-tiny": [_corpus(f"mlperf_{name}_int8.tflite") for name in ("kws", "vww", "resnet8", "ad01")],
    "unseen-int8": [
        _corpus("shufflenet_v2_int8.onnx"),
        _corpus("mobilenet_v1_025_128_uint8.tflite"),
        _corpus("mlperf_resnet8_int8.tflite"),
    ],
}


def select(names: Sequence[str]) -> list[Case]:
    """Each name is a suite, a model of one, the start of such models' names, `timm:NAME`, or a path."""
    known = {case.name: case for suite in SUITES.values() for case in suite}
    cases = []
    for name in names:
        if name in SUITES or name in known:
            cases += SUITES.get(name) or [known[name]]
        elif name.startswith("timm:"):
            cases.append(_timm(name.removeprefix("timm:")))
        elif Path(name).is_file():
            cases.append(Case(Path(name).stem, lambda store, name=name: Path(name)))
        elif matches := [case for case in known.values() if case.name.startswith(name)]:
            cases += matches
        else:
            raise SystemExit(f"{name!r} is no file, and none of: {', '.join([*SUITES, *known])}")
    return cases
