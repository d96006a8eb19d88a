"""Matmuls in blocks. The caches are tiny here, so that small operands have several blocks."""

import pytest

from nnjit.compiler.formats.tracing import input_symbol
from nnjit.compiler.graph import constant, dims
from nnjit.compiler.ops.elementwise import relu
from nnjit.compiler.ops.matmuls import MatMul, less_zero_point
from nnjit.compiler.ops.movement import transpose
from nnjit.host import Caches


@pytest.fixture(autouse=True)
def tiny_caches(monkeypatch):
    monkeypatch.setattr("nnjit.compiler.cpu.compiler.host_caches", lambda: Caches(1 << 10, 1 << 15))


@pytest.mark.parametrize("transposed", ["neither", "left", "right"])
def test_one_build_multiplies_two_inputs_of_any_size(check, normal, transposed):
    left, right = ((1, 0) if side == transposed else (0, 1) for side in ("left", "right"))

    def inputs(m, k, n):
        return normal(m, k).transpose(left).copy(), normal(k, n).transpose(right).copy(), normal(m, n)

    def layer(a, b, residual):
        return relu(MatMul.of(transpose(a, left), transpose(b, right)) + residual)

    guarded = check(layer, *inputs(5, 6, 7), dynamic_axes=(0, 1), threads=3)
    thin = [(1, 1100, 1), (2, 77, 301), (301, 77, 2), (7, 131, 7), (1, 50, 1100), (801, 3, 17)]
    for sizes in [(1, 1, 1), (23, 9, 117), (37, 700, 245), *thin]:
        guarded.check(*inputs(*sizes))


def test_a_transposed_matrix_times_a_vector(check, normal):
    def layer(a, x, bias):
        return MatMul.of(transpose(a, (1, 0)), x) + bias

    guarded = check(layer, normal(5, 7), normal(5, 1), normal(7, 1), dynamic_axes=[(0, 1), (0,), (0,)])
    guarded.check(normal(77, 301), normal(77, 1), normal(301, 1))


def test_a_long_matmul_has_many_tasks_even_on_one_thread(check, normal):
    """A run obeys its timeout, and Ctrl-C, between tasks."""
    (step,) = check(MatMul.of, normal(5, 6), normal(6, 7), dynamic_axes=(0, 1)).program.steps
    sizes = {input_symbol(i, axis): 8192 for i in (0, 1) for axis in (0, 1)}
    assert dims.evaluate(step.tasks, dict.fromkeys(step.tasks.symbols, 1) | sizes) > 500


def test_static_sizes_after_a_layer(check, normal):
    w, bias = constant(normal(1203, 87)), constant(normal(87))
    check(lambda x, y: MatMul.of(MatMul.of(x, w) + bias, y), normal(3, 5, 1203), normal(3, 87, 21), threads=2)


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_two_integer_inputs_are_multiplied_exactly_as_bytes(check, rng, left, right):
    def inputs(m, k, n):
        shapes = [((2, m, k), left), ((2, k, n), right), ((), left), ((), right)]
        return [rng.integers(0, 256, shape).astype(dtype) for shape, dtype in shapes]

    def layer(a, b, y, z):
        return MatMul.of(less_zero_point(a, y), less_zero_point(b, z))

    guarded = check(layer, *inputs(5, 6, 7), dynamic_axes=[(1, 2), (1, 2), (), ()], optimized=True)
    assert any(step.label.startswith("int8 MatMul") for step in guarded.program.steps)
    for sizes in [(1, 1, 1), (9, 64, 32), (14, 1403, 101)]:
        guarded.check(*inputs(*sizes))


def test_a_layer_is_not_fused_with_a_matmul_in_blocks(check, normal):
    w = constant(normal(5, 30))
    check(lambda x, y: MatMul.of(MatMul.of(x, w), y), normal(4, 5), normal(30, 21))
