"""Layers whose panels are too deep for the cache."""

from unittest import mock

import pytest

from nnjit.compiler.cpu import conv as dense
from nnjit.compiler.graph import constant
from nnjit.compiler.ops.elementwise import relu
from nnjit.compiler.ops.matmuls import MatMul
from nnjit.host import Caches


@pytest.fixture(autouse=True)
def small_caches(compiler):
    with (
        mock.patch.object(compiler, "caches", Caches(4 << 10, 48 << 10)),
        mock.patch.object(dense, "emit_in_parts", wraps=dense.emit_in_parts) as spy,
    ):
        yield
    assert spy.called


def test_a_matmul_with_any_number_of_rows(check, normal):
    w, bias = constant(normal(1203, 87)), constant(normal(87))

    def layer(x, residual):
        return relu(MatMul.of(x, w) + bias) + residual

    guarded = check(layer, normal(40, 1203), normal(40, 87), dynamic_axes=(0,), threads=2)
    for rows in (1, 131):
        guarded.check(normal(rows, 1203), normal(rows, 87))


@pytest.mark.parametrize(("depth", "groups", "dilation"), [(131, 1, 1), (38, 2, 2)])
def test_windows_are_cut_within_or_between_their_taps(check, conv, normal, depth, groups, dilation):
    layer = conv(depth, 70, (5, 7), (2, 2), (dilation, dilation), ((2, 2), (3, 1)), groups=groups)
    check(layer, normal(2, 15, 21, depth), threads=2)
