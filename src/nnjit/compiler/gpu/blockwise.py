"""Matmuls with block-quantised weights, which stay packed on the device.

A few rows read the codes directly, and multiply in float32. For more, a kernel first decodes the weights into
working memory, and a plain matmul follows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nnjit.compiler.epilogue import Epilogue
from nnjit.compiler.gpu import scalars
from nnjit.compiler.gpu.index import Code, Index, all_of, common_width, is_positive, power_of_two
from nnjit.compiler.gpu.kernel import GROUP, THREAD, Kernel
from nnjit.compiler.gpu.lowering import GpuLowering
from nnjit.compiler.gpu.scalars import F32
from nnjit.compiler.gpu.teams import Team
from nnjit.compiler.gpu.tensors import Lanes, Tensor, Writer, store
from nnjit.compiler.graph import Array, Node, TensorType, Value, product
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.fused import Fused, core_of
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.compiler.views import View
from nnjit.devices.device import Device

_FEW_ROWS = 8
_WORDS_IN_FLIGHT = 32
"""How many words of codes a thread loads before it uses the first."""
_THREADS_PER_UNIT = 1024
_SHARED_BYTES = 40 << 10
_TWO_TO_23 = f"(0x4B000000u + ({GROUP} >> 30))"
"""The bits of a float whose last place is 1, so that it takes a code without a conversion.

The second term is 0. It keeps them in a register, with which masking and merging are one instruction.
"""


@dataclass(frozen=True)
class _Weights:
    """Panels of neighbouring columns. A *run* is as many of a column's weights as a thread takes at once."""

    codes: View
    """Words of [panels, runs, columns, words]."""
    factors: tuple[View, ...]
    """The scales, and perhaps the zero points, of [panels, blocks, columns]."""
    bits: int

    @property
    def run_length(self) -> int:
        return int(self.codes.shape[3]) * 32 // self.bits

    def load(self, k: Kernel, panel: Index, run: Index, column: Index, valid: str = "") -> Lanes:
        """Return a run's scale, its zero point and its words."""
        block = run // int(self.codes.shape[1] // self.factors[0].shape[1])
        scale, *zero = (Tensor(k, x).load([panel, block, column], 1, valid)[0] for x in self.factors)
        words = Tensor(k, self.codes).load([panel, run, column, 0], int(self.codes.shape[3]), valid)
        return [scale, f"(f32){zero[0] if zero else 2 ** (self.bits - 1)}", *words]

    def steps(self, zero: str, words: Lanes) -> Lanes:
        """Return each code less the zero point, exactly."""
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
        return [self.weights.codes, *self.weights.factors, self.epilogue.target, *self.epilogue.operands]


def lower_block_matmul(lowering: GpuLowering, op: BlockMatMul, node: Node) -> None:
    arity = node.op.arity if isinstance(node.op, Fused) else len(node.inputs)
    x, epilogue = lowering.view(node.inputs[0]), lowering.epilogue(node)
    weights = _packed(lowering, op.bits, *(value.array for value in node.inputs[1:arity]))
    has_many = is_positive(product(x.shape[:-1]) - _FEW_ROWS)
    gates = [lowering.waiting.pop(value) for value in node.inputs[arity:] if value in lowering.waiting]
    products = [*gates, _Product(weights, epilogue)]
    if has_many != 1 and not gates and _is_gate(node):
        lowering.waiting[node.output] = products[0]
    elif has_many != 1:
        _emit_rows(k := Kernel(lowering.device), x, products)
        flops, views = 2 * node.output.size * x.shape[-1], [view for each in products for view in each.views]
        lowering.add_kernel(k, "blocks", node.op.name, flops * len(products), [x, *views], 1 - has_many)
    if has_many != 0:
        with lowering.only_if(has_many):
            panels, runs, columns, _ = weights.codes.shape
            dtype = lowering.tensor_core_type(F32) or F32
            decoded = lowering.memory_for(TensorType(dtype, (panels * columns, runs * weights.run_length)))
            _emit_decoding(k := Kernel(lowering.device), weights, decoded)
            lowering.add_kernel(k, "decode", "decode weights", decoded.type.size, [weights.codes, decoded])
            shape = x.shape[-1], node.output.shape[-1]
            matrix = Value(TensorType(F32, shape))
            lowering.place(matrix, decoded.transpose([1, 0]).slice([0, 0], [1, 1], shape))
            plain = replace(node.op, core=MatMul(), arity=2) if isinstance(node.op, Fused) else MatMul()
            lowering.lower_aside(plain, [node.inputs[0], matrix, *node.inputs[arity:]], epilogue.target)


