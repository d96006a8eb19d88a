"""Branches, loops, sequences and functions: their answers, and the form that each takes."""

import numpy as np
import pytest

import nnjit
from tests.onnx_writer import assert_like_peer, parse, run, traced

rng = np.random.default_rng(0)

BACKENDS = pytest.mark.parametrize(
    "backends", [["reference"], ["cpu", "reference"]], ids=["reference", "default"]
)
CONSTANTS = {
    "zero": np.float32(0),
    "two": np.float32(2),
    "limit": np.float32(500),
    "yes": True,
    "five": 5,
}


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
    "setting": (branching("c = Equal(mode, five)"), True),
    "size": (branching("s = Shape<end = 1>(x) c = Less(s, five)"), False),
    "data": (branching(ON_DATA), True),
    "data with heavy work": (branching(ON_DATA, "MatMul(x, w)"), True),
}


@BACKENDS
@pytest.mark.parametrize(("model", "is_branch"), BRANCHES.values(), ids=BRANCHES)
def test_if(model, is_branch, backends):
    runs = [(2, 1, 5), (7, -1, 4), (3, 1, 5), (3, -1, 5)]
    feeds = [{"x": sign * abs(f(n, 20)), "mode": np.array(mode)} for n, sign, mode in runs]
    assert_like_peer(model, *feeds, backends=backends, compiles_once=is_branch)
    assert ("If" in operators(model, **feeds[0])) == is_branch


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
    "over an open axis": looping("rows, yes", STEADY),
    "counted by an input": looping('count, ""', STEADY),
    "until a condition": looping('"", yes', DOUBLING),
    "counted, with a break": looping("count, yes", DOUBLING),
    "with a growing state": looping("count, yes", "new = Concat<axis = 0>(old, x) more = Identity(go)"),
    "with a state that doubles": looping(
        "count, yes", "new = Concat<axis = 0>(old, x, old) more = Less(total, limit)"
    ),
}


@BACKENDS
@pytest.mark.parametrize("model", LOOPS.values(), ids=LOOPS)
def test_loop(model, backends):
    feeds = [{"x": abs(f(n, 3)), "count": np.array(count)} for n, count in [(4, 3), (9, 9), (4, 1), (5, 0)]]
    assert_like_peer(model, *feeds, backends=backends, compiles_once=True)


@BACKENDS
def test_a_loop_that_never_ends_heeds_the_timeout(backends):
    net = nnjit.load(LOOPS["until a condition"], backends)
    ending, endless = ({"x": np.full((2, 3), fill, np.float32), "count": 0} for fill in (1, -1))
    with pytest.raises(TimeoutError):
        net.run(endless, timeout=0.01)
    assert net.run(ending)["last"].min() == 256


@BACKENDS
def test_an_arm_needs_its_sizes_only_where_it_runs(backends):
    model = parse(
        """g (float[n] x, float[m] z, bool c) => (float[k] y) {
            y = If(c) <
                then_branch = a () => (float[k] t) { t = Gather(x, many) },
                else_branch = b () => (float[k] e) {
                    l = Unsqueeze(x, one)
                    r = Unsqueeze(z, one)
                    j = Concat<axis = 1>(l, r)
                    e = ReduceSum<keepdims = 0>(j, one)
                }
            >
        }""",
        many=[0, 2],
        one=[1],
    )
    feeds = [
        {"x": f(n), "z": f(m), "c": np.array(c)} for n, m, c in [(3, 9, True), (2, 2, False), (5, 1, True)]
    ]
    assert_like_peer(model, *feeds, backends=backends, compiles_once=True)


def test_arms_that_refuse_the_guessed_sizes_compile_at_load():
    def arm(name, w):
        return f"{name} () => (float[?, ?] {name}_y) {{ {name}_y = MatMul(x, {w}) }}"

    model = parse(
        f"""g (float[n, k] x, bool c) => (float[?, ?] y) {{
            y = If(c) <then_branch = {arm("a", "wide")}, else_branch = {arm("b", "narrow")}> }}""",
        wide=f(7, 2),
        narrow=f(5, 2),
    )
    with nnjit.load(model) as net:
        assert len(net.variants) == 1
    feeds = [{"x": f(3, k), "c": np.array(c)} for k, c in [(7, True), (5, False)]]
    assert_like_peer(model, *feeds, compiles_once=True)


