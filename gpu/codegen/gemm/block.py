"""CUDA from a GemmPlan: the block's entry and exit, around a branch for each role. Pure, and needs no GPU."""

from collections.abc import Iterator
from itertools import accumulate

from pipelens.gpu.codegen.fusion import before_wait, fused_struct, fusion_headers, fusion_parameter
from pipelens.gpu.codegen.gemm.role import RoleWriter, factors_of, part_of
from pipelens.gpu.codegen.gemm.shape import NAMES, name_of, shape_of
from pipelens.gpu.codegen.gemm.spans import SPANS_HEADER, SpanWriter, start_spans
from pipelens.gpu.codegen.routing import ROUTING_HEADER, arguments_of, position_of, route
from pipelens.gpu.codegen.source import KernelSource, indented, named_source, types_in_name
from pipelens.sim.gemm.plan import GEMM_TYPES, GemmPlan
from pipelens.sim.gemv.ops import A, B
from pipelens.sim.gemv.problem import VECTOR_BYTES, Problem
from pipelens.sim.gemv.schedule import GEMV_ROWS
from pipelens.sim.kernel.plan import HOPPER, MBARRIER_BYTES
from pipelens.sim.kernel.tensor import ceil_div
from pipelens.sim.pipeline.buffers import Route
from pipelens.sim.pipeline.ops import WARP
from pipelens.sim.pipeline.program import Barrier, ClusterSync, GridRelease, GridWait, Prefetch, Step

_HEADERS = ("types.cuh", "memory.cuh", *(f"gemm/{name}.cuh" for name in ("sync", "job", "factor", "sums", "result")))
_FOR_ALL_WARPS = {
    Barrier: "__syncthreads();",
    GridWait: "wait_for_previous_kernel();",
    GridRelease: "release_next_kernel();",
}


def has_rows(problem: Problem) -> bool:
    """Whether C has 16-bit values in contiguous rows that start and end on multiples of 16 bytes."""
    return problem.out_dtype in GEMM_TYPES and problem.c_alignment == VECTOR_BYTES and 2 * problem.n % VECTOR_BYTES == 0


def stores_through_lds(plan: GemmPlan) -> bool:
    """Whether C leaves by TMA. Otherwise each thread stores its own values."""
    has_whole_sums = plan.launch.kernel.split == plan.k_units == 1
    is_slight = plan.problem.packing and plan.tiling.tile_m <= GEMV_ROWS
    return has_rows(plan.problem) and plan.launch.card.capability >= HOPPER and has_whole_sums and not is_slight


def takes_maps(plan: GemmPlan) -> bool:
    """Whether the kernel uses TMA, and so has tensor maps as its first parameter."""
    return plan.loads_in_bulk(A) or plan.loads_in_bulk(B) or stores_through_lds(plan)


def generate_gemm(plan: GemmPlan, *, epilogue: str | None, exchanged: bool, spans: bool, routed: bool) -> KernelSource:
    """The kernel of `plan`, with the arguments of `generate`. It serves any M."""
    problem, tiling = plan.problem, plan.tiling
    if routed and (not problem.packing or tiling.tile_m > GEMV_ROWS or tiling.persistent or tiling.multicast_a > 1):
        raise ValueError(
            f"{plan.schedule} cannot serve experts: use a GEMV or, for quantised weights, a tile_m up to 16 with "
            "neither multicast nor persistent blocks"
        )
    shape = shape_of(plan, epilogue=epilogue is not None, c_in_rows=has_rows(problem))
    call = epilogue and f"epilogue(captured, {position_of(exchanged, routed)}, sum)"
    kernel = _kernel(plan, call, spans, routed)
    body = "\n".join([epilogue or "", *shape, *fused_struct(problem, tiling, plan.fused_tile), "", *kernel])
    tile = f"{tiling.tile_m}x{tiling.rows}x{tiling.tile_k}"
    name = f"pipelens_gemm_n{problem.n}_k{problem.k}_{types_in_name(problem)}_{tile}"
    headers = _HEADERS + ("gemm/packed.cuh",) * bool(problem.packing) + (ROUTING_HEADER,) * routed
    headers += fusion_headers(problem, plan.fused_tile)
    return named_source(name, body, headers + ("epilogue.cuh",) * (epilogue is not None) + (SPANS_HEADER,) * spans)


