"""Exported libraries, built into C programs, give the answers of the Python path."""

import ctypes
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import nnjit
from nnjit.compiler.export.context import Result
from tests.compiler.export.toolchains import STRICT, TOOLCHAINS, Driver, call, qemu
from tests.sample_models import onnx_model
from tests.shipped_models import RESET, SHIPPED, STREAMS, answers, assert_same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the toolchains are those of Linux")


@pytest.mark.parametrize("kind", SHIPPED)
@pytest.mark.parametrize("name", TOOLCHAINS)
def test_answers_equal_pythons(name, kind, tmp_path):
    (model, runs, is_exact), toolchain = SHIPPED[kind](), TOOLCHAINS[name]
    driver, requests = Driver(model, tmp_path, toolchain), [*runs, RESET, *runs]
    expected = answers(model, requests)
    for threads in (3, 0, -(8 << 20)):
        assert_same(driver.run(requests, expected[0], threads), expected, is_exact or not toolchain.targets)


@pytest.mark.parametrize("kind", ["convolutional", "stateful"])
def test_the_stated_memory_is_enough(kind, tmp_path):
    model, runs, _ = SHIPPED[kind]()
    driver, expected = Driver(model, tmp_path), answers(model, runs)
    stated = int((tmp_path / "net.h").read_text().partition("#define NET_MEMORY_BYTES ")[2].split()[0])
    assert_same(driver.run(runs, expected[0], -stated), expected)
    assert driver.memory_used == stated
    if kind == "convolutional":
        assert driver.run(runs, expected[0], 200 - stated) == [Result.OUT_OF_MEMORY] * 2


def test_an_error_leaves_the_context_usable(tmp_path):
    model, (small, large, *_), _ = SHIPPED["dynamic"]()
    driver, (expected,) = Driver(model, tmp_path), answers(model, [small])
    assert "#define NET_MEMORY_BYTES" not in (tmp_path / "net.h").read_text()
    x, picks = small
    bad = {
        Result.BAD_INDEX: [x, picks + 3],
        Result.BAD_SHAPE: [x[..., :15], picks],
        Result.OUT_OF_MEMORY: large,
    }
    found = driver.run([run for wrong in bad.values() for run in (wrong, small)], expected, -50_000)
    assert found[::2] == list(bad)
    assert_same(found[1::2], [expected] * 3)


def test_the_memory_that_a_context_used_serves_the_same_runs(tmp_path):
    model, runs, _ = SHIPPED["dynamic"]()
    driver, expected = Driver(model, tmp_path), answers(model, runs)
    driver.run(runs, expected[0], -(8 << 20))
    assert_same(driver.run(runs, expected[0], -driver.memory_used), expected)


def test_given_inputs_add_the_programs_that_they_need(tmp_path):
    model = onnx_model("g (float[n] x, float[m] y) => (float[k] z) { z = Add(x, y) }")
    runs = [[np.arange(n, dtype="f"), np.ones(m, "f")] for n, m in [(4, 4), (4, 1), (1, 3), (5, 5)]]
    expected = answers(model, runs)
    assert_same(Driver(model, tmp_path, inputs=runs).run(runs, expected[0]), expected)
    assert Driver(model, tmp_path).run([[np.ones(2, "f"), np.ones(3, "f")]], []) == [Result.BAD_SHAPE]


def test_a_saved_model_exports(tmp_path):
    model, runs, _ = SHIPPED["quantized"]()
    nnjit.compile(model, tmp_path / "m.nnjit", targets=["neon", "baseline"])
    driver, expected = Driver(tmp_path / "m.nnjit", tmp_path, targets=["baseline"]), answers(model, runs)
    assert_same(driver.run(runs, expected[0]), expected)


def test_the_best_target_that_runs_here_is_chosen(tmp_path, monkeypatch):
    model, runs, _ = SHIPPED["convolutional"]()
    names = ["baseline", "amx", "avx2", "avx2-vnni"]
    runnable = [target.name for target in nnjit.host.runnable_targets() if target.name in names]
    if "avx2" not in runnable:
        pytest.skip("needs AVX2")
    driver = Driver(model, tmp_path, targets=names)
    nnjit.compile(model, tmp_path / "m.nnjit", targets=runnable[:1])
    expected = answers(tmp_path / "m.nnjit", runs)
    assert_same(driver.run(runs, expected[0]), expected)
    monkeypatch.setenv("NNJIT_TARGET", "baseline")
    with nnjit.Runtime() as runtime:  # Without FMA it rounds otherwise, so the bits tell the target.
        assert not np.array_equal(runtime.load(model).run(runs[0])["y"], expected[0][0])


