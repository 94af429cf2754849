"""When a GEMV's loads leave and land, on a machine where only round trips take time."""

from statistics import median

import pytest

from pipelens import Op, PipelineBody, Schedule, Tiling
from pipelens.sim.costs.gemv.instructions import Costs
from pipelens.sim.costs.gemv.loads import Loads
from pipelens.sim.gemv.builtin import direct, ring
from pipelens.sim.gemv.ops import A, B
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.gemv.registers import (
    blocks_that_fit,
    blocks_wanted,
    likely_registers,
    register_limit,
    registers_per_thread,
    spare_registers,
)
from pipelens.sim.pipeline.program import Run
from pipelens.sim.recordings.recording import load_recording
from pipelens.sim.simulator import place, predict_us
from support.machines import DRAM, GAP, H100, machine_with

L2 = 100.0
MACHINE = machine_with(l2={"latency_ns": L2})
TILING = Tiling(rows=8, threads=256, tile_k=256)


def running_ns(schedule, k):
    return 1e3 * predict_us(schedule, Problem.of((1, 8, k)), MACHINE) - GAP


def further_ns(schedule, tiles):
    """What so many further tiles add, which leaves out how the loop begins and ends."""
    k = tiles * schedule.tiling.tile_k
    return running_ns(schedule, 2 * k) - running_ns(schedule, k)


def mixed(a_load, depth, barrier=False):
    """B goes straight into registers, and is asked for first."""
    with PipelineBody() as b:
        b.load(Op.LOAD_REG, ch=B)
        b.load(a_load, ch=A)
        if a_load is not Op.LOAD_REG:
            b.frag(Op.FRAG, ch=A)
        b.compute(Op.FMA)
        if barrier:
            b.barrier()
    return Schedule(b.done(), TILING, depth=depth)


@pytest.mark.parametrize(("tile_k", "lines", "hits"), [(64, 48, 0), (32, 24, 24), (16, 12, 36)])
def test_only_the_tile_that_begins_a_line_waits_for_dram(tile_k, lines, hits):
    assert further_ns(direct(Tiling(8, 32, tile_k), 1), 48) == pytest.approx(lines * DRAM + hits * L2)


def test_a_tile_whose_line_is_on_its_way_waits_for_that():
    assert running_ns(direct(Tiling(8, 32, 16), 4), 64) == pytest.approx(DRAM)


def test_a_shallow_load_moves_up_within_an_unrolled_loop():
    # A's depth unrolls the loop twice, so both of a trip's tiles of B are in flight together.
    assert further_ns(mixed(Op.LOAD_REG, {A: 2, B: 1}), 12) == pytest.approx(6 * DRAM)


def test_no_load_moves_up_past_a_barrier():
    assert further_ns(mixed(Op.LOAD_REG, {A: 2, B: 1}, barrier=True), 12) == pytest.approx(12 * DRAM)


def test_a_wait_beyond_a_bulk_copy_is_for_every_load_into_registers():
    # Each wait takes in the tile that has just been asked for, so the next tile needs none.
    assert further_ns(mixed(Op.LOAD_BULK, {A: 1, B: 2}), 12) == pytest.approx(6 * (DRAM + L2))


def test_a_copy_lands_after_the_load_into_registers_before_it():
    # Each step needs its copy of A, which follows a load of B, whatever the depth of B.
    assert further_ns(mixed(Op.LOAD_LDS, {A: 1, B: 2}), 12) == pytest.approx(12 * DRAM)


def test_a_copy_of_half_a_sector_from_each_row_costs_one_request_for_each():
    footprint = place(ring(Tiling(32, 32, 8), 2), Problem.of((1, 32, 1024)), H100)
    flow = footprint.plan.program.flow
    op, effect = next((op, each) for op, each in enumerate(flow.effects) if each.route and flow.ops[op].channel == B)
    cost = Loads(footprint, Costs(footprint.plan, H100)).l2_ns_per_byte(op, effect.write)
    assert 16 * cost == pytest.approx(H100.l2.request_bytes / H100.l2.bandwidth_gb_s)


def test_an_unrolled_loop_takes_the_registers_that_its_launch_bound_allows():
    plan = place(direct(TILING, 4), Problem.of((1, 8, 4096)), H100).plan
    assert blocks_that_fit(plan, likely_registers(plan) - registers_per_thread(plan)) == blocks_wanted(plan)
    assert likely_registers(plan) == register_limit(256 * blocks_wanted(plan))


@pytest.mark.parametrize(
    ("schedule", "k", "more"),
    [
        (direct(TILING, 1), 256, 0),  # With no loop, no address is kept.
        (direct(TILING, 1), 4096, round(-2.2)),
        (direct(Tiling(8, 64, 256), 1), 4096, round(-2.2 * 4)),  # A thread's four rows share an address,
        (direct(Tiling(8, 64, 256), 1), 4096 + 8, 4),  # unless K is guarded.
        (ring(Tiling(8, 64, 256), 2), 4096, 1.5 * 4),  # Each thread copies four vectors.
        (direct(Tiling(16, 32, 64), 1, Op.MMA), 4096, 6 - 1),  # A warp has a second fragment of B.
    ],
)
def test_the_registers_of_a_loop_that_is_not_unrolled_follow_its_addresses_of_weights(schedule, k, more):
    plan = place(schedule, Problem.of((1, schedule.tiling.rows, k)), H100).plan
    assert likely_registers(plan) - registers_per_thread(plan) == more


@pytest.mark.parametrize("transpose_b", [True, False])
def test_the_estimate_of_registers_is_close_to_what_ptxas_gave_the_candidates(transpose_b):
    cases = [case for case in load_recording("h100-tuning-development").cases if case.family == "direct"]
    errors = [
        abs(
            likely_registers(place(case.schedule.build(), case.problem.build(), H100).plan) - case.measurement.registers
        )
        for case in cases[::5]
        if case.problem.transpose_b == transpose_b
    ]
    assert median(errors) <= 3


def test_addresses_take_no_more_registers_than_the_launch_bound_allows():
    plan = place(direct(Tiling(32, 32, 64), 1, Op.MMA), Problem.of((1, 32, 4096)), H100).plan
    assert likely_registers(plan) - registers_per_thread(plan) == spare_registers(plan) < 3 * 6 - 1


def test_a_frag_of_a_takes_the_latency_of_lds_where_b_has_none():
    plan = place(mixed(Op.LOAD_LDS, 1), Problem.of((1, 8, 4096)), H100).plan
    runs = [each for each in plan.program.steady if isinstance(each, Run)]
    assert sum(Costs(plan, H100).of(run).delay for run in runs) == H100.lds.latency_cycles
