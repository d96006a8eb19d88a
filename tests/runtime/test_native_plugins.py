"""Plug-ins that are native libraries, built with gcc: backends and custom operators, also of a C library."""

import ctypes
import pickle
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnjit
from nnjit.runtime import overlap
from tests.compiler.export.toolchains import STRICT, TOOLCHAINS, call
from tests.nnpackage_writer import as_zip, package_files
from tests.runtime.support import PATIENCE, X, affine, affine_of, mock_backend, model
from tests.tflite_writer import Writer, custom_options

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux"
)

HERE = Path(__file__).parent
EXAMPLE, PROBE = HERE.parents[1] / "examples/native_plugin.c", HERE / "probe_plugin.c"
INCLUDE = Path(nnjit.__file__).parent / "include"
NEGATED = model("g (float[1, 4] x) => (float[1, 4] y) { [flip] y = Neg(x) }")
SMOOTHED = model("""g (float[n, m] x) => (float[n, m] y) {
    [negate] negative = Neg(x)  [smooth] even = test.Smooth<radius = 1>(negative)  [clip] y = Relu(even)
}""")


def smoothed(x):
    return np.maximum([np.convolve(row, [0.25, 0.5, 0.25])[1:-1] for row in -x], 0)


def build(source, folder, *flags):
    call(
        "gcc",
        "-std=c99",
        *STRICT,
        "-shared",
        "-fPIC",
        f"-I{INCLUDE}",
        *flags,
        source,
        "-o",
        "lib.so",
        folder=folder,
    )
    return folder / "lib.so"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return build(EXAMPLE, tmp_path_factory.mktemp("example"))


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return build(PROBE, tmp_path_factory.mktemp("probe"))


def variable(library, name, type=ctypes.c_int):
    return type.in_dll(ctypes.CDLL(library), name)


def test_the_example_as_a_backend(rt, example):
    net = rt.load(affine("n, 4"), [example, "cpu"])
    assert [(p.backend, p.reason) for p in net.placement][:2] == [
        ("cpu", "example: only maxima"),
        ("example", ""),
    ]
    for x in (X, np.tile(-X, (3, 1))):
        assert_array_equal(net.run(x)["y"], affine_of(x))
    assert rt.backends["example"].origin == str(example)


def test_it_runs_without_the_gil(rt, probe):
    net, hook = rt.load(NEGATED, [probe]), variable(probe, "on_run", ctypes.c_void_p)
    hook.value = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value
    for _ in range(2):  # The second run takes the native call.
        variable(probe, "answer").value = -1
        assert_array_equal(net.run(X)["y"], -X)
        assert variable(probe, "answer").value == 0
    hook.value = None


def test_the_example_in_both_roles_serves_every_shape(rt, example, rng, threads):
    for backends in (["cpu"], ["reference"], [str(example), "cpu"]):
        net = rt.load(SMOOTHED, backends, custom_ops={"test.Smooth": example})
        given = [rng.normal(size=shape).astype("f") for shape in [(2, 5), (3, 37), (7, 2)] * 4]
        for x, found in zip(given, threads.map(net.run, given), strict=True):
            assert_allclose(found["y"], smoothed(x), atol=1e-6)
        assert len(net.variants) == 1 and net.placement[1].backend == "example"
    with pickle.loads(pickle.dumps(net)) as copy:
        assert_allclose(copy.run(X)["y"], smoothed(X))


def test_a_custom_operator_in_a_loop_and_before_a_size_that_it_decides(rt, probe):
    text = """g (float[4] x) => (int64[1, m] y) {
        z = Loop(three, , x) <body = step (int64 i, bool go, float[4] a) => (bool more, float[4] b) {
            more = Identity(go)  c = Add(a, one)  b = test.Negate(c)
        }>
        y = NonZero(z)
    }"""
    net = rt.load(model(text, three=np.int64(3), one=np.float32(1)), custom_ops={"Negate": probe})
    assert net.run(X[0])["y"].tolist() == [[0, 2, 3]]


def test_a_size_that_is_computed_compiles_for_each_shape(rt, probe):
    net = rt.load(model("g (float[n] x) => (float[m] y) { y = test.Twice(x) }"), custom_ops={"Twice": probe})
    for x in (X[0], X[0, :3], X[0]):
        assert_array_equal(net.run(x)["y"], np.tile(x, 2))


def test_a_tflite_operator(rt, example):
    writer = Writer()
    x = writer.input("x", (1, 4))
    writer.output(writer.op("Smooth", x, options=custom_options(radius=1)))
    net = rt.load(writer.to_bytes(), custom_ops={"Smooth": example})
    assert_allclose(*net.run(X).values(), [[-1.25, -0.75, 0.75, 1.25]])


def test_attributes(rt, probe):
    def seen():
        return variable(probe, "seen", ctypes.c_char * 1024).value.decode()

    text = """g (float[4] x) => (float[4] y) {
        y = test.Any<count = 3, scale = 0.5, mode = "fast", sizes = [1, 2], gains = [1.5], names = ["a"]>(x)
    }"""
    tiny = np.float32([1e-40, 1, 2, 3])
    assert_array_equal(rt.load(model(text), custom_ops={"Any": probe}).run(tiny)["y"], -tiny)
    assert seen() == "Any count/0=3, scale/0=0.5, mode/1=fast sizes/1=1,2, gains/1=1.5,"
    text = "g (float[1, 1, 9] x) => (float[1, 1, n] y) { y = MaxPool<kernel_shape = [3], pads = [1, 2]>(x) }"
    with pytest.raises(
        nnjit.UnsupportedError,
        match=r"probe: Pool window.kernel/1=3, .* window.pads/2=1,2, function/1=maximum",
    ):
        rt.load(model(text), [probe])


