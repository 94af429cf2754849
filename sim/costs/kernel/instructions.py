"""What each op of a kernel asks of an SM, for one warpgroup of its role. Times are in cycles unless they say so."""

from functools import cache
from math import ceil

from pipelens.sim.costs import machine_code as code
from pipelens.sim.costs.kernel.footprint import KernelFootprint
from pipelens.sim.costs.kernel.stretch import SPECIAL_FUNCTIONS, Cost, Kind
from pipelens.sim.engine.actions import ISSUE, LDS, TENSOR_CORES, UNITS, Action, Task
from pipelens.sim.kernel.demand import Demand
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.kernel.registers import SCHEDULERS
from pipelens.sim.kernel.tensor import ceil_div
from pipelens.sim.pipeline.buffers import Route
from pipelens.sim.pipeline.ops import OpRole, Role
from pipelens.sim.pipeline.program import Event, Program, Step

MMA_FLOP = 2 * 16 * 8 * 16
"""Of one instruction on 16-bit values. One on 8-bit values does twice as many in the same time."""
_VECTOR_BYTES = 16
_PANEL_BYTES, _BOX_ROWS = 128, 256
"""The most that one TMA instruction copies into a swizzled tile: so many bytes of so many rows."""
WGMMA_IN_A_LOOP = 1.06
"""How many times as long as in its microbenchmark a wgmma takes, when each has other operands."""
_ONE_ISSUE = code.Code(1, 1)

_Part = tuple[float, code.Code]
"""How many times the warps of a role run a piece of code between them."""


