import dataclasses
import io
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from nnjit.compat import pyarmnn
from nnjit.compat.litert import Interpreter
from nnjit.compat.onnxruntime import InferenceSession
from nnjit.compiler.ops import stored
from nnjit.host import ARCHITECTURE, SYSTEM, Caches, runnable_targets
from nnjit.runtime import saved
from nnjit.runtime.image import ImageWriter
from tests.runtime.support import X, affine, affine_of, mock_backend, model
from tests.sample_models import assert_classified
from tests.shipped_models import RESET, SHIPPED, STORED, answers, assert_same, spelling, stored_path

FOREIGN = "neon" if ARCHITECTURE == "x86_64" else "avx2"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nnjit"


def target_of(network):
    return network._runner.variants.targets.target


@pytest.mark.parametrize("make", [*SHIPPED.values(), spelling])
def test_a_saved_model_answers_as_its_model_does_on_any_thread_count(make, path):
    source, runs, _ = make()
    requests = [*runs, RESET, *runs]
    expected = answers(source, requests)
    with nnjit.load(source, threads=2) as network:
        network.save(path)
        with nnjit.load(path) as again:
            for name in ("inputs", "outputs", "metadata", "graph", "placement", "variants"):
                assert getattr(again, name) == getattr(network, name)
    for threads in (1, 3):
        assert_same(answers(path, requests, threads=threads), expected)


@pytest.mark.parametrize("kind", STORED)
def test_every_released_saved_model_runs(kind):
    """Never write these files again."""
    source, runs, is_exact = STORED[kind]()
    assert_same(answers(stored_path(kind, ARCHITECTURE), runs, threads=2), answers(source, runs), is_exact)


def test_every_released_operator_still_decodes():
    """A saved model holds the nodes that run in NumPy by their classes' names and fields."""
    released = json.loads((stored_path("", "").parent / "operators-1.json").read_text())
    for name, fields in released.items():
        record = stored._records()[name]
        if dataclasses.is_dataclass(record):
            known = {field.name: field for field in dataclasses.fields(record)}
            required = {
                name for name, x in known.items() if x.default is x.default_factory is dataclasses.MISSING
            }
        else:
            known, required = record._fields, set(record._fields) - set(record._field_defaults)
        assert required <= set(fields) <= set(known), name


def test_it_runs_with_numpy_alone(tmp_path):
    """As after `pip install --no-deps nnjit numpy`."""
    site = tmp_path / "site"
    shutil.copytree(Path(nnjit.__file__).parent, site / "nnjit")
    for folder in Path(np.__file__).parent.parent.glob("numpy*"):
        shutil.copytree(folder, site / folder.name) if sys.platform == "win32" else (
            site / folder.name
        ).symlink_to(folder)
    nnjit.compile(spelling().model, tmp_path / "m.nnjit")
    script = f"""if True:
        import sys
        sys.path.append({str(site)!r})
        import numpy as np, nnjit
        with nnjit.load("m.nnjit") as net, net.execution() as execution:
            execution.set_input_shape("x", (2, 5, 16))
            print(net.run([np.ones((2, 5, 16), "f"), np.arange(2)])["words"], len(net.placement) > 0)
    """
    command = [sys.executable, "-I", "-S", "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout.strip(), result.stderr) == ("['0' '1'] True", "")


def test_loading_touches_no_cache(path, cache_dir):
    nnjit.compile(affine(), path)
    shutil.rmtree(cache_dir)
    assert_array_equal(nnjit.load(path).run(X)["y"], affine_of(X))
    assert not cache_dir.exists()


def test_the_best_target_is_chosen_and_weights_are_shared(path, monkeypatch):
    weights = np.arange(200_000, dtype="f")
    source = model("g (float[200000] x) => (float[200000] y) { y = Add(x, w) }", w=weights)
    names = [target.name for target in runnable_targets()]
    nnjit.compile(source, path, targets=[FOREIGN, *names[::-1]], systems=["linux", "windows", "macos"])
    assert path.stat().st_size < 2 * weights.nbytes
    for name in ("", *names):
        monkeypatch.setenv("NNJIT_TARGET", name)
        with nnjit.Runtime() as runtime:
            network = runtime.load(path)
            assert target_of(network) == (name or names[0])
            assert_array_equal(network.run(weights)["y"], 2 * weights)


def test_a_named_target_is_not_tuned_for_this_machine(tmp_path, monkeypatch):
    contents = set()
    for number, caches in enumerate([Caches(8 << 10, 16 << 10), Caches(64 << 10, 4 << 20)]):
        monkeypatch.setattr("nnjit.compiler.cpu.compiler.host_caches", lambda caches=caches: caches)
        for targets in ([], [runnable_targets()[0].name]):
            file = nnjit.compile(
                SHIPPED["convolutional"]().model, tmp_path / f"{number}.nnjit", targets=targets
            )
            contents.add((bool(targets), file.path.read_bytes()))
    assert sorted(is_named for is_named, _ in contents) == [False, False, True]


def test_a_machine_without_code_is_told_how_to_compile(path):
    nnjit.compile(affine(), path, targets=[FOREIGN])
    advice = (
        f"only for {FOREIGN}.*\n.*nnjit compile .* --target {runnable_targets()[0].name} --system {SYSTEM}"
    )
    with pytest.raises(nnjit.UnsupportedError, match=advice):
        nnjit.load(path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backends": ["reference"]}, "needs the backend 'cpu'"),
        ({"signature": "other"}, "--signature other"),
        ({"hints": {"Mul": "reference"}}, "takes no hints"),
    ],
)
def test_options_that_need_another_compile_are_refused(path, options, words):
    nnjit.compile(affine(), path)
    with pytest.raises(nnjit.Error, match=words):
        nnjit.load(path, **options)


