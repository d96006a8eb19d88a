import pytest

from nnjit.codegen.target import runnable_targets
from tests.compilers import open_compiler


@pytest.fixture(scope="module", params=[target.name for target in runnable_targets()])
def compiler(request):
    with open_compiler(request.param) as compiler:
        yield compiler
