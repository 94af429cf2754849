"""How many blocks an SM holds at once, and what that leaves for its L1."""

from typing import NamedTuple

from pipelens.sim.kernel.tensor import ceil_div
from pipelens.sim.machine import Machine

_CARVING_BYTES = 33 * 1024
_LINE_BYTES = 128
_INTO_REGISTERS = 0.77
"""Of what an SM's copies can have outstanding, the share that its loads into registers reach."""


class Occupancy(NamedTuple):
    """Of one SM."""

    resident: int
    """The blocks that it holds at once."""
    limit: str
    """What keeps it from holding more."""
    l1_bytes: int


def occupancy(machine: Machine, threads: int, lds_bytes: int, by_registers: int, kernel: object) -> Occupancy:
    """For blocks of which the SM's registers alone would hold `by_registers`. Raise ValueError if not one fits."""
    per_block = lds_bytes + machine.lds.reserved_bytes
    limits = {
        "threads": machine.sm.threads // threads,
        "resident blocks": machine.sm.blocks,
        "registers": by_registers,
        "LDS": machine.lds.bytes // max(per_block, 1),
    }
    limit = min(limits, key=limits.__getitem__)
    if not limits[limit]:
        raise ValueError(f"an SM of {machine.name} lacks the {limit} for one block of {kernel}")
    # The driver gives LDS as much as the most blocks that fit would take, in steps, and L1 gets the rest.
    carved = min(machine.lds.bytes, ceil_div(limits[limit] * per_block, _CARVING_BYTES) * _CARVING_BYTES)
    return Occupancy(limits[limit], limit, machine.lds.with_l1_bytes - carved)


def in_flight_bytes(machine: Machine, l1_bytes: int) -> int:
    """What an SM's loads into registers can have outstanding. Each request holds a line of L1."""
    return max(_LINE_BYTES, round(_INTO_REGISTERS * min(machine.l2.sm_in_flight_bytes, l1_bytes)))
