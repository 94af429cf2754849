"""No prediction is impossible, and the bottleneck is the cause whose relief gains most."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec import structs

from pipelens import Op, PDLLevel, Tiling, simulate
from pipelens.sim.gemv.builtin import direct, ping_pong, ring, single_buffer
from pipelens.sim.views.bottleneck import find_bottleneck
from support.machines import H100

EARLY = {"dtype": "fp32", "pdl_level": PDLLevel.ON, "constant_weights": True}
PREFETCHING = direct(Tiling(4, 32, 64, prefetch_k=1024), 2)


def faster(section, field, machine=H100):
    part = getattr(machine, section)
    return structs.replace(machine, **{section: structs.replace(part, **{field: 1.25 * getattr(part, field)})})


def test_a_loop_is_not_extended_from_what_it_prefetched():
    result = simulate(PREFETCHING, (1, 13968, 8116), **EARLY)
    assert result.bound_us == pytest.approx(140.7, abs=0.1)
    assert result.time_us == pytest.approx(155.2, rel=0.02)  # as with no shortcuts


def test_no_resource_of_a_prefetching_loop_is_busy_for_longer_than_the_launch():
    assert 0.5 < max(simulate(PREFETCHING, (16, 13968, 8116), **EARLY).pressure.values()) <= 1


def test_faster_dram_does_not_slow_a_chain_of_launches():
    schedule = ping_pong(Tiling(1, 256, 64, prefetch_k=8192), {0: 2, 1: 5})
    options = EARLY | {"pdl_level": PDLLevel.OVERLAP_AT_BEGINNING}
    machines = H100, faster("dram", "bandwidth_gb_s")
    usual, fast = (simulate(schedule, (1, 7952, 39648), machine, **options).time_us for machine in machines)
    assert fast < 1.005 * usual
    assert usual == pytest.approx(2322, rel=0.04)  # with every step and wave simulated


def test_a_longer_k_that_is_faster_is_explained():
    schedule = direct(Tiling(16, 64, 64, tile_m=8), 2, Op.MMA)
    ragged, aligned = (simulate(schedule, (17, 28304, k), "a100", dtype="fp16") for k in (976, 992))
    assert "1952 bytes apart" in ragged.facts["alignment"]
    assert "alignment" not in aligned.facts


@given(
    st.sampled_from([direct, ring, ping_pong, single_buffer]),
    st.builds(
        Tiling,
        st.sampled_from([2, 8, 16]),
        st.sampled_from([32, 256]),
        st.sampled_from([128, 512]),
        tile_m=st.sampled_from([1, 4]),
        prefetch_k=st.sampled_from([0, 1024]),
    ),
    st.tuples(st.sampled_from([1, 17, 300]), st.integers(2, 20_000), st.integers(1, 10_000)),
    st.sampled_from(list(PDLLevel)),
    st.sampled_from(["h100", "a100", "mi300x"]),
)
def test_no_time_is_under_the_bound_and_no_resource_is_over_full(body, tiling, shape, level, machine):
    try:
        result = simulate(body(tiling, 2), shape, machine, pdl_level=level, constant_weights=True)
    except ValueError:
        assume(False)
    assert result.time_us >= result.bound_us
    assert max(result.pressure.values()) <= 1 + 1e-9


def test_a_large_product_is_bound_by_its_arithmetic():
    """132 SMs at 1.98 GHz do about 128 multiply-adds a cycle each."""
    result = simulate("ring", (4096, 4096, 4096))
    assert (result.bound_by, result.bound_us) == ("multiply-adds", pytest.approx(4096**3 / 33.4e6, rel=0.05))
    assert result.tflops == pytest.approx(2 * 4096**3 / result.time_us / 1e6)


@pytest.mark.parametrize(("m", "expected"), [(4, "LDS bandwidth"), (1, "DRAM bandwidth")])
def test_the_bottleneck_is_what_a_faster_machine_would_gain_most_from(m, expected):
    schedule, shape = ring(Tiling(32, 256, 512, tile_m=m), 5), (m, 132 * 16, 16384)
    machines = {"DRAM bandwidth": faster("dram", "bandwidth_gb_s"), "LDS bandwidth": faster("lds", "bytes_per_cycle")}
    assert min(machines, key=lambda cause: simulate(schedule, shape, machines[cause]).time_us) == expected
    result = simulate(schedule, shape)
    assert result.pressure["DRAM"] > max(0.7, result.pressure["LDS"])
    assert [cause for cause in machines if cause in result.bottleneck] == [expected]


def test_causes_that_gain_about_as_much_are_a_tie():
    def predict(machine):
        return (
            10 * H100.dram.bandwidth_gb_s / machine.dram.bandwidth_gb_s + 9 * machine.launch.gap_ns / H100.launch.gap_ns
        )

    found = find_bottleneck(predict, H100, {})
    assert str(found) == "DRAM bandwidth and launch gap, in a tie"
    assert found.savings == pytest.approx((2 / 19, 1.8 / 19))
