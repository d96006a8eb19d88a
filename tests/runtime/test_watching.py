import asyncio
import json
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import (
    PATIENCE,
    Device,
    X,
    affine,
    affine_of,
    layers,
    layers_of,
    mock_backend,
    model,
)


def test_the_profiler_records_runs_steps_and_copies(make_runtime):
    rt = make_runtime(mock_backend("mock", ["max"], [Device("device")]))
    net, other = rt.load(layers(), ["mock", "cpu"]), rt.load(layers())
    net.run(X)
    with net.profiler as profiler:
        net.run(X), other.run(X)
    net.run(X)
    *parts, run = profiler.events
    assert [(e.kind, e.backend, e.nodes) for e in parts] == [
        ("step", "cpu", ("first",)),
        ("copy", "", ()),
        ("step", "mock", ("relu",)),
        ("copy", "", ()),
        ("step", "cpu", ("second",)),
    ]
    assert run.kind == "run" and {(e.run, e.thread) for e in parts} == {(run.run, threading.get_ident())}
    times = [
        run.start,
        *(t for e in parts for t in (e.start, e.start + e.duration)),
        run.start + run.duration,
    ]
    assert times == sorted(times) and parts[0].flops >= 32 and parts[0].traffic
    assert not profiler.enabled and not other.profiler.events
    profiler.clear()
    assert not profiler.events


def test_summary_and_trace(rt, tmp_path, backends):
    net = rt.load(layers().replace(b"first", b"\x1b[2Jx"), backends)
    with net.profiler:
        net.run(X), net.run(X)
    summary = net.profiler.summary()
    assert "second" in summary and "2 runs" in summary and "\x1b" not in summary
    net.profiler.save(tmp_path / "trace.json")
    spans = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(spans) == len(net.profiler.events) and all(s["ph"] == "X" and s["dur"] >= 0 for s in spans)
    assert any("\x1b[2Jx" in s["args"]["nodes"] for s in spans)


def test_every_kind_of_run_is_profiled(rt, threads):
    net = rt.load(layers())
    ex, net.profiler.enabled = net.execution(), True
    ex.set_input(0, X)
    net.run(X), threads.submit(net.run, X).result(), net.submit(X).result(), asyncio.run(net.run_async(X))
    ex.run(), ex.start(), ex.wait()
    for kind in ("run", "step"):
        assert len({event.run for event in net.profiler.events if event.kind == kind}) == 6


def test_the_record_is_bounded(rt, monkeypatch):
    monkeypatch.setattr("nnjit.runtime.profiling._MOST_EVENTS", 10)
    net = rt.load(layers())
    with net.profiler:
        for _ in range(20):
            net.run(X)
    assert len(net.profiler.events) == 10 and net.profiler.events[-1].run == 19


def test_a_plain_run_is_not_supervised(rt, monkeypatch):
    net = rt.load(layers())
    with net.profiler, rt.timeline.subscribe(len):
        net.run(X)
    monkeypatch.delattr("nnjit.runtime.context.Context._run_controlled")
    assert_array_equal(net.run(X)["y"], layers_of(X))


def test_the_debug_callback_sees_every_tensor(rt, backends, monkeypatch):
    text = """g (float[1, 2, 3, 3] x) => (float[1, 1, 3, 3] y) {
        [last] y = Sub(a, b)  [conv] c = Conv(x, w)  [relu] r = Relu(c)
        [split] a, b = Split<axis = 1, num_outputs = 2>(r) }"""
    net, seen = rt.load(model(text, w=np.float32([[1, 0], [0, -2]]).reshape(2, 2, 1, 1)), backends), []
    x = np.arange(18, dtype=np.float32).reshape(1, 2, 3, 3) - 12
    net.set_debug_callback(lambda node, slot, array: seen.append((node.name, node.outputs[slot], array)))
    outputs = net.run(x)
    assert [entry[:2] for entry in seen] == [
        ("conv", "c"),
        ("relu", "r"),
        ("split", "a"),
        ("split", "b"),
        ("last", "y"),
    ]
    assert_array_equal(seen[0][2], x * np.float32([1, -2]).reshape(2, 1, 1))
    assert not any(array.flags.writeable for *_, array in seen) and not np.shares_memory(
        seen[-1][2], outputs["y"]
    )
    net.set_debug_callback(None)
    monkeypatch.delattr("nnjit.compiler.compile.compile_graph")
    assert list(outputs) == ["y"] and np.array_equal(net.run(x)["y"], outputs["y"]) and len(seen) == 5


