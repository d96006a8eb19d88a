"""nnjit on Windows, through its public behaviour. `make test-windows` runs these tests under Wine."""

import sys

import pytest


@pytest.fixture(autouse=True)
def _needs_windows():
    if sys.platform != "win32":
        pytest.skip("needs Windows: run `make test-windows`")
