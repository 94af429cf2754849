"""Kernels for quantised weights: what their instructions cost, worked out on paper."""

import pytest
from msgspec import structs

from pipelens import Op, Tiling
from pipelens.sim.costs.fusion.gemm import kernel_costs
from pipelens.sim.costs.kernel import packed
from pipelens.sim.costs.kernel.weaving import pooled, with_late_release
from pipelens.sim.costs.kernel.workload import kernel_workload
from pipelens.sim.engine.actions import ISSUE, LDS, TENSOR_CORES, Load, Work
from pipelens.sim.gemv.builtin import packed_direct, packed_folded, packed_ring, packed_wgmma
from pipelens.sim.gemv.ops import SCALES, A, B
from pipelens.sim.gemv.packing import Packing
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.pipeline.program import Arrive, Barrier, Event, Phase, ProxyFence, Run
from pipelens.sim.simulator import place_gemm, predict_us
from support.machines import DRAM, ENDLESS, GAP, H100, machine_with

FOUR_A_CYCLE = structs.replace(H100, sm=structs.replace(H100.sm, instructions_per_cycle=4.0))
"""So a warpgroup keeps the schedulers busy for as many cycles as one of its warps has instructions."""


def int4(m=1, n=16, k=4096, group=128, zeros=False):
    return Problem(m, n, k, "bf16", "int4", "bf16", True, packing=Packing("int4", group, "bf16", zeros))


def costs_of(schedule, problem):
    return kernel_costs(place_gemm(schedule, problem, FOUR_A_CYCLE), 1.0)


def op_of(costs, tag, channel=-1):
    ops = enumerate(costs.footprint.program.flow.ops)
    return next(index for index, op in ops if op.tag == tag and channel in (-1, op.channel))


def busy(cost, unit):
    return sum(cycles for which, cycles, _ in cost.demands if which == unit)


def alone(cost, unit):
    return sum(cycles for which, _, cycles in cost.demands if which == unit)


def folded(tile_m=1, depth=1):
    """Four warps, each with 128 of K."""
    return packed_folded(Tiling(16, 128, 512, tile_m=tile_m), depth)


@pytest.mark.parametrize(
    ("consumers", "blocks", "busiest"),
    [(4, 2, 2), (2, 1, 1), (2, 2, 2), (2, 4, 2), (6, 2, 4)],
)
def test_the_scheduler_with_most_warps_sets_the_pace(consumers, blocks, busiest):
    """Two blocks of a producer and two consumers take schedulers 0 1 2 and 3 0 1, so two consumers share number 1."""
    schedule = packed_ring(Tiling(16 * consumers, 32 * (1 + consumers), 128, tile_m=8), 2)
    footprint = place_gemm(schedule, int4(n=16 * consumers * blocks * H100.sm.count), H100)
    assert footprint.imbalance(footprint.program.roles[1]) == pytest.approx(busiest / (blocks * consumers / 4))