def _kernel(plan: GemmPlan, epilogue: str | None, spans: bool, routed: bool) -> Iterator[str]:
    program, threads = plan.launch.program, plan.tiling.threads
    cluster = f" __cluster_dims__({plan.cluster}, 1, 1)" * (plan.cluster > 1)
    extras = fusion_parameter(plan.problem) + ", const EpilogueArgs captured" * bool(epilogue)
    bounds = f"{threads}, resident_blocks({threads}, {plan.launch.blocks_wanted})"
    yield f'extern "C" __global__ void __launch_bounds__({bounds}){cluster}'
    maps = "const __grid_constant__ TensorMaps maps, " * takes_maps(plan)
    yield f"ENTRY({maps}{arguments_of('GemmArguments', routed)}{extras}) {{"
    yield from () if maps else ["  const TensorMaps maps{};  // No op reads them."]
    yield from indented(start_spans(plan) if spans else ())
    yield from indented(_set_up(plan))
    yield from indented(route(plan.problem, "Shape::N", "route.token") if routed else ())
    yield from indented(_for_all_warps(plan, program.entry, "arrive_at_cluster(), wait_for_cluster();"))
    ends = list(accumulate(role.warps for role in program.roles))
    for index, end in enumerate(ends):
        condition = f"if (warp < {end}) " * (end < ends[-1])
        yield f"  {'} else ' * (index > 0)}{condition}{{  // role {index}"
        writer = (SpanWriter if spans else RoleWriter)(
            plan, index, epilogue=epilogue, through_lds=stores_through_lds(plan), routed=routed
        )
        yield from indented(indented(writer.lines()))
    yield "  }"
    yield from indented(_for_all_warps(plan, program.exit, "leave_with_cluster();"))
    yield "}"


def _set_up(plan: GemmPlan) -> Iterator[str]:
    """The first thread makes the mbarriers, while another warp fetches the tensor maps."""
    launch, splits = plan.launch, plan.launch.kernel.split > 1
    yield "extern __shared__ __align__(1024) char memory[];"
    warp = "threadIdx.x / 32" if plan.is_folded and len(launch.program.roles) == 1 else "warp_index()"
    yield f"[[maybe_unused]] const u32 lds = shared_address(memory), warp = {warp};"
    rings = {f"ring{index}": (ring.slots, ring.arrivals) for index, ring in enumerate(launch.program.mbarriers)}
    rings |= {"received": (1, 1)} if splits else {}
    offset = launch.lds.mbarriers
    for name, (slots, arrivals) in rings.items():
        yield f"const MBarrierRing<{slots}, {arrivals}> {name}{{lds + {offset}}};"
        offset += MBARRIER_BYTES * slots
    maps = [name for channel, name in NAMES.items() if plan.loads_in_bulk(channel)]
    if maps := maps + ["c"] * stores_through_lds(plan):
        fetches = " ".join(f"prefetch_map(maps.{name}[lane_index()]);" for name in maps)
        yield f"if (warp == {plan.tiling.threads // WARP - 1} && lane_index() < 2) {{ {fetches} }}"
    if rings:
        yield "if (threadIdx.x == 0) {"
        yield from (f"  {name}.initialise();" for name in rings)
        yield from ["  received[0].expect(Result<Shape>::bytes_expected());"] * (splits and not plan.fused_tile)
        yield "  publish_mbarriers();"
        yield "}"
    yield "__syncwarp();"
    if splits:
        yield "arrive_at_cluster();"


def _for_all_warps(plan: GemmPlan, instructions: Step, cluster_sync: str) -> Iterator[str]:
    for instruction in instructions:
        if isinstance(instruction, Prefetch):
            yield from _prefetch(plan, instruction.channel)
        elif isinstance(instruction, ClusterSync):
            yield cluster_sync if plan.launch.kernel.multicast > 1 else _FOR_ALL_WARPS[Barrier]
        else:
            yield from before_wait(plan.problem) if isinstance(instruction, GridWait) else ()
            yield _FOR_ALL_WARPS[type(instruction)]


def _prefetch(plan: GemmPlan, channel: int) -> Iterator[str]:
    if lines := list(_requests_to_l2(plan, channel)):
        yield "if (threadIdx.x == 0) {"
        yield "  const Job<Shape> job(args, blockIdx.x / Shape::SPLIT);"
        yield from (f"  [[maybe_unused]] {line}" for line in factors_of(plan))
        yield from indented(lines)
        yield "}"
        yield "__syncwarp();"


def _requests_to_l2(plan: GemmPlan, channel: int) -> Iterator[str]:
    """A ring's worth of the first job's tiles, and `prefetch_k` more. For plain weights it takes bulk loads' maps."""
    flow, tiling = plan.launch.kernel.flow, plan.tiling
    loads = [
        (at.route, at.write) for at in flow.effects if at.route and at.write and at.write.buffer.channel == channel
    ]
    name = name_of(plan, loads[0][1].buffer)
    ahead = plan.schedule.depth[B] * flow.tiles_per_iteration + ceil_div(tiling.prefetch_k, tiling.tile_k)
    tiles = f"least({ahead}, Shape::TILES)"
    if parts := dict.fromkeys(part_of(plan.region(load)) for route, load in loads if route is Route.BULK):
        yield f"for (int tile = 0; tile < {tiles}; tile++) {{"
        yield from (f"  {name}.prefetch<{part}>(tile);" for part in parts)
        yield "}"
    elif plan.problem.packing:
        yield f"{name}.prefetch_first({tiles});"
