"""Kernels with roles, on a machine so plain that their times can be worked out on paper."""

import runpy
from collections import defaultdict
from itertools import pairwise

import pytest
from msgspec import structs

from pipelens import Kernel, Op, PDLLevel, PipelineBody, Tensor
from pipelens.sim.gemv.builtin import multistage
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.machine import Compute, Sync, Tiles, load_machine
from pipelens.sim.simulator import predict_kernel_us, simulate_gemv, simulate_kernel
from support.commands import EXAMPLES
from support.machines import DRAM, ENDLESS, GAP, H100, PDL_GAP, machine_with
from support.measured_kernels import attention

A, B, C = Tensor("A", "bf16", "m k"), Tensor("B", "bf16", "n k"), Tensor("C", "bf16", "m n")
TILE = {"m": 128, "n": 128, "k": 128}  # 32 KiB of each tensor, and 2**22 FLOP
CYCLES = 1e6
"""In a nanosecond, so that instructions take no time."""
WGMMA = 1.06
"""How many times as long as its rate says a wgmma takes in a loop."""


def paper(*, sms=1, tile_ns=0.0, dram_ns=0.0, **changes):
    """Only the launch gap takes time, a tile's product `tile_ns` at full clock, and a miss `dram_ns`."""
    rate = 2**22 / tile_ns / CYCLES if tile_ns else ENDLESS
    rates = {name: ENDLESS for name in Tiles.__struct_fields__ if name.endswith(("_gb_s", "_per_cycle"))}
    sections = {
        "compute": Compute(
            "measured",
            mma_flop_per_cycle=rate,
            wgmma_flop_per_cycle=rate,
            wgmma_queue=16.0,
            full_mma_clock_ghz=CYCLES,
            full_wgmma_clock_ghz=CYCLES,
            clock_loss_ghz_per_tb_s=0.0,
            clock_loss_ghz_per_dram_tb_s=0.0,
        ),
        "sync": Sync("measured"),
        "tiles": Tiles("measured", tma_latency_ns=0.0, copy_latency_ns=0.0, shared_l2_bytes=2**26, **rates),
    }
    machine = machine_with(
        sm={"count": sms, "blocks": 1, "mma_clock_ghz": CYCLES},
        dram={"latency_ns": dram_ns or 1e-6} | changes.get("dram", {}),
        launch={"cluster_sms": sms} | changes.get("launch", {}),
    )
    return structs.replace(machine, **{at: structs.replace(sections[at], **changes.get(at, {})) for at in sections})


def hopper(depth=3, **options):
    with PipelineBody() as b:
        with b.warps("producer", 4):
            b.load(Op.LOAD_BULK, reads=A)
            b.load(Op.LOAD_BULK, reads=B)
        with b.warps("consumer", 8):
            b.compute(Op.WGMMA, reads=(A, B), writes=C)
            with b.after_loop():
                b.store(Op.STORE_GLOBAL, reads=C)
    return Kernel(b.done(), TILE, "k", depth=depth, grid="m n", **options)


def ampere(depth=3, threads=256):
    with PipelineBody() as b:
        for op, tensor in ((Op.LOAD_LDS, A), (Op.LOAD_LDS, B), (Op.FRAG, A), (Op.FRAG, B)):
            b.op(op, reads=tensor)
        b.compute(Op.MMA, reads=(A, B), writes=C)
        with b.after_loop():
            b.store(Op.STORE_GLOBAL, reads=C)
    return Kernel(b.done(), TILE, "k", depth=depth, threads=threads)


def shape(m=1, n=1, k=12):
    """In tiles."""
    return {"m": 128 * m, "n": 128 * n, "k": 128 * k}


STRIP = 12 * 2**15
"""Its bytes, and so L2's nanoseconds at 1 GB/s for a strip that only one block reads."""


def shared_ns(reads, merging=1):
    """L2's time for so many reads of one strip."""
    return reads * STRIP * (0.13 + 0.73 / merging)


def running_ns(kernel, sizes, machine, **options):
    return pytest.approx(1e3 * predict_kernel_us(kernel, sizes, machine, **options) - GAP, rel=1e-3, abs=0.5)


@pytest.mark.parametrize(("kernel", "tile_ns"), [(hopper(), WGMMA * 100), (ampere(), 100)], ids=["wgmma", "mma"])
@pytest.mark.parametrize("tiles", [1, 12, 100_000])
def test_warpgroups_share_the_tensor_cores(kernel, tile_ns, tiles):
    assert running_ns(kernel, shape(k=tiles), paper(tile_ns=100)) == tile_ns * tiles


def test_a_lone_warp_gets_a_quarter_of_the_tensor_cores():
    narrow = ampere(threads=128).replace(tile={"m": 32}, threads=32)
    assert running_ns(narrow, {"m": 32, "n": 128, "k": 1280}, paper(tile_ns=100)) == 10 * 100