def test_an_error_in_the_callback_fails_that_run_only(rt):
    net, errors = rt.load(affine()), [KeyError("mine")]

    def callback(*_):
        if errors:
            raise errors.pop()

    net.set_debug_callback(callback)
    with pytest.raises(KeyError, match="mine"):
        net.run(X)
    assert_array_equal(net.run(X)["y"], affine_of(X))
    assert rt.counters["inferences"] == 1


def test_counters(rt):
    net, usable = rt.load(affine()), len(rt.backends)
    net.run(X)
    for failing in (lambda: rt.load(b"junk"), lambda: net.run(X[0]), lambda: rt.unload(5)):
        with pytest.raises(nnjit.Error):
            failing()
    expected = {
        "loads": 1,
        "unloads": 0,
        "backends_registered": usable,
        "backends_unregistered": 0,
        "inferences": 1,
    }
    assert rt.counters == expected
    with pytest.raises(TypeError):
        rt.counters["loads"] = 0
    rt.close()
    assert rt.counters == expected | {"unloads": 1, "backends_unregistered": usable}


def test_the_timeline_replays_and_then_follows(rt, make_runtime):
    first, events = rt.load(affine(), hints={"Relu": "reference"}), []
    with rt.timeline.subscribe(events.append), rt.load(layers(), ["reference"]) as second:
        second.run(X)
    first.run(X)
    assert json.loads(json.dumps(events)) == events
    assert [event["type"] for event in events] == [
        "structure",
        "structure",
        "run_start",
        *["step_start", "step_end"] * 3,
        "run_end",
        "unload",
    ]
    assert [event["network"] for event in events] == [first.guid] + [second.guid] * 10
    assert [event["time"] for event in events] == sorted(event["time"] for event in events)
    assert [(node["name"], node["backend"]) for node in events[0]["nodes"]] == [
        ("scale", "cpu"),
        ("clip", "reference"),
        ("shift", "cpu"),
    ]
    assert [edge["tensor"] for edge in events[0]["edges"]] == ["doubled", "positive"] and events[0][
        "backends"
    ] == ["cpu", "reference"]
    assert make_runtime().load(affine()).guid != first.guid


def test_subscribing_during_loads_has_no_gap_or_repeat(rt, threads):
    data, logs = affine(), []

    def churn():
        for _ in range(25):
            rt.load(data, ["reference"]).close()

    kept, churning = rt.load(data, ["reference"]), [threads.submit(churn) for _ in range(3)]
    while len(logs) < 50:
        logs.append([])
        rt.timeline.subscribe(logs[-1].append)
        time.sleep(0.001)
    for future in churning:
        future.result(PATIENCE)
    kept.close()
    for log in logs:
        for guid in {kept.guid, *(event["network"] for event in log)}:
            assert [event["type"] for event in log if event["network"] == guid] == ["structure", "unload"]


def test_a_subscriber_that_raises_is_dropped(rt):
    calls = []
    rt.timeline.subscribe(lambda event: calls.append(event) or 1 / 0)
    with pytest.warns(nnjit.Warning, match="ZeroDivisionError"):
        net = rt.load(affine())
    assert net.run(X) and len(calls) == 1


def test_a_subscriber_may_use_the_runtime(rt):
    types = []

    def react(event):
        types.append(event["type"])
        if event["type"] == "structure":
            rt.networks[event["id"]].close()

    rt.timeline.subscribe(react)
    rt.load(affine())
    assert types == ["structure", "unload"]