def test_a_request_that_it_cannot_serve_says_how_to_save_one_that_can(path):
    source = model("g (float[n] x, float[m] y) => (float[k] z) { s = Add(x, y) z = Neg(s) }")
    stretched = [np.ones(3, "f"), np.ones(1, "f")]
    nnjit.compile(source, path)
    with nnjit.load(path) as network:
        with pytest.raises(nnjit.InputError, match=r"(?s)x \[3\], y \[1\].*y.shape\[0\].*nnjit compile"):
            network.run(stretched)
        with pytest.raises(nnjit.InputError, match=r"asks for \['s'\].*save it"):
            network.run([np.ones(3, "f")] * 2, outputs=["s"])
        with pytest.raises(nnjit.UnsupportedError, match="needs the model"):
            network.tensors()
        assert network.run([np.ones(3, "f")] * 2)["z"].tolist() == [-2] * 3

    nnjit.compile(source, path, inputs=[stretched])
    assert answers(path, [stretched])[0][0].tolist() == [-2] * 3
    with nnjit.load(source) as network:
        network.run(stretched, outputs=["s"])
        network.save(path)
    assert nnjit.load(path).run(stretched, outputs=["s"])["s"].tolist() == [2] * 3


def test_python_code_cannot_be_saved(make_runtime, path):
    with pytest.raises(nnjit.UnsupportedError, match="plug-ins"):
        make_runtime(mock_backend("a")).load(affine(), ["a", "cpu"]).save(path)
    custom = model("g (float[2] x) => (float[2] y) { [mine] y = com.example.Twice(x) }")
    with pytest.raises(nnjit.UnsupportedError, match="'mine'"):
        nnjit.load(custom, custom_ops={"Twice": lambda x, _: x}).save(path)
    assert not list(path.parent.iterdir())


def test_only_a_path_with_the_suffix_runs_machine_code(path, monkeypatch):
    content = nnjit.compile(affine(), path).path.read_bytes()
    monkeypatch.setattr("nnjit.sources.hub.download", lambda address: (path, {}))
    disguised = [shutil.copy(path, path.with_suffix(suffix)) for suffix in (".onnx", ".tflite", "")]
    with open(path, "rb") as file:
        for source in (*disguised, content, io.BytesIO(content), file, "hf://owner/repo/model.nnjit"):
            with pytest.raises(nnjit.ModelError, match=r"machine code.*ends in \.nnjit"):
                nnjit.load(source)
    path.write_bytes(affine())
    assert_array_equal(nnjit.load(path).run(X)["y"], affine_of(X))


