"""Machine files: a GPU as the simulator sees it."""

import os
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, structs

from pipelens.sim.formats import decode_versioned

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 2**20


def _count(meaning: str, least: int = 1) -> Any:
    return Meta(ge=least, le=2**40, description=meaning)


def _rate(meaning: str) -> Any:
    return Meta(ge=1e-6, le=1e9, description=meaning)


def _delay(meaning: str) -> Any:
    return Meta(ge=0, le=1e9, description=meaning)


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Sm(_Section, frozen=True):
    """A streaming multiprocessor (on AMD, a compute unit)."""

    count: Annotated[int, Meta(gt=0, le=4096, description="SMs on the chip")]
    clock_ghz: Annotated[float, _rate("their clock under load")]
    mma_clock_ghz: Annotated[float, _rate("their clock in a kernel that uses tensor cores")]
    threads: Annotated[int, _count("resident threads that an SM allows")]
    blocks: Annotated[int, _count("resident blocks that an SM allows")]
    registers: Annotated[int, _count("32-bit registers in an SM")]
    instructions_per_cycle: Annotated[float, _rate("warp instructions that an SM issues")]
    shuffle_cycles: Annotated[float, _delay("one step of a warp's reduction: a shuffle and an add")]
    barrier_cycles: Annotated[float, _delay("a block's barrier, less the part for each warp")]
    barrier_cycles_per_warp: Annotated[float, _delay("what each warp adds to a barrier")]
    mma_latency_cycles: Annotated[float, _delay("an m16n8k16 tensor-core instruction")]
    mma_per_cycle: Annotated[float, _rate("such instructions that an SM completes")]


class Lds(_Section, frozen=True):
    """LDS (shared memory) and the L1 cache, which share one array and one data path."""

    bytes: Annotated[int, _count("LDS in an SM")]
    bytes_per_block: Annotated[int, _count("the most that one block may ask for")]
    reserved_bytes: Annotated[int, _count("what the driver adds to each block", least=0)]
    with_l1_bytes: Annotated[int, _count("LDS and L1 together")]
    bytes_per_cycle: Annotated[float, _rate("the data path's width")]
    latency_cycles: Annotated[float, _delay("a 16-byte read of LDS, or a hit in L1")]


class L2(_Section, frozen=True):
    """The L2 cache, and the SMs' way to it."""

    bytes: Annotated[int, _count("its size")]
    latency_ns: Annotated[float, _rate("a load that hits")]
    bandwidth_gb_s: Annotated[float, _rate("all SMs reading hits")]
    request_bytes: Annotated[float, _delay("what a request for less than this costs all the same")]
    shared_bandwidth_gb_s: Annotated[float, _rate("all SMs reading the same lines, whose requests merge")]
    sm_bandwidth_gb_s: Annotated[float, _rate("what one SM can receive")]
    sm_in_flight_bytes: Annotated[int, _count("the loads that one SM can have outstanding")]
    bulk_ns: Annotated[float, _delay("how much longer a bulk copy takes than a load")]
    bulk_line_ns: Annotated[float, _delay("a warp's time to issue each line of a bulk copy")]
    bulk_engine_ns: Annotated[float, _delay("the time of an SM's copy engine for each line, at least")]
    bulk_bandwidth_gb_s: Annotated[float, _rate("what that engine moves, of long lines")]


class Dram(_Section, frozen=True):
    """Device memory."""

    bandwidth_gb_s: Annotated[float, _rate("reading in the order of addresses")]
    segment_overhead_bytes: Annotated[float, _delay("what each separate stretch of a read costs, as bytes")]
    latency_ns: Annotated[float, _rate("a load that misses L2, on an idle chip")]
    spread_ns: Annotated[float, _delay("how much later the slowest of n stretches arrives, for each doubling of n")]
    queue_ns: Annotated[float, _delay("latency under load: at utilisation u a load waits this times u / (1 - u)")]


