"""Write small TFLite and Circle models with the schemas' own generated code.

writer = Writer()
x = writer.input("x", (1, 4))
writer.output(writer.op("ADD", x, np.float32([1]), options=options("Add", fusedActivationFunction=RELU)))
data = writer.to_bytes()
"""

import importlib
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


def _circle(name):
    return importlib.import_module(f"circle_schema.v0_10.circle.{name}")


def record(cls, **fields):
    """An object of the generated API, with these fields."""
    made = cls()
    assert fields.keys() <= vars(made).keys(), f"{cls.__name__} has only {list(vars(made))}"
    vars(made).update(fields)
    return made


def options(kind, **fields):
    """An operator's fields for the table `<kind>Options`."""
    name = f"{kind}Options"
    if hasattr(schema.BuiltinOptions2, name):
        table = record(getattr(schema, f"{name}T"), **fields)
        return {"builtinOptions2Type": getattr(schema.BuiltinOptions2, name), "builtinOptions2": table}
    if hasattr(schema.BuiltinOptions, name):
        tag, cls = getattr(schema.BuiltinOptions, name), getattr(schema, f"{name}T")
    else:
        tag, cls = getattr(_circle("BuiltinOptions").BuiltinOptions, name), getattr(_circle(name), f"{name}T")
    return {"builtinOptionsType": tag, "builtinOptions": record(cls, **fields)}


def custom_options(**fields):
    return {"customOptions": list(flexbuffers.Dumps(fields))}


class Blockwise(NamedTuple):
    """A quantisation in blocks: of a size along the last axis, or of a shape."""

    block: int | tuple
    scales: np.ndarray
    zero_points: np.ndarray | None = None


def _packed(array):
    bits = {"int4": 4, "uint4": 4, "int2": 2}.get(array.dtype.name)
    if bits is None:
        return array.tobytes()
    return np.packbits(array.astype("i1").reshape(-1, 1) >> np.arange(bits) & 1, bitorder="little").tobytes()


class Subgraph:
    """Tensors are their indices.

    A quantisation is (scale, zero point), (scales, zero points, axis) or a `Blockwise`.
    """

    def __init__(self, model):
        self.model, self.index = model, len(model.subgraphs)
        self.graph = record(schema.SubGraphT, tensors=[], inputs=[], outputs=[], operators=[])
        model.subgraphs.append(self.graph)

    def tensor(self, name=None, shape=(), dtype="float32", quantization=None, data=None, **fields):
        """A size of `None` is an open axis. `dtype` is the name of a NumPy type or of a TFLite type."""
        tensor = record(
            schema.TensorT,
            shape=[1 if size is None else size for size in shape],
            type=getattr(schema.TensorType, str(dtype).replace("object", "string").upper()),
            **fields,
        )
        if None in shape:
            tensor.shapeSignature = [-1 if size is None else size for size in shape]
        if isinstance(quantization, Blockwise):
            block, scales, zero_points = quantization
            details = record(
                schema.BlockwiseQuantizationT,
                scales=self.constant(scales),
                zeroPoints=-1 if zero_points is None else self.constant(zero_points),
                **{"blockSize" if isinstance(block, int) else "blockShape": block},
            )
            tensor.quantization = record(schema.QuantizationParametersT, detailsType=2, details=details)
        elif quantization:
            scale, zero_point, axis = (*quantization, 0)[:3]
            tensor.quantization = record(
                schema.QuantizationParametersT,
                scale=np.ravel(scale).tolist(),
                zeroPoint=np.broadcast_to(zero_point, np.size(scale)).tolist(),
                quantizedDimension=axis,
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(record(schema.BufferT, data=np.frombuffer(data, np.uint8)))
        tensor.name = f"t{len(self.graph.tensors)}" if name is None else name
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, name, shape, dtype="float32", quantization=None):
        self.graph.inputs.append(self.tensor(name, shape, dtype, quantization))
        return self.graph.inputs[-1]

    def constant(self, array, quantization=None):
        if not array.dtype.hasobject:
            return self.tensor(None, array.shape, array.dtype, quantization, _packed(array))
        texts = [item if isinstance(item, bytes) else item.encode() for item in array.flat]
        offsets = np.cumsum([4 * (len(texts) + 2), *map(len, texts)])
        return self.tensor(
            None, array.shape, "string", None, np.int32([len(texts), *offsets]).tobytes() + b"".join(texts)
        )

    def variable(self, shape, dtype="float32", quantization=None, name=None):
        return self.tensor(name, shape, dtype, quantization, isVariable=True)

    def op(self, op, *inputs, options=None, outputs=None, **result):
        """Inputs are tensors, arrays or `None`. Returns `outputs`, or a new tensor made from `result`."""
        results = [self.tensor(**result)] if outputs is None else outputs
        slots = [-1 if x is None else x if isinstance(x, int) else self.constant(x) for x in inputs]
        fields = {
            "opcodeIndex": self.operator_code(op),
            "inputs": slots,
            "outputs": results,
            **(options or {}),
        }
        self.graph.operators.append(record(schema.OperatorT, **fields))
        return results[0] if outputs is None else outputs

    def output(self, *tensors):
        self.graph.outputs += tensors

    def operator_code(self, op):
        """A name that neither schema has is a custom operator's."""
        code = getattr(schema.BuiltinOperator, op, None)
        code = getattr(_circle("BuiltinOperator").BuiltinOperator, op, 32) if code is None else code
        fields = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127)}
        fields["version"] = 2 if op == "BROADCAST_TO" else 1  # LiteRT has no version 1 of it.
        self.model.operatorCodes.append(
            record(schema.OperatorCodeT, customCode=op if code == 32 else None, **fields)
        )
        return len(self.model.operatorCodes) - 1


class Writer(Subgraph):
    """The main subgraph, and the model around it."""

    def __init__(self, *, circle=False):
        fields = {"version": 0 if circle else 3, "operatorCodes": [], "subgraphs": [], "signatureDefs": []}
        super().__init__(record(schema.ModelT, buffers=[schema.BufferT()], **fields))
        self.identifier = b"CIR0" if circle else b"TFL3"

    def subgraph(self):
        return Subgraph(self.model)

    def signature(self, key, subgraph, inputs, outputs):
        """`inputs` and `outputs` map aliases to tensors."""
        inputs, outputs = (
            [record(schema.TensorMapT, name=alias, tensorIndex=index) for alias, index in ends.items()]
            for ends in (inputs, outputs)
        )
        fields = {"signatureKey": key, "subgraphIndex": subgraph.index, "inputs": inputs, "outputs": outputs}
        self.model.signatureDefs.append(record(schema.SignatureDefT, **fields))

    def to_bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), self.identifier)
        return bytes(builder.Output())
