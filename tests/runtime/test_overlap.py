"""Independent branches on different backends run at the same time. Meetings prove that, and no clock."""

import os
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nnjit
from nnjit.runtime import overlap
from tests.compilers import gpu_compiler
from tests.runtime.support import PATIENCE, Device, mock_backend, model, run_script

X = np.float32(np.arange(512 * 64).reshape(512, 64) % 7 - 3)
W = np.float32(np.arange(64 * 64).reshape(64, 64) % 3 - 1)


def branches(join="Add(left, right)", rows="n"):
    text = f"""branches (float[{rows}, 64] x) => (float[{rows}, 64] y) {{
        [stem] shared = Mul(x, x)
        [first] hidden = MatMul(shared, w)
        [second] left = MatMul(hidden, w)
        [negate] negative = Neg(shared)
        [larger] right = Max(negative, x)
        [join] y = {join}
    }}"""
    return model(text, w=W)


def branches_of(x):
    return (x * x) @ W @ W + np.maximum(-x * x, x)


def hints(left, right, stem, join):
    return {"MatMul": left, "Neg": right, "Max": right, "stem": stem, "join": join}


def watched(name, on_call, ops=("MatMul", "neg"), **members):
    """A backend that calls `on_call` before each partition that holds one of `ops`."""

    def compile(self, partition):
        kernel, is_watched = self.plain_compile(partition), any(x.op in ops for x in partition.nodes)
        return lambda *tensors: (is_watched and on_call(), kernel(*tensors))

    return mock_backend(name, compile=compile, **members)


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(overlap, "_LEAST_NS", 0)


@pytest.fixture
def late(monkeypatch):
    """A background step begins only once the run has reached its join."""
    gates, join, perform = {}, overlap.Overlap.join, overlap._Span.perform

    def open_gate(self, step):
        gates.setdefault(self.joins[step], threading.Semaphore(0)).release()
        return join(self, step)

    def wait_at_gate(self, *others):
        assert gates.setdefault(self, threading.Semaphore(0)).acquire(timeout=PATIENCE)
        return perform(self, *others)

    monkeypatch.setattr(overlap.Overlap, "join", open_gate)
    monkeypatch.setattr(overlap._Span, "perform", wait_at_gate)


@pytest.mark.parametrize("join", ["Add(left, right)", "Add(right, left)"])
@pytest.mark.parametrize("ends", ["aa", "ab", "ba", "bb", "cc"])
def test_two_plugins_meet(make_runtime, always, ends, join):
    meet, memories = threading.Barrier(2, timeout=PATIENCE).wait, [Device("chip")]
    rt = make_runtime(watched("a", meet), watched("b", meet, memories=memories))
    ends = [name.replace("c", "cpu") for name in ends]
    net = rt.load(branches(join, 512), ["a", "b", "cpu"], hints=hints("a", "b", *ends))
    for x in (X, -X):
        assert_array_equal(net.run(x)["y"], branches_of(x))


def test_opencl_meets_a_plugin(make_runtime, always, monkeypatch):
    gpu_compiler("opencl").close()
    from nnjit.devices.opencl import executable

    meet, launch = threading.Barrier(2, timeout=PATIENCE).wait, executable._Launcher.launch
    monkeypatch.setattr(executable._Launcher, "launch", lambda *given: (meet(), launch(*given))[1])
    rt = make_runtime(watched("a", meet))
    net = rt.load(
        branches(), ["cpu", "opencl", "a"], hints=hints("opencl", "a", "cpu", "cpu"), shapes={"x": X.shape}
    )
    for x in (X, -X):
        assert_array_equal(net.run(x)["y"], branches_of(x))


