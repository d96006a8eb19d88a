import json

import ml_dtypes
import numpy as np
import pytest

from nnjit.compiler.graph import Graph, Guard, Origin, TensorType, Value, constant, dims
from nnjit.compiler.ops.scan import scan
from nnjit.compiler.program import Address
from nnjit.plan import codec

N = dims.symbol("n")


def round_trip(item):
    return codec.decode(*codec.encode(item))


@pytest.mark.parametrize(
    "item",
    [
        None,
        2**70,
        float("inf"),
        "\ud800",
        b"\xff",
        (1, [2.0, (True,)]),
        {1: "a", "@": ()},
        np.int8(-3),
        np.dtype(ml_dtypes.bfloat16),
        dims.maximum(N * N // 3, 4) - N,
        Origin("a", "b"),
        Guard(N - 1, ">="),
        (Address("blob", 1, N * 4), Address("input", 0, N * 4)),
    ],
    ids=ascii,
)
def test_plain_data_comes_back_equal(item):
    assert repr(round_trip(item)) == repr(item) and round_trip(item) == item


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3).T,
        np.array(1.5, ml_dtypes.float8_e5m2),
        np.zeros((0, 3)),
        np.array([["a"], ["b"]], object),
    ],
    ids=["transposed", "narrow scalar", "empty", "strings"],
)
def test_arrays(array):
    first, second = round_trip([array, array])
    assert (
        first is second
        and first.dtype == array.dtype
        and first.shape == array.shape
        and first.tolist() == array.tolist()
    )


def test_a_graph_with_a_loop():
    x = Value(TensorType(np.dtype(np.float32), (5, 2)))
    (total,), _ = scan(
        lambda states, items, _: ([states[0] * 2 + items[0]], []), [constant([0, 1], np.float32)], [x]
    )
    assert round_trip(Graph([x], [total])).evaluate([np.ones((5, 2), np.float32)], {})[0].tolist() == [31, 63]


@pytest.mark.parametrize(
    "item", [print, lambda: 0, object(), {1}], ids=["builtin", "function", "object", "set"]
)
def test_code_is_not_plain(item):
    with pytest.raises(codec.NotPlain):
        codec.encode([item])


@pytest.mark.parametrize("tag", ["builtins:dict", "nnjit.cache.store:Cache", "nnjit.cache.store:Path"])
def test_decoding_makes_only_our_own_records(tag):
    with pytest.raises(codec.NotPlain):
        codec.decode(json.dumps({tag: []}).encode(), [])
