import pytest

from tests.compiler.formats.onnx.microsoft.support import Way

WAYS = [
    pytest.param(Way(["reference"]), id="reference"),
    pytest.param(Way(["cpu", "reference"]), id="cpu", marks=pytest.mark.slow),
    pytest.param(Way(["cpu", "reference"], is_open=True), id="cpu-open", marks=pytest.mark.slow),
]


@pytest.fixture(params=WAYS)
def way(request):
    return request.param
