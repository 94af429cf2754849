"""How `gemv_gpu` chooses a GEMM, and remembers it. It needs no GPU."""

from dataclasses import replace

import pytest

from pipelens import Op, PDLLevel
from pipelens.gpu.runtime import choices, variants
from pipelens.gpu.runtime.variants import schedule_for
from pipelens.sim.gemm.families import candidates
from pipelens.sim.gemm.plan import make_gemm_plan
from pipelens.sim.gemv.problem import MAX_EXTENT, Problem
from pipelens.sim.kernel.plan import Card
from pipelens.sim.machine import load_machine, within_card
from pipelens.sim.simulator import predict_us
from pipelens.sim.tuning.gemm_search import fastest_gemm

H100, A100 = load_machine("h100"), load_machine("a100")
SMALL = Problem(40, 256, 128)


@pytest.fixture(autouse=True)
def new_process(monkeypatch, tmp_path):
    """An empty cache folder, and a function that forgets all else."""
    monkeypatch.setenv("PIPELENS_CACHE_DIR", str(tmp_path))
    choices._chosen.cache_clear()
    yield choices._chosen.cache_clear
    choices._chosen.cache_clear()


def fits(schedule, problem, machine):
    try:
        make_gemm_plan(schedule, problem, Card.of(machine))
    except ValueError:
        return False
    return True


def test_ranges_of_m():
    tops = {1: 1, 2: 2, 3: 4, 5: 8, 9: 16}
    tops |= {17: 32, 32: 32, 33: 48, 128: 128, 129: 160, 257: 320, 2048: 2048, 2049: 2560, MAX_EXTENT: MAX_EXTENT}
    assert {m: choices.top_of_range(m) for m in tops} == tops


def test_pruning_by_the_lower_bound_loses_nothing_in_either_order():
    problem = Problem(1024, 1536, 512)
    menu = [schedule for schedule in candidates(problem, H100) if fits(schedule, problem, H100)][::2]
    fastest_us = min(predict_us(schedule, problem, H100) for schedule in menu)
    for order in (menu, menu[::-1]):
        assert predict_us(fastest_gemm(order, problem, H100), problem, H100) == fastest_us


def test_the_menu_has_the_tile_that_fills_the_card_in_whole_waves():
    # 4 x 128 tiles of 128 x 224 are 512 of the 528 places in four waves. Tiles of 256 would leave 80 empty.
    assert (128, 224) in {
        (each.tiling.tile_m, each.tiling.rows) for each in candidates(Problem(512, 28672, 4096), H100)
    }


@pytest.mark.parametrize("transpose_b", [True, False])
@pytest.mark.parametrize("shape", [(17, 8, 8), (32, 40, 2**20), (2**22, 8, 64), (48, 2**22, 8), (1000, 1000, 1001)])
def test_every_shape_has_a_candidate(shape, transpose_b):
    problem = Problem(*shape, transpose_b=transpose_b)
    for machine in (H100, A100):
        assert any(fits(schedule, problem, machine) for schedule in candidates(problem, machine))


@pytest.mark.parametrize(
    ("problem", "machine", "compute"),
    [
        (SMALL, H100, Op.WGMMA),
        (SMALL, A100, Op.MMA),
        (replace(SMALL, b_alignment=8), H100, Op.MMA),
        (replace(SMALL, rows_in_order=False), H100, Op.MMA),
    ],
)
def test_what_tma_cannot_take_gets_multistage(problem, machine, compute):
    chosen = schedule_for(None, problem, machine)
    assert chosen.is_gemm
    assert compute in {op.tag for op in chosen.ops}


@pytest.mark.parametrize(
    "problem", [replace(SMALL, m=16), replace(SMALL, b_dtype="fp8"), Problem.of((40, 64, 64), "fp32")]
)
def test_few_rows_and_other_types_stay_gemvs(problem):
    assert not schedule_for(None, problem, H100).is_gemm


def test_a_fused_gemv_that_loads_early_keeps_the_tiling_that_reads_dram_in_order():
    plain = Problem.of((1, 2048, 4096), pdl_level=PDLLevel.ON, fusion="residual")
    early = replace(plain, pdl_level=PDLLevel.OVERLAP_AT_BEGINNING, constant_weights=True)
    assert str(schedule_for(None, early, H100)) == str(schedule_for(None, plain, H100))


@pytest.mark.parametrize(("m", "tile_m"), [(1, 1), (2, 2), (3, 8), (9, 16)])
def test_one_or_two_rows_beside_quantised_weights_are_folded(m, tile_m):
    assert schedule_for(None, Problem.of((m, 256, 1024), "int4"), H100).tiling.tile_m == tile_m


@pytest.mark.parametrize(("shape", "machine"), [((32, 8, 2**18), H100), ((32, 64, 4096), A100)])
def test_a_long_k_with_few_outputs_stays_a_gemv_in_a_later_process_too(monkeypatch, new_process, shape, machine):
    problem = Problem(*shape)
    assert not schedule_for(None, problem, machine).is_gemm
    new_process()
    monkeypatch.setattr(choices, "fastest_gemm", lambda *_: pytest.fail("it chose again"))
    assert choices.gemm_schedule_for(problem, machine) is None


@pytest.mark.parametrize(("capability", "lds_bytes"), [(89, 101376), (100, 232448), (120, 101376)])
def test_a_choice_made_on_another_cards_file_can_run(capability, lds_bytes):
    problem = Problem(512, 2048, 512)
    chosen = schedule_for(None, problem, within_card(H100, capability, lds_bytes))
    assert make_gemm_plan(chosen, problem, Card("another", capability, lds_bytes)).lds_bytes <= lds_bytes


def test_a_later_process_reads_the_choice_for_any_m_of_its_range(monkeypatch, new_process):
    first = choices.gemm_schedule_for(SMALL, H100)
    assert not choices.was_verified(first)
    new_process()
    monkeypatch.setattr(choices, "fastest_gemm", lambda *_: pytest.fail("it chose again"))
    again = choices.gemm_schedule_for(replace(SMALL, m=47), H100)
    assert (str(again), choices.was_verified(again)) == (str(first), True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: text.replace('"depth":', '"depth":1,"x":'),
        lambda text: text.replace('"tile_k":', '"tile_k":1'),
    ],
)
def test_a_damaged_or_edited_choice_is_made_again(tmp_path, new_process, damage):
    first = choices.gemm_schedule_for(SMALL, H100)
    (path,) = tmp_path.glob("choice-*.json")
    path.write_text(damage(path.read_text()))
    new_process()
    again = choices.gemm_schedule_for(SMALL, H100)
    assert (str(again), choices.was_verified(again)) == (str(first), False)


def test_a_later_process_reads_a_gemvs_choice_too(monkeypatch):
    problem = Problem(2, 300, 700)
    first = schedule_for.__wrapped__(None, problem, H100)
    monkeypatch.setattr(variants, "choose", lambda *_: pytest.fail("it chose again"))
    assert str(schedule_for.__wrapped__(None, problem, H100)) == str(first)
    with pytest.raises(pytest.fail.Exception):
        schedule_for.__wrapped__(variants.GEMVAlgorithm.GEMV_SPLIT_K, problem, H100)
