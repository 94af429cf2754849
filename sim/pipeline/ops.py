"""One operation of a loop body, and the enums that describe it."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from itertools import islice
from numbers import Integral
from typing import TypeVar

MAX_OPS = 4096
MAX_USER_TAG = 127
MAX_LATENCY = 10**6
MAX_OP_BYTES = 2**32
MAX_PENDING = 10**6

Member = TypeVar("Member", bound=IntEnum)


class KOffsetKind(IntEnum):
    """Which K tile a load fetches, counted from the iteration's first tile."""

    K0 = 0
    K1 = 1
    K_NEXT = 2
    K_PREV = 3
    NONE = 255


class ResourceKind(IntEnum):
    """The unit that an op occupies when it is scheduled."""

    GLOBAL_MEM = 0
    LDS = 1
    MMA_UNIT = 2
    SCALAR = 3
    VALU = 4
    NONE = 255


class OpRole(IntEnum):
    """What an op does with data. Dependencies are derived from it."""

    GLOBAL_LOAD = 0
    SHARED_STORE = 1
    FRAGMENT_LOAD = 2
    COMPUTE = 3
    SYNC = 4
    FENCE = 5
    NONE = 255


class DepKind(IntEnum):
    """Why one op follows another: read after write, write after read, or write after write."""

    FLOW = 0
    ANTI = 1
    OUTPUT = 2


class ReservedTag(IntEnum):
    """The tags above the user's range that pipelens gives a meaning."""

    BARRIER = 128
    WAIT = 129


class Route(Enum):
    """Where a global load puts its data, and how the program learns that it has landed."""

    REGISTERS = "registers"
    """Into registers. The hardware stalls the first use."""
    COPY = "copy"
    """Asynchronously into LDS. Each warp copies a share, and waits for its own groups of copies."""
    BULK = "bulk"
    """Asynchronously into LDS, by one warp for all. Every warp waits for the load's own token."""


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Return `value` as an int, or raise an error that names it if it is not an integer in the range."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = int(value)
    if number < least or (most is not None and number > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {number}")
    return number


def member_of(kind: type[Member], name: str, value: object) -> Member:
    """Return `value` as a member of `kind`. Another enum's member is refused, though its number may be one of these."""
    if isinstance(value, kind):
        return value
    is_number = isinstance(value, Integral) and not isinstance(value, bool | Enum)
    for member in kind:
        if is_number and member == value:
            return member
    problem = f"{name} must be one of {kind.__name__}.{', '.join(kind.__members__)}, not {value!r}"
    raise ValueError(problem) if is_number else TypeError(problem)


_RANGES = {
    "channel": (-1, None),
    "stage": (0, None),
    "subtile": (0, None),
    "latency": (0, MAX_LATENCY),
    "wait_value": (0, MAX_PENDING),
    "nbytes": (0, MAX_OP_BYTES),
}


@dataclass(frozen=True)
class OpDesc:
    """One op of a body. The builder leaves `resource`, `latency` and `role` for `annotate_ops` to fill in."""

    tag: int
    """What kind of op this is. A member of an IntEnum lends its name to reports and spans."""
    channel: int = -1
    """The operand whose data the op moves, or -1 for none."""
    stage: int = 0
    """The buffer that the op uses; in a grid of computes, the accumulator's row."""
    subtile: int = 0
    """The op's slice of the tile; in a grid of computes, the accumulator's column."""
    k_offset: KOffsetKind = KOffsetKind.NONE
    resource: ResourceKind = ResourceKind.NONE
    latency: int = 0
    """Cycles, for scheduling."""
    role: OpRole = OpRole.NONE
    wait_value: int = field(default=0, kw_only=True)
    """For a wait: how many asynchronous loads may still be in flight after it."""
    nbytes: int = field(default=0, kw_only=True)
    """The bytes that the op moves for a whole block, or 0 if unknown."""
    in_grid: bool = field(default=False, kw_only=True, compare=False, repr=False)
    route: Route | None = field(default=None, kw_only=True, compare=False, repr=False)
    """Set on the loads of a GEMV schedule, so that its ops mean the same wherever they are taken."""

    def __post_init__(self) -> None:
        whole_number("an op's tag", self.tag, 0, 255)
        owner = self.name
        for name, (least, most) in _RANGES.items():
            object.__setattr__(self, name, whole_number(f"the {name} of {owner}", getattr(self, name), least, most))
        for name, kind in (("k_offset", KOffsetKind), ("resource", ResourceKind), ("role", OpRole)):
            object.__setattr__(self, name, member_of(kind, f"the {name} of {owner}", getattr(self, name)))

    @property
    def name(self) -> str:
        """The tag's name if it has one, such as `FRAG`, or else `tag 3`."""
        if isinstance(self.tag, Enum):
            return self.tag.name
        return ReservedTag(self.tag).name if self.tag in set(ReservedTag) else f"tag {self.tag}"

    def __str__(self) -> str:
        details = [f"ch={self.channel}"] if self.channel >= 0 else []
        details += [f"stage={self.stage}"] if self.stage else []
        details += [f"sub={self.subtile}"] if self.subtile else []
        details += [self.k_offset.name] if self.k_offset is not KOffsetKind.NONE else []
        details += [str(self.wait_value)] if self.tag == ReservedTag.WAIT else []
        return f"{self.name}({', '.join(details)})" if details else self.name


def check_size(count: int) -> None:
    """Refuse a body of more than MAX_OPS ops."""
    if count > MAX_OPS:
        raise ValueError(f"a body may hold {MAX_OPS} ops, and this one would hold {count}: use fewer subtiles")


def as_ops(ops: Iterable[OpDesc]) -> tuple[OpDesc, ...]:
    """Return a body as a tuple, having checked that it is one."""
    if not isinstance(ops, Iterable) or isinstance(ops, str):
        raise TypeError(f"expected the list of ops that PipelineBody.done() returns, not {type(ops).__name__}")
    if isinstance(ops, Sized):
        check_size(len(ops))
    body = tuple(islice(ops, MAX_OPS + 1))
    check_size(len(body))
    for index, op in enumerate(body):
        if not isinstance(op, OpDesc):
            raise TypeError(f"op {index} is {op!r}, not an OpDesc: build the body with PipelineBody")
        if op.tag > max(ReservedTag):
            raise ValueError(f"op {index} has tag {op.tag}, which is reserved: use 0 to {MAX_USER_TAG}")
    return body
