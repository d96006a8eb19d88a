"""Estimates the matrix kernel's tiles on Arm cores with llvm-mca: `python -m benchmarks.arm_tiles`.

llvm-mca models a core's pipelines and takes every load to hit the first cache. It needs LLVM 19 or later.
"""

import argparse
import re
import subprocess

import numpy as np

from benchmarks.hot_loops import count, hottest, spills
from nnjit.compiler.cpu import integers
from nnjit.compiler.cpu.arithmetic import Arithmetic
from nnjit.compiler.cpu.kernel import KernelBuilder, Machine
from nnjit.compiler.cpu.matmul import Columns, MatMulKernel, Rows
from nnjit.compiler.llvm.library import job_for
from nnjit.compiler.llvm.memory import Pointer
from nnjit.compiler.llvm.vector import F32
from nnjit.compiler.llvm.worker import compile_assembly
from nnjit.host import TARGETS, Caches

TRIPLE, DEPTH, ROUNDS = "aarch64-unknown-linux-gnu", 512, 100
CORES = {
    "cortex-a53": "neon",
    "cortex-a72": "neon",
    "cortex-a76": "neon-dot",
    "neoverse-n1": "neon-dot",
    "neoverse-n2": "neon-i8mm",
    "neoverse-v1": "neon-i8mm",
}
_WEIGHTS = np.zeros((DEPTH, 1), np.int8)
KINDS = [  # with the instruction, and the multiply-adds in it
    ("float32", Arithmetic.plain(TARGETS["neon"], F32), "fmla", 4),
    ("float16", Arithmetic.of_float16(TARGETS["neon-dot"], _WEIGHTS), "fmla", 8),
    ("int8", integers.of_int16(TARGETS["neon"]), "smlal", 4),
    ("int8", integers.of_bytes(TARGETS["neon-dot"], _WEIGHTS)[0], "sdot", 16),
    ("int8", integers.of_bytes(TARGETS["neon-i8mm"], _WEIGHTS)[0], "smmla", 32),
]


def tile_assembly(arithmetic, columns):
    """A function that multiplies one tile of the greatest height."""
    k = KernelBuilder(Machine(arithmetic.target, Caches()))
    left, right, result = (Pointer.to(k.parameter(n)) for n in range(3))
    rows = Rows(
        arithmetic.tile_rows(columns),
        lambda line, row: left + row * DEPTH * arithmetic.left.itemsize,
        [(DEPTH // arithmetic.group, arithmetic.word.itemsize)],
    )

    def finish(tile, sums):
        for row, vector in enumerate(sums):
            (result + row * columns * 4).store(vector)

    MatMulKernel(arithmetic, rows, Columns(columns, right, columns), finish).emit(k)
    return compile_assembly(job_for(k))


def cycles(program, loop, core, target):
    features = ",".join(f"+{name}" for name in target.features)
    command = [program, f"-mtriple={TRIPLE}", f"-mcpu={core}", f"-mattr={features}", f"-iterations={ROUNDS}"]
    report = subprocess.run(command, input="\n".join(loop), capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / ROUNDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llvm-mca", default="llvm-mca-19", help="the program to run")
    program = parser.parse_args().llvm_mca
    print("Multiply-adds per cycle. A large product takes the tile in bold.\n")
    print(f"| Type | Instruction | Tile | Spills | {' | '.join(CORES)} |\n{'| --- ' * (len(CORES) + 4)}|")
    for name, arithmetic, instruction, each in KINDS:
        for columns in (vectors * arithmetic.lanes for vectors in (2, 3, 4)):
            loop = hottest(tile_assembly(arithmetic, columns), instruction)
            tile = f"{arithmetic.tile_rows(columns)} × {columns}"
            cells = [
                name,
                f"`{instruction}`",
                f"**{tile}**" if columns == arithmetic.panel(768, 840) else tile,
            ]
            cells.append(str(len(spills(loop))))
            work = count(loop, instruction) * each
            for core, best in CORES.items():
                runs = arithmetic.target.features <= TARGETS[best].features
                cells.append(f"{work / cycles(program, loop, core, arithmetic.target):.1f}" if runs else "")
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
