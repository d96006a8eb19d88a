from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import nnjit
from tests.runtime import support


@pytest.fixture
def make_runtime(tmp_path_factory):
    """Makes a runtime that finds these backend classes as plug-ins."""

    def make(*backends, **options):
        folder = tmp_path_factory.mktemp("plugins") if backends else ""
        for number, backend in enumerate(backends):
            support.OFFERED[number] = backend
            source = f"from tests.runtime.support import OFFERED\nbackend = OFFERED.pop({number})"
            (folder / f"plugin{number}.py").write_text(source)
        return stack.enter_context(nnjit.Runtime(plugin_path=folder, **options))

    with ExitStack() as stack:
        yield make


@pytest.fixture
def rt(make_runtime):
    return make_runtime()


@pytest.fixture(params=["cpu", "reference"])
def backends(request):
    return list(dict.fromkeys([request.param, "reference"]))


@pytest.fixture
def hold(make_runtime, threads):
    """Asks for the other two fixtures so that it lets go before they wait."""
    operator = support.Hold()
    yield operator
    operator.released.set()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool
