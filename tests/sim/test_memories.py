"""What DRAM, L2 and L1 add to a load, on machines where only one of them takes time."""

import pytest
import simpy

from pipelens import Op, Tiling
from pipelens.sim.costs.gemv.instructions import Costs
from pipelens.sim.costs.gemv.workload import gemv_workload
from pipelens.sim.engine.actions import Join, Load, Pattern
from pipelens.sim.engine.dispatch import run_launches
from pipelens.sim.engine.memory import Memory
from pipelens.sim.engine.units import SimulatedSm
from pipelens.sim.engine.workload import Loop, Overlap, Warps, Workload
from pipelens.sim.gemv.builtin import bulk_ring, direct, ring, single_buffer
from pipelens.sim.gemv.ops import A, B
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.pipeline.program import GridRelease, Phase, Run
from pipelens.sim.simulator import place, predict_us
from support.machines import DRAM, GAP, H100, machine_with

L2 = 100.0
TILING = Tiling(rows=8, threads=256, tile_k=256)  # A warp has one row, of 512 bytes.
NO_LATENCY = {"latency_ns": 1e-6}


def hit(nbytes, **pattern):
    """L2 takes a nanosecond for each byte."""
    return Load(0, None, Pattern(l2_ns_per_byte=1.0, latency_ns=L2, **pattern), nbytes, 0.0, False)


def miss(nbytes, **pattern):
    """DRAM takes a nanosecond for each byte."""
    return Load(0, None, Pattern(dram_ns_per_byte=1.0, missing=1.0, latency_ns=DRAM, **pattern), nbytes, nbytes, True)


def launch(load, groups, refill_ns=0.0):
    """Each block waits for one load. An SM holds one block, and `groups` are of SMs and the blocks that each runs."""
    machine = machine_with(l2={"latency_ns": L2}, dram={"bandwidth_gb_s": 1.0}, launch={"refill_ns": refill_ns})
    sms, blocks = sum(weight for weight, _ in groups), sum(weight * each for weight, each in groups)
    actions, roles = [Phase.PROLOGUE, load, Join((0,), None)], (Warps("all", 1),)
    workload = Workload(machine, blocks, 32, roles, lambda *_: [actions], Loop(0, 1), sms, in_flight_bytes=2**20)
    return run_launches(workload, 0, groups, [0.0] * 4)


def running_ns(schedule, k, machine, **options):
    return 1e3 * predict_us(schedule, Problem.of((1, 8, k), **options), machine) - GAP


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        (hit(10), L2 + 0.33 * 60 * (1 / 2) / (1 / 2)),
        (hit(15), L2 + 0.33 * 60 * (3 / 4) / (1 / 4)),
        (miss(10), DRAM + 60 * (1 / 2) / (1 / 2)),
        (miss(15, queueing=2.0), DRAM + 2 * 60 * (3 / 4) / (1 / 4)),
    ],
    ids=["L2 half busy", "L2 three quarters busy", "DRAM half busy", "a longer queue in DRAM"],
)
def test_latency_grows_with_the_busy_share_of_a_memory_over_its_idle_share(load, expected):
    """A load leaves every 20 ns, until the queue has settled."""
    memory = Memory(machine_with(l2={"latency_ns": L2}, dram={"queue_ns": 60.0}), capacity=2**20)
    sm = SimulatedSm(simpy.Environment(), weight=1, blocks=1, resident=1, units=0)
    took = [memory.fetch(load, sm, now, now, now, first_wave=False).last - now for now in range(0, 30_000, 20)]
    assert took[-1] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("load", "latency"), [(hit(20), L2), (miss(20), DRAM)], ids=["L2", "DRAM"])
def test_after_the_first_wave_the_other_sms_load_while_one_changes_blocks(load, latency):
    """The first wave's four loads queue for 80 ns. The second's have been served by the time that the last asks."""
    assert launch(load, [(4, 2)], refill_ns=500.0).end == pytest.approx(80 + latency + 500 + latency)


def test_the_first_loads_of_all_sms_are_served_side_by_side():
    """The first SM's 100 bytes would take 100 ns if they went first, and those of all four take 400."""
    (first,) = launch(miss(100), [(1, 1)] * 4).tallies
    assert first.stalls == pytest.approx({"DRAM": DRAM + 100 + 0.6 * (400 - 100)})


@pytest.mark.parametrize(("depth", "doublings"), [(1, 0), (2, 1), (8, 3)])
def test_the_slowest_answer_comes_later_with_more_rows_and_more_tiles_in_flight(depth, doublings):
    """The eight rows are 12 KiB apart, so each is an answer of its own."""
    round_trip = DRAM + 100 * (0.72 * 3 + 0.39 * doublings)
    took = running_ns(bulk_ring(TILING, depth), 24 * 256, machine_with(dram={"spread_ns": 100.0}))
    assert took == pytest.approx(24 / depth * round_trip)


@pytest.mark.parametrize(
    ("share_of_l2", "in_l2", "evicted"), [(0.25, False, 0), (0.5, False, 0.18 / 0.38), (2, False, 1), (0.5, True, 0)]
)
def test_weights_that_stream_through_l2_push_a_out(share_of_l2, in_l2, evicted):
    """That begins when they are 0.32 of its size, and is complete at 0.7. Then 0.37 of the first loads of A miss."""
    machine = machine_with(l2={"latency_ns": L2, "bytes": 2**20})
    footprint = place(direct(TILING), Problem.of((1, int(share_of_l2 * 2**11), 256), weights_in_l2=in_l2), machine)
    (actions,) = gemv_workload(footprint, Costs(footprint.plan, machine)).actions(0, 1)
    ops, loads = footprint.plan.program.flow.ops, [each for each in actions if isinstance(each, Load)]
    longer = {ops[load.event.instruction.op].channel: load.pattern.first_wave_ns for load in loads}
    assert longer == pytest.approx({A: 0.37 * evicted * (DRAM - L2), B: 0})


def test_only_the_first_wave_waits_for_what_has_left_l2():
    assert launch(hit(0, first_wave_ns=70.0), [(1, 3)]).end == pytest.approx(70 + 3 * L2)


@pytest.mark.parametrize(("a_bytes", "crowding"), [(4 * 1300, 1 + 1 / 2), (16 * 1300, 1 + 1 / 4)])
def test_a_small_a_crowds_into_few_slices_of_l2(a_bytes, crowding):
    machine = machine_with(l2={"shared_bandwidth_gb_s": 1.0}, dram=NO_LATENCY)
    assert running_ns(bulk_ring(TILING, 1), a_bytes // 2, machine) == pytest.approx(a_bytes * crowding)


@pytest.mark.parametrize(
    ("in_l2", "request_bytes", "cost"), [(True, 0.0, 1), (False, 0.0, 1 + 0.3), (False, 1024.0, 1024 / 512)]
)
def test_writing_a_miss_into_l2_takes_time_unless_narrow_requests_hide_it(in_l2, request_bytes, cost):
    machine = machine_with(l2={"bandwidth_gb_s": 1.0, "request_bytes": request_bytes}, dram=NO_LATENCY)
    assert running_ns(bulk_ring(TILING, 1), 256, machine, weights_in_l2=in_l2) == pytest.approx(4096 * cost)


@pytest.mark.parametrize(
    ("body", "tag", "channel", "passes"),
    [
        (direct, Op.LOAD_REG, A, 1 + 4 * 0.42 + 4 * 0.38),
        (direct, Op.LOAD_REG, B, 1 + 4 * 0.42 + 4 * (0.38 + 0.31)),  # Its lines miss.
        (ring, Op.LOAD_LDS, B, 1 + 4 * 0.49 + 4 * 0.38),
        (ring, Op.LOAD_LDS, A, 1 + (4 * 0.49 + 4 * 0.38) / 8),  # Only one of the warps has anything to copy.
        (single_buffer, Op.STORE_LDS, B, 1 + 4),
        (single_buffer, Op.STORE_LDS, A, 1 + 4 / 8),
    ],
)
def test_an_access_takes_one_pass_of_l1_and_more_for_its_banks_and_its_lines(body, tag, channel, passes):
    """A warp's 512 bytes are four lines, and go through the banks four times. A pass takes a cycle."""
    plan = place(body(TILING), Problem.of((1, 8, 4096)), H100).plan
    ops, runs = plan.program.flow.ops, (each for each in plan.program.steady if isinstance(each, Run))
    run = next(run for run in runs if (ops[run.op].tag, ops[run.op].channel) == (tag, channel))
    assert Costs(plan, H100).of(run).lds == pytest.approx(8 * passes)


def test_the_blocks_of_one_wave_free_their_seats_together():
    """Each of two blocks takes 4 us of DRAM. Had the first freed its seat sooner, DRAM would never rest."""
    machine = machine_with(dram={"bandwidth_gb_s": 1.0}, launch={"refill_ns": 0.0})
    actions, roles = [Phase.PROLOGUE, GridRelease(), miss(4000), Join((0,), None)], (Warps("all", 1),)
    workload = Workload(machine, 2, 4, roles, lambda *_: [actions], Loop(0, 1), 1, 2, 1, overlap=Overlap.AT_BEGINNING)
    assert run_launches(workload, 0, [(1, 2)], [0.0] * 4).interval == pytest.approx(2 * 4000 + DRAM, rel=1e-3)


@pytest.mark.parametrize(
    ("schedule", "shape", "transpose_b", "loss"),
    [
        (direct(Tiling(16, 32, 256), 1, Op.MMA), (1, 16, 256), True, 2 * 0.014),  # A warp has two fragments of B.
        (direct(Tiling(32, 64, 256, split_k=4)), (1, 32, 1024), False, 2 * 1.7 / 64),  # A row has 64 bytes.
        (direct(TILING), (4, 8, 256), True, 0.1 * 3 / 4),  # Three blocks in four ask for weights that another has.
    ],
)
def test_dram_slows_when_requests_for_one_line_come_apart(schedule, shape, transpose_b, loss):
    machine = machine_with(dram={"bandwidth_gb_s": 1.0}, sm={"count": 4}, launch={"cluster_sms": 4})
    footprint = place(schedule, Problem.of(shape, transpose_b=transpose_b), machine)
    [actions] = gemv_workload(footprint, Costs(footprint.plan, machine)).actions(0, 1)
    [of_b] = [action for action in actions if isinstance(action, Load) and action.misses]
    assert of_b.pattern.dram_ns_per_byte == pytest.approx(1 + loss)
