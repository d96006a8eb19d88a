import gc
import itertools
import os
import pickle
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime import soak
from tests.runtime.support import (
    X,
    layers,
    layers_of,
    model,
    run_script,
)

WIDE = "g (float[1, 1100] x) => (float[1, 1000] y) { y = MatMul(x, w) }"
needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="uses fork, signals and limits as Linux has them"
)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """Its time grows with the rows of its input: about 80 GFLOP for 40,000 of them."""
    steps = " ".join(f"x{n + 1} = MatMul(t{n}, w) t{n + 1} = Tanh(x{n + 1})" for n in range(16))
    path = tmp_path_factory.mktemp("long") / "long.onnx"
    w = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16
    path.write_bytes(model(f"g (float[n, 256] t0) => (float[n, 256] t16) {{ {steps} }}", w=w))
    return path


def test_pickle(rt, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(
        onnx.load_from_string(layers()), path, save_as_external_data=True, location="w", size_threshold=0
    )
    with rt.load(path, ["cpu", "reference"], hints={"Relu": "reference"}, shapes={"x": (1, 4)}) as net:
        data, placement = pickle.dumps(net), net.placement
    (tmp_path / "w").unlink()
    with pickle.loads(data) as twin:
        assert_array_equal(twin.run(X)["y"], layers_of(X))
        assert (twin.placement, twin.inputs) == (placement, net.inputs)
    with pytest.raises(nnjit.StateError):
        pickle.dumps(net)


@needs_linux
def test_fork_with_runs_in_flight(long_model):
    script = """
        import os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        rt = nnjit.Runtime(workers=1)
        net, x = rt.load(sys.argv[1], threads=2), np.ones((64, 256), np.float32)
        expected, ex = net.run(x)["t16"], net.execution()
        ex.set_input(0, np.ones((4000, 256), np.float32))
        caller = threading.Thread(target=net.run, args=[np.ones((4000, 256), np.float32)])
        caller.start(), ex.start(), net.submit(x)
        if not (child := os.fork()):
            ex.set_input(0, x)
            results = [net.run(x), net.submit(x).result(), ex.run(), rt.load(sys.argv[1], threads=2).run(x)]
            rt.close()
            os._exit(not all(np.array_equal(result["t16"], expected) for result in results))
        print(os.waitpid(child, 0)[1], np.allclose(ex.wait()["t16"][:64], expected))
    """
    assert run_script(script, long_model) == "0 True"


@needs_linux
def test_ctrl_c_ends_a_long_run(long_model):
    script = """
        import signal
        net, x = nnjit.load(sys.argv[1], threads=2), np.ones((40_000, 256), np.float32)
        expected, net.profiler.enabled = net.run(x[:8])["t16"], True
        net.run(x[:8])
        steps = len(net.profiler.events)
        net.profiler.clear()
        signal.signal(signal.SIGPROF, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_PROF, 0.05)  # CPU time, which a busy machine does not stretch.
            net.run(x)
        except KeyboardInterrupt:
            print(len(net.profiler.events) < steps, np.array_equal(net.run(x[:8])["t16"], expected))
        net.close()
    """
    assert run_script(script, long_model) == "True True"


def is_interrupted(work, moment):
    """Python delivers a signal as a function begins or a built-in one returns. This picks one such moment."""
    moments = itertools.count()

    def strike(frame, event, argument):
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # A new Python shows a profiler this call, but `with` allows no signal after it.
        if event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>" and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("way", ["network", "buffer", "execution"])
def test_ctrl_c_at_any_moment_leaves_the_network_usable_and_closable(way):
    net = nnjit.load(layers())
    ex, buffer = net.execution(), net.import_buffer(X)
    ex.set_input(0, buffer)
    run = {"network": lambda: net.run(X), "buffer": lambda: net.run(buffer), "execution": ex.run}[way]
    for moment in itertools.count():
        assert_array_equal(run()["y"], layers_of(X))
        if not is_interrupted(run, moment):
            break
    assert moment > 5
    for closable in (buffer, ex, net):
        closable.close()


def test_the_interpreter_exits_with_runs_pending(long_model):
    script = """
        import time
        net = nnjit.Runtime(workers=2).load(sys.argv[1], threads=2)
        x = net.import_buffer(np.ones((4000, 256), np.float32))
        futures = [net.submit(x) for _ in range(1000)]
        while not futures[0].running() and not futures[0].done():
            time.sleep(0.001)
        print("leaving")
    """
    assert run_script(script, long_model) == "leaving"


@needs_linux
def test_running_out_of_memory_raises(long_model, cache_dir):
    script = """
        import os, resource
        net, x = nnjit.load(sys.argv[1], threads=2), np.zeros((400_000, 256), np.float32)
        expected = net.run(x[:8])["t16"]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 200_000_000, resource.RLIM_INFINITY))
        for attempt in (lambda: net.run(x), lambda: net.run(x[:, ::-1]), lambda: net.submit(x)):
            try:
                attempt()
            except nnjit.BackendError as error:
                print("out of memory" in str(error), end=" ")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 30_000_000, resource.RLIM_INFINITY))
        try:
            os.environ["NNJIT_TARGET"] = "baseline"
            nnjit.Runtime().load(sys.argv[1], threads=2)
        except nnjit.BackendError as error:
            print("too little is left for the compiler" in str(error), end=" ")
        print(np.array_equal(net.run(x[:8])["t16"], expected))
    """
    assert run_script(script, long_model) == "True True True True True"


@needs_linux
def test_idle_threads_sleep(long_model):
    script = """
        import os, threading, time
        net = nnjit.load(sys.argv[1], threads=2)
        net.submit(np.ones((256, 256), np.float32)).result()
        others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
        while not all("sleeping" in open(f"/proc/self/task/{t}/status").read() for t in others):
            time.sleep(0.01)
        print(len(others) >= 2)
    """
    assert run_script(script, long_model) == "True"


@needs_linux
def test_fork_while_another_thread_unloads(long_model):
    script = """
        import os, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        net, is_held, may_go = nnjit.load(sys.argv[1], threads=2), threading.Event(), threading.Event()
        net._runner.free = lambda: (is_held.set(), may_go.wait())
        threading.Thread(target=net.close).start()
        is_held.wait()
        if not (child := os.fork()):
            net.close()
            os._exit(0)
        may_go.set()
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(script, long_model) == "0"


def test_many_threads_doing_everything_at_once():
    report = soak.soak(soak.small_models(), threads=6, rounds=40)
    assert report["runs"] > 100 and report["loads"] > len(soak.small_models())


@needs_linux
def test_fork_during_another_threads_first_imports(long_model):
    script = """
        import os, signal, threading, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        # Python runs only the later fork hook of a module that is imported while the fork waits.
        sys.unraisablehook = lambda ignored: None
        os.environ["NNJIT_CACHE_MB"] = "0"
        threading.Thread(target=nnjit.load, args=[sys.argv[1]]).start()
        while "nnjit.compiler" not in sys.modules:
            time.sleep(0.0001)
        if not (child := os.fork()):
            signal.alarm(200)
            os._exit(nnjit.load(sys.argv[1]).run(np.zeros((1, 256), np.float32))["t16"].any().item())
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(script, long_model) == "0"


def test_a_thread_that_outlives_the_main_one_can_load_and_run(long_model):
    script = """
        import os, threading
        os.environ["NNJIT_CACHE_MB"] = "0"
        def work():
            threading.main_thread().join()
            print(nnjit.load(sys.argv[1], threads=2).run(np.zeros((64, 256), np.float32))["t16"].any())
        threading.Thread(target=work).start()
    """
    assert run_script(script, long_model) == "False"


def test_the_interpreter_exits_while_a_daemon_thread_runs(long_model):
    script = """
        import threading
        net, has_run = nnjit.load(sys.argv[1], threads=2), threading.Event()
        def work():
            while net.run(np.zeros((8, 256), np.float32)):
                has_run.set()
        threading.Thread(target=work, daemon=True).start()
        print(has_run.wait())
    """
    assert run_script(script, long_model) == "True"


@needs_linux
def test_a_network_holds_no_file_descriptor(rt, tmp_path, cache_dir):
    proto = onnx.load_from_string(model(WIDE, w=np.ones((1100, 1000), np.float32)))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="w")
    rt.load(tmp_path / "model.onnx")
    before = len(os.listdir("/proc/self/fd"))
    networks = [rt.load(tmp_path / "model.onnx") for _ in range(10)]
    assert all(net.run(np.ones((1, 1100), np.float32))["y"].min() == 1100 for net in networks)
    assert len(os.listdir("/proc/self/fd")) == before


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("size", ["4096"])
def test_a_timeout_ends_one_long_matmul(rt, size, threads):
    square = f"float[{size}, {size}]"
    net = rt.load(
        model(f"g ({square} a, {square} b) => ({square} y) {{ y = MatMul(a, b) }}"), threads=threads
    )
    x = np.ones((4096, 4096), np.float32)
    with pytest.raises(TimeoutError):
        net.run([x, x], timeout=0.02)


def test_a_load_leaves_the_collector_as_it_was(cache_dir, long_model):
    before = gc.get_threshold()
    assert not nnjit.load(long_model).cached
    assert gc.get_threshold() == before
