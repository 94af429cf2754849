"""A matrix product's body together with its tiling, depth and order."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, fields

from pipelens.sim.gemv.as_kernel import BAND_ROWS, Storage, extended, named_ops
from pipelens.sim.gemv.ops import SCALES, A, B, dequantizes, gemv_dataflow, product_ops
from pipelens.sim.gemv.packing import Packing
from pipelens.sim.kernel.kernel import MAX_CLUSTER, Kernel
from pipelens.sim.kernel.layout import FOLDS
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.pipeline.block_program import BlockProgram
from pipelens.sim.pipeline.dependencies import Depth
from pipelens.sim.pipeline.lowering import Scheduled, arrange, block_feature, lower
from pipelens.sim.pipeline.ops import WARP as WARP
from pipelens.sim.pipeline.ops import OpDesc, OpRole, whole_number
from pipelens.sim.pipeline.pdl import PDLLevel as PDLLevel
from pipelens.sim.pipeline.pdl import waits_for_previous, with_pdl
from pipelens.sim.pipeline.placement import as_order
from pipelens.sim.pipeline.program import Program
from pipelens.sim.pipeline.verifier import first_error

GEMV_ROWS = 16
"""The most rows of A that a block of a GEMV has."""
_PLAIN_STORAGE, _INT4_STORAGE = Storage(), Storage(b_dtype="int4", packing=Packing.usual("int4"))


@dataclass(frozen=True)
class Tiling:
    """A block of `threads` threads owns `tile_m` x `rows` of C, and walks K in tiles of `tile_k`."""

    rows: int
    threads: int
    tile_k: int
    _: KW_ONLY
    tile_m: int = 1
    """Rows of A that share a block's weights. In a GEMV, tensor cores take 8 or 16, whichever M needs."""
    split_k: int = 1
    """Blocks that share K, as one cluster, and add up their sums through each other's LDS."""
    vector: int | None = None
    """Weights in one thread's load. The default fills 16 bytes."""
    prefetch_k: int = 0
    """With constant weights: how much more of K a block asks L2 for, beyond what it loads before the PDL wait."""
    multicast: int = 1
    """Blocks of a cluster, neighbours along M, that share each bulk load of B."""
    persistent: bool = False
    """Whether a block stays on its SM and works through several tiles of C."""
    multicast_a: int = 1
    """In place of `multicast`: blocks of a cluster, neighbours along N, that share each bulk load of A."""

    def __post_init__(self) -> None:
        limits = {"rows": 4096, "threads": 1024, "tile_k": 2**20, "tile_m": 512}
        limits |= {"split_k": MAX_CLUSTER, "multicast": MAX_CLUSTER, "multicast_a": MAX_CLUSTER}
        for name, most in limits.items():
            object.__setattr__(self, name, whole_number(f"a tiling's {name}", getattr(self, name), 1, most))
        object.__setattr__(self, "prefetch_k", whole_number("a tiling's prefetch_k", self.prefetch_k, 0, 2**20))
        if self.persistent not in (False, True):
            raise ValueError(f"a tiling's persistent must be True or False, not {self.persistent!r}")
        object.__setattr__(self, "persistent", bool(self.persistent))
        if min(self.multicast, self.multicast_a) > 1:
            raise ValueError("the blocks of a cluster share A or B, not both: set multicast or multicast_a to 1")
        if self.threads % WARP:
            raise ValueError(f"a tiling's threads must be a multiple of {WARP}, not {self.threads}")
        if self.vector is not None and whole_number("a tiling's vector", self.vector, 1) not in (1, 2, 4, 8, 16):
            raise ValueError(f"a tiling's vector must be 1, 2, 4, 8 or 16, not {self.vector}")

    def __str__(self) -> str:
        shown = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return " ".join(f"{name}={getattr(self, name)}" for name in shown)


