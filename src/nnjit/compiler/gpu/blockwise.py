"""Matmuls with block-quantised weights, which stay packed on the device.

A few rows read the codes directly, and multiply in float32. For more, a kernel first decodes the weights into
working memory, and a plain matmul follows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, all_of, power_of_two
from nnjit.compiler.gpu.kernel import GROUP, Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.rows import Row, has_many_rows
from nnjit.compiler.gpu.scalars import F32
from nnjit.compiler.gpu.teams import Team
from nnjit.compiler.gpu.tensors import Lanes, Tensor, Writer, load, store
from nnjit.compiler.graph import Array, Node, Shape, TensorType, Value, product
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.fused import Fused, core_of
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.ops.terms import Term, input_term
from nnjit.compiler.views import View
from nnjit.devices.device import Device

_WORDS_IN_FLIGHT = 32
"""How many words of codes a thread loads before it uses the first."""
_THREADS_PER_UNIT = 1024
_SHARED_BYTES = 40 << 10
_TWO_TO_23 = f"(0x4B000000u + ({GROUP} >> 30))"
"""The bits of a float whose last place is 1, so that it takes a code without a conversion.

The second term is 0. It keeps them in a register, with which masking and merging are one instruction.
"""


class _Run(NamedTuple):
    """As many of a column's weights as a thread takes at once."""

    scale: str
    steps: Lanes
    """The expression for each code less the zero point, which is exact."""


@dataclass(frozen=True)
class _Weights:
    """Panels of neighbouring columns."""

    codes: View
    """Words of [panels, runs, columns, words]."""
    factors: tuple[View, ...]
    """The scales, and perhaps the zero points, of [panels, blocks, columns]."""
    bits: int

    @property
    def run_length(self) -> int:
        return int(self.codes.shape[3]) * 32 // self.bits

    def load(self, k: Kernel, panel: Index, run: Index, column: Index, valid: str = "") -> _Run:
        block = run // int(self.codes.shape[1] // self.factors[0].shape[1])
        scale, *zero = (Tensor(k, x).load([panel, block, column], 1, valid)[0] for x in self.factors)
        words = Tensor(k, self.codes).load([panel, run, column, 0], int(self.codes.shape[3]), valid)
        return _Run(scale, self._steps(f"(f32){zero[0] if zero else 2 ** (self.bits - 1)}", words))

    def _steps(self, zero: str, words: Lanes) -> Lanes:
        is_whole, steps = self.factors[-1].dtype == np.uint8 or len(self.factors) == 1, []
        for half in (half for word in words for half in (word, f"{word} >> 16")):
            for shift in range(0, 16, self.bits):
                biased = f"BITCAST(f32, ({half} & {(2**self.bits - 1) << shift}u) | {_TWO_TO_23})"
                factor, bias = (scalars.literal(x, F32) for x in (2.0**-shift, -(2.0 ** (23 - shift))))
                steps.append(
                    f"fma({biased}, {factor}, {bias} - {zero})"
                    if is_whole
                    else f"(fma({biased}, {factor}, {bias}) - {zero})"
                )
        return steps


class _Product(NamedTuple):
    weights: _Weights
    epilogue: Epilogue

    @property
    def views(self) -> list[View]:
        return [self.weights.codes, *self.weights.factors, *self.epilogue.views]


def lower_block_matmul(lowering: GpuLowering, op: BlockMatMul, node: Node) -> None:
    arity = node.op.arity if isinstance(node.op, Fused) else len(node.inputs)
    (x, *matrix), extras, epilogue = node.inputs[:arity], node.inputs[arity:], lowering.epilogue(node)
    weights, has_many = _pack(lowering.device, op.bits, *(part.array for part in matrix)), has_many_rows(x)
    gates = [lowering.waiting.pop(value) for value in extras if value in lowering.waiting]
    products = [*gates, _Product(weights, epilogue)]
    if has_many != 1 and not gates and _is_gate(node):
        lowering.waiting[node.output] = products[0]
    elif has_many != 1:
        norm, k = lowering.waiting.get(x), Kernel(lowering.device)
        term, inputs = (norm.op.term, norm.inputs) if norm else (input_term(0, F32), [x])
        sources = [lowering.view(value).broadcast(x.shape) for value in inputs]
        _emit_rows(k, term, sources, products)
        flops, views = 2 * node.output.size * x.shape[-1], [view for each in products for view in each.views]
        lowering.add_kernel(
            k, "blocks", node.op.name, flops * len(products), [*sources, *views], 1 - has_many
        )
    if has_many != 0:
        with lowering.only_if(has_many):
            plain = replace(node.op, core=MatMul(), arity=2) if isinstance(node.op, Fused) else MatMul()
            decoded = _decoded(lowering, weights, (x.shape[-1], node.output.shape[-1]))
            lowering.lower_aside(plain, [x, decoded, *extras], epilogue.target)


def _is_gate(node: Node) -> bool:
    """Whether only the epilogue of a like matmul of the same rows reads the result, and so can compute it."""
    reader, *others = node.output.uses or [node]
    if others or reader is node or not isinstance(reader.op, Fused) or reader.op.core != core_of(node):
        return False
    return reader.inputs[0] is node.inputs[0] and reader.inputs[1].shape == node.inputs[1].shape