@pytest.mark.parametrize(("depth", "tiles", "round_trips"), [(2, 12, 11), (3, 12, 6), (3, 13, 6), (3, 100_001, 50_000)])
def test_a_slot_that_is_freed_a_tile_late_leaves_one_load_fewer_in_flight(depth, tiles, round_trips):
    # The first round trip fills the whole ring. Before it, TMA fetches the tensor maps.
    assert running_ns(hopper(depth), shape(k=tiles), paper(dram_ns=DRAM)) == (1 + round_trips) * DRAM


def test_a_slot_is_freed_only_once_the_next_tiles_wgmmas_have_been_issued():
    def step_ns(queue):
        machine = paper(tile_ns=160, dram_ns=DRAM, compute={"wgmma_queue": queue})
        return 1e3 * predict_kernel_us(hopper(2), shape(k=100_000), machine) / 100_000

    # Each warpgroup has 8 wgmmas of 10 ns, and the second's wait behind the first's.
    assert (step_ns(16.0), step_ns(2.0)) == pytest.approx((DRAM, DRAM + WGMMA * 140), rel=1e-3)


def test_a_persistent_block_loads_its_next_job_during_this_one():
    machine, jobs = paper(tile_ns=1000, dram_ns=300, launch={"refill_ns": 200.0}), shape(n=50, k=4)
    job, refill = WGMMA * 4000, 200 * (0.25 + 0.75 * 12 / 32)  # A block has 12 warps.
    assert running_ns(hopper(persistent=True), jobs, machine) == 300 + 300 + 50 * job
    assert running_ns(hopper(), jobs, machine) == 300 + 50 * (300 + job) + 49 * refill


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(("jobs", "waves"), [(4, 1), (5, 2), (4001, 1001)])
def test_the_last_wave_takes_its_whole_time(jobs, waves, persistent):
    assert running_ns(hopper(persistent=persistent), shape(n=jobs), paper(sms=4, tile_ns=100)) == waves * WGMMA * 1200


def test_multicast_halves_what_l2_sends_of_the_shared_tensor():
    machine = paper(sms=2, tiles={"distinct_gb_s": 1.0, "multicast_gb_s": 2.0})
    # A pair receives 2 bytes a nanosecond by multicast, so L2 sends B's one strip at 1.
    for multicast, tiles, b_ns in ((1, 4, shared_ns(reads=2)), (2, 3, STRIP)):  # Two neighbours do not merge.
        result = simulate_kernel(hopper(multicast=multicast), shape(m=2), machine)
        assert result.traffic.l2_read_bytes == 12 * tiles * 2**15
        assert result.time_us == pytest.approx((GAP + 2 * STRIP + b_ns) / 1e3, rel=1e-3)


@pytest.mark.parametrize(("in_l2", "blocks", "merging"), [(True, 8, 4), (False, 8, 4), (True, 4, 2)])
def test_half_of_the_neighbours_requests_for_one_tile_merge(in_l2, blocks, merging):
    machine = paper(sms=8, tiles={"distinct_gb_s": 1.0})
    a_ns, b_ns = shared_ns(blocks, merging), blocks * STRIP
    assert running_ns(hopper(), shape(n=blocks), machine, in_l2=in_l2) == a_ns + b_ns


def test_after_the_first_wave_only_the_requests_of_two_sms_merge():
    machine = paper(sms=16, tiles={"distinct_gb_s": 1.0})
    a_ns = shared_ns(reads=16, merging=8) + shared_ns(reads=16, merging=2)
    assert running_ns(hopper(), shape(n=32), machine, in_l2=True) == a_ns + 32 * STRIP


@pytest.mark.parametrize(("tile_k", "merging"), [(64, 4), (32, 1)])
def test_copies_of_half_a_line_do_not_merge(tile_k, merging):
    machine = paper(sms=8, tiles={"distinct_gb_s": 1.0})
    kernel = ampere().replace(tile={"k": tile_k})
    assert running_ns(kernel, shape(n=8), machine, in_l2=True) == shared_ns(8, merging) + 8 * STRIP


def test_all_sms_together_receive_no_more_than_the_network_carries():
    assert running_ns(hopper(), shape(n=8), paper(sms=8, tiles={"shared_gb_s": 4.0})) == 12 * 8 * 2**16 / 4


@pytest.mark.parametrize(("filled", "waves"), [(6, 1), (3, 2)])
def test_clusters_leave_sms_idle_that_make_no_whole_one(filled, waves):
    machine = paper(sms=6, tile_ns=100, sync={"sms_by_cluster": (6, 6, filled)})
    assert running_ns(hopper(2, split=3), shape(n=2), machine) == waves * WGMMA * 400


