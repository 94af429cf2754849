"""Named kernels that multiply quantised weights by 1, 2 or 4 rows."""

import pytest

from pipelens import Kernel, Op, PipelineBody, Tensor
from pipelens.sim.kernel.plan import Card, plan_kernel
from pipelens.sim.machine import load_machine

WARPS, STRIP, MMA_COLUMNS = 8, 16, 8


def planned(rows, batch):
    """`rows` are the tile's axes that only X and C have, and `batch` those that all tensors have."""
    own, shared = " ".join([*batch, *rows]), " ".join([*batch, "n k"])
    x, c = Tensor("X", "bf16", f"{own} k"), Tensor("C", "bf16", f"{own} n")
    codes, weights = Tensor("Q", "int4", shared), Tensor("W", "bf16", shared)
    scales = Tensor("S", "bf16", shared, groups={"k": 128})
    with PipelineBody() as b:
        for tensor in (codes, scales, x):
            b.load(Op.LOAD_REG, reads=tensor)
        b.op(Op.DEQUANTIZE, reads=(codes, scales), writes=weights)
        b.compute(Op.MMA, reads=(x, weights), writes=c)
        with b.after_loop():
            b.store(Op.STORE_GLOBAL, reads=c)
    tile = {"n": STRIP, "k": 128 * WARPS, **rows, **batch}
    return plan_kernel(Kernel(b.done(), tile, "k", threads=32 * WARPS), tile, Card.of(load_machine("h100")))


@pytest.mark.parametrize(
    ("rows", "batch", "m"),
    [
        ({"m": 1}, {"e": 1}, 1),
        ({"m": 4}, {"e": 1}, 4),
        ({}, {}, 1),
        ({"h": 1, "m": 1}, {}, 1),
        ({"h": 2, "m": 2}, {}, 4),
    ],
)
def test_only_the_number_of_rows_counts_and_not_the_axes_that_make_it_up(rows, batch, m):
    plan = planned(rows, batch)
    assert plan.registers == planned({"m": m}, {}).registers
    assert plan.partial_bytes == 4 * STRIP * MMA_COLUMNS * (WARPS - 1)
