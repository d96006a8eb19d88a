"""Branches, loops, sequences and functions: their answers, and the form that each takes."""

import numpy as np
import pytest

import nnjit
from nnjit import limits
from tests.onnx_writer import assert_like_peer, parse, run, traced

rng = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore:.*runs the loop:nnjit.Warning")

BACKENDS = pytest.mark.parametrize(
    "backends", [["reference"], ["cpu", "reference"]], ids=["reference", "default"]
)
CONSTANTS = {"zero": np.float32(0), "two": np.float32(2), "limit": np.float32(500), "yes": True, "five": 5}


def f(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def operators(model, **feed):
    return {node.op.name for node in traced(model, **feed).graph.nodes}


def branching(condition, then="Mul(x, two)"):
    return parse(
        f"""g (float[n, 20] x, int64 mode) => (float[n, m] y) {{
            {condition}
            y = If(c) <
                then_branch = a () => (float[n, m] t) {{ t = {then} }},
                else_branch = b () => (float[n, m] e) {{ e = Concat<axis = 1>(x, x) }}
            >
        }}""",
        w=f(20, 3),
        **CONSTANTS,
    )


ON_DATA = "total = ReduceSum<keepdims = 0>(x) c = Greater(total, zero)"
BRANCHES = {
    "setting": (branching("c = Equal(mode, five)"), False),
    "size": (branching("s = Shape<end = 1>(x) c = Less(s, five)"), False),
    "data": (branching(ON_DATA), True),
    "data with heavy work": (branching(ON_DATA, "MatMul(x, w)"), False),
}


@BACKENDS
@pytest.mark.parametrize(("model", "is_interpreted"), BRANCHES.values(), ids=BRANCHES)
def test_if(model, is_interpreted, backends):
    runs = [(2, 1, 5), (7, -1, 4), (3, 1, 5), (3, -1, 5)]
    feeds = [{"x": sign * abs(f(n, 20)), "mode": np.array(mode)} for n, sign, mode in runs]
    assert_like_peer(model, *feeds, backends=backends)
    assert ("If" in operators(model, **feeds[0])) == is_interpreted


def looping(arguments, body):
    return parse(
        f"""g (float[n, 3] x, int64 count) => (float[m, 3] last, float[k] totals) {{
            n = Shape<end = 1>(x)
            rows = Squeeze(n)
            first = ReduceMax<keepdims = 0>(x)
            last, totals = Loop({arguments}, x) <
                body = b (int64 i, bool go, float[m, 3] old) => (bool more, float[m, 3] new, float total) {{
                    total = ReduceSum<keepdims = 0>(old)
                    {body}
                }}
            >
        }}""",
        **CONSTANTS,
    )


STEADY = "row = Gather(x, i) sum = Add(old, row) new = Mul(sum, first) more = Identity(go)"
DOUBLING = "new = Mul(old, two) more = Less(total, limit)"
LOOPS = {
    "over an open axis": (looping("rows, yes", STEADY), "Scan"),
    "counted by an input": (looping('count, ""', STEADY), "Scan"),
    "until a condition": (looping('"", yes', DOUBLING), "Loop"),
    "counted, with a break": (looping("count, yes", DOUBLING), "Loop"),
    "with a growing state": (
        looping("count, yes", "new = Concat<axis = 0>(old, x) more = Identity(go)"),
        "Loop",
    ),
}


@BACKENDS
@pytest.mark.parametrize(("model", "form"), LOOPS.values(), ids=LOOPS)
def test_loop(model, form, backends):
    feeds = [{"x": abs(f(n, 3)), "count": np.array(count)} for n, count in [(4, 3), (9, 9), (4, 1), (5, 0)]]
    assert_like_peer(model, *feeds, backends=backends)
    assert operators(model, **feeds[0]) & {"Scan", "Loop"} == {form}


def test_a_loop_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "TRIPS", limits.Limit(50, "trips"))
    with pytest.raises(nnjit.UnsupportedError, match="limit is 50"):
        run(LOOPS["until a condition"][0], {"x": -abs(f(2, 3)), "count": np.array(0)})


