import pytest

from nnjit.compiler.ops.linear_attention import LinearAttention


def attend(*values):
    return [*LinearAttention().apply(*values)]


@pytest.mark.parametrize("has_rate", [False, True])
def test_one_build_serves_any_sizes(check, normal, has_rate):
    def inputs(time, group, depth, width):
        shapes = [(2, time, 3, group, depth), (2, time, 3, depth), (2, time, 3, width), (2, 3, depth, width)]
        shapes += [(2, time, 3, 1), (2, time, 1, 1)] if has_rate else [(2, time, 3, depth)]
        return [normal(*shape) / 2 for shape in shapes]

    dynamic_axes = [(1, 3, 4), (1, 3), (1, 3), (2, 3), *([(1,), (1,)] if has_rate else [(1, 3)])]
    guarded = check(attend, *inputs(4, 2, 5, 6), dynamic_axes=dynamic_axes, threads=2)
    for sizes in [(2, 1, 2, 2), (7, 3, 9, 64), (3, 1, 17, 151)]:
        guarded.check(*inputs(*sizes))
    check(attend, *inputs(1, 1, 8, 83))
