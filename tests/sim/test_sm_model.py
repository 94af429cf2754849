"""An SM's units, the start of a launch and the fast mode, on machines where only one thing takes time."""

import pytest
from msgspec import structs

from pipelens import Op, PDLLevel, Schedule, Tiling
from pipelens.sim.costs import machine_code
from pipelens.sim.engine.actions import Work
from pipelens.sim.engine.contention import mean_queues
from pipelens.sim.engine.workload import Loop, Warps, Workload
from pipelens.sim.gemv.builtin import bulk_ring, direct, ping_pong, ring
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.pipeline.program import Phase
from pipelens.sim.simulator import predict_us, simulate_gemv
from support.machines import DRAM, GAP, H100, PDL_START, machine_with

TILING = Tiling(rows=8, threads=128, tile_k=256)  # one warpgroup
REFILL = 0.25 + 0.75 * 4 / 32
"""The share of `launch.refill_ns` that a block of four warps takes."""


def time_ns(schedule, shape, machine, **options):
    return 1e3 * predict_us(schedule, Problem.of(shape, **options), machine)


def queues(blocks, resident=32, refill_ns=0.0, warpgroups=1, in_step=True):
    """Of warpgroups that live for 100 ns, in which they take the first unit for 30 and the second for 10."""
    machine = machine_with(launch={"refill_ns": refill_ns})
    actions = [Phase.PROLOGUE, Work(latency=100.0, busy=[30.0, 10.0, 0.0, 0.0])]
    roles = (Warps("all", warpgroups),)
    workload = Workload(machine, blocks, 4, roles, lambda *_: [actions], Loop(0, 1), 1, resident, in_step=in_step)
    return mean_queues(workload, 0, [(1, blocks)])[:4]


def test_a_lone_block_finds_no_queue():
    assert queues(blocks=1) == [0, 0, 0, 0]


def test_one_of_two_users_finds_the_other_for_the_share_of_its_life_that_it_is_there():
    assert queues(blocks=2) == pytest.approx([30 / 100, 10 / 100, 0, 0])


def test_a_block_that_is_being_replaced_is_in_no_queue():
    turn = 100 + REFILL * 100
    assert queues(blocks=6, resident=2, refill_ns=100.0) == pytest.approx([30 / turn, 10 / turn, 0, 0])


def test_three_users_queue_as_the_product_form_says():
    # The two others are in a state with a weight of 60^away / away! * 30^first * 10^second.
    weights = {(0, 0): 1800, (1, 0): 1800, (0, 1): 600, (2, 0): 900, (1, 1): 300, (0, 2): 100}
    means = [sum(state[unit] * weight for state, weight in weights.items()) / 5500 for unit in (0, 1)]
    assert queues(blocks=3) == pytest.approx([*means, 0, 0])


def test_the_warpgroups_of_a_block_meet_by_chance_only_if_they_drift_apart():
    assert queues(blocks=1, warpgroups=2) == [0, 0, 0, 0]
    assert queues(blocks=1, warpgroups=2, in_step=False) == pytest.approx([30 / 100, 10 / 100, 0, 0])


def test_warpgroups_that_are_in_step_queue_as_one_user():
    # The other block's two warpgroups are at the units for 2 * 30 and 2 * 10 ns, and away for 60.
    assert queues(blocks=2, warpgroups=2) == pytest.approx([60 / 140, 20 / 140, 0, 0])


@pytest.mark.parametrize(("compute", "slowdowns"), [(Op.FMA, (2, 1)), (Op.MMA, (1, 2))])
def test_only_kernels_that_use_tensor_cores_run_at_their_clock(compute, slowdowns):
    def running_ns(clock, mma_clock):
        machine = machine_with(sm={"clock_ghz": clock, "mma_clock_ghz": mma_clock}, dram={"latency_ns": 1e-6})
        return time_ns(ring(Tiling(16, 128, 256), 2, compute), (1, 16, 1024), machine) - GAP

    both_fast = running_ns(2.0, 2.0)
    assert (running_ns(1.0, 2.0) / both_fast, running_ns(2.0, 1.0) / both_fast) == pytest.approx(slowdowns, rel=1e-4)


@pytest.mark.parametrize("sms", [1, 4])
@pytest.mark.parametrize(("ready", "late"), [(0, 8), (1, 7), (3, 5), (7, 1), (8, 0), (100, 0)])
def test_ready_blocks_do_not_wait_for_the_dispatcher(sms, ready, late):
    machine = machine_with(sm={"count": sms}, launch={"block_ns": 100.0, "ready_blocks": ready})
    assert time_ns(direct(TILING), (1, 8 * 8, 256), machine) == pytest.approx(GAP + late * 100 + DRAM)


