"""The compiler for plug-ins that are native libraries. Each node is a step that calls the library itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnjit.abi import Status, Word
from nnjit.compiler import program as programs
from nnjit.compiler.backends import Compiler
from nnjit.compiler.graph import Dim, Node, Value, dims
from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Size, differs
from nnjit.compiler.llvm.memory import Words
from nnjit.compiler.ops.custom import Custom, NativeCall, describe
from nnjit.compiler.partition import NodeView, Partition, origins_of
from nnjit.compiler.program import Program, Step
from nnjit.compiler.scheduler import Private, StepWord
from nnjit.compiler.views import View
from nnjit.runtime import native
from nnjit.runtime.backends import NativeBackend
from nnjit.runtime.memory import HOST
from nnjit.runtime.native import TYPES, PluginWord, Tensor

_TENSOR_WORDS, _NODE_WORDS = 5, 7


class NativeCompiler(Compiler):
    generates_code = False

    def __init__(self, backend: NativeBackend) -> None:
        super().__init__(backend)
        self._library = backend.library

    def unsupported_reason(self, node: Node) -> str | None:
        if node.learns:
            return "the sizes of its results depend on data"
        if isinstance(node.op, Custom):
            return "a Python function computes it"
        if odd := [x.dtype for x in (*node.inputs, *node.outputs) if x.dtype.name not in TYPES]:
            return f"a native plug-in takes no {'strings' if odd[0].hasobject else odd[0].name}"
        tensors, _ = describe([*node.inputs, *node.outputs])
        count, (op, attributes) = len(node.inputs), _operator(node)
        return self._library.refusal(native.Node(op, tensors[:count], tensors[count:], attributes))

    def lower(
        self, program: Program, partition: Partition, inputs: Sequence[View], outputs: Sequence[View]
    ) -> None:
        views = dict(zip([*partition._inputs, *partition._outputs], [*inputs, *outputs], strict=True))
        steps = [self._add(program, node, views) for node in partition._nodes]
        if program.is_in_background:
            for view in (*inputs, *outputs):  # They are not used until this step.
                program.operand(view)
            call_steps(k := IRBuilder(program.target, 2, program.system, is_exported=True, is_hot=False))
            action = {"kind": "native", "entry": program.library.add(k), "steps": steps}
            label = "+".join(dict.fromkeys(_operator(node)[0] for node in partition._nodes))
            program.add(
                Step(
                    None, label=label, origins=origins_of(partition._nodes), backend=self.name, action=action
                )
            )

    def _add(self, program: Program, node: Node, views: dict[Value, View]) -> int:
        """Add a node's step, and return its number. In the background the step only holds the arguments."""
        op, attributes = _operator(node)
        values = [*node.inputs, *node.outputs]
        for value in node.outputs:
            views.setdefault(value, View.temporary(value.type))
        tensors = [Tensor(TYPES[x.dtype.name], x.shape, None, x.is_constant) for x in values] + [
            *attributes.values()
        ]
        constants = [*(x.content for x in attributes.values()), *map(native.text_of, [op, *attributes])]
        used = [
            *(views[x] for x in values),
            *(program.constant(x, is_dense=True) for x in constants if x is not None),
        ]
        addresses = [program.operand(view, HOST, node.origins).address for view in used]
        plugin, state = (dims.symbol(program.fresh_name(stem)) for stem in ("plugin", "state"))
        program.plugin_calls.append([self.name, programs.Word(plugin), programs.Word(state)])
        sizes: list[Dim] = [plugin, state]
        for tensor in tensors:
            sizes += tensor.type, int(tensor.is_constant), *tensor.shape
        kernel = _Call(len(node.inputs), len(node.outputs), tuple(len(x.shape) for x in tensors))
        tasks, traffic = int(not program.is_in_background), sum(value.type.nbytes for value in values)
        program.add(
            Step(
                program.builtin(kernel), addresses, sizes, tasks, op, node.origins, self.name, traffic=traffic
            )
        )
        return program.step_count - 1


def _operator(node: Node) -> tuple[str, dict[str, Tensor]]:
    if isinstance(node.op, NativeCall):
        return node.op.label, native.attributes_of(node.op.attributes)
    view = NodeView(node)
    return view.op, native.attributes_of(view.attributes)


@dataclass(frozen=True)
class _Call:
    """A kernel that builds an `nnjit_node` on its stack, and calls a plug-in's `run`.

    Its tensors are the inputs, the outputs and the attributes. Its addresses are theirs, then the operator's
    name and the attributes' names. Its sizes are the plug-in, the state, and for each tensor its type,
    whether it is constant, and its shape.
    """

    inputs: int
    outputs: int
    ranks: tuple[int, ...]

    def __call__(self, k: IRBuilder) -> None:
        arguments, words = Words(k.parameter(0)), Words(k.parameter(1))
        count, operands = len(self.ranks), self.inputs + self.outputs
        addresses = [
            words[arguments[2 * i]] + words[arguments[2 * i + 1]] for i in range(2 * count - operands + 1)
        ]
        sizes = (words[arguments[-1 - j]] for j in range(2, 2 + 2 * count + sum(self.ranks)))
        shapes_at = _NODE_WORDS + _TENSOR_WORDS * count + count - operands
        node = Words(k.stack(8 * (shapes_at + sum(self.ranks))).address)
        fields: list[Size] = [addresses[count]]
        for first, length in [(0, self.inputs), (self.inputs, self.outputs), (operands, count - operands)]:
            fields += length, node.at(_NODE_WORDS + _TENSOR_WORDS * first).address
        shapes: list[Size] = []
        for index, rank in enumerate(self.ranks):
            fields += [addresses[count + 1 + index - operands]] if index >= operands else []
            type, is_constant, shape = next(sizes), next(sizes), node.at(shapes_at + len(shapes)).address
            fields += type, rank, shape, addresses[index], is_constant
            shapes += [next(sizes) for _ in range(rank)]
        for index, field in enumerate([*fields, *shapes]):
            node[index] = field
        run, state = Words(words[arguments[-1]])[PluginWord.RUN], words.at(arguments[-2]).address
        with k.keeping_subnormals():
            message = k.call_system(run, node.address, state)
        with k.when(differs(message, 0)):
            words[Word.MESSAGE] = message
            k.leave_if(True, Status.PLUGIN_FAILED)


def call_steps(k: IRBuilder) -> None:
    """`call_steps(words, steps)`: run a list of `_Call` steps, which its length precedes.

    It returns 0, or one more than the step that failed. The run itself may go on meanwhile.
    """
    words, steps = Words(k.parameter(0)), Words(k.parameter(1))
    code = words[Word.CODE]
    with k.loop(0, steps[0]) as index:
        step = Words(code + words[Private.TABLE] + steps[1 + index] * (8 * StepWord.SIZE))
        status = k.call(code + step[StepWord.KERNEL], code + step[StepWord.ARGUMENTS], words.address, 0, 0)
        k.leave_if(differs(status, 0), steps[1 + index] + 1)


compiler_for = NativeCompiler
