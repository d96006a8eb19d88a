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
        is_resized = False
        for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
            if tuple(details["shape"]) != array.shape:
                interpreter.resize_tensor_input(details["index"], array.shape)
                is_resized = True
        if is_resized:
            interpreter.allocate_tensors()
        for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return [_output(interpreter, details) for details in interpreter.get_output_details()]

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


def _output(interpreter, details):
    if 0 in details["shape"] and details["dtype"] != np.bytes_:  # It may have no memory to read.
        return np.zeros(details["shape"], details["dtype"])
    array = np.asarray(interpreter.get_tensor(details["index"]))
    return (
        np.array([item.decode() for item in array.flat], object).reshape(array.shape)
        if array.dtype.hasobject
        else array
    )
