"""Compiles for every target and system, whatever this machine is, and reads the result. Nothing runs."""

import functools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from benchmarks.hot_loops import count, hottest, spills
from nnjit.compiler.assembly import add_support
from nnjit.compiler.cpu.choices import Tuning
from nnjit.compiler.cpu.kernel import Machine
from nnjit.compiler.cpu.kernels import KERNELS
from nnjit.compiler.cpu.lowering import CpuLowering
from nnjit.compiler.graph import constant
from nnjit.compiler.llvm.library import job_for
from nnjit.compiler.llvm.link import relocate
from nnjit.compiler.llvm.worker import Job, compile_assembly, compile_object
from nnjit.compiler.ops.blockwise import BlockMatMul
from nnjit.compiler.ops.elementwise import apply, cast, relu
from nnjit.compiler.ops.fourier import Fourier
from nnjit.compiler.ops.indexing import gather
from nnjit.compiler.ops.maths import EXPANSIONS
from nnjit.compiler.ops.matmuls import Attention, MatMul
from nnjit.compiler.ops.movement import narrow, pad, select, transpose
from nnjit.compiler.ops.quantization import Quantize
from nnjit.compiler.ops.reduction import softmax
from nnjit.compiler.ops.regions import RoiAlign
from nnjit.compiler.ops.sampling import Sample
from nnjit.compiler.ops.windows import Conv, Pool, Window
from nnjit.compiler.optimize import fuse
from nnjit.compiler.program import Program
from nnjit.compiler.views import Storage, View
from nnjit.errors import BackendError
from nnjit.host import TARGETS, Caches
from nnjit.runtime.image import ImageWriter
from tests.guarded import traced

SAME = Window.of((3, 3), None, None, [(1, 1), (1, 1)])
FMA = "vfmadd|fmla .*\\.4s"
BY_ELEMENT = r" .*\.[hs4b]+\[\d\]"
INTEGER_INSTRUCTIONS = {
    "avx512-bf16": "vpdpbusd",
    "avx512-vnni": "vpdpbusd",
    "avx512": "vpmaddwd",
    "avx2-vnni": "{vex} vpdpbusd",
    "avx2": "vpmaddwd",
    "neon-i8mm": "smmla",
    "neon-dot": "sdot" + BY_ELEMENT,
    "neon": "smlal2?" + BY_ELEMENT,
    "baseline": "pmaddwd|smlal",
}

every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def weights(*shape, dtype="f", largest=100):
    return constant(np.random.default_rng(0).uniform(-largest, largest, shape).astype(dtype))


def jobs_of(target, function, *types, precision=None, label="", dynamic_axes=()):
    """Return the modules for a function of values, whose (dtype, shape) are `types`.

    A step must have `label`.
    """
    jobs, inputs = [], [np.zeros(shape, dtype) for dtype, shape in types]
    recorder = SimpleNamespace(add=lambda function: jobs.append(job_for(function)))
    trace, _ = traced(function, inputs, dynamic_axes)
    with trace.assumptions.active():
        fuse(graph := trace.graph)
        ends = [
            [View.dense(Storage(space, x.type.nbytes), x.type) for x in values]
            for space, values in [("input", graph.inputs), ("output", graph.outputs)]
        ]
        program = Program(target, ["host"], recorder, ImageWriter(), trace.assumptions.examples)
        CpuLowering(program, Machine(target, Caches(), precision), KERNELS, {}, Tuning({})).lower_graph(
            graph, *ends
        )
    assert any(label in step.label for step in program.instructions)
    return jobs


def support_jobs(target, system):
    jobs = []
    add_support(SimpleNamespace(add=lambda function: jobs.append(job_for(function))), target, system)
    return jobs


def assembly(target, jobs):
    return "\n".join(compile_assembly(job).replace(".LBB0", f".LBB{n}") for n, job in enumerate(jobs))


def assert_tight(target, jobs, instruction, least, share):
    """The hot loop has at least `least` such instructions, they are `share` of it, and nothing spills."""
    loop = hottest(assembly(target, jobs), instruction)
    assert count(loop, instruction) >= max(least, share * len(loop)), "\n".join(loop)
    assert not spills(loop)


