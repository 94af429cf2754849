"""Reads what Triton makes of a plain matmul, which `sim/triton/` has to foresee. It needs Triton, and no GPU.

    python benchmarks/triton_facts.py --out tests/sim/triton_facts.csv

It compiles the 128 configurations of examples/triton_matmul.py, and some for other sizes, layouts and cards, in about
five minutes of CPU time. It writes a row for each, which the tests hold the model to, and prints the sizes of the
machine code beside those that the model has.
"""

import argparse
import csv
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import triton
from triton.backends.nvidia.compiler import get_ptxas
from triton_compiling import compile_matmul, example_configs

from pipelens.sim.costs.compiled.sass import Instruction, read_kernels
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.triton import costs
from pipelens.sim.triton.matmul import Config
from pipelens.sim.views.report import Table
from pipelens.sim.workers import map_on
from pipelens.timeline.files import atomic_write

CUBE, STORED_KN = Problem(4096, 4096, 4096), Problem(4096, 4096, 4096, transpose_b=False)
_TOO_LARGE = [(128, 256, 64, 8, 5), (256, 128, 128, 8, 3), (128, 128, 128, 4, 4), (128, 256, 64, 4, 3)]
_UNUSUAL = [
    *[(16, 64, 128, 4, 4), (32, 128, 64, 4, 3), (64, 32, 32, 2, 5), (64, 8, 64, 4, 3), (16, 16, 16, 8, 3)],
    *[(64, 16, 32, 16, 3), (128, 128, 64, 16, 3), (64, 256, 64, 16, 3), (64, 512, 64, 8, 2)],
    *[(128, 128, 16, 8, 2), (128, 128, 16, 8, 1), (128, 256, 64, 8, 1), (128, 128, 64, 4, 7)],
]
_COMMON = [(128, 256, 64, 8, 3), (256, 128, 32, 8, 3), (128, 128, 32, 4, 4), (64, 128, 32, 4, 2), (64, 64, 64, 4, 4)]


class Case(NamedTuple):
    """What to compile."""

    config: Config
    problem: Problem = CUBE
    capability: int = 90


def other_cases() -> list[Case]:
    """Those beside the 128."""
    ragged = [Problem(1000, 4096, 4096), Problem(4096, 1000, 4096), Problem(4096, 4096, 1000)]
    ragged += [Problem(4096, 1000, 4096, transpose_b=False), Problem(4096, 4096, 1000, transpose_b=False)]
    return [
        *(Case(Config(*each)) for each in (*_TOO_LARGE, *_UNUSUAL)),
        *(Case(Config(*each), STORED_KN) for each in _COMMON),
        *(Case(Config(*each), problem) for problem in ragged for each in (_COMMON[0], _COMMON[-1])),
        *(Case(Config(*each), CUBE, 80) for each in (*_COMMON, _TOO_LARGE[0], _TOO_LARGE[2])),
    ]


def read(case: Case) -> tuple[dict[str, object], Sequence[Instruction]]:
    """A row of the table, and the machine code."""
    binary, tools = compile_matmul(*case), triton.knobs.nvidia
    target = re.findall(r"\.target (\w+)", binary.ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(binary.ptx, encoding="utf-8")
        assembling = [
            get_ptxas(case.capability).path,
            "-v",
            "-lineinfo",
            f"--gpu-name={target}",
            "k.ptx",
            "-o",
            "k.cubin",
        ]
        report = subprocess.check_output(assembling, cwd=folder, text=True, stderr=subprocess.STDOUT)
        listing = subprocess.check_output([tools.nvdisasm.path, "-hex", "k.cubin"], cwd=folder, text=True)
    (kernel,) = read_kernels(listing).values()
    loop = re.findall(r"Inner Loop Header.*?bra\s", binary.ptx, re.DOTALL)[0]
    warps_m, warps_n = re.findall(r"nvidia_mma<.*warpsPerCTA = \[(\d+), (\d+)\]", binary.ttgir)[0]
    row = {
        "capability": case.capability,
        **dict(zip("mnk", case.problem.shape, strict=True)),
        "transpose_b": int(case.problem.transpose_b),
        **dict(zip(Config._fields[:5], case.config, strict=False)),
        "shared": binary.lds_bytes,
        "warps_m": warps_m,
        "warps_n": warps_n,
        "wgmmas": loop.count("wgmma.mma_async"),
        "mmas": loop.count("mma.sync"),
        "copies": len(re.findall(r"cp\.async\.c[ag]", loop)),
        "loads": loop.count("ld.global"),
        "barriers": loop.count("bar.sync"),
        "copy_wait": "".join(re.findall(r"cp\.async\.wait_group\s+(\d+)", loop)),
        "wgmma_wait": "".join(re.findall(r"wgmma\.wait_group\S*\s+(\d+)", loop)),
        "serialised": int("wgmma.mma_async instructions are serialized" in report),
        "registers": re.findall(r"Used (\d+) registers", report)[0],
        "spill_bytes": re.findall(r"(\d+) bytes spill stores", report)[0],
    }
    return row, kernel.instructions


def code_sizes(read_cases: Sequence[tuple[dict, Sequence[Instruction]]]) -> Table:
    """A least-squares fit to what comes before the first copy, to the loop, and to what follows it."""
    stretches: dict[tuple[str, ...], list] = {}
    for row, code in read_cases:
        branches = ((each.target, at) for at, each in enumerate(code) if each.guard and each.target is not None)
        first, last = next((target, at) for target, at in branches if target < at)
        first_copy = next(at for at, each in enumerate(code) if each.opcode == "LDGSTS")
        sums = row["block_m"] * row["block_n"] // (32 * row["warps"])
        for counts, stretch in (
            ({"SET_UP": 1, "POINTER": row["copies"]}, code[:first_copy]),
            ({"LOOP": 1, "LOAD": row["copies"], "WGMMA": row["wgmmas"]}, code[first : last + 1]),
            ({"FINISH": 1, "SUM": sums}, code[last + 1 :]),
        ):
            stalls = [each.stall_cycles for each in stretch]
            stretches.setdefault(tuple(counts), []).append((list(counts.values()), (len(stalls), sum(stalls))))
    rows = []
    for names, pairs in stretches.items():
        fitted = np.linalg.lstsq(*map(np.array, zip(*pairs, strict=True)))[0]
        for name, (issues, cycles) in zip(names, fitted, strict=True):
            size = getattr(costs, name)
            rows.append((name, size.issues, f"{issues:.1f}", size.cycles, f"{cycles:.1f}"))
    return Table("Pieces of machine code", ("piece", "issues", "fitted", "cycles", "fitted"), rows)


def main() -> None:
    """Compile, write the table, and print the fit."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--jobs", type=int, help="how many processes compile; by default, one for each core")
    arguments = parser.parse_args()
    usual = list(map(Case, example_configs()))
    with atomic_write(arguments.out) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        found = map_on(read, [*usual, *other_cases()], jobs=arguments.jobs, items_per_worker=4)
        file.write(f"# Written by benchmarks/triton_facts.py, from Triton {triton.__version__} and its ptxas.\n")
        writer = csv.DictWriter(file, found[0][0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for row, _ in found)
    print(code_sizes(found[: len(usual)]))


if __name__ == "__main__":
    main()