@BACKENDS
def test_arms_of_different_ranks_get_a_variant_each(backends):
    model = parse(
        """g (float[1, 4] x, bool c) => (y) {
            y = If(c) <then_branch = a () => (t) { t = Squeeze(x) }, else_branch = b () => (e) { e = Neg(x) }>
        }"""
    )
    assert_like_peer(
        model, *({"x": f(1, 4), "c": np.array(c)} for c in (True, False, True)), backends=backends
    )


@BACKENDS
def test_loops_and_branches_nest_around_sizes_from_data(backends):
    """For each row, it appends as many sums of prefixes as the row's count says, and negates the odd ones."""
    model = parse(
        """g (float[n, 5] x, int64[n] counts) => (float[k] y, float[n] totals) {
            shape = Shape<end = 1>(x)
            rows = Squeeze(shape)
            y, totals = Loop(rows, yes, none) <body = outer (int64 i, bool go, float[a] old)
                    => (bool more, float[b] new, float total) {
                row = Gather(x, i)
                count = Gather(counts, i)
                sums = Loop(count, yes) <body = inner (int64 j, bool go2) => (bool more2, float item) {
                    end = Unsqueeze(j, start)
                    prefix = Slice(row, start, end)
                    sum = ReduceSum<keepdims = 0>(prefix)
                    parity = Mod(j, pair)
                    odd = Cast<to = 9>(parity)
                    item = If(odd) <
                        then_branch = a () => (float t) { t = Neg(sum) },
                        else_branch = b () => (float e) { e = Identity(sum) }
                    >
                    more2 = Identity(go2)
                }>
                new = Concat<axis = 0>(old, sums)
                total = ReduceSum<keepdims = 0>(sums)
                more = Identity(go)
            }>
        }""",
        yes=True,
        none=np.zeros(0, np.float32),
        start=[0],
        pair=2,
    )
    feeds = [
        {"x": f(len(counts), 5), "counts": np.array(counts)}
        for counts in ([3, 1, 9], [0, 2], [1], [0], [40] * 30)
    ]
    assert_like_peer(model, *feeds, backends=backends, compiles_once=True)


@BACKENDS
@pytest.mark.parametrize("first", [np.float32(0), np.zeros((1, 3), np.float32)], ids=["scalar", "row"])
def test_a_state_that_the_first_trip_broadcasts(first, backends):
    model = parse(
        """g (float[n, 3] x, int64 count) => (y) {
            y = Loop(count, yes, first) <body = b (int64 i, bool go, old) => (bool more, new) {
                new = Add(old, x)
                more = Identity(go)
            }>
        }""",
        yes=True,
        first=first,
    )
    feeds = [{"x": f(n, 3), "count": np.array(count)} for n, count in [(4, 3), (1, 7), (2, 1)]]
    assert_like_peer(model, *feeds, backends=backends, compiles_once=True)
    assert_like_peer(model, {"x": f(2, 3), "count": np.array(0)}, backends=backends)


@BACKENDS
@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_no_bounds_of_a_slice_need_another_compile(step, backends):
    model = parse(
        """g (float[n, 2] x, int64[1] start, int64[1] end) => (float[m, 2] y, float[2] total) {
            y = Slice(x, start, end, axis, step)
            total = ReduceSum<keepdims = 0>(y, axis)
        }""",
        axis=[0],
        step=[step],
    )
    bounds = [0, 2, 7, 99, -1, -4, -99, 2**62, -(2**62)]
    feeds = [{"x": f(7, 2), "start": np.array([a]), "end": np.array([b])} for a in bounds for b in bounds]
    assert_like_peer(model, *feeds, backends=backends, compiles_once=True)


@pytest.mark.parametrize("size", [-3, 2**36, 2**50])
def test_a_bad_size_from_data_names_its_node_and_the_network_goes_on(size):
    net = nnjit.load(
        parse("g (int64[1] size) => (float[n] y) { [fill] x = ConstantOfShape(size) [fill2] y = Exp(x) }")
    )
    with pytest.raises(nnjit.InputError, match="'fill"):
        net.run([[size]])
    assert net.run([[2]])["y"].tolist() == [1, 1]


