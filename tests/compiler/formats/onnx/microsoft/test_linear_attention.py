from tests.compiler.formats.onnx.microsoft.support import Case, each, f, f16, i32


def linear(rule, heads=(2, 2, 2), decays=2, rates=2, length=5, **settings):
    queries, keys, values = heads
    inputs = [
        f(2, length, 4 * queries),
        f(2, length, 4 * keys) / 3,
        f(2, length, 3 * values),
        f(2, values, 4, 3),
    ]
    inputs += [-abs(f(2, length, decays)) if "gated" in rule else None]
    inputs += [abs(f(2, length, rates)) if "delta" in rule else None]
    counts = {"q_num_heads": queries, "kv_num_heads": values}
    return Case("LinearAttention", *inputs, update_rule=rule, outputs=2, fed=range(4), **counts, **settings)


def delta_net(outer, offsets=None, decay=(4,), *, qkv=None, state=True, extra=(), outputs=2, **settings):
    rule, batch = settings.get("update_rule", "gated_delta"), len(offsets) - 1 if offsets else 2
    inputs = qkv or [f(*outer, 2, 4), f(*outer, 2, 4) / 3, f(*outer, 4, 3)]
    inputs += [offsets and i32(offsets), -abs(f(*outer, *decay)) if "gated" in rule else None]
    inputs += [abs(f(*outer, 4)) if "delta" in rule else None, f(batch, 4, 3, 4) if state else None]
    return Case("GatedDeltaNet", *inputs, *extra, outputs=outputs, fed=range(7), **settings)


CAPTURING = {"state_update_capacity": 3, "outputs": 3}

CASES = [
    *(linear(rule) for rule in ("linear", "gated", "delta", "gated_delta")),
    linear("gated_delta", (4, 2, 2), decays=8, rates=1, scale=0.3),
    linear("gated_delta", (2, 2, 4), decays=4, rates=4),
    linear("gated_delta", (4, 1, 2), length=1),
    Case("LinearAttention", *f(3, 1, 3, 8), update_rule="linear", q_num_heads=2, kv_num_heads=2, outputs=2),
    Case("LinearAttentionGate", f(2, 3, 4), f(4), f(4), f(2, 3, 4), outputs=2),
    Case("LinearAttentionGate", f16(2, 3, 4), f(4), f(4)),
    *(delta_net([8], update_rule=rule) for rule in ("linear", "gated", "delta", "gated_delta")),
    delta_net([2, 3], decay=(4, 4), scale=0.3),
    delta_net([8], [0, 1, 6, 8], state=False),
    delta_net([8], [0, 3, 3, 8], qkv=[f(8, 28) / 2, None, None]),
    delta_net([6], qkv=[f(6, 2, 4) / 999, f(6, 2, 4) / 1e6, f(6, 4, 3)], qk_l2_norm=1),
    delta_net(
        [2, 3], extra=[f(4), f(4)], gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1
    ),
    delta_net([6], decay=(4, 4), extra=[f(4), f(16)], gate_activation="kda", gate_lower_bound=-3.0),
    delta_net([8], [0, 2, 8], extra=[None, None, i32([3, 1])], **CAPTURING),
    delta_net([4], decay=(4, 4), extra=[None, None, i32([2, 9]), i32([1])], **CAPTURING),
    delta_net([6], extra=[None, None, i32([2, 3])], update_rule="linear", **CAPTURING),
    delta_net([6], extra=[None, None, i32([2, 3]), i32([0])], **CAPTURING),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)
