import ctypes

import numpy as np
import pytest

from nnjit.compiler.llvm import objects
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.function import Module
from nnjit.compiler.llvm.target import runnable_targets


@pytest.fixture(params=runnable_targets(), ids=lambda target: target.name)
def jit(request):
    """Compiles `generate(k, *parameters)` into a function of integers and arrays, which pass as addresses."""

    def jit(generate):
        count = generate.__code__.co_argcount - 1
        k, module = IRBuilder(request.param, count), Module(request.param)
        result = generate(k, *map(k.parameter, range(count)))
        k.leave_if(True, 0 if result is None else result)
        name = module.add(k, "test")
        library = objects.Library([objects.compile_object(module.text(), request.param)], [name])

        def call(*arguments):
            function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(library.addresses[name])
            return function(*(x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments))

        return call

    return jit
