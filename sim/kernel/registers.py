"""The registers of each role's threads: an estimate that needs no compiler, and the budgets that follow from it."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from pipelens.sim.kernel.kernel import Kernel
from pipelens.sim.kernel.layout import MMA_DEPTH_BITS, Layout
from pipelens.sim.kernel.op_table import OP_TABLE, Form, Op
from pipelens.sim.kernel.tensor import ceil_div
from pipelens.sim.pipeline.buffers import Buffer, Space
from pipelens.sim.pipeline.ops import WARP, WARPGROUP_WARPS, OpRole, Role, Section

GRANULE, SCHEDULERS = 8, 4
_HOUSEKEEPING, _LEAST_HOUSEKEEPING = 32, 16
"""Addresses, counters and what is on its way through an elementwise op: as a rule, and when registers are short."""
_FOLDED_HOUSEKEEPING = 20
SLACK = 24
"""With fewer to spare than this, an epilogue is likely to spill. Folded sums are so few that theirs needs none."""
_LIGHT_ROLE = 40
"""What a role that only issues loads keeps, when it gives the rest to the others."""


class RegisterFile(NamedTuple):
    """An SM's registers."""

    total: int = 65536
    most_per_thread: int = 255
    reassignable: bool = True
    """Whether warpgroups can give registers to each other, as on Hopper."""

    def limit(self, threads: int, warp_threads: int) -> int:
        """The most that every thread of such a block can have."""
        warps = ceil_div(ceil_div(threads, warp_threads), SCHEDULERS)
        return min(self.most_per_thread, self.total // (SCHEDULERS * warps * warp_threads) // GRANULE * GRANULE)


class Registers(NamedTuple):
    """For each thread."""

    at_launch: int
    by_role: tuple[int, ...]
    """Where these differ from `at_launch`, a role changes its budget as it starts."""


class _Use(NamedTuple):
    least: int
    likely: int
    largest: str
    """Words for the value that takes the most."""


def assign_registers(
    kernel: Kernel, layouts: Mapping[Role, Layout], file: RegisterFile, warp_threads: int
) -> Registers:
    """All roles get the same number if that is enough. If not, those that hold little give theirs to the rest."""
    uses = {role: _use(kernel, role, layouts[role]) for role in kernel.roles}
    even = file.limit(kernel.threads, warp_threads)
    most = max(use.likely for use in uses.values())
    by_warpgroups = len(uses) > 1 and all(role.warps % WARPGROUP_WARPS == 0 for role in uses)
    if any(role.registers for role in uses) and not (by_warpgroups and file.reassignable):
        raise ValueError(
            "register budgets pass between two or more roles of whole warpgroups, on Hopper only: give every role a "
            "multiple of 4 warps, or leave out registers="
        )
    is_tight = min(most + SLACK, file.most_per_thread) > even
    if by_warpgroups and file.reassignable and (is_tight or any(role.registers for role in uses)):
        found = Registers(even, _budgets(uses, even * kernel.threads, file.most_per_thread))
    else:
        found = Registers(min(most, even), (min(most, even),) * len(uses))
    for (role, use), budget in zip(uses.items(), found.by_role, strict=True):
        if use.least > budget:
            whose = f"role {role.name!r}" if len(uses) > 1 else f"a block of {kernel.threads} threads"
            raise ValueError(
                f"{kernel} needs at least {use.least} registers a thread, of which {use.largest}, and {whose} allows "
                f"{budget}: make the tile smaller, or share it among more warps"
            )
    return found


def may_spill(kernel: Kernel, layouts: Mapping[Role, Layout], registers: Registers) -> bool:
    """Whether a role would like more than its budget, though it can do with that."""
    budgets = zip(kernel.roles, registers.by_role, strict=True)
    return any(_use(kernel, role, layouts[role]).likely > budget for role, budget in budgets)


def _budgets(uses: Mapping[Role, _Use], pool: int, most: int) -> tuple[int, ...]:
    heaviest = max(use.likely for use in uses.values())
    fixed = {
        role: role.registers or max(_LIGHT_ROLE, ceil_div(use.likely, GRANULE) * GRANULE)
        for role, use in uses.items()
        if role.registers or use.likely < heaviest
    }
    left = pool - sum(WARP * role.warps * budget for role, budget in fixed.items())
    if left < 0:
        budgets = ", ".join(f"{role.name} {budget}" for role, budget in fixed.items())
        raise ValueError(f"the register budgets ({budgets}) come to {pool - left} a block, of {pool}: lower one")
    open_threads = WARP * sum(role.warps for role in uses if role not in fixed)
    return tuple(fixed.get(role) or min(most, left // open_threads) // GRANULE * GRANULE for role in uses)


def _use(kernel: Kernel, role: Role, layout: Layout) -> _Use:
    """Values count while they are live. Frags are multiplied as they arrive, so only two steps of them count."""
    flow = kernel.flow
    own = [index for index in range(len(flow.ops)) if kernel.role_of(index) == role]
    words: dict[Buffer, int] = {}
    windows: dict[str, int] = {}
    for index in own:
        write = flow.effects[index].write
        if not write or write.buffer.space is Space.LDS:
            continue
        count = _words(kernel, write.buffer, index, layout, role)
        steps = _steps_through(kernel, index, layout)
        if steps:
            windows[write.buffer.name] = min(count, 2 * ceil_div(count, steps))
        else:
            words[write.buffer] = max(words.get(write.buffer, 0), count * kernel.copies[write.buffer])
    looped = [index for index in own if flow.ops[index].section is Section.LOOP]
    values = max(
        (sum(count for buffer, count in words.items() if _is_live(kernel, buffer, index)) for index in looped),
        default=sum(words.values()),
    )
    frags = sum(sorted(windows.values())[-2:])
    largest = max(words, key=lambda buffer: words[buffer], default=None)
    said = f"{largest.name} takes {words[largest]}" if largest else "none holds a value"
    housekeeping = _FOLDED_HOUSEKEEPING if layout.folds > 1 else _HOUSEKEEPING
    return _Use(values + _LEAST_HOUSEKEEPING, values + frags + housekeeping, said)


def _words(kernel: Kernel, buffer: Buffer, writer: int, layout: Layout, role: Role) -> int:
    tensor, op = kernel.tensors[buffer.name], kernel.flow.ops[writer]
    if buffer.space is Space.STAGING:
        return ceil_div(tensor.nbytes(layout.tile), 4 * WARP * role.warps)
    form = OP_TABLE[op.tag].form
    held = layout.held_as_factor(tensor) if form is Form.MOVE else layout.held(tensor)
    return ceil_div(held * (32 if form is Form.PRODUCT else tensor.bits), 32)


def _steps_through(kernel: Kernel, frag: int, layout: Layout) -> int:
    """In how many steps a product takes what a frag brings or dequantising makes. 0 for what must be held whole."""
    flow = kernel.flow
    readers = [flow.ops[reader] for reader in flow.readers[frag]]
    if flow.ops[frag].tag not in (Op.FRAG, Op.DEQUANTIZE) or flow.ops[frag].section is not Section.LOOP:
        return 0
    if not readers or any(reader.role is not OpRole.COMPUTE or reader.asynchronous for reader in readers):
        return 0
    operands = kernel.operands[flow.readers[frag][0]]
    length = prod(layout.part[axis] for axis in operands.summed)
    return ceil_div(length * operands.reads[0].bits, MMA_DEPTH_BITS) if layout.on_tensor_cores else length


def _is_live(kernel: Kernel, buffer: Buffer, op: int) -> bool:
    """Whether a buffer holds something that is still to be read, just after an op of the loop."""
    flow = kernel.flow
    if kernel.copies[buffer] > 1:
        return True
    for reader, sources in enumerate(flow.sources):
        for access, writer, distance in sources:
            sections = flow.ops[writer].section, flow.ops[reader].section
            if access.buffer != buffer or (sections[0] is sections[1] is not Section.LOOP):
                continue
            after_write = sections[0] is Section.BEFORE or writer <= op
            before_read = sections[1] is Section.AFTER or op < reader
            if sections[0] is Section.BEFORE or (
                (after_write or before_read) if distance else after_write and before_read
            ):
                return True
    return False