class Schedule:
    """A matrix product's kernel: what the simulator, the interpreter and the CUDA generator start from.

    `depth` (one number, or one for each channel) gives the buffers that loads and stores fill that many rotating
    copies, so that loads run ahead. `order` is a list of op indices or the result of a scheduler; by default the order
    is as written. A modulo schedule brings the depth that it needs. With `derive_sync=False` the body's own waits and
    barriers are all there is, and `check` tells whether they are enough.

    It is a GEMV, whose threads share K, unless it has roles, wgmmas or mbarriers, more than 16 rows of A, multicast or
    persistent blocks. It is then a GEMM, whose warps share the tile of C. So is a body with `Op.DEQUANTIZE`, which
    takes quantised weights: their codes on channel 1, and their scales, by default as deep, on channel 2.
    """

    def __init__(
        self,
        ops: Iterable[OpDesc],
        tiling: Tiling,
        depth: Depth = 1,
        *,
        order: Sequence[int] | Scheduled | None = None,
        derive_sync: bool = True,
        name: str = "schedule",
    ) -> None:
        if not isinstance(tiling, Tiling):
            raise TypeError(f"a schedule needs a Tiling(rows, threads, tile_k), not {tiling!r}")
        self._ops = product_ops(ops)
        self._tiling, self._derive_sync, self._name = tiling, derive_sync, str(name)
        self._depth = dict(depth) if isinstance(depth, Mapping) else depth
        self._order = order if isinstance(order, Scheduled) else as_order(order, len(self._ops))
        self._programs: dict[tuple[PDLLevel, bool], Program] = {}
        self._kernels: dict[Storage, Kernel] = {}
        self._race_free = False
        if self.is_gemm:
            self._copies = self.kernel().copies
        else:
            self._flow = gemv_dataflow(self._ops)
            self._placement, self._copies = arrange(self._flow, depth, self._order)
            self.program()

    @property
    def ops(self) -> list[OpDesc]:
        """The body, annotated with costs so that it can go to a scheduler."""
        return list(self._ops)

    @property
    def tiling(self) -> Tiling:
        """How the work is cut into blocks and tiles."""
        return self._tiling

    @property
    def name(self) -> str:
        """What reports call this schedule."""
        return self._name

    @property
    def depth(self) -> dict[int, int]:
        """The most copies that any buffer of each channel has."""
        ranked = sorted(self._copies.items(), key=lambda item: (item[0].channel, item[1]))
        return {buffer.channel: count for buffer, count in ranked if buffer.channel in (A, B)}

    @property
    def arguments(self) -> tuple[Depth, Sequence[int] | Scheduled, bool]:
        """The `depth`, `order` and `derive_sync` with which its ops and tiling make this schedule again."""
        return copy(self._depth), self._order, self._derive_sync

    @property
    def uses_tensor_cores(self) -> bool:
        """Whether the computes are MMAs or wgmmas."""
        return any(op.tag in (Op.MMA, Op.WGMMA) for op in self._ops)

    @property
    def dequantizes(self) -> bool:
        """Whether it is for quantised weights."""
        return dequantizes(self._ops)

    @property
    def usual_storage(self) -> Storage:
        """The types that stand in where there is no problem, as in a check."""
        return _INT4_STORAGE if self.dequantizes else _PLAIN_STORAGE

    @property
    def is_gemm(self) -> bool:
        """Whether it runs as its `kernel()`, and not with a GEMV's layout."""
        tiling = self._tiling
        large = tiling.tile_m > GEMV_ROWS or tiling.multicast * tiling.multicast_a > 1 or tiling.persistent
        return large or self.dequantizes or any(map(block_feature, self._ops))

    def replace(
        self, *, tiling: Tiling | None = None, depth: Depth | None = None, name: str | None = None
    ) -> "Schedule":
        """The same body with another tiling, depth or name."""
        return Schedule(
            self.ops,
            tiling or self._tiling,
            self._depth if depth is None else depth,
            order=self._order,
            derive_sync=self._derive_sync,
            name=name or self._name,
        )

    def kernel(self, storage: Storage | None = None) -> Kernel:
        """The same loop over the tensors A[m, k], B and C[m, n]. Its ops keep their numbers."""
        storage = storage or self.usual_storage
        if storage not in self._kernels:
            self.require_takes(storage)
            tiling, ops, depth = self._tiling, named_ops(self._ops, storage), self._depth
            if storage.packing and isinstance(depth, Mapping):
                depth = {SCALES: depth.get(B, 1), **depth}
            is_folded = bool(storage.packing) and tiling.tile_m in FOLDS
            along_n = is_folded or tiling.multicast_a > 1
            self._kernels[storage] = Kernel(
                ops,
                {"m": tiling.tile_m, "n": tiling.rows, "k": tiling.tile_k},
                "k",
                threads=tiling.threads,
                depth=depth,
                grid="n m" if along_n else "m n",
                band=None if is_folded else max(1, BAND_ROWS // (tiling.rows if along_n else tiling.tile_m)),
                persistent=tiling.persistent,
                multicast=tiling.multicast * tiling.multicast_a,
                split=tiling.split_k,
                order=extended(self._order, len(self._ops), len(ops)),
                derive_sync=self._derive_sync,
                name=self._name,
            )
        return self._kernels[storage]

    def require_takes(self, storage: Storage) -> None:
        """Refuse quantised weights unless the body dequantises, and plain ones if it does."""
        if storage.packing and not self.dequantizes:
            raise ValueError(
                f"{self._name} has no Op.DEQUANTIZE, so it cannot take {storage.b_dtype} weights: use packed-folded, "
                "packed-ring, packed-wgmma or packed-direct"
            )
        if self.dequantizes and not storage.packing:
            raise ValueError(
                f"{self._name} dequantises, so it cannot take {storage.b_dtype} weights: give the type int4, int8, "
                "fp8-block or mxfp4"
            )

    def program(self, pdl_level: PDLLevel = PDLLevel.OFF, constant_weights: bool = False) -> Program:
        """A GEMV's lowered loop. With `constant_weights`, the PDL wait stands just before the first load of A."""
        if self.is_gemm:
            raise ValueError(f"{self} is a GEMM, and this serves only GEMVs")
        level = PDLLevel(pdl_level)
        early = bool(constant_weights) and waits_for_previous(level)
        if (level, early) not in self._programs:
            plain = lower(self._flow, self._placement, self._copies, derive_sync=self._derive_sync, peel=int(early))
            self._programs[level, early] = with_pdl(plain, level, B if early else None, self._tiling.prefetch_k > 0)
        return self._programs[level, early]

    def lowered(self, pdl_level: PDLLevel = PDLLevel.OFF, constant_weights: bool = False) -> Program | BlockProgram:
        """The program of a GEMV or, for 16-bit operands, of a GEMM."""
        if self.is_gemm:
            return self.kernel().program(pdl_level, self.usual_storage.weights if constant_weights else ())
        return self.program(pdl_level, constant_weights)

    def require_race_free(self) -> None:
        """Refuse a schedule that could race or hang. A GEMV's derived waits and barriers need no check."""
        needs_check = not self._race_free and (self.is_gemm or not self._derive_sync)
        if needs_check and (error := first_error(self.lowered())):
            raise ValueError(f"{self._name} has a race, so it was not run: {error}")
        self._race_free = True

    def __str__(self) -> str:
        depths = self.depth
        depth = str(depths[B]) if len(set(depths.values())) == 1 else f"A:{depths[0]},B:{depths[B]}"
        return " ".join([self._name, *self._variant(), f"depth={depth}", str(self._tiling)])

    def _variant(self) -> list[str]:
        """What tells apart GEMVs of one name and tiling."""
        computes = [op for op in self._ops if op.role is OpRole.COMPUTE and not self.is_gemm]
        slices = len({op.subtile for op in computes})
        return ["MMA"] * any(op.tag == Op.MMA for op in computes) + [f"slices={slices}"] * (slices > 1)

    def __repr__(self) -> str:
        return f"<Schedule {self}>"
