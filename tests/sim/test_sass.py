"""Reading machine code, on a listing whose control codes were put together by hand."""

import pytest

from pipelens import Tiling
from pipelens.sim.costs.compiled.matching import channels_of
from pipelens.sim.costs.compiled.pipes import ISSUE
from pipelens.sim.costs.compiled.sass import read_kernels
from pipelens.sim.costs.compiled.steps import steps_of
from pipelens.sim.costs.gemv.instructions import Costs
from pipelens.sim.gemv.builtin import ring
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.simulator import place
from support.machines import H100

NONE = 7


def line(text, stall=1, writing=NONE, reading=NONE, waits=()):
    """Bits 105 to 121 of an instruction: the stall count, a yield, two scoreboards, and the mask of waits."""
    bits = stall << 105 | writing << 110 | reading << 113 | sum(1 << 116 + board for board in waits)
    return f"  /*0000*/  {text} ;  /* 0x{0:016x} */\n  /* 0x{bits >> 64:016x} */\n"


def listing(name, registers, *lines):
    count = f"//----- nvinfo : EIATTR_REGCOUNT\n .word index@({name})\n .word 0x{registers:08x}\n"
    return f"{count}//------- .text.{name} -------\n{''.join(lines)}"


LOOPING = listing(
    "looping",
    42,
    line("S2R R0, SR_TID.X", writing=0),
    ".L_x_0:\n",
    line("@!P1 LDG.E.128 R4, desc[UR4][R2.64]", stall=4, writing=5, reading=1, waits=[0]),
    line("FFMA R8, R4, R5, R8", stall=15, waits=[1, 5]),
    line("@P0 BRA `(.L_x_0)", stall=5),
    line("EXIT"),
    line("NOP"),
)
SPILLING = listing("spilling", 255, line("STL [R1], R2"), line("FFMA R8, R4, R5, R8"), line("EXIT"))


def test_an_instruction_keeps_its_control_codes():
    _, load, product, branch, _ = read_kernels(LOOPING)["looping"].instructions
    assert load == ("LDG", ".E.128", ("R4", "desc[UR4][R2.64]"), "!P1", 4, (0,), 5, 1, None)
    assert (product.stall_cycles, product.waits, product.writing, product.reading) == (15, (1, 5), None, None)
    assert branch.target == 1


def test_each_kernel_of_a_listing_has_its_own_registers_loop_and_spills():
    kernels = read_kernels(LOOPING + SPILLING)
    found = {name: (kernel.registers, kernel.loop, kernel.spills) for name, kernel in kernels.items()}
    assert found == {"looping": (42, range(1, 4), False), "spilling": (255, range(0), True)}


def test_a_short_name_may_be_padded():
    padded = LOOPING.replace(" .text.looping ", "  .text.looping      ")
    assert read_kernels(padded) == read_kernels(LOOPING)


def test_text_that_is_no_listing_holds_no_kernel():
    assert read_kernels("nvdisasm: something new") == {}


@pytest.mark.parametrize(
    "reloads", [["LDL.LU.64 R6, [R1+0x8]"], ["LDL R6, [R1+0x8]", "LDL R7, [R1+0xc]"], ["LDL.128 R4, [R1]"]]
)
def test_two_pointers_that_are_spilled_together_are_told_apart(reloads):
    spill = "MOV R2, c[0x0][0x220]", "MOV R3, c[0x0][0x218]", "STL.64 [R1+0x8], R2"
    loads = "MOV R8, R7", "LDG.E R10, desc[UR4][R8.64]", "LDG.E R11, desc[UR4][R6.64]", "EXIT"
    kernel = read_kernels(listing("wide", 12, *map(line, (*spill, *reloads, *loads))))["wide"]
    assert list(channels_of(kernel.instructions).values()) == [0, 1]


@pytest.mark.parametrize(("label", "share"), [(".L_x_0", 1 / 8), (".L_x_1", 1)], ids=["over the copy", "to a retry"])
def test_only_a_branch_over_a_copy_leaves_it_to_some_of_the_warps(label, share):
    """One of the eight warps copies all 512 bytes of A. A wait's retry lies just past the last exit."""
    texts = (
        ("MOV R2, c[0x0][0x218]", "MOV R4, c[0x0][0x220]", f"@!P0 BRA `({label})"),
        ("LDGSTS.E.128 [R0], desc[UR4][R2.64]", ".L_x_0:", "LDGSTS.E.128 [R1], desc[UR4][R4.64]"),
        ("FFMA R8, R6, R7, R8", "EXIT", ".L_x_1:", "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [R3], R5"),
    )
    lines = (f"{text}\n" if text.endswith(":") else line(text) for part in texts for text in part)
    kernel = read_kernels(listing("waiting", 12, *lines))["waiting"]
    plan = place(ring(Tiling(8, 256, 256), 1), Problem.of((1, 8, 256)), H100).plan
    copies = [step for step in steps_of(kernel, Costs(plan, H100)) if step.instruction.opcode == "LDGSTS"]
    assert [step.pipes[ISSUE] for step in copies] == [share, 1]