def test_a_damaged_file_is_refused_or_unharmed(path, rng):
    """Damage to the padding between blobs does no harm."""
    source, runs, _ = spelling()
    whole, expected = nnjit.compile(source, path).path.read_bytes(), answers(source, runs[:1])
    mutants = [whole[:end] for end in [*range(40), *rng.integers(0, len(whole), 60)]] + [whole + b"\0"]
    for at in [*range(32), *rng.integers(0, len(whole), 500), *range(len(whole) - 200, len(whole), 5)]:
        junk = rng.bytes(rng.choice([1, 1, 8, 300]))[: len(whole) - at]
        mutants.append(whole[:at] + junk + whole[at + len(junk) :])
    refused = 0
    for mutant in mutants:
        path.write_bytes(mutant)
        try:
            assert_same(answers(path, runs[:1]), expected)
        except nnjit.ModelError:
            refused += 1
    assert refused > 0.9 * len(mutants)


def test_other_versions_and_cache_entries_are_refused(path, monkeypatch):
    with open(path, "w+b", buffering=0) as file:
        ImageWriter(file).finish("a digest")
    with pytest.raises(nnjit.ModelError, match="part of a cache"):
        nnjit.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(saved, "FORMAT_VERSION", 2)
        nnjit.compile(affine(), path)
    with pytest.raises(nnjit.ModelError, match="version 2"):
        nnjit.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    before = nnjit.compile(affine(), path).path.read_bytes()
    network = nnjit.load(affine("2, 4"))

    def fail(self, content):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(ImageWriter, "_write", fail)
    with pytest.raises(OSError, match=r"No space left.*model\.nnjit'"):
        network.save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_it_pickles_and_saves_again(path):
    nnjit.compile(affine(), path)
    network = nnjit.load(path, threads=2)
    network.save(path)
    path.unlink()
    copy = pickle.loads(pickle.dumps(network))
    assert copy.threads == 2
    assert_array_equal(copy.run(X)["y"], affine_of(X))


@pytest.mark.parametrize("device", ["cuda", "opencl"])
def test_gpu_programs_save_with_a_fallback(device, rt, make_runtime, path, monkeypatch):
    if device not in rt.backends:
        pytest.skip(f"needs {device}")
    source, runs, _ = SHIPPED["convolutional"]()
    expected = answers(source, runs)
    nnjit.compile(source, path, backends=[device, "cpu"])
    for backends, used in [(None, device), ([device, "cpu"], device), (["cpu"], "cpu")]:
        assert {entry.backend for entry in rt.load(path, backends).placement} == {used}
        assert_same(answers(path, runs, backends=backends), expected, is_exact=False)
    monkeypatch.setattr(rt._registry.get(device), "_hardware", "another card")
    assert {entry.backend for entry in rt.load(path).placement} == {"cpu"}
    with pytest.raises(nnjit.UnsupportedError, match="another card"):
        rt.load(path, [device])


def test_the_drop_ins_take_it(onnx_classifier, tflite_classifier, tmp_path, rng):
    images = rng.random((3, 3, 32, 32), np.float32)
    session = InferenceSession(nnjit.compile(onnx_classifier, tmp_path / "o.nnjit").path)
    assert_classified(session.run(None, {session.get_inputs()[0].name: images})[0], images)

    path = nnjit.compile(tflite_classifier, tmp_path / "t.nnjit").path
    interpreter = Interpreter(str(path))
    (image,), (scores,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(image["index"], (3, 32, 32, 3))
    interpreter.allocate_tensors()
    interpreter.set_tensor(image["index"], images.transpose(0, 2, 3, 1))
    interpreter.invoke()
    assert_classified(interpreter.get_tensor(scores["index"]), images)

    parser, runtime = pyarmnn.ITfLiteParser(), pyarmnn.IRuntime(pyarmnn.CreationOptions())
    parsed, backends = parser.CreateNetworkFromBinaryFile(str(path)), [pyarmnn.BackendId("CpuAcc")]
    optimized, _ = pyarmnn.Optimize(parsed, backends, runtime.GetDeviceSpec(), pyarmnn.OptimizerOptions())
    number, _ = runtime.LoadNetwork(optimized)
    source = parser.GetNetworkInputBindingInfo(0, parser.GetSubgraphInputTensorNames(0)[0])
    target = parser.GetNetworkOutputBindingInfo(0, parser.GetSubgraphOutputTensorNames(0)[0])
    outputs = pyarmnn.make_output_tensors([target])
    runtime.EnqueueWorkload(
        number, pyarmnn.make_input_tensors([source], [images[:1].transpose(0, 2, 3, 1)]), outputs
    )
    assert_classified(pyarmnn.workload_tensors_to_ndarray(outputs)[0], images[:1])
