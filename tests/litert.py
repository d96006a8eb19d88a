"""LiteRT as the judge of TFLite models."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.tflite_writer import Writer, schema

REFERENCE = OpResolverType.BUILTIN_REF
KERNEL_SETS = (REFERENCE, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, OpResolverType.AUTO)


def litert(data, kernels=REFERENCE):
    """A function from a list of inputs to the list of outputs. Variables last from call to call."""
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=kernels, num_threads=1)
    interpreter.allocate_tensors()

    def run(inputs):
        for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
            if tuple(details["shape"]) != array.shape:
                interpreter.resize_tensor_input(details["index"], array.shape)
                interpreter.allocate_tensors()
        for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        outputs = [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]
        return [_decoded(array) if array.dtype.hasobject else array for array in outputs]

    return run


def builtins_with_kernels():
    """The builtins that LiteRT can resolve. It tries when it reads a file, even for one that no node uses."""

    def has_kernel(name):
        writer = Writer()
        writer.output(writer.input("x", (1,)))
        writer.operator_code(name)
        try:
            Interpreter(model_content=writer.to_bytes())
        except ValueError as error:
            assert "Didn't find op" in str(error)
            return False
        return True

    return {name for name in vars(schema.BuiltinOperator) if name.isupper() and has_kernel(name)} - {"CUSTOM"}


def _decoded(strings):
    return np.array([item.decode() for item in strings.flat], object).reshape(strings.shape)
