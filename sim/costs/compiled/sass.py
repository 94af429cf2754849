"""Reads what nvdisasm prints: each kernel's machine code (SASS), with the control codes that ptxas wrote into it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

SCOREBOARDS = 6
"""A warp's counters of unfinished instructions. Any instruction whose latency varies raises one until it is done."""
PRODUCTS = ("FFMA", "HMMA")

_CONTROL_SHIFT = 41
"""Since Volta, the control codes start at this bit of an instruction's upper word."""
_LINE = re.compile(
    r"^(?P<label>\.L_x_\d+):"
    r"|/\*[0-9a-f]{4,}\*/\s+(?:@(?P<guard>\S+)\s+)?(?P<opcode>\w+)(?P<modifiers>\S*)(?P<operands>[^;\n]*);"
    r".*\n\s*/\* (?P<upper_word>0x[0-9a-f]{16})",
    re.MULTILINE,
)
_SECTION = re.compile(r"^//-+ +(\S+) +-+$", re.MULTILINE)
_REGISTER_COUNT = re.compile(r"EIATTR_REGCOUNT.*?index@\((\w+)\).*?\.word\s+(0x\w+)", re.DOTALL)


class Instruction(NamedTuple):
    """One instruction of a warp."""

    opcode: str
    modifiers: str
    operands: tuple[str, ...]
    guard: str
    """The predicate under which it takes effect, if it has one."""
    stall_cycles: int
    """Until the warp may issue its next."""
    waits: tuple[int, ...]
    """The scoreboards that must be at zero before it is issued."""
    writing: int | None
    """The scoreboard that it raises until its result is written."""
    reading: int | None
    """The one that it raises until its operands have been read."""
    target: int | None
    """The number of the instruction that it branches to."""


@dataclass(frozen=True)
class CompiledKernel:
    """A kernel's instructions up to its last exit. Only padding and the retries of waits follow that."""

    instructions: tuple[Instruction, ...]
    registers: int
    """Of a thread."""

    @property
    def loop(self) -> range:
        """The instructions of the loop that multiplies; empty if there is none."""
        for last, branch in enumerate(self.instructions):
            body = range(last + 1 if branch.target is None else branch.target, last + 1)
            if any(self.instructions[number].opcode in PRODUCTS for number in body):
                return body
        return range(0)

    @property
    def spills(self) -> bool:
        """Whether it keeps some values in local memory, for lack of registers."""
        return any(instruction.opcode == "STL" for instruction in self.instructions)


def words_moved(modifiers: str) -> int:
    """The registers that a load or a store takes in each lane."""
    return 4 if ".128" in modifiers else 2 if ".64" in modifiers else 1


def read_kernels(listing: str) -> dict[str, CompiledKernel]:
    """The kernels in the output of `nvdisasm -hex`, by their names."""
    registers = {name: int(count, 16) for name, count in _REGISTER_COUNT.findall(listing)}
    _, *parts = _SECTION.split(listing)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    return {
        name: CompiledKernel(code, count)
        for name, count in registers.items()
        if (code := _instructions(sections.get(f".text.{name}", "")))
    }


def _instructions(section: str) -> tuple[Instruction, ...]:
    lines, labels = list[re.Match[str]](), dict[str, int]()
    for line in _LINE.finditer(section):
        if line["label"]:
            labels[f"`({line['label']})"] = len(lines)
        else:
            lines.append(line)
    end = max((number + 1 for number, line in enumerate(lines) if line["opcode"] == "EXIT"), default=0)
    return tuple(_instruction(line, labels) for line in lines[:end])


def _instruction(line: re.Match[str], labels: dict[str, int]) -> Instruction:
    """From the lowest, the bits are the stall count (4), a yield (1), two scoreboards (3 each) and the waits (6)."""
    control = int(line["upper_word"], 16) >> _CONTROL_SHIFT
    writing, reading = (board if board < SCOREBOARDS else None for board in (control >> 5 & 7, control >> 8 & 7))
    operands = tuple(line["operands"].partition("(*")[0].strip().split(", "))  # A remark may follow them.
    return Instruction(
        line["opcode"],
        line["modifiers"],
        operands,
        line["guard"] or "",
        stall_cycles=max(1, control & 15),
        waits=tuple(board for board in range(SCOREBOARDS) if control >> 11 + board & 1),
        writing=writing,
        reading=reading,
        target=labels.get(operands[-1]) if line["opcode"] == "BRA" else None,
    )
