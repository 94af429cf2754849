import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelens import Op, PDLLevel, Tiling
from pipelens.gpu.codegen import cuda_file, generate
from pipelens.gpu.runtime.variants import schedule_for
from pipelens.sim.gemv.builtin import BUILTIN, direct, ring
from pipelens.sim.gemv.problem import ELEMENT_BYTES, Problem
from pipelens.sim.gemv.registers import registers_per_thread
from pipelens.sim.machine import load_machine
from pipelens.sim.simulator import place
from pipelens.sim.tuning.search import choose, pick

H100 = load_machine("h100")
TYPES = st.sampled_from(list(ELEMENT_BYTES))
EXTENTS = st.one_of(st.integers(1, 70), st.integers(1, 6000))


@given(
    st.integers(1, 16),
    st.integers(2, 3000),
    EXTENTS,
    TYPES,
    TYPES,
    st.booleans(),
    st.booleans(),
    st.sampled_from(["h100", "a100"]),
)
def test_some_gemv_serves_every_problem_with_few_rows(m, n, k, a_dtype, b_dtype, transpose_b, early, card):
    level = PDLLevel.OVERLAP_AT_BEGINNING if early else PDLLevel.ON
    problem, machine = Problem(m, n, k, a_dtype, b_dtype, "fp32", transpose_b, level, early), load_machine(card)
    plan = place(schedule_for(None, problem, machine), problem, machine).plan
    assert plan.tiles * plan.tiling.tile_k * plan.tiling.split_k >= k
    assert plan.blocks * plan.tiling.rows * plan.layout.tile_m >= m * n


def test_the_choice_skips_what_does_not_fit_and_what_is_slow():
    too_big, slow, fast = ring(Tiling(64, 256, 4096)), ring(depth=1), ring(depth=8)
    assert choose([too_big, slow, fast], Problem(1, 4096, 4096), H100) is fast
    with pytest.raises(ValueError, match="bytes of LDS"):
        choose([too_big], Problem(1, 4096, 4096), H100)


@pytest.mark.nvcc
def test_the_register_estimate_against_ptxas(tmp_path):
    cases = [(make(), Problem(1, 4096, 14336)) for make in BUILTIN.values()]
    cases += [
        (direct(), Problem(1, 4096, 4096)),
        (direct(Tiling(4, 256, 2048), 4), Problem(1, 4096, 32768)),
        (direct(Tiling(64, 256, 256)), Problem(1, 4096, 4096, transpose_b=False)),
        (direct(Tiling(16, 256, 1024), compute=Op.MMA), Problem(16, 4096, 4096)),
    ]
    plans = [place(*case, H100).plan for case in cases]
    sources = [generate(plan) for plan in plans]
    (tmp_path / "k.cu").write_text("\n".join([*map(cuda_file, sources[0].headers), *(s.code for s in sources)]))
    command = ["nvcc", "-cubin", "-arch=sm_90", "-Xptxas", "-v", "k.cu"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    for plan, source in zip(plans, sources, strict=True):
        found = re.search(rf"entry function '{source.entry}'.*?(\d+) bytes spill stores.*?Used (\d+)", report, re.S)
        spilled, used = map(int, found.groups())
        assert spilled <= 16, plan.schedule
        assert registers_per_thread(plan) == pytest.approx(used, rel=0.3), plan.schedule


@pytest.mark.parametrize(("preferred", "winner"), [(0, 3), (1, 3), (2, 1), (4, 1)])
def test_a_tie_goes_to_the_first_that_is_preferred(preferred, winner):
    """Times within 1% of the shortest tie with it."""
    assert pick([101.1, 100.9, 100.5, 100.0], preferred) == winner