class Launch(_Section, frozen=True):
    """Starting kernels and blocks, from a CUDA graph."""

    gap_ns: Annotated[float, _delay("from one kernel's last instruction to the next one's first")]
    ready_blocks: Annotated[int, _count("blocks that are dispatched during the gap, and start at once", least=0)]
    block_ns: Annotated[float, _delay("from one block's dispatch to the next, over the whole chip")]
    warp_ns: Annotated[float, _delay("starting each warp of a block on its SM")]
    refill_ns: Annotated[float, _delay("from a block's end until another starts in its place")]
    cluster_ns: Annotated[float, _delay("adding up sums across a cluster of blocks")]
    cluster_refill_ns: Annotated[float, _delay("refill_ns, for a block of a cluster")]
    cluster_sms: Annotated[int, _count("SMs that clusters of four can fill: a cluster stays within one GPC")]
    pdl_gap_ns: Annotated[float, _delay("from a kernel's end until a PDL wait for it returns")]
    pdl_start_ns: Annotated[float, _delay("from a kernel's PDL release to the next one's first instruction")]
    pdl_block_ns: Annotated[float, _delay("block_ns, for a PDL launch")]


class Machine(_Section, frozen=True):
    """A GPU's parameters. Each is a physical quantity, and none comes from timing a GEMV."""

    version: Annotated[int, Meta(ge=1, description="of this file format")]
    name: str
    card: Annotated[str, Meta(description="as the driver names it")]
    capability: Annotated[int, _count("CUDA compute capability times 10; 0 for other vendors", least=0)]
    calibrated: Annotated[bool, Meta(description="whether `pipelens calibrate` measured these values")]
    source: str
    sm: Sm
    lds: Lds
    l2: L2
    dram: Dram
    launch: Launch

    @property
    def label(self) -> str:
        """What reports and timelines call it."""
        return self.name + ("" if self.calibrated else " (uncalibrated)")


def machine_names() -> list[str]:
    """The machines that ship with pipelens."""
    return sorted(file.name.removesuffix(".toml") for file in files("pipelens.sim").joinpath("machines").iterdir())


def load_machine(machine: "Machine | str | os.PathLike[str]") -> Machine:
    """A machine by name, or from its file."""
    if isinstance(machine, Machine):
        return machine
    if isinstance(machine, str) and machine.lower() in machine_names():
        return _shipped(machine.lower())
    path = Path(machine)
    if not path.is_file():
        raise ValueError(f"unknown machine {str(machine)!r}: use one of {', '.join(machine_names())}, or a TOML file")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {_MAX_FILE_BYTES} bytes, so it is no machine file")
    return _parse(path.read_bytes(), str(path))


@cache
def _shipped(name: str) -> Machine:
    return _parse(files("pipelens.sim").joinpath("machines", f"{name}.toml").read_bytes(), name)


def _parse(content: bytes, where: str) -> Machine:
    try:
        fields = tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not a TOML file in UTF-8: {error}") from None
    return decode_versioned(fields, Machine, FORMAT_VERSION, where, "machine file")


def machine_for_card(card: str, capability: int, sms: int, lds_per_block: int) -> Machine:
    """The file that PIPELENS_MACHINE names, or else the nearest shipped machine, given this card's own limits."""
    if chosen := os.environ.get("PIPELENS_MACHINE"):
        return load_machine(chosen)
    known = [machine for machine in map(_shipped, machine_names()) if machine.name in card.lower()]
    base = known[0] if known else _shipped("h100" if capability >= 90 else "a100")
    if (base.card, base.sm.count) == (card, sms):
        return base
    lds = structs.replace(base.lds, bytes_per_block=lds_per_block, bytes=lds_per_block + base.lds.reserved_bytes)
    sm, launch = structs.replace(base.sm, count=sms), structs.replace(base.launch, cluster_sms=sms)
    return structs.replace(base, card=card, capability=capability, calibrated=False, sm=sm, lds=lds, launch=launch)


def machine_text(machine: Machine) -> str:
    """The machine as a TOML file, with each value's meaning beside it."""
    lines = ["# A pipelens machine file. A name ends in its unit."]

    def add(section: _Section) -> None:
        for field in structs.fields(section):
            value = getattr(section, field.name)
            if isinstance(value, _Section):
                lines.extend(["", f"[{field.name}]  # {value.__doc__}"])
                add(value)
                continue
            line = f"{field.name} = {msgspec.json.encode(value).decode()}"
            notes = [meta.description for meta in getattr(field.type, "__metadata__", ())]
            lines.append(f"{line:<34}# {notes[0]}" if notes and len(line) < 34 else line)

    add(machine)
    return "\n".join(lines) + "\n"
