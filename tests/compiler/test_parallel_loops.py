import numpy as np
import pytest

import nnjit
from nnjit.compiler import parallel_loops
from nnjit.compiler.program import Assign, Jump, Label, Step
from tests.runtime.support import model

CELLS = 48


@pytest.fixture
def forks(monkeypatch):
    """The number of loops in each fork that is compiled."""
    counts, insert = [], parallel_loops.Program.insert

    def note(program, position, instructions):
        counts.extend(x.tasks for x in instructions if isinstance(x, Step))
        insert(program, position, instructions)

    monkeypatch.setenv("NNJIT_CACHE_MB", "0")
    monkeypatch.setattr(parallel_loops.Program, "insert", note)
    return counts


@pytest.fixture
def forks_alone(monkeypatch):
    """Makes the loops after a fork run no steps, so that results show what its tasks have done."""
    insert = parallel_loops.Program.insert

    def skip_loops(program, position, instructions):
        program.instructions.append(end := Label("skipped"))
        insert(program, position, [*instructions, Jump(end)])

    monkeypatch.setattr(parallel_loops.Program, "insert", skip_loops)


def load(source, **options):
    return nnjit.Runtime().load(source, **options)


def recurrent(normal, op, gates, lengths=False):
    weights = {name: normal(2, gates * CELLS, CELLS) / 7 for name in "wr"}
    inputs = f"float[t, n, {CELLS}] x" + ", int32[n] lengths" * lengths
    text = f"""g ({inputs}) => (float[t, 2, n, {CELLS}] y, float[2, n, {CELLS}] h) {{
        y, h = {op} <hidden_size = {CELLS}, direction = "bidirectional"> (x, w, r {", , lengths" * lengths})
    }}"""
    return model(text, **weights)


def walks(*names):
    """A scan for each name, which adds up the rows of a table that its input chooses."""
    scans = "\n".join(
        f"""last_{x}, {x}_sums = Scan <num_scan_inputs = 1, body = b (float[64] s, int64 i) => (a, b) {{
            [look_{x}] row = Gather(table, i)
            moved = MatMul(s, w)
            a = Add(moved, row)
            b = Identity(a)
        }}> (zeros, {x})"""
        for x in names
    )
    inputs = ", ".join(f"int64[t_{x}] {x}" for x in names)
    outputs = ", ".join(f"float[t_{x}, 64] {x}_sums" for x in names)
    rng = np.random.default_rng(0)
    weights = {"table": rng.random((9, 64), np.float32), "w": rng.random((64, 64), np.float32) / 64}
    return model(f"g ({inputs}) => ({outputs}) {{ {scans} }}", zeros=np.zeros(64, np.float32), **weights)


def assert_agrees(net, source, inputs):
    wanted = load(source, backends=["reference"]).run(inputs)
    for name, result in net.run(inputs).items():
        np.testing.assert_allclose(result, wanted[name], rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(("op", "gates", "lengths"), [("LSTM", 4, False), ("GRU", 3, True)])
def test_a_fork_makes_all_trips_of_both_directions(
    forks, forks_alone, normal, op, gates, lengths, monkeypatch
):
    monkeypatch.setattr(parallel_loops, "_WORK_PER_TASK", 1 << 20)  # So that it takes many rounds.
    net = load(source := recurrent(normal, op, gates, lengths), threads=2)
    for steps, batch in [(150, 3), (7, 1), (40, 5)]:
        inputs = [normal(steps, batch, CELLS), np.int32(np.arange(batch) * 3 + 2)][: 1 + lengths]
        assert_agrees(net, source, inputs)
    assert set(forks) == {2}


def test_results_have_the_same_bits_on_any_threads_and_when_profiled(normal, monkeypatch):
    monkeypatch.setattr("nnjit.runtime.context.PAUSE_NS", 0)
    source, x = recurrent(normal, "LSTM", 4), normal(300, 6, CELLS)
    wanted = load(source, threads=1).run(x)["y"]
    for threads in (2, 3, 16):
        np.testing.assert_array_equal((net := load(source, threads=threads)).run(x)["y"], wanted)
    net.profiler.enabled = True
    np.testing.assert_array_equal(net.run(x)["y"], wanted)
    assert sum(event.flops for event in net.profiler.events) > 2 * 2 * x.size * 8 * CELLS


def test_three_loops_of_unequal_lengths_share_a_fork(forks, forks_alone):
    net = load(source := walks("p", "q", "u"), threads=3)
    assert_agrees(net, source, [np.arange(n) % 9 for n in (500, 3, 77)])
    assert set(forks) == {3}


def test_a_bad_index_in_a_task_names_its_node(forks):
    net, good = load(source := walks("p", "q"), threads=2), np.arange(400) % 9
    with pytest.raises(nnjit.InputError, match=r"look_q.*12|12.*look_q"):
        net.run([good, np.where(np.arange(400) == 333, 12, good)])
    assert_agrees(net, source, [good, good[::-1].copy()])
    assert set(forks) == {2}


def test_loops_that_need_each_other_are_not_forked(forks, normal):
    text = f"""g (float[t, 1, {CELLS}] x) => (float[t, 1, 1, {CELLS}] z) {{
        y = RNN <hidden_size = {CELLS}> (x, w, w)
        flat = Squeeze(y, one)
        z = RNN <hidden_size = {CELLS}> (flat, w, w)
    }}"""
    source = model(text, w=normal(1, CELLS, CELLS) / 7, one=np.int64([1]))
    assert_agrees(load(source, threads=2), source, normal(30, 1, CELLS))
    assert not forks


def test_a_loop_that_holds_another_or_moves_the_scratch_stays_with_the_caller():
    head, inner, after = map(Label, "abc")
    assert parallel_loops._runs_alone([head, Jump(inner), inner, Jump(head), after])
    assert not parallel_loops._runs_alone([head, inner, Jump(inner), Jump(head), after])
    assert not parallel_loops._runs_alone([head, Assign({"scratch each": 1}), Jump(head), after])