def _is_gate(node: Node) -> bool:
    """Whether only the epilogue of a like matmul of the same rows reads the result, and so can compute it."""
    reader, *others = node.output.uses or [node]
    if others or reader is node or not isinstance(reader.op, Fused) or reader.op.core != core_of(node):
        return False
    return reader.inputs[0] is node.inputs[0] and reader.inputs[1].shape == node.inputs[1].shape


def _packed(lowering: GpuLowering, bits: int, codes: Array, scales: Array, *zeros: Array) -> _Weights:
    """Panels are as narrow as it takes to give each multiprocessor one."""
    device, words = lowering.device, min(codes.shape[2] * 8 // bits, 32) * bits // 32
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


def _emit_rows(k: Kernel, x: View, products: Sequence[_Product]) -> None:
    """A group serves a panel of each product for one row, and a team of it each column.

    The row lies in shared memory, a stretch at a time. The weights load while the kernel before this ends.
    """
    (panels, runs, columns, words), length = (
        map(int, products[0].weights.codes.shape),
        products[0].weights.run_length,
    )
    size, rows, pitch = _team_size(k.device, panels, runs, columns), product(x.shape[:-1]), length + 4
    room = min(k.device.shared_bytes, _SHARED_BYTES) // (4 * pitch * size)
    trips = min(-(-runs // size), max(1, _WORDS_IN_FLIGHT // words // len(products)), room)
    k.groups, k.threads = panels * rows, size * columns
    k.resident, k.keeps_order = max(1, _THREADS_PER_UNIT // k.threads), True
    (panel, row), team = k.digits(GROUP, [panels, rows]), Team(k, size, columns)
    staged, column = k.shared("f32", 4 * pitch * size * trips), k.index(panel * columns + team.number)
    writers = [Writer(k, each.epilogue, 1, [x.rank - 1, 1]) for each in products]
    totals, width = (
        [k.variable("f32", 0, "total") for _ in products],
        k.size(products[0].epilogue.target.shape[-1]),
    )
    for start in range(0, runs, size * trips):
        firsts, sums = range(start, min(runs, start + size * trips), size), []
        for first, (total, (weights, _)) in itertools.product(firsts, zip(totals, products, strict=True)):
            is_inside = f"{team.member} < {runs - first}" * (first + size > runs)
            scale, *others = weights.load(k, panel, team.member + first, team.number, is_inside)
            arguments = ", ".join([f"{staged} + {(team.member + (first - start)) * pitch}", *others])
            sums.append(f"{total} = fma({_dot_function(k, weights)}({arguments}), {scale}, {total});")
        k.line("sync_group();" if start else "await_inputs();")
        if not start:
            fetched = writers[0].fetch([row, Code(f"min({column}, {width - 1})")])
        _stage(k, x, row, start * length, len(firsts) * size * length, staged, length)
        k.line("sync_group();", *sums)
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


def _stage(k: Kernel, x: View, row: Index, start: int, count: int, staged: str, length: int) -> None:
    """Copy `count` elements of a row to shared memory, with a gap after each run to spread the banks."""
    lanes, source = common_width(4, x.shape[-1]), Tensor(k, x, [x.rank - 1, 1])
    places = [k.index(THREAD * lanes + first) for first in range(0, count, k.threads * lanes)]
    end = min(count, int(x.shape[-1]) - start)
    values = [source.load([row, place + start], lanes, f"{place} < {end}") for place in places]
    for place, own in zip(places, values, strict=True):
        with k.when(f"{place} < {count}"):
            store(k, F32, f"{staged} + {place + place // length * 4}", own)


def _dot_function(k: Kernel, weights: _Weights) -> str:
    """Return the name of a function of the row's run in shared memory, a zero point and a run's words."""
    words = [f"w{i}" for i in range(int(weights.codes.shape[3]))]
    lines = ["f32 sums[2] = {0, 0};", "VECTOR(f32, 4) four;"]
    for i, step in enumerate(weights.steps("zero", words)):
        lines += [f"four = LOAD(f32, 4, x + {i});"] * (i % 4 == 0)
        lines.append(f"sums[{i % 2}] = fma({step}, LANE(four, {i % 4}), sums[{i % 2}]);")
    body = "".join(f"    {line}\n" for line in [*lines, "return sums[0] + sums[1];"])
    return k.function("f32", f"(LOCAL f32* x, f32 zero, u32 {', u32 '.join(words)}) {{\n{body}}}")


def _emit_decoding(k: Kernel, weights: _Weights, target: View) -> None:
    """The target is [panels * columns, runs * run_length]."""
    panel, run, column = k.spread(weights.codes.shape[:3])
    scale, zero, *words = weights.load(k, panel, run, column)
    values = [k.variable("const f32", f"{step} * {scale}") for step in weights.steps(zero, words)]
    Tensor(k, target).store(
        [panel * k.size(weights.codes.shape[2]) + column, run * weights.run_length], values
    )
