"""The constants of a GEMM kernel, from which the templates of gpu/cuda/gemm/ work."""

from collections.abc import Iterator

from pipelens.gpu.codegen.fusion import up_rows
from pipelens.gpu.codegen.source import constants
from pipelens.sim.gemm.plan import GemmPlan
from pipelens.sim.gemv.ops import A, B
from pipelens.sim.gemv.packing import Packing
from pipelens.sim.kernel.layout import MMA_COLUMNS
from pipelens.sim.pipeline.buffers import Buffer

NAMES = {A: "a", B: "b"}
_PACKED_NAMES = {"A": "a", "B": "codes", "S": "scales", "W": "b"}
_PTX_TYPES = {"bf16": "bf16", "fp16": "f16"}


def name_of(plan: GemmPlan, buffer: Buffer) -> str:
    """The object whose methods fill and read a buffer."""
    return _PACKED_NAMES[buffer.name] if plan.problem.packing else NAMES[buffer.channel]


def type_of(name: str) -> str:
    """The type of such an object."""
    return f"{'Factor' if name in NAMES.values() else 'Packed'}<Shape, Shape::{name.capitalize()}>"


def shape_of(plan: GemmPlan, *, epilogue: bool, c_in_rows: bool) -> Iterator[str]:
    """The lines of `struct Shape`."""
    problem, kernel, tile_k = plan.problem, plan.launch.kernel, plan.tiling.tile_k
    tiles = plan.launch.tiles
    columns = plan.factors[1 - plan.row_channel]
    own_columns = max(MMA_COLUMNS, columns.own // columns.units)
    yield "struct Shape {"
    yield f"  using Type = {problem.a_dtype};"
    yield f"  using Out = {problem.out_dtype};"
    yield "  " + constants(N=problem.n, K=problem.k, TILE_K=tile_k, TILES=tiles, SPLIT=kernel.split)
    yield "  " + constants(RAGGED_K=tiles * tile_k * kernel.split != problem.k, M_FASTEST=kernel.grid[0] == "m")
    yield "  " + constants(WGMMA=bool(plan.wgmma), MULTIPLYING_THREADS=plan.layout.threads // plan.k_units)
    yield "  " + constants(PIECE_COLUMNS=plan.wgmma.columns if plan.wgmma else own_columns)
    yield "  " + constants(HAS_EPILOGUE=epilogue, C_IN_ROWS=c_in_rows)
    for channel, factor in enumerate(plan.factors):
        yield f"  struct {NAMES[channel].upper()} {{"
        yield "    " + constants(OWN=factor.own, K_MAJOR=factor.k_major, GIVES_ROWS=channel == plan.row_channel)
        yield "    " + constants(UNITS=factor.units, CELLS=factor.cells, STAGING_CELLS=factor.staging_cells)
        yield "    " + constants(PIECE=factor.piece_bytes, PANEL=factor.panel)
        yield "    " + constants(BOX_ROWS=factor.box_rows, SHARERS=factor.sharers)
        yield from (f"    {line}" for line in up_rows(problem) if channel == B)
        yield "  };"
    yield f"  using Rows = {NAMES[plan.row_channel].upper()};"
    yield f"  using Columns = {NAMES[1 - plan.row_channel].upper()};"
    if problem.packing:
        yield from (f"  {line}" for line in _packing(plan, problem.packing))
    if plan.wgmma:
        yield from (f"  {line}" for line in _wgmma(plan, plan.wgmma.columns, plan.wgmma.rows_in_lds))
    yield "};"


def _packing(plan: GemmPlan, packing: Packing) -> Iterator[str]:
    """The four lanes that hold parts of a row share its scales."""
    problem = plan.problem
    yield f"static constexpr Format FORMAT = {packing.format.upper().replace('-', '_')};"
    yield f"using Exact = {plan.dequantizing.exact_dtype};"
    yield f"using Scale = {packing.scale_dtype};"
    yield constants(ZEROS=packing.zeros, SCALES_SUMS=plan.dequantizing.scales_sums, K_UNITS=plan.k_units)
    for name, lanes, part in zip(("Codes", "Scales"), (1, 4), packing.records(problem.n, problem.k), strict=True):
        sizes = constants(RECORDS=part.length, RECORD_K=part.k, RECORD_BYTES=part.nbytes, SHARING_LANES=lanes)
        yield f"struct {name} {{ {sizes} }};"


def _wgmma(plan: GemmPlan, columns: int, rows_in_lds: bool) -> Iterator[str]:
    """One instruction. It names each of its registers, so it cannot be a template."""
    count, kind = columns // 2, _PTX_TYPES[plan.problem.a_dtype]
    sums = ", ".join(f"%{index}" for index in range(count))
    column_turned, row_turned = (int(not plan.factors[at].k_major) for at in (1 - plan.row_channel, plan.row_channel))
    if rows_in_lds:
        parameters, inputs = "u64 row", '"l"(row)'
        rows, turned = f"%{count + 2}", f"{row_turned}, {column_turned}"
    else:
        parameters, inputs = (
            "const u32* upper, const u32* lower",
            '"r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1])',
        )
        rows, turned = "{" + ", ".join(f"%{count + 2 + index}" for index in range(4)) + "}", str(column_turned)
    yield f"INLINE static void wgmma(float* sums, {parameters}, u64 column, bool adds) {{"
    yield f'  asm volatile("{{.reg .pred p; setp.ne.u32 p, %{count + 1}, 0;"'
    yield f'    "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {{{sums}}},"'
    yield f'    " {rows}, %{count}, p, 1, 1, {turned};}}"'
    yield "    : " + ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    yield f'    : "l"(column), "r"(u32(adds)), {inputs} : "memory");'
    yield "}"
