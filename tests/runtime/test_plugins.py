import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nnjit
from tests.runtime.support import (
    PATIENCE,
    WEIGHTS,
    X,
    affine,
    mock_backend,
    model,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
PLUGIN = "import nnjit\nclass backend(nnjit.Backend):\n    name, api_version, device = {!r}, {}, __file__\n"


def write_plugin(path, name, version=nnjit.BACKEND_API):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PLUGIN.format(name, version))


def plugins(**arguments):
    with nnjit.Runtime(**arguments) as rt:
        return {name: info for name, info in rt.backends.items() if info.origin != "built-in"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")
    setuptools = [d.version for d in importlib.metadata.distributions(name="setuptools")]
    can_build_here = setuptools and int(setuptools[0].partition(".")[0]) > 70
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder / "site", source]
    subprocess.run(command + ["--no-build-isolation"] * bool(can_build_here), check=True)
    return folder / "site"


def test_the_example_has_all_three_kinds_of_edge(installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        [abs] a = Abs(x)  [product] b = MatMul(a, w)  [relu] c = Relu(b)  [neg] y = Neg(c) }"""
    with nnjit.Runtime() as rt:
        assert "entry point" in rt.backends["matrix"].origin and rt.backends["vector"].version == "1.0"
        net = rt.load(model(text, w=WEIGHTS), ["matrix", "vector", "cpu"])
        assert [(e.consumer, e.source, e.target, e.strategy) for e in net.edges] == [
            ("product", "host", "mapped", "copy"),
            ("relu", "mapped", "mapped", "direct"),
            ("neg", "mapped", "host", "export"),
        ]
        for x in (X, np.repeat(X, 300, 0)):
            assert_array_equal(net.run(x)["y"], -np.maximum(abs(x) @ WEIGHTS, 0))


def test_the_order_of_claims(installed, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    for file, name in [
        ("a.py", "cpu"),
        ("b.py", "vector"),
        ("c/__init__.py", "own"),
        ("d.py", "own"),
        ("e.py", "last"),
    ]:
        write_plugin(tmp_path / file, name)
    with pytest.warns(nnjit.Warning, match="is taken") as caught:
        found = plugins(plugin_path=[tmp_path])
    assert list(found) == ["matrix", "vector", "own", "last"] and len(caught) == 3
    assert found["own"].origin == str(tmp_path / "c") and "entry point" in found["vector"].origin


def test_where_plugins_are_looked_for(tmp_path, monkeypatch):
    for name in ("here", "first", "second"):
        write_plugin(tmp_path / name / "plugin.py", name)
    monkeypatch.chdir(tmp_path / "here")
    assert not plugins()
    monkeypatch.setenv("NNJIT_PLUGIN_PATH", f"{tmp_path / 'first'}{os.pathsep * 2}{tmp_path / 'second'}")
    assert list(plugins()) == ["first", "second"]
    assert list(plugins(plugin_path=tmp_path / "second")) == ["second"] and not plugins(plugin_path=[])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import absent_module", "absent_module"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "no attribute"),
        ("backend = int", "not a subclass"),
        (PLUGIN.format("", (1, 0)), "name"),
        (PLUGIN.format("a", (2, 0)), r"API 2\.0"),
        (PLUGIN.format("a", (0, 0)), r"API 0\.0"),
        (PLUGIN.format("a", (1, nnjit.BACKEND_API[1] + 1)), "API"),
    ],
    ids=[
        "import",
        "syntax",
        "exit",
        "empty",
        "class",
        "nameless",
        "later major",
        "earlier major",
        "later minor",
    ],
)
def test_a_bad_plugin_gives_one_warning(tmp_path, source, words):
    (tmp_path / "bad.py").write_text(source)
    write_plugin(tmp_path / "good.py", "good", (1, 0))
    with pytest.warns(nnjit.Warning, match=f"bad.py.*{words}") as caught:
        assert list(plugins(plugin_path=tmp_path)) == ["good"]
    assert len(caught) == 1


def test_a_missing_folder_warns_and_a_missing_driver_does_not(tmp_path):
    with pytest.warns(nnjit.Warning, match="absent") as caught:
        assert not plugins(plugin_path=tmp_path / "absent")
    assert len(caught) == 1


def hooked(name, log, failing=None):
    def hook(event):
        def call(self, network):
            log.append((name, event, network))
            if event == failing:
                raise OSError("unplugged")

        return call

    events = ("before_load", "after_load", "before_unload", "after_unload", "after_run")
    return mock_backend(name, **{event: hook(event) for event in events})


def test_hooks_tell_of_networks_that_list_the_backend(make_runtime, hold):
    log = []
    rt = make_runtime(hooked("a", log))
    rt.load(affine()).run(X)
    hold.released.set()
    with hold.load(rt, ["reference", "a"]) as net:
        net.run(X)
        assert net.submit(X * np.nan).exception(PATIENCE)
    events = ["before_load", "after_load", "after_run", "after_run", "before_unload", "after_unload"]
    assert log == [("a", event, 1) for event in events]


def test_an_error_in_a_load_hook_fails_the_load(make_runtime):
    log = []
    rt = make_runtime(hooked("a", log), hooked("b", log, "before_load"), hooked("c", log))
    with pytest.raises(nnjit.BackendError, match=r"before_load of backend 'b'.*unplugged"):
        rt.load(affine(), ["a", "b", "c"])
    assert [entry[:2] for entry in log] == [
        ("a", "before_load"),
        ("b", "before_load"),
        ("a", "before_unload"),
        ("a", "after_unload"),
    ]


def test_an_error_in_an_unload_hook_only_warns(make_runtime):
    log = []
    rt = make_runtime(hooked("a", log, "before_unload"))
    with pytest.warns(nnjit.Warning, match="unplugged"):
        rt.load(affine(), ["a"]).close()
    assert log[-1][1] == "after_unload" and not rt.networks and rt.counters["unloads"] == 1


def test_each_runtime_makes_its_own_instance(make_runtime):
    made = []
    backend = mock_backend("a", __init__=lambda self: made.append(self))
    make_runtime(backend), make_runtime(backend)
    assert len(set(made)) == 2