def _pack(device: Device, bits: int, codes: Array, scales: Array, *zeros: Array) -> _Weights:
    """Panels are as narrow as it takes to give each multiprocessor one."""
    words = min(codes.shape[2] * 8 // bits, 32) * bits // 32
    columns = min(32 if len(codes) >= 32 * device.units else 16, device.threads)

    def in_panels(array: Array) -> View:
        array = np.pad(array, [(0, -len(array) % columns), *[(0, 0)] * (array.ndim - 1)])
        return View.of_array(
            np.ascontiguousarray(array.reshape(-1, columns, *array.shape[1:]).swapaxes(1, 2))
        )

    with np.errstate(over="ignore"):
        narrow = scales.astype(np.float16)
    factors = narrow if np.array_equal(narrow, scales) else scales, *zeros
    runs = np.ascontiguousarray(codes).reshape(len(codes), -1, 4 * words).view("<u4")
    return _Weights(in_panels(runs), tuple(map(in_panels, factors)), bits)


def _emit_rows(k: Kernel, term: Term, sources: Sequence[View], products: Sequence[_Product]) -> None:
    """A group serves a panel of each product for one row, and a team of it each column.

    The row lies in shared memory, a stretch at a time. The weights load while the kernel before this ends.
    """
    panels, runs, columns, words = map(int, products[0].weights.codes.shape)
    x, length, width = sources[0], products[0].weights.run_length, int(products[0].epilogue.target.shape[-1])
    size, rows, pitch = _team_size(k.device, panels, runs, columns), product(x.shape[:-1]), length + 4
    room = min(k.device.shared_bytes, _SHARED_BYTES) // (4 * pitch * size)
    trips = min(-(-runs // size), max(1, _WORDS_IN_FLIGHT // words // len(products)), room)
    k.groups, k.threads = panels * rows, size * columns
    k.resident, k.keeps_order = max(1, _THREADS_PER_UNIT // k.threads), True
    (panel, row), team = k.digits(GROUP, [panels, rows]), Team(k, size, columns)
    staged, column = k.shared("f32", 4 * pitch * size * trips), k.index(panel * columns + team.number)
    writers = [Writer(k, each.epilogue, 1, [x.rank - 1, 1]) for each in products]
    totals = [k.variable("f32", 0, "total") for _ in products]
    for start in range(0, runs, size * trips):
        firsts, loaded = range(start, min(runs, start + size * trips), size), []
        for first in firsts:
            run, is_inside = team.member + first, f"{team.member} < {runs - first}" * (first + size > runs)
            loaded.append([each.weights.load(k, panel, run, team.number, is_inside) for each in products])
        k.line("sync_group();" if start else "await_inputs();")
        if not start:
            fetched = writers[0].fetch([row, Code(f"min({column}, {width - 1})")])
            elements = Row(k, term, sources, row)
        for place, values in elements.shares(start * length, count := len(firsts) * size * length):
            with k.when(f"{place} < {count}"):  # A gap after each run spreads them over the banks.
                store(k, F32, f"{staged} + {place + place // length * 4}", values)
        k.line("sync_group();")
        for trip, own in enumerate(loaded):
            _multiply(k, f"{staged} + {(team.member + trip * size) * pitch}", own, totals)
    k.line("sync_group();")
    team.combine("add", F32, totals)
    with k.when(all_of(f"{team.member} == 0", f"{column} < {width}")):
        for writer, total in zip(writers, totals, strict=True):  # A later one reads what those before wrote.
            writer.finish(
                [row, column], [total], fetched if writer is writers[0] else writer.fetch([row, column])
            )


def _team_size(device: Device, panels: int, runs: int, columns: int) -> int:
    """Return as many threads for a column as fill the device."""
    wanted = max(power_of_two(device.units * _THREADS_PER_UNIT // (panels * columns)), 256 // columns)
    return max(
        min(wanted, power_of_two(runs), min(device.threads, 512) // columns),
        min(device.threads, 32) // columns,
    )


def _multiply(k: Kernel, elements: str, runs: Sequence[_Run], totals: Lanes) -> None:
    """Add to each total the product of its run with the row's elements at a place in shared memory."""
    sums = [k.variable("f32", 0, "sum") for _ in runs]
    for first in range(0, len(runs[0].steps), 4):
        for i, x in enumerate(load(k, F32, f"{elements} + {first}", 4), first):
            k.line(*(f"{s} = fma({run.steps[i]}, {x}, {s});" for s, run in zip(sums, runs, strict=True)))
    for total, own, run in zip(totals, sums, runs, strict=True):
        k.line(f"{total} = fma({own}, {run.scale}, {total});")


def _decoded(lowering: GpuLowering, weights: _Weights, shape: Shape) -> Value:
    """Add the kernel that decodes the weights, and return them as a matrix of that shape."""
    (panels, runs, columns, _), length, k = weights.codes.shape, weights.run_length, Kernel(lowering.device)
    type = TensorType(lowering.tensor_core_type(F32) or F32, (panels * columns, runs * length))
    (panel, run, column), target = k.spread([panels, runs, columns]), lowering.memory_for(type)
    scale, steps = weights.load(k, panel, run, column)
    values = [k.variable("const f32", f"{step} * {scale}") for step in steps]
    Tensor(k, target).store([panel * k.size(columns) + column, run * length], values)
    lowering.add_kernel(k, "decode", "decode weights", type.size, [weights.codes, target])
    lowering.place(
        matrix := Value(TensorType(F32, shape)), target.transpose([1, 0]).slice([0, 0], [1, 1], shape)
    )
    return matrix
