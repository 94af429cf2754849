"""One colour for each role, wherever it is drawn.

Phases are blues, stalls are warm, and ops are greens and neutrals. No twenty colours are all distinct to a colour-blind
reader, so those that can share a lane are kept far apart, and the families lie in different lanes. Most values come
from the palettes of Okabe and Ito and of Paul Tol.
"""

from collections.abc import Iterable
from typing import NamedTuple

from pipelens.timeline.model import Span

INK = "#222222"
GRID = "#E6E6E6"
MUTED = "#666666"
_GREY = "#BBBBBB"
SIMULATED = "#0072B2"
MEASURED = "#D55E00"
SERIES = ("#0072B2", "#E69F00", "#009E73", "#882255", "#88CCEE", "#D55E00", "#222222", "#BBBBBB")

PHASE, STALL, OP, SLOT, CATEGORY, OWN = "phase", "waiting for", "op", "slot", "kind", "own colour"
OTHERS = "others"
LAUNCH_GAP = "launch gap"
ROLES = {
    PHASE: {
        LAUNCH_GAP: "#EEEEEE",
        "kernel": "#555555",
        "prologue": "#AADDF5",
        "steady state": "#2F74B5",
        "epilogue": "#5FBFA8",
        "reduction": "#221166",
    },
    STALL: {
        "DRAM": "#D55E00",
        "L2": "#F0A030",
        "LDS": "#F0E442",
        "issue": "#882255",
        "MMA_UNIT": "#E3A6C8",
        "VALU": "#AA66CC",
        "the previous kernel": "#4D2600",
    },
    OP: {"load": "#117755", "store": "#8F8A1E", "frag": "#A3CF7A", "compute": "#222222", "sync": "#9999BB"},
    SLOT: {"filling": "#117755", "full": "#A3CF7A"},  # A slot fills during a load, and is full until its frags end.
    CATEGORY: {
        "kernel": "#0072B2",
        "gpu_memcpy": "#882255",
        "cpu_op": "#88CCEE",
        "cuda_runtime": "#E69F00",
        "user_annotation": "#009E73",
        "Trace": "#DDDDDD",
    },
}
MEMORIES = {"DRAM": ROLES[STALL]["DRAM"], "LDS": "#0072B2", "register": INK}
_SPARES = {
    CATEGORY: (*SERIES[:6], "#F0E442", "#332288", "#CC79A7", "#555555"),
    STALL: ("#FF8888", "#8C6D31", "#660000"),
}


class Role(NamedTuple):
    """What a span's colour says about it. `color` is set only where the span brought its own."""

    family: str
    label: str
    color: int = 0


class Paint(NamedTuple):
    """A role as the legend shows it."""

    family: str
    label: str
    color: str

    @property
    def hatch(self) -> str | None:
        return "////" if (self.family, self.label) == (PHASE, LAUNCH_GAP) else None


def role_key(span: Span) -> tuple[str, str, int]:
    """The fields of a Role, as a plain tuple because this runs once for each of millions of spans."""
    category = span.category
    if span.color:
        return OWN, span.name, span.color
    if category == "stall":
        return STALL, str(span.args.get("cause", span.name.removeprefix("waiting for "))), 0
    if category in ("phase", "launch"):
        return PHASE, span.name, 0
    if category == "slot":
        return SLOT, span.name, 0
    if category in ROLES[OP]:
        return OP, category, 0
    return CATEGORY, category or span.name, 0


def choose_paints(roles: Iterable[Role]) -> dict[Role, Paint]:
    """Paint each role. Those with no fixed colour take spare ones in the order given, and are grey after that."""
    roles = list(roles)
    taken = {ROLES.get(role.family, {}).get(role.label) for role in roles}
    spares = {family: [color for color in colors if color not in taken] for family, colors in _SPARES.items()}
    paints = {}
    for role in roles:
        family, label, own = role
        if own:
            paints[role] = Paint(family, label, f"#{own & 0xFFFFFF:06X}")
        elif label in ROLES[family]:
            paints[role] = Paint(family, label, ROLES[family][label])
        elif label != OTHERS and (spare := spares.get(family, spares[CATEGORY])):
            paints[role] = Paint(family, label, spare.pop(0))
        else:
            paints[role] = Paint(family, OTHERS, _GREY)
    return paints