def test_under_qemu_a_core_without_the_features_gets_no_context(tmp_path):
    model, runs, _ = SHIPPED["quantized"]()
    driver = Driver(model, tmp_path, TOOLCHAINS["qemu-static"], targets=["neon-i8mm", "neon-dot"])
    expected, driver.launcher = answers(model, runs), qemu("cortex-a76")
    assert_same(driver.run(runs, expected[0]), expected)
    driver.launcher = qemu("cortex-a53")
    with pytest.raises(AssertionError, match="unsupported processor"):
        driver.run(runs, expected[0])


def test_two_models_and_many_contexts_run_at_once_in_cpp(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    for name, kind in [("first", "convolutional"), ("second", "quantized")]:
        nnjit.export(SHIPPED[kind]().model, tmp_path, name=name)
    source = Path(__file__).with_name("concurrent.cpp")
    call("g++", "-std=c++11", *STRICT, "-I.", source, "first.o", "second.o", "-pthread", folder=tmp_path)
    assert call("./a.out", folder=tmp_path) == "0 differ\n"


def test_the_shared_object_checks_its_arguments(tmp_path):
    nnjit.export(SHIPPED["dynamic"]().model, tmp_path, name="net")
    library, pointer = ctypes.CDLL(tmp_path / "libnet.so"), ctypes.c_void_p
    library.net_create.restype = library.net_create_in.restype = library.net_output_data.restype = pointer
    assert not library.net_create(-1) and not library.net_create_in(None, ctypes.c_size_t(1 << 30))
    assert not library.net_create_in(ctypes.create_string_buffer(100), ctypes.c_size_t(100))
    context, shape = pointer(library.net_create(1)), (ctypes.c_int64 * 3)(1, 2, 16)
    assert library.net_run(context, None, None) == Result.SHAPE_NOT_SET
    for wrong in [(None, 0, shape), (context, 2, shape), (context, -1, shape), (context, 0, None)]:
        assert library.net_set_input_shape(*wrong) == Result.BAD_ARGUMENT
    assert library.net_set_input_shape(context, 0, (ctypes.c_int64 * 3)(-1, 2, 16)) == Result.BAD_SHAPE
    assert library.net_set_input_shape(context, 0, shape) == Result.OK
    assert library.net_run(context, None, None) == library.net_run(None, None, None) == Result.BAD_ARGUMENT
    assert library.net_output_shape(context, 1, shape) == Result.NOT_KNOWN_YET
    assert not library.net_output_data(context, 1)
    assert library.net_set_input_shape(context, 0, (ctypes.c_int64 * 3)(1 << 40, 1 << 40, 16)) == Result.OK
    assert library.net_output_shape(context, 0, shape) == Result.TOO_LARGE
    library.net_destroy(context)
    library.net_destroy(None)


def test_weights_are_read_only_and_nothing_is_writable_and_executable(tmp_path):
    weights = np.arange(100_000, dtype="f")
    model = onnx_model("g (float[100000] x) => (float[100000] y) { y = Add(x, w) }", w=weights)
    nnjit.export(model, tmp_path, name="mapped")
    ctypes.CDLL(tmp_path / "libmapped.so")
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "libmapped" in line]
    sizes = [(int(span.split("-")[1], 16) - int(span.split("-")[0], 16), mode) for span, mode, *_ in rows]
    assert max(sizes)[1] == "r--p" and max(sizes)[0] >= weights.nbytes
    assert not any("w" in mode and "x" in mode for _, mode in sizes)
    assert (tmp_path / "libmapped.so").stat().st_size < weights.nbytes + 100_000