@pytest.mark.parametrize("backend", ["a", "opencl"])
def test_the_calling_thread_reuses_no_memory_of_a_late_partition(
    make_runtime, always, late, backend, tmp_path
):
    if backend == "opencl":
        gpu_compiler("opencl").close()
    text = """g (float[n, 512, 64] x) => (float[n, 512, 64] y) {
        shared = Softmax(x)
        [first] hidden = MatMul(shared, w)
        [second] left = MatMul(hidden, w)
        a = Softmax<axis = 1>(shared)  b = Softmax(a)  c = Softmax<axis = 1>(b)  right = Softmax(c)
        y = Sub(right, left)
    }"""
    rt, source = make_runtime(mock_backend("a")), model(text, w=W)
    nets = [rt.load(source, ["cpu", backend], hints={"MatMul": backend})]
    if backend == "opencl":
        nets[0].save(tmp_path / "m.nnjit")
        nets.append(rt.load(tmp_path / "m.nnjit"))
    for net in nets:
        assert net._runner.variants.main().program["overlaps"]
        for x in (X[None], np.stack([X, -X, X])):
            assert_allclose(net.run(x)["y"], rt.load(source, ["reference"]).run(x)["y"], atol=1e-4)


def test_a_failure_in_the_background_is_the_runs(make_runtime, always):
    problems = [ArithmeticError("no luck")]

    def fail():
        if problems:
            raise problems.pop()

    rt = make_runtime(watched("a", fail))
    net = rt.load(branches(rows=512), ["cpu", "a"], hints={"MatMul": "a"})
    with pytest.raises(nnjit.BackendError, match=r"backend 'a' failed.*no luck"):
        net.run(X)
    assert_array_equal(net.run(X)["y"], branches_of(X))


def test_a_failed_run_waits_for_the_background(make_runtime, always):
    started, ended = threading.Event(), []

    def linger():
        started.set()
        time.sleep(0.05)
        ended.append(True)

    def fail(inputs, attributes):
        assert started.wait(PATIENCE)
        raise KeyboardInterrupt

    text = """g (float[512, 64] x) => (float[512, 64] left, float[512, 64] right) {
        left = MatMul(x, w)  right = test.Fail(x)
    }"""
    rt = make_runtime(watched("a", linger))
    net = rt.load(model(text, w=W), ["a", "reference"], custom_ops={"Fail": fail})
    with pytest.raises(KeyboardInterrupt):
        net.run(X)
    assert ended


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_a_partition_is_in_flight():
    source = """
        import os, signal, tempfile, threading, warnings
        from tests.runtime import support
        from tests.runtime.test_overlap import X, branches, branches_of, overlap, watched
        warnings.simplefilter("ignore", DeprecationWarning)
        meet, parent = threading.Barrier(2).wait, os.getpid()
        support.OFFERED[0] = watched("a", lambda: os.getpid() == parent and (meet(), meet()))
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/a.py", "w") as file:
                file.write("from tests.runtime.support import OFFERED; backend = OFFERED[0]")
            rt = nnjit.Runtime(plugin_path=folder)
            net = rt.load(branches(rows=512), ["cpu", "a"], hints={"MatMul": "a"})
        ex = net.execution()
        ex.set_input(0, X)
        ex.start()
        meet()
        if not os.fork():
            signal.alarm(60)
            overlap._LEAST_NS = 10**12
            os._exit(np.array_equal(ex.run()["y"], branches_of(X)))
        meet()
        print(os.waitstatus_to_exitcode(os.wait()[1]), np.array_equal(ex.wait()["y"], branches_of(X)))
    """
    assert run_script(source) == "1 True"


def test_a_bad_index_on_the_gpu_names_its_node(rt, always):
    gpu_compiler("opencl").close()
    text = """g (float[512, 64] x, int64[512] at) => (float[512, 64] left, float[512, 64] right) {
        [pick] left = Gather(x, at)  right = Softmax(x)
    }"""
    net, at = rt.load(model(text), ["cpu", "opencl"], hints={"pick": "opencl"}), np.arange(512)
    assert net._runner.variants.main().program["overlaps"]
    with pytest.raises(nnjit.InputError, match="out of range in 'pick'"):
        net.run([X, at + 1])
    assert_array_equal(net.run([X, at])["left"], X)


