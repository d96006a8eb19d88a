import pytest

from tests.compilers import CPU_TARGETS, open_compiler


@pytest.fixture(scope="module", params=CPU_TARGETS)
def compiler(request):
    with open_compiler(request.param) as compiler:
        yield compiler