def test_cmake_builds_the_example_and_keeps_a_users_project(tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    nnjit.export(SHIPPED["stateful"]().model, tmp_path, name="sums")
    nnjit.export(SHIPPED["dynamic"]().model, tmp_path, name="other")
    call("cmake", "-B", "build", f"-DCMAKE_C_FLAGS=-std=c99 {' '.join(STRICT)}", folder=tmp_path)
    call("cmake", "--build", "build", folder=tmp_path)
    np.float32([10, 20, 30]).tofile(tmp_path / "x")
    assert call("build/sums_example", "x", folder=tmp_path) == "y, 3 elements: 11 22 33\n"
    assert "at, 0 elements" in call("build/other_example", folder=tmp_path)

    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    nnjit.export(SHIPPED["stateful"]().model, tmp_path, name="sums")
    assert (tmp_path / "CMakeLists.txt").read_text() == "project(mine)"


def test_the_header_describes_tensors_and_no_name_becomes_code(tmp_path):
    TOOLCHAINS["object"].require()
    name = '*/ "; int x;\n#error ??/ \\ é%s'
    graph = nnjit.Graph()
    x = graph.input(
        name, (None, 3), np.int8, nnjit.Quantization(np.float32([0.5, 0.1, 2]), np.int8([1, -2, 3]), 1)
    )
    graph.output("y", graph.op("Neg", x))
    nnjit.export(graph, tmp_path, name="net")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "net.h"
        int main(void) {
            const net_tensor *x = net_input(0);
            printf("%s|%d %d %d|", x->name, x->type == NET_INT8, (int)x->shape[0], (int)x->shape[1]);
            printf("%d %d %d %d", x->scale_count, x->scales[1] == 0.1f, (int)x->zero_points[1],
                   x->quantized_axis);
            printf("|%d|%s", !net_input(1) && !net_output(-1), net_error_text(NET_OUT_OF_MEMORY));
            return 0;
        }
    """)
    call("gcc", "-std=c99", *STRICT, "main.c", folder=tmp_path)
    assert call("./a.out", folder=tmp_path) == f"{name}|1 -1 3|3 1 -2 1|1|out of memory"


@pytest.mark.parametrize("name", ["", "2fast", "my-net", "a b", "net\n", "é", "x;", "pthread", None])
def test_a_name_must_be_a_free_c_identifier(name, tmp_path):
    with pytest.raises(nnjit.InputError, match=r"C identifier|has a function pthread_create"):
        nnjit.export(SHIPPED["stateful"]().model, tmp_path / "out", name=name)
    assert not (tmp_path / "out").exists()


def test_what_needs_python_is_refused_by_name(tmp_path):
    model = onnx_model("""g (float[2] x) => (float[2] y, string[2] words) {
        [spell] words = Cast<to = 8>(x)
        [parse] y = Cast<to = 1>(words)
    }""")
    with pytest.raises(nnjit.UnsupportedError, match=r"(?s)output 'words'.*'spell' \(Cast\) runs in NumPy"):
        nnjit.export(model, tmp_path / "out", name="net")
    custom = onnx_model("g (float[2] x) => (float[2] y) { [mine] y = com.example.Twice(x) }")
    with pytest.raises(nnjit.UnsupportedError, match="'mine'"):
        nnjit.export(custom, tmp_path / "out", name="net", custom_ops={"Twice": lambda x, _: x})
    with pytest.raises(nnjit.InputError, match="one architecture"):
        nnjit.export(model, tmp_path / "out", name="net", targets=["neon", "avx2"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", ["avx2", "neon-i8mm"])
def test_macos_gets_a_mach_o_object(target, tmp_path):
    nnjit.export(SHIPPED["quantized"]().model, tmp_path, name="net", system="macos", targets=[target])
    content = (tmp_path / "net.o").read_bytes()
    assert content.startswith(b"\xcf\xfa\xed\xfe") and b"_net_run\0" in content
    assert not (tmp_path / "libnet.so").exists()


def test_the_keyword_example(corpus, tmp_path):
    TOOLCHAINS["object"].require()
    nnjit.export(corpus / "tflite/mlperf_kws_int8.tflite", tmp_path, name="kws")
    source = Path(__file__).parents[3] / "examples/keywords.c"
    call("gcc", "-std=c99", "-O2", *STRICT, "-I.", source, "kws.o", "-pthread", "-lm", folder=tmp_path)
    assert call("./a.out", corpus / "inputs/yes_1000ms.wav", folder=tmp_path).split()[:3] == [
        "0.00",
        "s",
        "yes",
    ]
    with pytest.raises(AssertionError, match="give a WAV file"):
        call("./a.out", corpus / "inputs/text.png", folder=tmp_path)


@pytest.mark.parametrize("kind", ["concatenated", "grouped", "scattered", "leaky"])
def test_carried_tensors_become_state(kind, tmp_path):
    stream, expected = STREAMS[kind](), []
    with nnjit.load(stream.model) as network, network.execution(carry=stream.carry) as execution:
        for inputs in stream.runs:
            for name, array in inputs.items():
                execution.set_input(name, array)
            expected.append([x for name, x in execution.run().items() if name not in stream.carry])
    runs = [[*inputs.values()] for inputs in stream.runs]
    driver = Driver(
        stream.model, tmp_path, carry=stream.carry, capacity=168, inputs=[stream.runs[0] | stream.zeros]
    )
    assert_same(driver.run([*runs, RESET, *runs], expected[0]), expected * 2, is_exact=False)
    if kind == "concatenated":
        assert driver.run([*runs, runs[1]], expected[0])[-1] == Result.STATE_FULL
        with pytest.raises(nnjit.InputError, match="'past' grows along axis 1"):
            nnjit.export(stream.model, tmp_path, name="net", carry=stream.carry)