def assert_tight_float_product(target, jobs):
    if target.is_arm:
        assert_tight(target, jobs, "fmla" + BY_ELEMENT, 32, 0.7)
    else:
        assert_tight(target, jobs, *((FMA, 24, 0.5) if target.has_fma else ("mulps", 8, 0.2)))


def product(target, dtype, precision=None, depth=256, largest=100):
    w = weights(depth, 96, dtype="f" if dtype == "f" else "int8", largest=largest)
    return jobs_of(target, lambda x: [relu(MatMul.of(x, w))], (dtype, (120, depth)), precision=precision)


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_float16_weights_widen_without_spills(name):
    w = constant(weights(128, 512, dtype="e").array.astype("f"))
    jobs = jobs_of(TARGETS[name], lambda x: [relu(MatMul.of(x, w))], ("f", (64, 128)), dynamic_axes=(0,))
    assert_tight(TARGETS[name], jobs, FMA, 24, 0.5)


@pytest.mark.parametrize(
    ("name", "instruction", "share"),
    [
        ("avx512-vnni", "vpdpbusd", 0.45),
        ("avx2-vnni", "{vex} vpdpbusd", 0.33),
        ("avx2", "vpmaddubsw", 0.23),
        ("neon-i8mm", "smmla", 0.33),
        ("neon-dot", "sdot" + BY_ELEMENT, 0.45),
    ],
)
def test_product_of_blocks(name, instruction, share):
    matrix = constant(np.ones((64, 8, 16), np.uint8)), weights(64, 8)

    def layer(x):
        return [BlockMatMul.of(x, *matrix, bits=4, may_round=True)]

    jobs = jobs_of(TARGETS[name], layer, ("f", (5, 256)), dynamic_axes=(0,))
    assert_tight(TARGETS[name], jobs, instruction, 16, share)


@every_target
def test_float_product(target):
    assert_tight_float_product(target, product(target, "f"))


@pytest.mark.parametrize("name", INTEGER_INSTRUCTIONS)
def test_integer_product(name):
    target = TARGETS[name]
    least, share = (32, 0.6) if target.is_arm else (8, 0.2)
    assert_tight(target, product(target, "int8"), INTEGER_INSTRUCTIONS[name], least, share)


def test_no_division_enters_the_hot_loop_of_a_product_with_open_rows():
    """The rate at which a tile prefetches is a quotient of run-time sizes."""
    target, w = TARGETS["avx2"], weights(384, 1152)
    jobs = jobs_of(target, lambda x: [MatMul.of(x, w)], ("f", (1, 96, 384)), dynamic_axes=(0, 1))
    assert_tight_float_product(target, jobs)


def test_integer_product_on_tiles():
    """Its loop branches to finish the block before, so it is no single basic block."""
    lines = [line.strip() for line in assembly(TARGETS["amx"], product(TARGETS["amx"], "int8")).splitlines()]
    assert [count(lines, name) for name in ("tdpbusd", "tileloadd", "tilestored")] == [4, 4, 4]
    assert not spills(lines)


@pytest.mark.parametrize("name", ["avx512", "avx2", "baseline"])
@pytest.mark.parametrize("largest", [40, 68], ids=["runs of two", "single words"])
def test_small_weights_multiply_as_bytes(name, largest):
    target = TARGETS[name]
    assert_tight(target, product(target, "uint8", largest=largest), "v?pmaddubsw", 8, 0.18)


def test_a_depth_without_whole_pairs_of_words_takes_sdot():
    target = TARGETS["neon-i8mm"]
    assert_tight(target, product(target, "int8", depth=260), INTEGER_INSTRUCTIONS["neon-dot"], 32, 0.7)


@pytest.mark.parametrize(
    ("name", "precision", "instruction"),
    [("neon-dot", "float16", r"fmla .*\.8h, v\d+\.h\[\d\]"), ("avx512-bf16", "bfloat16", "vdpbf16ps")],
)
def test_narrow_float_product(name, precision, instruction):
    assert_tight(TARGETS[name], product(TARGETS[name], "f", precision), instruction, 32, 0.5)


@every_target
def test_depthwise_convolution(target):
    w = weights(3, 3, 1, 64)
    jobs = jobs_of(target, lambda x: [Conv.of(x, w, window=SAME, groups=64)], ("f", (1, 16, 16, 64)))
    assert_tight(target, jobs, *((FMA, 24, 0.45) if target.has_fma else ("mulps", 24, 0.2)))


