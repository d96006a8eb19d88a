import pytest

from tests.compiler.gpu.emulator import EmulatedCompiler
from tests.compilers import GPU_BACKENDS, gpu_compiler


@pytest.fixture(scope="module", params=[*GPU_BACKENDS, pytest.param("emulator", marks=pytest.mark.slow)])
def compiler(request):
    """Each GPU backend that works, and the CUDA kernels on the host."""
    return EmulatedCompiler() if request.param == "emulator" else gpu_compiler(request.param)
