"""A machine so plain that its times can be worked out on paper."""

from msgspec import structs

from pipelens.sim.machine import L2, Dram, Launch, load_machine

H100 = load_machine("h100")
ENDLESS = 1e9
GAP, PDL_GAP, PDL_START, DRAM = 2000.0, 500.0, 300.0, 1000.0


def all_of(section, value, **others):
    return section(**dict.fromkeys(section.__struct_fields__, value) | others)


def machine_with(**changes):
    """One SM, on which nothing takes time but DRAM's latency and the launch gaps. `changes` are by section."""
    clocks = {"clock_ghz": ENDLESS, "mma_clock_ghz": ENDLESS, "instructions_per_cycle": 4.0}
    widths = {name: ENDLESS for name in L2.__struct_fields__ if name.endswith("_gb_s")}
    sections = {
        "sm": structs.replace(H100.sm, count=1, **clocks),
        "l2": all_of(L2, 0.0, bytes=2**26, sm_in_flight_bytes=2**30, **widths),
        "dram": all_of(Dram, 0.0, bandwidth_gb_s=ENDLESS, latency_ns=DRAM),
        "launch": all_of(Launch, 0, gap_ns=GAP, pdl_gap_ns=PDL_GAP, pdl_start_ns=PDL_START, cluster_sms=1),
    }
    changed = {name: structs.replace(section, **changes.get(name, {})) for name, section in sections.items()}
    return structs.replace(H100, **changed)
