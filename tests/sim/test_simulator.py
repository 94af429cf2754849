"""The physical model, on a machine so plain that its times can be worked out on paper."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec import structs

from pipelens import Op, PDLLevel, PipelineBody, Schedule, Tiling
from pipelens.sim.costs.gemv.instructions import Costs
from pipelens.sim.costs.gemv.workload import gemv_workload
from pipelens.sim.engine.extrapolation import run_exactly
from pipelens.sim.gemv.builtin import BUILTIN, direct, ping_pong, ring, single_buffer, staggered
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.recordings.recording import load_recording
from pipelens.sim.simulator import place, predict_us, simulate_gemv
from support.machines import ENDLESS, H100, machine_with

TILING = Tiling(rows=8, threads=256, tile_k=256)  # 4096 bytes of bf16 weights


def plain_machine(sms=1, blocks=32, bandwidth=ENDLESS, **launch):
    """Instructions take no time. DRAM answers in 1 us and L2 in 0.1, and the gap between launches is 2 us."""
    return machine_with(
        sm={"count": sms, "blocks": blocks},
        l2={"latency_ns": 100.0},
        dram={"bandwidth_gb_s": bandwidth},
        launch={"cluster_sms": sms, **launch},
    )


def time_us(schedule, shape, machine, **options):
    return simulate_gemv(schedule, Problem.of(shape, **options), machine).time_us


@pytest.mark.parametrize(("depth", "round_trips"), [(1, 12), (2, 6), (3, 4), (4, 3), (12, 1)])
def test_depth_divides_the_round_trips(depth, round_trips):
    schedule = BUILTIN["bulk-ring"](TILING, depth)
    assert time_us(schedule, (1, 8, 12 * 256), plain_machine()) == pytest.approx(2 + round_trips)


@pytest.mark.parametrize(("depth", "round_trips"), [(1, 12), (2, 12), (3, 6), (4, 4), (5, 3), (13, 1)])
def test_a_ring_of_copies_refills_a_slot_only_once_the_next_has_landed(depth, round_trips):
    assert time_us(ring(TILING, depth), (1, 8, 12 * 256), plain_machine()) == pytest.approx(2 + round_trips)


@pytest.mark.parametrize(("depth", "round_trips"), [(1, 12), (2, 1 + 6), (3, 1 + 4), (4, 1 + 3)])
def test_a_loop_over_registers_drains_them_before_each_trip(depth, round_trips):
    tiling = Tiling(rows=8, threads=64, tile_k=256)  # A step has too many loads for them all to precede the wait.
    assert time_us(direct(tiling, depth), (1, 8, 12 * 256), plain_machine()) == pytest.approx(2 + round_trips)


@pytest.mark.parametrize(("depth", "round_trips"), [(2, 6), (3, 4), (4, 3), (12, 1)])
def test_a_few_loads_leave_before_a_trip_waits_for_those_of_the_last(depth, round_trips):
    assert time_us(direct(TILING, depth), (1, 8, 12 * 256), plain_machine()) == pytest.approx(2 + round_trips)


def test_two_buffers_halve_the_round_trips_and_one_does_not():
    assert time_us(ping_pong(TILING), (1, 8, 12 * 256), plain_machine()) == pytest.approx(2 + 6)
    assert time_us(single_buffer(TILING), (1, 8, 12 * 256), plain_machine()) == pytest.approx(2 + 12)


@pytest.mark.parametrize(("rows", "doublings"), [(1, 0), (8, 3), (16, 4)])
def test_a_deep_ring_takes_one_latency_and_then_bytes_over_bandwidth(rows, doublings):
    """All tiles but the first are read out of order, which costs more the more rows a block comes back to."""
    size = 12 * (rows + 1) * 512 * (1 + 0.011 * doublings * 11 / 12)
    schedule = ring(Tiling(rows, 32, 256), 13)
    assert time_us(schedule, (1, rows, 12 * 256), plain_machine(bandwidth=2.0)) == pytest.approx(3 + size / 2e3)


@pytest.mark.parametrize(("blocks", "waves"), [(1, 1), (8, 1), (9, 2), (24, 3), (8000, 1000)])
def test_blocks_run_in_waves(blocks, waves):
    machine, refill = plain_machine(sms=4, blocks=2, refill_ns=250.0), 0.25 * (0.25 + 0.75 * 8 / 32)  # for 8 warps
    assert time_us(direct(TILING), (1, 8 * blocks, 256), machine) == pytest.approx(2 + waves + refill * (waves - 1))


@pytest.mark.parametrize(("warps", "refill_ns"), [(1, 320 + 30), (8, 320 + 8 * 30), (32, 1280)])
def test_a_block_with_more_warps_takes_longer_to_replace(warps, refill_ns):
    """The machine's figure is for 32 warps, and a quarter of it is the same for any block."""
    schedule, machine = direct(Tiling(warps, 32 * warps, 256)), plain_machine(blocks=1, refill_ns=1280.0)
    assert time_us(schedule, (1, 2 * warps, 256), machine) == pytest.approx(2 + 2 + refill_ns / 1e3)


