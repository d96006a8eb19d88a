import pytest

from nnjit.backends.cpu import CpuCompiler
from nnjit.codegen.target import runnable_targets
from tests.guarded import Guarded


@pytest.fixture(scope="module", params=[target.name for target in runnable_targets()])
def compiler(request):
    compiler = CpuCompiler(request.param)
    yield compiler
    compiler.close()


@pytest.fixture
def check(compiler):
    """Compiles a function of values, and compares it with the reference on the given inputs."""

    def check(function, *inputs, tolerance=1e-5, **options):
        guarded = Guarded(compiler, function, *inputs, **options)
        guarded.check(*inputs, tolerance=tolerance)
        return guarded

    return check


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.standard_normal(shape, "f")