@every_target
def test_winograd_product(target):
    w = weights(3, 3, 64, 64)
    jobs = jobs_of(target, lambda x: [Conv.of(x, w, window=SAME)], ("f", (1, 24, 24, 64)), label="Winograd")
    assert_tight_float_product(target, jobs)


@functools.cache
def every_kernel(target):
    def kernels(picture, steps, rows, indices):
        small = rows + 1
        halves = [np.float16] * target.converts_float16 + [ml_dtypes.bfloat16]
        return [
            Conv.of(picture, weights(3, 3, 16, 16), window=SAME),
            apply("gelu", Conv.of(picture, weights(3, 3, 1, 16), window=SAME, groups=16)),
            Pool.of(picture, window=SAME, function="maximum"),
            Quantize.of(
                cast(MatMul.of(steps, weights(64, 16, dtype="int8")), "f"),
                *map(constant, (np.float32(3), np.int8(1))),
            ),
            Attention.of(rows, small, rows, scale=0.5),
            softmax(rows, 1),
            pad(transpose(picture, (0, 3, 1, 2)), [(0, 0), (9, 9), (0, 0), (0, 0)], "constant", 0),
            gather(rows, indices, 0),
            Fourier(0, 12, onesided=True).decompose(narrow(rows, 1, 0, 1)),
            Sample.of(rows, constant(np.float32(1)), select(small, 0, 0), mode="nearest"),
            Sample.of(narrow(rows, 1, 0, 1), constant(np.float32(1)), select(small, 0, 0)),
            *RoiAlign((2, 2), 1.0, 0, True, False).apply(picture, weights(3, 4), indices),
            apply("pow", rows, small),
            *(
                apply(name, rows)
                for name in sorted({*EXPANSIONS, "floor", "ceil", "round", "sqrt"} - {"pow", "atan2"})
            ),
            *(apply(name, cast(rows, "d")) for name in ("floor", "round")),
            *(cast(rows, dtype) for dtype in (*halves, np.uint64)),
            apply("mod", indices, indices + 1),
        ]

    types = ("f", (1, 32, 32, 16)), ("uint8", (32, 64)), ("f", (2, 8)), ("int64", (3,))
    return jobs_of(target, kernels, *types, label="Winograd")


@pytest.mark.parametrize("name", ["amx", "avx2", "baseline", "neon-i8mm", "neon"])
def test_no_function_needs_a_library(name):
    target = TARGETS[name]
    for job in {*every_kernel(target), *support_jobs(target, "posix"), *support_jobs(target, "windows")}:
        assert relocate(compile_object(job))


def test_the_linker_names_a_missing_symbol():
    text = "declare void @somewhere_else()\ndefine void @f() {\ncall void @somewhere_else()\nret void\n}"
    with pytest.raises(BackendError, match="somewhere_else"):
        relocate(compile_object(Job(text, "aarch64", "", "", 0)))


@pytest.mark.parametrize(("name", "update"), [("neon", "ldaxr"), ("neon-dot", "ldaddal")])
def test_the_scheduler_orders_its_memory_on_arm(name, update):
    """An emulator on x86 cannot show a missing barrier."""
    instructions = set(assembly(TARGETS[name], support_jobs(TARGETS[name], "posix")).split())
    assert {"ldar", "stlr", update} <= instructions
    assert not instructions & {"ldxr", "stxr", "ldadd", "swp", "ldapr"}


@pytest.mark.parametrize(("hidden", "is_narrow"), [(2, True), (38, True), (37, False)])
def test_a_result_is_stored_as_bfloat16_only_for_a_product_of_that_type(hidden, is_narrow):
    target, first, second = TARGETS["avx512-bf16"], weights(5, hidden), weights(hidden, hidden)

    def residual(x):
        y = MatMul.of(x, first)
        return [MatMul.of(y, second) + y]

    jobs = jobs_of(target, residual, ("f", (3, 5)), precision="bfloat16")
    assert any("bfloat" in job.text for job in jobs) == is_narrow
    assert all(relocate(compile_object(job)) for job in jobs)