@pytest.mark.parametrize(("channel", "boxes"), [(A, 512 // 64), (B, 1), (SCALES, 1)])
def test_tma_takes_an_instruction_for_each_panel_of_a(channel, boxes):
    costs = costs_of(packed_ring(Tiling(16, 160, 512, tile_m=8), 2), int4())
    cost = costs.of(op_of(costs, Op.LOAD_BULK, channel))
    assert alone(cost, ISSUE) == pytest.approx(boxes * H100.tiles.tma_issue_cycles)


@pytest.mark.parametrize(
    ("tile_m", "problem", "channel", "loads", "lines"),
    [
        (1, int4(), B, 2, 4),  # 1024 bytes, at 16 a lane
        (1, int4(), A, 4, 2),  # 256 bytes held twice, at 4 a lane
        (4, int4(m=4), A, 8, 8),
        (1, int4(group=32), SCALES, 1, 1),  # Each of the four folds is one group.
        (1, int4(group=32, zeros=True), SCALES, 4, 1),
    ],
)
def test_narrow_loads_each_take_an_instruction(tile_m, problem, channel, loads, lines):
    costs = costs_of(folded(tile_m), problem)
    cost = costs.of(op_of(costs, Op.LOAD_REG, channel))
    assert busy(cost, ISSUE) == pytest.approx(loads * packed.LOAD.issues)
    assert busy(cost, LDS) == pytest.approx(4 * loads * lines)


def test_a_tile_that_overhangs_k_guards_every_load():
    costs = costs_of(folded(), int4(k=4096 + 128))
    each = packed.LOAD.issues + packed.GUARD.issues
    assert busy(costs.of(op_of(costs, Op.LOAD_REG, B)), ISSUE) == pytest.approx(2 * each)


def test_mmas_take_the_schedulers_but_add_no_issue_time_to_a_lone_warp():
    """128 of K are eight MMAs of 4096 FLOP, on a quarter of the tensor cores. None waits for the one before."""
    costs = costs_of(packed_direct(Tiling(16, 128, 512, tile_m=8), 1), int4(m=8))
    cost = costs.of(op_of(costs, Op.MMA))
    assert (busy(cost, ISSUE), alone(cost, ISSUE)) == pytest.approx((8 * H100.compute.mma_issue_cycles, 0))
    assert alone(cost, TENSOR_CORES) == pytest.approx(8 * 4096 / (H100.compute.mma_flop_per_cycle / 4))


@pytest.mark.parametrize(
    ("warpgroups", "tile_m", "held"),
    [(1, 16, H100.compute.wgmma_least_cycles), (1, 128, packed.LONE_WGMMA_HOLD * 64), (2, 128, packed.WGMMA_HOLD * 64)],
)
def test_a_wgmma_keeps_the_schedulers_from_dequantising(warpgroups, tile_m, held):
    """Half of a tile is four wgmmas for each warpgroup, and one of 128 columns takes 64 cycles."""
    tiling = Tiling(64 * warpgroups, 128 * (1 + warpgroups), 128, tile_m=tile_m)
    costs = costs_of(packed_wgmma(tiling, 3), int4(m=tile_m, n=64 * warpgroups))
    assert busy(costs.beside_wgmma(op_of(costs, Op.WGMMA)), ISSUE) == pytest.approx(4 * held, rel=0.01)


def test_warps_that_share_k_meet_and_add_up_their_sums_through_lds():
    """Three warps each write 512 bytes, and the first reads them. Before that, four folds take two shuffles."""
    costs = costs_of(folded(), int4())
    cost = costs.block_sum(op_of(costs, Op.STORE_GLOBAL))
    assert busy(cost, LDS) == pytest.approx(2 * 3 * 512 / H100.lds.bytes_per_cycle)
    assert cost.latency == pytest.approx(2 * H100.sm.shuffle_cycles + costs.barrier_cycles(4) + H100.lds.latency_cycles)
    assert kernel_workload(costs).actions(0, 1)[0].count(Barrier()) == 1


@pytest.mark.parametrize(("depth", "tiles", "round_trips"), [(1, 8, 8), (2, 9, 9), (4, 11, 5), (4, 8, 2)])
def test_a_folded_loop_waits_for_all_its_loads_twice_a_trip(depth, tiles, round_trips):
    """Eleven tiles at depth 4 are two trips and an end. Eight make no loop, so each load has its own scoreboard."""
    plain = machine_with(dram={"latency_ns": DRAM})
    compute = structs.replace(plain.compute, full_mma_clock_ghz=ENDLESS)
    machine = structs.replace(plain, compute=compute, tiles=structs.replace(plain.tiles, copy_latency_ns=0.0))
    waited_ns = 1e3 * predict_us(folded(depth=depth), int4(k=512 * tiles, group=16, zeros=True), machine) - GAP
    assert waited_ns / DRAM == pytest.approx(round_trips, abs=0.1)


def test_a_steps_loads_leave_together():
    actions = kernel_workload(costs_of(folded(), int4(k=512))).actions(0, 1)[0]
    first = next(place for place, action in enumerate(actions) if isinstance(action, Load))
    assert all(isinstance(action, Load) for action in actions[first : first + 3])


def test_a_ring_frees_its_slot_after_the_products():
    program = costs_of(packed_ring(Tiling(16, 160, 512, tile_m=8), 2), int4()).footprint.program
    *_, product, fence, arrival = with_late_release(program.flow, program.programs[1].steady)
    assert (program.flow.ops[product.op].tag, type(fence), type(arrival)) == (Op.MMA, ProxyFence, Arrive)


def test_short_pieces_of_work_do_not_queue_on_their_own():
    costs = costs_of(folded(), int4())
    program, dequantize = costs.footprint.program, op_of(costs, Op.DEQUANTIZE)
    run = next(each for each in program.programs[0].steady if isinstance(each, Run) and each.op == dequantize)
    long, short = Work(100, 0, [90], [(Event(Phase.STEADY, 0, run), 100)]), Work(10, 5, [4], [(None, 15)])
    works = pooled(program.flow, [short, long, short, long, short])
    times = [(work.latency, work.delay, *work.busy) for work in works]
    assert times == [(10, 5, 0), (110, 0, 98), (0, 5, 0), (100, 0, 94), (10, 5, 0)]


@pytest.mark.parametrize(
    ("schedule", "planned", "resident"),
    [
        (packed_direct(Tiling(64, 128, 128, tile_m=8), 2), 66, 5),  # 90 registers, rounded up to 96
        (packed_wgmma(Tiling(64, 256, 128, tile_m=16), 2), 81, 3),  # 79, rounded up to 80
        (packed_wgmma(Tiling(64, 256, 128, tile_m=32), 2), 89, 2),  # 87, rounded up to 88
        (packed_direct(Tiling(64, 128, 128, tile_m=8), 1), 57, 9),  # 55 with no pipeline, rounded up to 56
        (packed_ring(Tiling(64, 160, 128, tile_m=16), 2), 65, 7),  # 55, so 36 warps fit
    ],
)
def test_occupancy_follows_the_registers_that_ptxas_is_likely_to_take(schedule, planned, resident):
    footprint = place_gemm(schedule, int4(n=64), H100)
    assert (footprint.plan.registers.at_launch, footprint.resident) == (planned, resident)