def test_a_failure_names_the_node_and_states_are_released(rt, probe):
    live = variable(probe, "live_states")
    before, net = (
        live.value,
        rt.load(NEGATED, [probe]),
    )
    for _ in range(2):
        with pytest.raises(nnjit.BackendError, match=r"'probe' failed in 'flip' \(Neg\): that is no number"):
            net.run(X * np.nan)
        assert_array_equal(net.run(X)["y"], -X)
    assert live.value == before + 1
    net.close()
    assert live.value == before


def test_it_runs_beside_another_backend(make_runtime, probe, monkeypatch):
    monkeypatch.setattr(overlap, "_LEAST_NS", 0)
    meet = threading.Barrier(2, timeout=PATIENCE).wait

    def compile(self, partition):
        kernel = self.plain_compile(partition)
        return lambda *tensors: (meet(), kernel(*tensors))

    text = """g (float[n, 4] x) => (float[n, 4] left, float[n, 4] right) {
        [flip] left = Neg(x)  right = Mul(x, x)
    }"""
    net = make_runtime(mock_backend("a", compile=compile)).load(model(text), [probe, "a"])
    hook, callback = variable(probe, "on_run", ctypes.c_void_p), ctypes.CFUNCTYPE(ctypes.c_int)(meet)
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        with pytest.raises(nnjit.BackendError, match="'probe' failed in 'flip'"):
            net.run(X * np.nan)
        assert_array_equal([*net.run(X).values()], [-X, X * X])
    finally:
        hook.value = None


@pytest.mark.parametrize(
    ("flag", "problem"),
    [
        ("-DMAJOR=2", "built for version 2.0 of nnjit_plugin.h, and this nnjit has 1.0"),
        ("-DMINOR=1", "built for version 1.1"),
        ("-Dnnjit_plugin_info=other", "does not export the symbol 'nnjit_plugin_info'"),
        ("-DRUN=NULL", "does not set run"),
        ('-DNAME="cpu"', "has the name 'cpu', which is taken"),
    ],
)
def test_an_unfit_library_is_an_error(rt, tmp_path, flag, problem):
    library = build(PROBE, tmp_path, flag)
    for options in ({"backends": [library, "cpu"]}, {"custom_ops": {"Smooth": library}}):
        with pytest.raises(nnjit.BackendError, match=problem):
            rt.load(SMOOTHED if "custom_ops" in options else affine(), **options)


def test_other_errors(rt, example, probe, tmp_path):
    with pytest.raises(nnjit.BackendError, match=r"absent\.so cannot be loaded"):
        rt.load(affine(), [tmp_path / "absent.so"])
    text = "g (float[4] x) => (float[4] y) { [odd] y = test.%s(x) }"
    with pytest.raises(nnjit.UnsupportedError, match=r"'odd'.*'example' refuses it: radius must be"):
        rt.load(model(text % "Smooth"), custom_ops={"Smooth": example})
    with pytest.raises(nnjit.BackendError, match="no valid type"):
        rt.load(model(text % "Untyped"), custom_ops={"Untyped": probe})
    with pytest.raises(nnjit.UnsupportedError, match=r"cannot call the native plug-ins \['example'\]"):
        rt.load(affine(), [example, "cpu"]).save(tmp_path / "m.nnjit")


def test_no_folder_is_searched_for_libraries(example):
    with (
        nnjit.Runtime(plugin_path=example.parent) as runtime,
        pytest.raises(nnjit.InputError, match="no backend"),
    ):
        runtime.load(affine(), ["example"])


def test_a_package_cannot_name_a_library(rt, example):
    files = package_files(configs=["run.cfg"]) | {"metadata/run.cfg": f"BACKENDS={example}".encode()}
    rt.load(as_zip(files | {"custom_op/lib.so": example.read_bytes()}))
    assert "example" not in rt.backends


@pytest.mark.parametrize("name", ["object", "shared", "qemu-static", "wine"])
def test_a_c_library_calls_them(example, probe, tmp_path, name):
    (toolchain := TOOLCHAINS[name]).require()
    options = {"backends": [probe, "cpu"], "custom_ops": {"Smooth": example}}
    nnjit.export(
        SMOOTHED, tmp_path, name="net", system=toolchain.system, targets=toolchain.targets, **options
    )
    compiler = toolchain.compiler, "-std=c99", *STRICT, "-I."
    call(*compiler, "-Dnnjit_plugin_info=probe_info", "-c", PROBE, "-o", "probe.o", folder=tmp_path)
    call(
        *compiler,
        HERE / "plugin_host.c",
        EXAMPLE,
        "probe.o",
        *toolchain.link,
        "-o",
        "host.exe",
        folder=tmp_path,
    )
    *lines, answer, states = call(*toolchain.launcher, "./host.exe", folder=tmp_path).splitlines()
    assert lines == [
        "example probe",
        "the plug-in was built for another version of nnjit_plugin.h",
        "the model calls no plug-in of that name, or it lacks a run function",
        "no error",
        "a plug-in that the model calls has not been set",
        "a plug-in has failed",
        "that is no number",
    ]
    assert_allclose(np.float32(answer.split()), smoothed(np.float32([[-3, 4, 0, 8], [-1, 2, 12, 0]])).ravel())
    assert states == "1 0"
