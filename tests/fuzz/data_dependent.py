"""ONNX models in which data decides sizes, branches and trips, and later nodes rely on those."""

import numpy as np

from tests.onnx_writer import parse

_CONSTANTS = {"half": np.float32(0.5), "zero": [0], "one": [1], "two": [2], "ten": [10], "yes": True}
_BODIES = {
    "masked-assignment": """
        passes = Greater(x, half)  found = NonZero(passes)  places = Transpose(found)
        chosen = GatherND(x, places)  sums = CumSum(chosen, zero)  y = ScatterND(x, places, sums)""",
    "filtered-and-ranked": """
        scores = ReduceMax<keepdims = 0>(x, one)  passes = Greater(scores, half)
        rows = Compress<axis = 0>(x, passes)  count = Shape<end = 1>(rows)  wanted = Min(count, k)
        best, order = TopK<axis = 0>(rows, wanted)  y = GatherElements(rows, order)""",
    "suppressed": """
        boxes = Unsqueeze(x, zero)  scores = Transpose<perm = [0, 2, 1]>(boxes)
        kept = NonMaxSuppression(boxes, scores, k, half, half)
        which = Gather<axis = 1>(kept, two)  y = Gather(x, which)""",
    "grouped": """
        scaled = Mul(x, x)  levels = Round(scaled)  flat = Flatten<axis = 0>(x)  items = Squeeze(flat, zero)
        found, first, groups, counts = Unique<sorted = 0>(levels)
        y = ScatterElements<reduction = "add">(found, groups, items)""",
    "branched": """
        top = ReduceMax<keepdims = 0>(x)  is_high = Greater(top, half)
        y = If(is_high) <
            then_branch = a () => (float[?, ?] t) { t, order = TopK(x, k) },
            else_branch = b () => (float[?, ?] e) { e = Slice(x, k, ten) }
        >""",
    "looped": """
        y = Loop(k, yes, x) <body = b (int64 i, bool go, float[?, 4] old) => (bool more, float[?, 4] new) {
            scores = ReduceMean<keepdims = 0>(old, one)  passes = Greater(scores, half)
            rows = Compress<axis = 0>(old, passes)  new = Concat<axis = 0>(rows, x)
            total = ReduceMin<keepdims = 0>(new)  more = Less(total, half)
        }>""",
}


def models():
    """Yield the label, the file and the inputs of each."""
    inputs = [np.random.default_rng(0).standard_normal((37, 4), np.float32), np.array([3])]
    for label, body in _BODIES.items():
        yield label, parse(f"g (float[n, 4] x, int64[1] k) => (y) {{ {body} }}", **_CONSTANTS), inputs