def test_blocks_that_split_the_loop_send_each_other_sums():
    sync = {"cluster_mbarrier_cycles": 70 * CYCLES, "cluster_lds_bytes_per_cycle": 1 / CYCLES}
    sent = 4 * 128 * 128 * 3 / 4
    assert running_ns(hopper(2, split=4), shape(), paper(sms=4, tile_ns=100, sync=sync)) == WGMMA * 300 + 70 + sent


def test_writing_the_result_takes_the_slower_of_the_sm_and_l2():
    def machine(sm_gb_s, l2_gb_s):
        return paper(sms=4, tiles={"store_bytes_per_cycle": sm_gb_s / CYCLES, "l2_write_gb_s": l2_gb_s})

    assert running_ns(hopper(), shape(n=4), machine(2.0, 100.0)) == 2**15 / 2
    assert running_ns(hopper(), shape(n=4), machine(100.0, 2.0)) == 4 * 2**15 / 2


def test_dram_takes_the_writes_as_well_as_the_reads():
    machine = paper(dram={"bandwidth_gb_s": 2.0}, tiles={"dram_write_gb_s": 1.0})
    assert running_ns(hopper(), shape(k=3), machine) == 6 * 2**15 / 2 + 2**15


@pytest.mark.parametrize(("l2_tiles", "tiles_read"), [(1000, 4 * 12 + 5 * 12), (30, 5 * (4 * 12 + 12))])
def test_later_waves_read_dram_again_unless_l2_has_kept_their_tiles(l2_tiles, tiles_read):
    machine = paper(sms=4, tiles={"shared_l2_bytes": l2_tiles * 2**15})
    assert simulate_kernel(hopper(), shape(m=4, n=5), machine).traffic.dram_read_bytes == tiles_read * 2**15


def test_a_ragged_shape_reads_only_what_exists_and_multiplies_whole_tiles():
    result = simulate_kernel(hopper(), {"m": 100, "n": 130, "k": 200}, paper(tile_ns=100))
    assert (result.traffic.dram_read_bytes, result.flop) == (2 * (100 + 130) * 200, 2 * 100 * 130 * 200)
    assert result.time_us == pytest.approx((GAP + 2 * 2 * WGMMA * 100) / 1e3, rel=1e-3)


@pytest.mark.parametrize(("kernel", "width"), [(hopper(), "tma"), (ampere(), "copy")], ids=["tma", "copy"])
def test_the_zeros_of_a_ragged_tile_take_as_long_to_arrive_as_its_data(kernel, width):
    machine = paper(tiles={f"{width}_bytes_per_cycle": 1 / CYCLES})
    assert running_ns(kernel, shape() | {"m": 8}, machine) == 12 * 2 * 2**15


@pytest.mark.parametrize(("jobs", "clock"), [(2, 1), (4, 0.5)])
def test_the_clock_falls_with_the_load_on_the_chips_tensor_cores(jobs, clock):
    machine = paper(sms=4, tile_ns=100, compute={"full_wgmma_clock_ghz": CYCLES / 2, "idle_gain_ghz": 1.5 * CYCLES})
    assert running_ns(hopper(), shape(n=jobs, k=100_000), machine) == WGMMA * 1e7 / clock


def test_exponentials_take_the_special_function_unit():
    machine = paper(compute={"exp_per_cycle": 1 / CYCLES})
    assert running_ns(attention(), {"head": 1, "q": 128, "kv": 640, "d": 128}, machine) == 128 * 640


def test_pdl_shortens_the_gap():
    took = predict_kernel_us(hopper(), shape(), paper(tile_ns=100), pdl_level=PDLLevel.ON)
    assert took == pytest.approx((PDL_GAP + WGMMA * 1200) / 1e3, rel=1e-3)


@pytest.mark.parametrize(("in_l2", "round_trip"), [(False, DRAM), (True, 200)])
def test_tiles_in_l2_wait_for_its_far_half_and_not_for_dram(in_l2, round_trip):
    """A hit in the near half takes no time here, and the far half L2's latency. Two of the 12 tiles are in flight."""
    machine = paper(dram_ns=DRAM)
    if in_l2:
        machine = structs.replace(machine, l2=structs.replace(machine.l2, latency_ns=200.0))
    assert running_ns(ampere(), shape(), machine, in_l2=in_l2) == 6 * round_trip


def test_a_wave_of_64_does_the_work_of_two_warps():
    def issue_us(warp_threads):
        machine = structs.replace(H100, sm=structs.replace(H100.sm, warp_threads=warp_threads, registers=2**17))
        result = simulate_kernel(attention().replace(threads=256), None, machine)
        exponentials = next(shares for op, shares in result.pressure_by_op.items() if "EXP" in op)
        return exponentials["issue"] * result.time_us

    assert issue_us(32) == pytest.approx(2 * issue_us(64), rel=0.02)