def test_an_interpreted_loop_warns_and_heeds_the_timeout():
    net = nnjit.load(LOOPS["until a condition"][0])
    ending, endless = ({"x": np.full((2, 3), fill, np.float32), "count": 0} for fill in (1, -1))
    with pytest.raises(TimeoutError):
        net.run(endless, timeout=0.05)
    with pytest.warns(nnjit.Warning, match="'reference' backend runs the loop"):
        net.run(ending)
    with pytest.raises(TimeoutError):
        net.run(endless, timeout=0.05)


@BACKENDS
def test_a_loop_fills_a_sequence(backends):
    model = parse(
        """g (float[n] x, int64 count) => (float[m] y) {
            empty = SequenceEmpty()
            parts = Loop(count, yes, empty) <
                body = b (int64 i, bool go, seq(float[k]) old) => (bool more, seq(float[k]) new) {
                    end = Unsqueeze(i, start)
                    part = Slice(x, start, end)
                    new = SequenceInsert(old, part)
                    more = Identity(go)
                }
            >
            y = ConcatFromSequence<axis = 0>(parts)
        }""",
        start=[0],
        yes=True,
    )
    assert_like_peer(model, *({"x": f(6), "count": np.array(n)} for n in (4, 2, 4)), backends=backends)


@BACKENDS
@pytest.mark.parametrize(
    "item", ["Mul(new, scale)", "Compress(new, positive)"], ids=["steady", "data-dependent"]
)
def test_scan_follows_axes_and_directions(item, backends):
    model = parse(
        f"""g (float[3] start, float[3, n] x) => (float[3] last, float[3, n] y) {{
            scale = Exp(start)
            last, y = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[3] old, float[3] column) => (float[3] new, float[3] item) {{
                    new = Add(old, column)
                    positive = Greater(scale, zero)
                    item = {item}
                }}
            >
        }}""",
        **CONSTANTS,
    )
    assert_like_peer(model, *({"start": f(3), "x": f(3, n)} for n in (5, 1, 8)), backends=backends)


FUNCTION = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def test_functions_nest_and_pass_on_their_attributes():
    model = parse(
        f"""g (float[4] x) => (float[4] y, float[4] z) {{
            y = local.Outer<slope = 0.5>(x)
            z = local.Inner(x)
        }}
        {FUNCTION} Outer <slope> (x) => (y) {{
            t = local.Inner<a: float = @slope>(x)
            y = local.Inner<a: float = @slope>(t)
        }}
        {FUNCTION} Inner <a: float = 0.125> (x, high) => (y) {{
            t = LeakyRelu<alpha: float = @a>(x)
            y = Clip(t, "", high)
        }}"""
    )
    y, z = run(model, np.float32([-8, -4, 0, 4]))
    assert (y.tolist(), z.tolist()) == ([-2, -1, 0, 4], [-1, -0.5, 0, 4])


def test_a_function_that_calls_itself_is_refused():
    model = parse(
        f"g (float x) => (float y) {{ y = local.F(x) }} {FUNCTION} F (x) => (y) {{ y = local.F(x) }}"
    )
    with pytest.raises(nnjit.UnsupportedError, match="nested"):
        nnjit.load(model)


def test_functions_that_multiply_are_refused_before_they_are_inlined():
    levels = [
        f"{FUNCTION} F{i} (x) => (y) {{ t = local.F{i + 1}(x) y = local.F{i + 1}(t) }}" for i in range(40)
    ]
    last = f"{FUNCTION} F40 (x) => (y) {{ y = Neg(x) }}"
    with pytest.raises(nnjit.UnsupportedError, match="nodes"):
        nnjit.load(parse("g (float x) => (float y) { y = local.F0(x) }" + " ".join([*levels, last])))