def test_no_partition_passes_a_size_that_data_decides(make_runtime, always):
    text = """g (float[512, 64] x) => (float[512, 64] left, float[m, 64] right) {
        [first] left = MatMul(x, w)
        tops = ReduceMax<keepdims = 0>(x, one)  above = Greater(tops, two)
        rows = Compress<axis = 0>(x, above)
        [second] hidden = MatMul(rows, w)
        right = Softmax(hidden)
    }"""
    rt, source = make_runtime(mock_backend("a", ["MatMul"])), model(text, w=W, one=[1], two=np.float32(2))
    net, reference = rt.load(source, ["a", "cpu", "reference"]), rt.load(source, ["reference"])
    for x in (X, X * np.float32(np.arange(512) % 3)[:, None] / 2, X * 0):
        for name, expected in reference.run(x).items():
            assert_allclose(net.run(x)[name], expected, atol=1e-6)


def test_a_reader_that_ignores_the_overlaps_runs_the_steps_in_turn(make_runtime):
    threads = []
    rt = make_runtime(watched("a", lambda: threads.append(threading.current_thread())))
    net = rt.load(branches(rows=512), ["cpu", "a"], hints={"MatMul": "a"})
    assert net._runner.variants.main().program.pop("overlaps")
    assert_array_equal(net.run(X)["y"], branches_of(X))
    assert threads == [threading.current_thread()]


def test_concurrent_callers_and_the_profiler(make_runtime, always, threads):
    net = make_runtime(mock_backend("a")).load(branches(), ["cpu", "a"], hints={"MatMul": "a"})
    given = [X[:rows] for rows in range(505, 513)]
    with net.profiler as profiler:
        for x, found in zip(given, threads.map(net.run, given), strict=True):
            assert_array_equal(found["y"], branches_of(x))
    assert sum(event.backend == "a" for event in profiler.events) == len(given)


def test_a_run_needs_no_thread(make_runtime, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    net = make_runtime(mock_backend("a")).load(branches(rows=512), ["cpu", "a"], 1, hints={"MatMul": "a"})
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert_array_equal(net.run(X)["y"], branches_of(X))


def test_short_steps_stay_on_the_calling_thread(make_runtime, monkeypatch):
    monkeypatch.setattr(overlap, "_LEAST_NS", PATIENCE * 10**9)
    threads = []
    rt = make_runtime(watched("a", lambda: threads.append(threading.current_thread())))
    net = rt.load(branches(rows=512), ["cpu", "a"], hints={"MatMul": "a"})
    for _ in range(2):
        assert_array_equal(net.run(X)["y"], branches_of(X))
    assert [thread is threading.current_thread() for thread in threads] == [False, True]
    rt.close()
    assert not threads[0].is_alive()


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_on_random_backends(make_runtime, always, late, monkeypatch, seed):
    monkeypatch.setattr("nnjit.compiler.overlap._LEAST_WORK", 0)
    rng, names = np.random.default_rng(seed), ["cpu", "a", "b", "c", "reference"]
    chip, shared = Device("chip"), Device("shared", ["host pointer"], ["host pointer"])
    rt = make_runtime(
        mock_backend("a"), mock_backend("b", memories=[chip]), mock_backend("c", memories=[shared, chip])
    )
    values, lines = [np.float32(rng.integers(-3, 4, (3, 5)))], []
    for index in range(1, 40):
        op, (a, b) = rng.choice(["Add", "Max", "Neg"]), rng.integers(max(0, index - 6), index, 2)
        values.append(
            {"Add": values[a] + values[b], "Max": np.maximum(values[a], values[b]), "Neg": -values[a]}[op]
        )
        lines.append(f"[n{index}] v{index} = {op}(v{a}{f', v{b}' * (op != 'Neg')})")
    wanted = [11, 23, *range(35, 40)]
    text = f"g (float[3, 5] v0) => ({', '.join(f'float[3, 5] v{i}' for i in wanted)}) {{ {' '.join(lines)} }}"
    net = rt.load(model(text), names, hints={f"n{i}": str(rng.choice(names)) for i in range(1, 40)})
    assert net._runner.variants.main().program["overlaps"]
    for _ in range(2):
        assert_array_equal([*net.run(values[0]).values()], [values[i] for i in wanted])