def test_each_role_says_what_it_waits_for():
    starved = simulate_kernel(hopper(2), shape(), paper(dram_ns=DRAM))
    assert starved.roles["consumer"].stalls_us == pytest.approx({"loads": 12}, rel=1e-3)
    busy = simulate_kernel(hopper(), shape(), paper(tile_ns=1000))
    assert set(busy.roles["producer"].stalls_us) == {"consumer"}
    assert busy.roles["consumer"].stalls_us["tensor cores"] == pytest.approx(WGMMA * 12, abs=0.6)
    assert busy.bound_by == "tensor cores"
    assert (busy.bound_us, busy.tflops) == pytest.approx((12, 12 * 2**22 / (GAP + WGMMA * 12_000) / 1e3), rel=1e-3)


def test_depth_is_the_bottleneck_where_another_slot_saves_most():
    machine = paper(dram_ns=DRAM)
    shallow, full = (simulate_kernel(hopper(depth), shape(k=1200), machine).diagnosis for depth in (2, 3))
    assert (shallow.causes, shallow.savings) == (("the pipeline's depth",), (pytest.approx(0.5, abs=0.01),))
    assert full.causes == ("DRAM latency",)  # A fourth slot does not fit.


def test_arithmetic_between_the_wgmmas_of_two_warpgroups_draws_a_warning():
    turns = runpy.run_path(str(EXAMPLES / "attention_turns.py"))["schedule"]
    warned = [
        any("take turns" in warning for warning in simulate_kernel(kernel, sizes, H100).warnings)
        for kernel, sizes in ((turns, None), (attention(), None), (hopper(), shape()))
    ]
    assert warned == [True, False, False]


def test_a_kernel_whose_roles_wait_for_each_other_is_refused():
    with PipelineBody() as b:
        full = b.mbarrier("full", 2)  # Only one thread arrives.
        with b.warps("producer", 4):
            b.expect(full, 2 * 2**15)
            b.load(Op.LOAD_BULK, reads=A, signal=full)
            b.load(Op.LOAD_BULK, reads=B, signal=full)
        with b.warps("consumer", 8):
            b.wait_for(full)
            b.compute(Op.WGMMA, reads=(A, B), writes=C)
            with b.after_loop():
                b.store(Op.STORE_GLOBAL, reads=C)
    with pytest.raises(ValueError, match="never ends"):
        predict_kernel_us(Kernel(b.done(), TILE, "k", depth=2, derive_sync=False), shape(k=2), H100)


def test_the_timeline_has_lanes_for_each_role_and_each_slot():
    machine = paper(tile_ns=1000, dram_ns=300, tiles={"l2_write_gb_s": 16.0})
    result = simulate_kernel(hopper(persistent=True), shape(n=2, k=4), machine)
    tracks = defaultdict(list)
    for span in result.timeline.spans:
        tracks[span.track].append(span)
    assert result.timeline.end_ns == round(1e3 * result.time_us)
    phases = [span.name for span in tracks["consumer 0"]]
    assert (phases[:4], phases.count("store")) == (["prologue", "steady state", "epilogue", "store"], 2)
    assert {span.name for span in tracks["producer stalls"]} == {"waiting for loads", "waiting for consumer"}
    assert len(tracks["consumer wgmmas"]) == 8
    # Eight tiles go round three slots, and the second job carries on where the first stopped.
    assert [len(tracks[f"A lds[{slot}]"]) // 2 for slot in range(3)] == [3, 3, 2]
    assert all(first.end_ns <= second.start_ns for first, second in pairwise(tracks["A lds[0]"]))
    ends = {counter.name: counter.values[-1] for counter in result.timeline.counters}
    assert (ends["bytes in flight"], ends["DRAM traffic"]) == (0, result.traffic.dram_read_bytes)


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [
        (hopper(persistent=True), shape(m=6, n=7, k=40)),
        (hopper(split=2), shape(n=9, k=70)),
        (attention(), {"head": 9, "q": 1024, "kv": 2048, "d": 128}),
    ],
    ids=str,
)
def test_the_fast_mode_agrees_with_simulating_everything(kernel, sizes):
    few = structs.replace(
        H100, sm=structs.replace(H100.sm, count=6), dram=structs.replace(H100.dram, bandwidth_gb_s=150.0)
    )
    fast, exact = (simulate_kernel(kernel, sizes, few, shortcuts=mode).time_us for mode in (True, False))
    assert fast == pytest.approx(exact, rel=0.04)


def test_a_multistage_loop_comes_near_an_a100s_peak():
    # NVIDIA gives 312 TFLOP/s, of which CUTLASS's loop of this tile reaches about four fifths.
    assert 220 < simulate_gemv(multistage(), Problem.of((4096,) * 3), load_machine("a100")).tflops < 312
