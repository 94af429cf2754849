"""A `gemv_gpu` call that is planned once, and repeated on arrays at ever new addresses.

That is how an eager model runs: its cache grows at each step, so the allocator seldom hands out the same addresses.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pipelens.gpu.codegen.gemm.block import takes_maps
from pipelens.gpu.runtime.arrays import DeviceView
from pipelens.gpu.runtime.context import DeviceContext, context_on, device_of
from pipelens.gpu.runtime.dispatch import Choice, gemv_gpu, plan_for
from pipelens.gpu.runtime.gemm_arguments import gemm_fields, maps_by_address
from pipelens.gpu.runtime.launch import AnyPlan, CompiledPlan
from pipelens.gpu.runtime.operands import Operands, arranged_operands
from pipelens.reference.fusion import Fusion, arrays_of
from pipelens.sim.gemm.plan import GemmPlan
from pipelens.sim.gemv.schedule import PDLLevel
from pipelens.timeline.recording import wants_kernel_spans

if TYPE_CHECKING:
    from pipelens.gpu.runtime.driver import Device, Launcher

_THREE_ADDRESSES = struct.Struct("3Q")
"""The arguments of a GEMV, of a GEMM and of a fusion all start with these."""
_FUSED = ("bias", "residual", "norm_weight")


class RepeatedCall:
    """The views give layouts and alignment. B is stored (N, K), and has no order of groups.

    The caller vouches for the addresses that it later gives: they are as aligned, on the context's GPU, and C overlaps
    nothing.
    """

    def __init__(
        self, views: Sequence[DeviceView], fusion: Fusion | None, pdl_level: PDLLevel, constant_weights: bool
    ) -> None:
        c, a, b = self._views = views
        self._fusion, self._operands = fusion, arranged_operands(c, a, b, True, fusion=fusion)
        self._options = {"transpose_b": True, "pdl_level": pdl_level, "constant_weights": constant_weights}
        self.problem = self._operands.problem(pdl_level, constant_weights)
        self._kernels: dict[Device, tuple[Launcher, Callable[[Sequence[int]], list[bytes]]]] = {}

    def __call__(self, ctx: DeviceContext, addresses: Sequence[int]) -> None:
        """Launch on C, A, B, the bias, the residual and the norm's weight at these addresses. An absent one has 0."""
        device = device_of(ctx)
        if self._operands.exchanged or not device.is_primary or wants_kernel_spans():
            views, keywords = self.arguments_at(addresses)
            gemv_gpu(views[0], views[1], views[2], ctx, **keywords)
            return
        if device not in self._kernels:
            plan = plan_for(device, Choice(), self.problem)
            launcher = CompiledPlan.of(context_on(device), plan).launcher()
            self._kernels[device] = launcher, packer(device, plan, self._operands)
        launcher, parameters_at = self._kernels[device]
        launcher.launch(parameters_at(addresses), ctx.stream)

    def arguments_at(self, addresses: Sequence[int]) -> tuple[list[DeviceView], dict[str, Any]]:
        """The arrays and the keywords with which `gemv_gpu` does the same."""
        fusion, fused = self._fusion, dict(zip(_FUSED, addresses[3:], strict=True))
        if fusion:
            fusion = replace(fusion, **{name: view.at(fused[name]) for name, view in arrays_of(fusion).items()})
        views = [view.at(address) for view, address in zip(self._views, addresses, strict=False)]
        return views, {**self._options, "fusion": fusion}


def packer(device: "Device", plan: AnyPlan, operands: Operands) -> Callable[[Sequence[int]], list[bytes]]:
    """What gives a kernel's parameters for the six addresses. All that does not depend on them is packed now."""
    size, pack = _THREE_ADDRESSES.size, _THREE_ADDRESSES.pack
    maps = maps_by_address(device, plan, operands) if isinstance(plan, GemmPlan) and takes_maps(plan) else None
    rest_of_product = (gemm_fields(plan, operands) if isinstance(plan, GemmPlan) else operands.arguments(plan))[size:]
    rest_of_fusion = operands.fusion_arguments()[size:] if operands.fusion else None

    def parameters_at(addresses: Sequence[int]) -> list[bytes]:
        c, a, b, bias, residual, norm_weight = addresses
        parameters = [maps[0](a) + maps[1](b) + maps[2](c)] if maps else []
        parameters.append(pack(c, a, b) + rest_of_product)
        if rest_of_fusion is not None:
            parameters.append(pack(bias, residual, norm_weight) + rest_of_fusion)
        return parameters

    return parameters_at