def test_the_dispatcher_can_set_the_pace():
    assert time_us(direct(TILING), (1, 8 * 5, 256), plain_machine(block_ns=3000.0)) == pytest.approx(2 + 5 * 3 + 1)


def test_weights_in_l2_take_its_latency():
    result = simulate_gemv(ring(TILING, 1), Problem.of((1, 8, 12 * 256), weights_in_l2=True), plain_machine())
    assert result.time_us == pytest.approx(2 + 12 * 0.1)
    assert result.traffic.dram_read_bytes == 0
    assert result.stalls_us == pytest.approx({"L2": 1.2})


@pytest.mark.parametrize(
    ("level", "constant", "expected"),
    [
        (PDLLevel.ON, False, 0.5 + 1),
        (PDLLevel.OVERLAP_AT_BEGINNING, False, 0.5 + 1),
        (PDLLevel.NO_WAIT_OVERLAP_AT_END, False, 0.3 + 1),
        # The next kernel starts 0.3 us after a release, and passes its own wait once its weights have landed.
        (PDLLevel.OVERLAP_AT_BEGINNING, True, 0.3 + 1),
    ],
)
def test_pdl_shortens_the_gap(level, constant, expected):
    took = time_us(direct(TILING), (1, 8, 256), plain_machine(), pdl_level=level, constant_weights=constant)
    assert took == pytest.approx(expected)


def test_stalls_say_what_they_waited_for():
    result = simulate_gemv(ring(TILING, 1), Problem.of((1, 8, 12 * 256)), plain_machine())
    assert result.bottleneck == "DRAM latency"
    assert result.stalls_us["DRAM"] == pytest.approx(12)
    stalls = [span for span in result.timeline.spans if span.category == "stall" and span.duration_ns]
    assert [(span.name, span.duration_ns) for span in stalls] == [("waiting for DRAM", 1000)] * 12
    assert (result.timeline.start_ns, result.timeline.end_ns) == (0, 14_000)


def test_lds_and_registers_limit_occupancy():
    problem = Problem.of((1, 4096, 65536))
    by_lds = place(ring(TILING, 16), problem, H100)  # 16 x 4608 bytes, and 1024 reserved, in 233472
    assert (by_lds.resident, by_lds.limit) == (3, "LDS")
    by_registers = place(direct(Tiling(8, 256, 8192)), problem, H100)  # 144 words of buffers, 65536 / 256 for each
    assert (by_registers.resident, by_registers.limit) == (1, "registers")


def test_traffic_worked_out_on_paper():
    n, k = 64, 1000
    weights, a_for_blocks, a_for_rows = 2 * n * k, 2 * k * n // 8, 2 * k * n  # each of a block's 8 warps needs all of A
    traffic = simulate_gemv(ring(TILING), Problem.of((1, n, k)), H100).traffic
    assert traffic.dram_read_bytes == weights + 2 * k
    assert traffic.dram_write_bytes == 2 * n
    assert traffic.l2_read_bytes == traffic.lds_write_bytes == weights + a_for_blocks
    assert traffic.lds_read_bytes == weights + a_for_rows
    assert traffic.register_bytes == 2 * (weights + a_for_rows)
    staged = simulate_gemv(single_buffer(TILING), Problem.of((1, n, k)), H100).traffic
    assert staged.register_bytes == traffic.register_bytes + 2 * (weights + a_for_blocks)
    straight = simulate_gemv(direct(TILING), Problem.of((1, n, k)), H100).traffic
    assert (straight.lds_read_bytes, straight.lds_write_bytes) == (0, 0)


