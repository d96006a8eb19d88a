import tracemalloc

import numpy as np

import nnjit
from tests.runtime.support import X, affine, model


def test_alone_it_runs_the_graph_as_imported(monkeypatch, cache_dir):
    monkeypatch.delattr("nnjit.compiler.optimize.optimize")
    with nnjit.load(affine(), ["reference"]) as net, net.profiler as profiler:
        net.run(X)
    assert [event.nodes for event in profiler.events if event.kind == "step"] == [
        ("scale",),
        ("clip",),
        ("shift",),
    ]
    assert not cache_dir.exists()


def test_a_tensor_is_dropped_after_its_last_reader():
    steps = " ".join(f"x{n + 1} = Neg(x{n})" for n in range(50))
    net, x = (
        nnjit.load(model(f"g (float[n] x0) => (float[n] x50) {{ {steps} }}"), ["reference"]),
        np.ones(1_000_000, np.float32),
    )
    tracemalloc.start()
    try:
        assert net.run(x)["x50"].min() == 1 and tracemalloc.get_traced_memory()[1] < 12 * x.nbytes
    finally:
        tracemalloc.stop()