def test_set_up_hides_before_the_pdl_wait():
    def took(level, wait_ns):
        """The wait returns `wait_ns` after the kernel starts. A cycle is a nanosecond."""
        machine = machine_with(sm={"clock_ghz": 1.0}, launch={"pdl_gap_ns": PDL_START + wait_ns})
        return time_ns(direct(TILING), (1, 8, 256), machine, pdl_level=level)

    set_up = machine_code.SET_UP.cycles
    hidden = set_up + machine_code.BEFORE_WAIT.cycles
    after_set_up = took(PDLLevel.OFF, 0) - GAP - set_up
    assert took(PDLLevel.ON, 1000) == pytest.approx(PDL_START + 1000 + after_set_up)
    assert took(PDLLevel.ON, hidden / 2) == pytest.approx(PDL_START + hidden + after_set_up)


@pytest.mark.parametrize(
    ("limits", "tile_ns"),
    [
        # A tile is nine lines of 512 bytes: eight of B, and one of A.
        ({"bulk_engine_ns": 1000.0}, 9 * 1000),
        ({"bulk_bandwidth_gb_s": 0.25}, 9 * 2048),
        ({"bulk_engine_ns": 1000.0, "bulk_bandwidth_gb_s": 0.25}, 9 * 2048),
        ({"bulk_engine_ns": 3000.0, "bulk_bandwidth_gb_s": 0.25}, 9 * 3000),
        # Each of the four warps issues two lines of B, and one of them also issues A's.
        ({"bulk_line_ns": 1000.0}, 3 * 1000),
    ],
    ids=str,
)
def test_bulk_copies_go_at_the_pace_of_the_tightest_limit(limits, tile_ns):
    short, long = (time_ns(bulk_ring(TILING), (1, 8, 256 * tiles), machine_with(l2=limits)) for tiles in (8, 12))
    assert (long - short) / 4 == pytest.approx(tile_ns)


def test_the_blocks_of_an_sm_share_its_copy_engine():
    machine = machine_with(l2={"bulk_engine_ns": 1000.0})
    result = simulate_gemv(bulk_ring(TILING), Problem.of((1, 3 * 8, 12 * 256)), machine)
    assert result.time_us == pytest.approx(3 * 12 * 9, rel=0.02)
    assert result.bottleneck == "the copy engine"


@pytest.mark.parametrize(("depth", "tiles"), [(1, 100_000), (3, 99_999), (3, 100_000), (4, 100_002)])
@pytest.mark.parametrize("waves", [1, 1001])
def test_the_fast_mode_extends_steps_and_waves_exactly(depth, tiles, waves):
    machine = machine_with(sm={"count": 4, "blocks": 2}, launch={"refill_ns": 250.0})
    round_trips = -(-tiles // max(1, depth - 1))  # A ring refills a slot only after it has waited for the next.
    expected = GAP + waves * round_trips * DRAM + (waves - 1) * REFILL * 250
    assert time_ns(ring(TILING, depth), (1, 8 * 8 * waves, 256 * tiles), machine) == pytest.approx(expected)


def test_the_fast_mode_extends_phases_and_stalls_too():
    result = simulate_gemv(ring(TILING, 1), Problem.of((1, 8 * 500, 256 * 1000)), machine_with(sm={"blocks": 1}))
    assert result.stalls_us == pytest.approx({"DRAM": 1000})
    assert sum(result.phases_us.values()) == pytest.approx(1000)


def test_the_fast_mode_extends_a_launch_that_bandwidth_limits():
    n, k = 8 * 4000, 256 * 1000
    machine = machine_with(sm={"count": 4}, dram={"bandwidth_gb_s": 2.0})
    out_of_order = 1 + 0.011 * 3 * 999 / 1000  # Eight rows are three doublings.
    assert time_ns(ring(TILING), (1, n, k), machine) == pytest.approx(out_of_order * 2 * (n + 1) * k / 2.0, rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "problem"),
    [
        (
            ring(Tiling(16, 256, 128, prefetch_k=1024), 4),
            Problem.of((1, 256, 8192), pdl_level=PDLLevel.ON, constant_weights=True),
        ),
        (Schedule(ring().ops, Tiling(8, 32, 1024), 2, derive_sync=False), Problem.of((1, 800, 65536))),
    ],
    ids=["prefetched", "with no waits"],
)
def test_the_fast_mode_extends_only_the_steady_state(schedule, problem):
    fast, exact = (simulate_gemv(schedule, problem, H100, shortcuts=mode).time_us for mode in (True, False))
    assert fast == pytest.approx(exact, rel=0.03)


def test_no_load_lands_before_it_is_issued():
    two_sms = structs.replace(H100, sm=structs.replace(H100.sm, count=2))
    result = simulate_gemv(direct(Tiling(2, 32, 512)), Problem.of((1, 100, 1024), "fp32", transpose_b=False), two_sms)
    assert min(span.duration_ns for span in result.timeline.spans) >= 0


def test_reads_that_blocks_share_do_not_overfill_l2():
    result = simulate_gemv(ping_pong(Tiling(32, 32, 64, tile_m=3)), Problem.of((17, 30000, 4096), "fp16"), H100)
    assert 0.3 < result.pressure["L2"] <= 1