SEQUENCES = {
    "split and joined": "s = SplitToSequence<axis = 1>(x) y = ConcatFromSequence<axis = 0>(s)",
    "stacked": "s = SplitToSequence<keepdims = 0>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(s)",
    "in pairs": "y = SplitToSequence(x, two)",
    "by lengths": "s = SplitToSequence(x, lengths) y = ConcatFromSequence<axis = 0>(s)",
    "by ones": """n = Shape<end = 1>(x) ones = ConstantOfShape<value = int64[1] {1}>(n)
        twos = Expand(two, n) s = SplitToSequence(twos, ones) shape = SequenceAt(s, at)
        y = ConstantOfShape(shape)""",
    "an item": "s = SplitToSequence(x, lengths) y = SequenceAt(s, at)",
    "of a list": "r = Concat<axis = 0>(x, x) s = SequenceConstruct(x, r, x) y = SequenceAt(s, at)",
    "inserted": "s = SplitToSequence(x) y = SequenceInsert(s, x, at)",
    "erased": "s = SplitToSequence(x, lengths) y = SequenceErase(s, at)",
    "mapped": """s = SplitToSequence(x, lengths)
        y = SequenceMap<body = b (float[?, 3] a) => (float[3, ?] t) { t = Transpose(a) }>(s)""",
}


@BACKENDS
@pytest.mark.parametrize("nodes", SEQUENCES.values(), ids=SEQUENCES)
def test_a_sequence_whose_length_or_index_is_data(nodes, backends):
    model = parse(f"g (float[n, 3] x, int64[k] lengths, int64 at) => (y) {{ {nodes} }}", two=2)
    runs = [([2, 1, 4], 1), ([1, 1], -1), ([3, 2, 5, 1], 0), ([2, 7], -2)]
    feeds = [
        {"x": f(sum(lengths), 3), "lengths": np.array(lengths), "at": np.array(at)} for lengths, at in runs
    ]
    assert_like_peer(model, *feeds, backends=backends, compiles_once=True)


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
    assert_like_peer(
        model, *({"x": f(6), "count": np.array(n)} for n in (4, 2, 9)), backends=backends, compiles_once=True
    )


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
    assert_like_peer(
        model, *({"start": f(3), "x": f(3, n)} for n in (5, 1, 8)), backends=backends, compiles_once=True
    )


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


@pytest.mark.parametrize("most", ["3", "9223372036854775807", "given"])
def test_suppression_compiles_once_for_any_limit(most):
    limit = "most = Identity(given)" if most == "given" else f"most = Constant<value_int = {most}>()"
    model = parse(
        f"""g (float[b, n, 4] boxes, float[b, 80, n] scores, int64 given) => (y) {{
            {limit} y = NonMaxSuppression(boxes, scores, most, half, two)
        }}""",
        half=np.float32(0.5),
        **CONSTANTS,
    )
    runs = [(1, 50, 2, 1), (2, 300, 2**62, 1), (1, 9, 4, 0), (3, 2, 0, 3)]
    feeds = [
        {"boxes": f(b, n, 4), "scores": f(b, 80, n) * scale, "given": np.array(k)} for b, n, k, scale in runs
    ]
    assert_like_peer(model, *feeds, compiles_once=True)


@BACKENDS
@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_the_mean_of_a_slice_that_may_be_empty(dtype, backends):
    model = parse(
        f"""g ({dtype}[6, 3] x, int64[1] end) => (y) {{
            rows = Slice(x, first, end) y = ReduceMean(rows, first)
        }}""",
        first=[0],
    )
    x = (f(6, 3) * 9).astype("f4" if dtype == "float" else dtype)
    assert_like_peer(
        model, *({"x": x, "end": np.array([n])} for n in (4, 0, 1)), backends=backends, compiles_once=True
    )


def test_a_loop_that_slices_neighbouring_offsets_stays_a_loop():
    model = parse(
        """g (float[n, 3] x, int64[10] offsets) => (y) {
            last, y = Loop("", yes, first) <body = b (int64 i, bool go, int64[1] at)
                => (bool[1] more, int64[1] next, float[1, 3] sum) {
                next = Add(at, one) after = Add(next, one) more = Less(next, nine)
                start = Slice(offsets, at, next) end = Slice(offsets, next, after)
                is_empty = Equal(start, end)
                sum = If(is_empty) <
                    then_branch = a () => (float[1, 3] t) { t = Identity(zeros) },
                    else_branch = b () => (float[1, 3] e) {
                        rows = Slice(x, start, end) e = ReduceSum(rows, first)
                    }
                >
            }>
        }""",
        first=[0],
        one=[1],
        nine=[9],
        yes=True,
        zeros=np.zeros((1, 3), "f4"),
    )
    feeds = [{"x": f(n, 3), "offsets": np.sort(rng.integers(0, n, 10))} for n in (20, 5)]
    assert_like_peer(model, *feeds, compiles_once=True)
    assert "Loop" in operators(model, **feeds[0])
