"""The sound models that mutants are made from."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.fuzz import data_dependent
from tests.nnpackage_writer import package_files
from tests.tflite_cases import CASES, case, f, one, reals
from tests.tflite_programs import accumulator, branches, loop
from tests.tflite_rare_cases import RARE_CASES
from tests.tflite_writer import custom_options, options

_FOLDERS = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/case.json"))


class Original(NamedTuple):
    label: str
    content: bytes | dict
    """A file, or a package's files by path."""
    inputs: list


def originals(*, with_onnx_suite):
    """By format. ONNX's own node tests cover all its operators, but take a while to make."""
    found = {"onnx": [], "tflite": [], "circle": [], "nnpackage": []}
    for folder in _FOLDERS:
        (model,) = folder.glob("model.*")
        with np.load(folder / "run0.npz") as arrays:
            inputs = [array for name, array in arrays.items() if name.startswith("in:")]
        found[model.suffix[1:]].append(Original(folder.name, model.read_bytes(), inputs))
    found["onnx"] += [Original(*each) for each in data_dependent.models()] * 4
    found["onnx"] += _onnx_suite() if with_onnx_suite else []
    found["tflite"] += [
        Original(each.label, each.writer().to_bytes(), each.inputs) for each in (*CASES, *RARE_CASES)
    ]
    for label, writer, inputs in [
        ("branches", branches(), [reals(40)]),
        ("counted-loop", loop(4), [reals(2, 3)]),
        ("growing-loop", loop(None, grows=True), [reals(2, 3), one(3)]),
        ("accumulator", accumulator(), [reals(3)]),
    ]:
        found["tflite"] += [Original(label, writer.to_bytes(), inputs)] * 4
    found["circle"] += [
        Original(each.label, each.writer(circle=True).to_bytes(), each.inputs) for each in _circle()
    ]
    files = package_files(configs=["run.cfg"]) | {"metadata/run.cfg": b"BACKENDS=cpu\nNUM_THREADS=1\n"}
    found["nnpackage"].append(Original("two-models", files, [reals(2, 3)]))
    return found


def _circle():
    window = custom_options(ksize=[1, 2, 2, 2, 1], strides=[1, 1, 2, 1, 1], padding="SAME")
    norm = custom_options(epsilon=0.01, data_format="NHWC", is_training=True)
    return [
        case("INSTANCE_NORM", f(2, 3, 4, 5), reals(5), reals(5), o=options("InstanceNorm", epsilon=0.1)),
        case("RMS_NORM", f(3, 8), reals(8), reals(8), o=options("RmsNorm", epsilon=0.1)),
        case("ROPE", f(1, 2, 3, 8), f(1, 1, 3, 8), f(1, 1, 3, 8), o=options("RoPE")),
        case("FULLY_CONNECTED", f(2, 3), reals(32, 3), None, o=options("FullyConnected", weightsFormat=127)),
        case("Einsum", f(2, 3, 4), f(5, 4), o=custom_options(equation="abc,dc->dab")),
        case("AveragePool3D", f(1, 5, 4, 7, 2), o=window),
        case("FusedBatchNormV3", f(2, 3, 4, 3), *(reals(3) for _ in range(4)), o=norm),
        case("MatrixBandPart", f(4, 5), one(0), one(2)),
    ]


def _onnx_suite():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    made = (Original(test.name, test.model.SerializeToString(), list(test.data_sets[0][0])) for test in tests)
    return [each for each in made if len(each.content) < 50_000 and sum(map(_size, each.inputs)) < 20_000]


def _size(item):
    return item.size if isinstance(item, np.ndarray) else 1
