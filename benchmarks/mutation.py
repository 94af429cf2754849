"""Tests the verifier against the interpreter, on programs with one planted fault. Exits with 1 if it misses one.

python benchmarks/mutation.py [MUTANTS]
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.table import Table

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from pipelens.sim.pipeline.verifier import verify
from support.mutants import breaks, mutant

MUTANTS = 1000
PATIENT_RUNS = 100
COLUMNS = ("mutants", "broken and flagged", "broken, not flagged", "flagged, not broken", "harmless")


def errors(program):
    return [finding for finding in verify(program) if finding.is_error]


def main(count):
    tally, false_alarms, console = defaultdict(Counter), 0, Console(markup=False)
    for seed in track(range(count), "Mutating", console=console):
        kind, phase, original, program = mutant(seed)
        false_alarms += bool(errors(original))
        found, broken = errors(program), breaks(program)
        outcome = COLUMNS[1 + 2 * (not broken) + (not found)]
        for row in (kind, "all"):
            tally[row].update(("mutants", outcome))
        if broken and not found:
            console.print(f"MISSED: seed {seed}, {kind} in the {phase}")
        if found and not broken:
            retry = "breaks" if breaks(program, PATIENT_RUNS) else "does not break"
            console.print(f"Seed {seed}, {kind} in the {phase}, {retry} in {PATIENT_RUNS} random timings: {found[0]}")
    table = Table("change", *COLUMNS)
    for row in sorted(tally, key=lambda name: name == "all"):
        table.add_row(row, *(str(tally[row][column]) for column in COLUMNS))
    console.print(table, f"Unmutated programs flagged: {false_alarms} of {count}")
    return int(bool(false_alarms or tally["all"]["broken, not flagged"]))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else MUTANTS))