class KernelCosts:
    """The costs of one plan's instructions on one machine, at one clock."""

    loads_leave_together = False
    """Whether loads that follow each other all leave when the last has been issued."""

    def __init__(self, footprint: KernelFootprint, clock_ghz: float) -> None:
        self.footprint, self.machine, self.clock_ghz = footprint, footprint.machine, clock_ghz
        self.of = cache(self._op)
        """The cost of an op. For a load, that of issuing it; for a wgmma, that of running it."""

    def set_up(self, role: Role) -> Cost:
        """Finding the block's tile and its addresses."""
        warps = self.footprint.warps_of(role)
        return self._cost(role, [(warps, code.KERNEL_SET_UP)])

    def loop(self, role: Role) -> Cost:
        """Counting a step, and turning the rings."""
        return self._cost(role, [(self.footprint.warps_of(role), code.LOOP)])

    def barrier_cycles(self, warps: int) -> float:
        """Of a barrier across so many warps."""
        return self.machine.sm.barrier_cycles + self.machine.sm.barrier_cycles_per_warp * warps

    def cluster_sum(self, role: Role) -> Cost:
        """Where blocks split the loop, each sends the others their parts of its sums, and adds up its own part."""
        plan, sync, lanes = self.footprint.plan, self.machine.sync, self.machine.sm.warp_threads
        split, team = plan.kernel.split, plan.layouts[role].threads // lanes
        sums = plan.exchanged_bytes * split / (split - 1) * self.footprint.warps_of(role) / team
        vectors = sums / (_VECTOR_BYTES * lanes)
        parts = [(vectors, code.STORE), (vectors, code.FRAG), (sums / 4 / lanes, code.FMA)]
        sending = sums * (split - 1) / split / sync.cluster_lds_bytes_per_cycle
        lds = sending + sums * (1 + 1 / split) / self.machine.lds.bytes_per_cycle
        return self._cost(role, parts, lds=lds)

    @property
    def wgmma_issue_cycles(self) -> float:
        """What a group of wgmmas takes of its warp's own time: a consumer's turn, less its wait and its loop."""
        turn = self.machine.compute.wgmma_turn_cycles + code.WGMMA_SLOTS.cycles
        return max(0.0, turn - self.machine.sync.mbarrier_ready_cycles - code.LOOP.cycles)

    @property
    def proxy_fence_cycles(self) -> float:
        """What a proxy fence takes of its warp's own time."""
        return self.machine.sync.proxy_fence_cycles

    def beside_wgmma(self, op: int) -> Cost | None:
        """What an op's wgmmas take from the instructions that run beside them, where that counts."""
        return None

    def block_sum(self, op: int) -> Cost | None:
        """Adding up the sums of a block's warps before the store `op`, in the kernels that do so."""
        return None

    def reordered(self, step: Step) -> Step:
        """A step's instructions in the order that the compiler gives them."""
        return step

    def woven(self, role: int, actions: list[Action]) -> list[Action]:
        """A role's actions, as its short pieces of work mix with its long ones."""
        return actions

    def draining_steps(self, role: Role, program: Program, tiles: int) -> set[int]:
        """The steps that first wait for all loads into registers."""
        return set()

    def wgmma(self, op: int, number: int, event: Event) -> Task:
        """An op's wgmmas. A warp can go on once the last has room in its queue."""
        cost, count = self.of(op), self.footprint.plan.demands[op].wgmmas
        busy = {unit: cycles / self.clock_ghz for unit, cycles, _ in cost.demands}
        each = busy[TENSOR_CORES] * self.footprint.warpgroups_of(self.footprint.role_of(op)) / count
        delay, queued = cost.latency / self.clock_ghz, each * self.machine.compute.wgmma_queue
        return Task(number, event, tuple(busy.items()), delay, UNITS[TENSOR_CORES], queued)

    def _op(self, op: int) -> Cost:
        footprint, compute, lanes = self.footprint, self.machine.compute, self.machine.sm.warp_threads
        role, demand, flow = footprint.role_of(op), footprint.plan.demands[op], footprint.program.flow
        if route := flow.effects[op].route:
            return self._load(op, route)
        if demand.wgmma:
            each = compute.wgmma_cycles(demand.wgmma.columns, a_in_lds=demand.wgmma.rows_in_lds)
            lds = demand.lds_read_bytes / compute.wgmma_lds_bytes_per_cycle
            cost = self._cost(role, [], lds=lds, tensor=demand.wgmmas * each * WGMMA_IN_A_LOOP)
            return cost._replace(kind=Kind.PRODUCT, latency=compute.wgmma_latency_cycles)
        if flow.ops[op].role is OpRole.FRAGMENT_LOAD:
            reads = demand.register_bytes / (_VECTOR_BYTES * lanes), code.FRAG
            cost = self._cost(role, [reads], lds=demand.lds_read_bytes / compute.ldmatrix_bytes_per_cycle)
            return cost._replace(kind=Kind.FRAG, latency=compute.ldmatrix_latency_cycles)
        if demand.mmas:
            issue = demand.mmas, code.Code(compute.mma_issue_cycles, compute.mma_issue_cycles)
            cost = self._cost(role, [issue], tensor=demand.mmas * MMA_FLOP / compute.mma_flop_per_cycle)
            return cost._replace(kind=Kind.PRODUCT, latency=self.machine.sm.mma_latency_cycles)
        cost = self._vector(role, demand)
        # The compiler weaves dequantising in among the products, as it does FMAs.
        return cost._replace(kind=Kind.PRODUCT) if flow.ops[op].tag == Op.DEQUANTIZE else cost

    def _load(self, op: int, route: Route) -> Cost:
        role, demand = self.footprint.role_of(op), self.footprint.plan.demands[op]
        vector = _VECTOR_BYTES * self.machine.sm.warp_threads
        if route is Route.BULK:
            boxes = self._boxes(op)
            issue = boxes / self.footprint.warpgroups_of(role) / self.machine.sm.instructions_per_cycle
            return Cost(((ISSUE, issue, boxes * self.machine.tiles.tma_issue_cycles),))
        if route is Route.COPY:
            warps = self.footprint.warps_of(role)
            return self._cost(role, [(demand.global_read_bytes / vector, code.COPY), (warps, code.COPY_GROUP)])
        through_l1 = demand.register_bytes / self.machine.lds.bytes_per_cycle
        return self._cost(role, [(demand.register_bytes / vector, code.LOAD)], lds=through_l1)

    def _boxes(self, op: int) -> int:
        """The TMA instructions of a bulk load. Codes and scales are not swizzled, and take one for a tile."""
        plan = self.footprint.plan
        tensor, nbytes = plan.kernel.operands[op].reads[0], round(plan.demands[op].global_read_bytes)
        if tensor in plan.kernel.packed:
            return 1
        last = tensor.axes[-1]
        share = plan.kernel.flow.effects[op].share if last == plan.kernel.loop else 1
        panels = ceil(share * plan.tile[last] * tensor.bits / 8 / _PANEL_BYTES)
        return panels * ceil_div(nbytes, panels * _PANEL_BYTES * _BOX_ROWS)

    def _vector(self, role: Role, demand: Demand) -> Cost:
        """Arithmetic on the FP32 lanes and the special function unit, and stores."""
        sm, lanes = self.machine.sm, self.machine.sm.warp_threads
        lds_bytes = demand.lds_read_bytes + demand.lds_write_bytes
        # A card with fewer FP32 lanes than issue ports holds a scheduler for longer with each such instruction.
        held = max(1.0, SCHEDULERS / sm.fma_per_cycle)
        parts = [
            (held * demand.lane_operations / lanes, code.FMA),
            ((demand.exponentials + demand.shuffles) / lanes, _ONE_ISSUE),
            ((lds_bytes + demand.global_write_bytes) / (_VECTOR_BYTES * lanes), code.STORE),
        ]
        special = demand.exponentials / self.machine.compute.exp_per_cycle
        cost = self._cost(role, parts, lds=lds_bytes / self.machine.lds.bytes_per_cycle, special=special)
        if demand.shuffles:
            return cost._replace(kind=Kind.REDUCTION, latency=2 * sm.shuffle_cycles)
        return cost._replace(kind=Kind.PRODUCT) if demand.flop else cost

    def _cost(self, role: Role, parts: list[_Part], lds: float = 0, tensor: float = 0, special: float = 0) -> Cost:
        """From what the whole role runs, and from the cycles for which that takes the SM's other units.

        Each scheduler has its own quarter of the tensor cores and of the special function unit. LDS serves them all.
        The busiest scheduler sets the pace.
        """
        warps, warpgroups = self.footprint.warps_of(role), self.footprint.warpgroups_of(role)
        issues = sum(count * part.issues for count, part in parts) / self.machine.sm.instructions_per_cycle
        busiest = self.footprint.imbalance(role) / warpgroups
        demands = (
            (ISSUE, issues * busiest, sum(count * part.cycles for count, part in parts) / warps),
            (LDS, lds / warpgroups, lds / warpgroups),
            (TENSOR_CORES, tensor * busiest, tensor * SCHEDULERS / warps),
            (SPECIAL_FUNCTIONS, special * busiest, special * SCHEDULERS / warps),
        )
        return Cost(tuple(demand for demand in demands if demand[1] or demand[2]))
