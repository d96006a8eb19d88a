import ctypes

import numpy as np
import pytest

from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.library import machine_code
from nnjit.host import runnable_targets
from nnjit.mapping import Code


@pytest.fixture(params=runnable_targets(), ids=lambda target: target.name)
def jit(request):
    """Compiles `generate(k, *parameters)` into a function of integers and arrays, which pass as addresses."""

    def jit(generate):
        count = generate.__code__.co_argcount - 1
        k = IRBuilder(request.param, count)
        result = generate(k, *map(k.parameter, range(count)))
        k.leave_if(True, 0 if result is None else result)
        code = Code(machine_code(k))

        def call(*arguments):
            function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(code.address)
            return function(*(x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments))

        return call

    return jit