def test_an_added_barrier_takes_time():
    def with_barriers(count):
        with PipelineBody() as b:
            b.load(Op.LOAD_REG, ch=0)
            b.load(Op.LOAD_REG, ch=1)
            b.compute(Op.FMA)
            for _ in range(count):
                b.barrier()
        return time_us(Schedule(b.done(), TILING), (1, 8, 20 * 256), H100)

    each_us = (H100.sm.barrier_cycles + 8 * H100.sm.barrier_cycles_per_warp) / H100.sm.clock_ghz / 1e3
    assert with_barriers(5) - with_barriers(1) == pytest.approx(20 * 4 * each_us, rel=0.15)


@st.composite
def launches(draw, most_n=300, most_k=3000):
    body = draw(st.sampled_from([*BUILTIN.values(), lambda tiling, _: staggered(tiling)]))
    tiling = Tiling(
        draw(st.sampled_from([8, 16, 32])),
        draw(st.sampled_from([64, 256])),
        draw(st.sampled_from([256, 512])),
        tile_m=draw(st.integers(1, 2)),
        split_k=draw(st.sampled_from([1, 1, 2])),
        prefetch_k=draw(st.sampled_from([0, 384])),
    )
    problem = Problem.of(
        (draw(st.integers(1, 3)), draw(st.integers(2, most_n)), draw(st.integers(1, most_k))),
        draw(st.sampled_from(["bf16", "fp32", "fp8"])),
        transpose_b=draw(st.booleans()),
        pdl_level=draw(st.sampled_from(list(PDLLevel))),
        constant_weights=draw(st.booleans()),
    )
    schedule = body(tiling, draw(st.integers(1, 4)))
    try:
        place(schedule, problem, H100)
    except ValueError:
        assume(False)
    return schedule, problem


@given(launches())
def test_the_bytes_that_the_memories_serve_are_the_operands(launch):
    schedule, problem = launch
    footprint = place(schedule, problem, H100)
    served = run_exactly(gemv_workload(footprint, Costs(footprint.plan, H100)))
    sizes = {"bf16": (2, 2), "fp32": (4, 4), "fp8": (2, 1)}[problem.b_dtype]
    assert served.dram_bytes == pytest.approx(problem.k * (problem.m * sizes[0] + problem.n * sizes[1]))
    assert served.l2_bytes == pytest.approx(footprint.traffic().l2_read_bytes, abs=1)


@given(launches(most_n=200_000, most_k=50_000))
def test_no_run_beats_the_bandwidth_bound_and_runs_repeat(launch):
    first, second = (simulate_gemv(*launch, H100) for _ in range(2))
    assert first.time_us >= (launch[1].a_bytes + launch[1].b_bytes) / H100.dram.bandwidth_gb_s / 1e3
    assert first == second


@pytest.mark.parametrize("schedule", [direct(), ring(depth=1), ring(depth=8)], ids=str)
def test_the_fast_mode_agrees_with_simulating_everything(schedule):
    few_sms = structs.replace(
        H100, sm=structs.replace(H100.sm, count=12), dram=structs.replace(H100.dram, bandwidth_gb_s=293.0)
    )
    problem = Problem.of((1, 1200 if schedule.name == "direct" else 384, 8192))
    exact = simulate_gemv(schedule, problem, few_sms, shortcuts=False)
    assert simulate_gemv(schedule, problem, few_sms).time_us == pytest.approx(exact.time_us, rel=0.03)


def test_ring_depth_has_the_effect_that_an_h100_showed():
    recorded = [case for case in load_recording("h100-compare").cases if case.family == "ring"]
    errors, gains = [], {}
    for case in recorded:
        schedule, problem = case.current_schedule(), case.problem.build()
        times = predict_us(schedule, problem, H100), case.measurement.time_us
        errors.append(abs(times[0] / times[1] - 1))
        gains[problem.shape, schedule.depth[1]] = times
    assert len(errors) == 60
    assert sum(errors) / len(errors) < 0.15
    for shape in {shape for shape, _ in gains}:
        simulated, measured = (shallow / deep for shallow, deep in zip(gains[shape, 1], gains[shape, 8], strict=True))
        assert simulated == pytest.approx(measured, rel=0.2), shape


def test_a_block_that_starts_early_waits_in_its_prologue_however_long_the_loop():
    problem = Problem.of((1, 8, 200 * 256), pdl_level=PDLLevel.OVERLAP_AT_BEGINNING)
    result = simulate_gemv(direct(TILING), problem, plain_machine(sms=2))
    # It starts as the launch before it begins its 200 round trips.
    assert result.phases_us["prologue"] == pytest.approx(200, rel=0.02)
    assert result.stalls_us["the previous kernel"] == pytest.approx(200, rel=0.02)
