"""What instructions ask of a warp's scheduler, and of the pipes behind it. These are Hopper's."""

from pipelens.sim.costs.compiled.sass import Instruction
from pipelens.sim.machine import Machine

ISSUE, INTEGER = "issue", "integer"

_HALF_RATE = {
    **dict.fromkeys(("IADD3", "LOP3", "SHF", "LEA", "MOV", "CS2R", "PRMT", "SEL", "F2FP"), INTEGER),
    **dict.fromkeys(("ISETP", "PLOP3", "P2R", "R2P", "VIMNMX", "VIADDMNMX", "IABS"), INTEGER),
    **dict.fromkeys(("IMAD", "VIADD"), "multiplier"),
    "HADD2": "half precision",
}
"""These pipes take a warp every other cycle, as does the uniform one. ncu calls the first two ALU and FMA heavy."""
_BANK_CLASH = 0.14
"""The cycles that a scheduler loses to each multiply-add, whose three operands may share a bank of registers."""


def pipe_cycles(instruction: Instruction, machine: Machine) -> dict[str, float]:
    """For how long one warp's instruction takes the scheduler, and its pipe if that is the slower."""
    opcode = instruction.opcode
    if opcode == "HMMA":
        return {ISSUE: machine.compute.mma_issue_cycles}
    pipe = "uniform" if opcode.startswith("U") and opcode != "ULDC" else _HALF_RATE.get(opcode)
    if pipe is None:
        return {ISSUE: 1 + _BANK_CLASH * (opcode == "FFMA")}
    wide = opcode == "IMAD" and (".WIDE" in instruction.modifiers or ".HI" in instruction.modifiers)
    return {ISSUE: 1, pipe: 4 if wide else 2}
