"""One role of a GEMM kernel: a line of CUDA for each instruction of its Program."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from math import lcm

from pipelens.gpu.codegen.gemm.shape import NAMES, name_of, type_of
from pipelens.gpu.codegen.source import MAX_UNROLL, indented
from pipelens.sim.gemm.plan import GemmPlan, Region
from pipelens.sim.gemv.fusing import FusedLaunch
from pipelens.sim.gemv.ops import A, B
from pipelens.sim.kernel.op_table import Op
from pipelens.sim.kernel.plan import MBARRIER_BYTES, STAGING_BYTES
from pipelens.sim.pipeline.buffers import Access, Buffer, Space
from pipelens.sim.pipeline.ops import WARP, WARPGROUP_WARPS, OpRole, Per
from pipelens.sim.pipeline.program import (
    Arrive,
    Barrier,
    Commit,
    Expect,
    Instruction,
    Phase,
    ProxyFence,
    Ref,
    Run,
    Signal,
    Step,
    Wait,
    WaitFor,
    WgmmaCommit,
    WgmmaFence,
    WgmmaWait,
)

_PLAIN: dict[type[Instruction], str] = {
    Commit: "commit_copies();",
    WgmmaFence: "wgmma_fence();",
    WgmmaCommit: "wgmma_commit();",
    ProxyFence: "proxy_fence();",
}
_MOST_HELD, _PIECE_REGISTERS, _KEPT_FREE = 2, 18, 40
_STEPS_TO_DRAIN = 2
"""By then, the pieces that were sent at the end of the last job have left LDS."""


def part_of(region: Region) -> str:
    """A region as a template argument."""
    return f"Part<{region.k.start}, {region.k.stop}, {region.cells.start}, {region.cells.stop}>"


def factors_of(plan: GemmPlan, unit: str | None = None, *, routed: bool = False) -> Iterator[str]:
    """Declare `a` and `b` for `job`. `unit` is the number of the warp or warpgroup, among those that multiply."""
    a_units, packing = plan.factors[A].units, plan.problem.packing
    if packing:
        yield f"const u32 k_unit = {'0' if unit is None or plan.k_units == 1 else f'{unit} / {plan.factors[B].units}'};"
        unit = unit and f"{unit} % {plan.factors[B].units}"
    for channel, first, extent in ((A, "first_m", "args.m"), (B, "first_n", "Shape::N")):
        name, factor = NAMES[channel], plan.factors[channel]
        position = f"{unit} % {a_units}" if channel == A else f"{unit} / {a_units}"
        origin = "0" if unit is None else f"{position} * {factor.own // factor.units // factor.cells}"
        first_k = "job.first_k" + f" + int(k_unit) * {plan.layout.part['k']}" * (channel == A and plan.is_folded)
        yield (
            f"const Factor<Shape, Shape::{name.upper()}> {name}{{maps.{name}, static_cast<const u16*>(args.{name}), "
            f"args.{name}_stride, job.{first}, {extent}, {first_k}, {origin}}};"
        )
    for at, part in enumerate(packing.records(plan.problem.n, plan.problem.k) if packing else ()):
        name, data = ("codes", "scales")[at], f"static_cast<const char*>(args.b) + {part.offset}"
        strips_before = f"u32(route.offset / {part.strip_bytes})" if routed else 0
        yield f"const {type_of(name)} {name}{{maps.b[{at}], {data}, b, k_unit, {strips_before}}};"


class RoleWriter:
    """Steps are numbered as in the Program. Inside the loop they count from its variable `s`.

    `round` counts a persistent block's jobs, and `lap` is the step at which the job starts, for the rings. `epilogue`
    is what is stored for the `sum` of a `row` and `column`.
    """

    def __init__(self, plan: GemmPlan, index: int, *, epilogue: str | None, through_lds: bool, routed: bool) -> None:
        block = plan.launch.program
        self.plan, self.block, self.index, self.flow = plan, block, index, block.flow
        self.role, self.program = block.roles[index], block.programs[index]
        self.epilogue, self.through_lds, self.routed = epilogue, through_lds, routed
        self.threads = WARP * self.role.warps
        self.first_warp = sum(role.warps for role in block.roles[:index])
        self.tiles = plan.launch.tiles
        self.in_loop = False
        multiplying = {op.warps or block.roles[0] for op in self.flow.ops if op.role is OpRole.COMPUTE}
        self.multiplies = self.role in multiplying
        self.warps_multiplying_before = sum(role.warps for role in block.roles[:index] if role in multiplying)
        self.registers = [
            buffer
            for buffer in block.copies
            if buffer.space is not Space.LDS and buffer.name != "C" and buffer.role in ("", self.role.name)
        ]
        self.in_one_thread = block.runs_in_one_warp(index)

    @cached_property
    def unroll(self) -> int:
        """The steps of a trip of the loop. Registers cannot be indexed at run time, so their slots must come round."""
        return lcm(*(self.block.copies[buffer] for buffer in self.registers))

    @cached_property
    def loads_ahead(self) -> bool:
        """Whether a loop over a folded A has later tiles on their way into registers while it multiplies one."""
        return self.plan.is_folded and self.unroll > 1

    @cached_property
    def held_pieces(self) -> int:
        """How many pieces of its results a warp may keep in registers until the next job's loop has started."""
        launch, layout = self.plan.launch, self.plan.layout
        loops = self.program.steady_steps(self.tiles) >= self.unroll
        if not (self.multiplies and self.through_lds and self.block.persistent and loops) or self.registers:
            return 0
        file, threads = launch.card.registers, self.plan.tiling.threads
        budget = max(launch.registers.by_role[self.index], file.limit(threads * launch.blocks_wanted, WARP))
        spare = budget - layout.held(launch.kernel.tensors["C"]) - _KEPT_FREE
        return max(0, min(_MOST_HELD, spare // _PIECE_REGISTERS))

    def lines(self) -> Iterator[str]:
        """All that the role's warps do between the block's entry and its exit."""
        at_launch, budgets = self.plan.launch.registers
        if (budget := budgets[self.index]) != at_launch:
            yield f"{'take' if budget > at_launch else 'give_up'}_registers<{budget}>();"
        yield f"[[maybe_unused]] const u32 thread = threadIdx.x - {WARP * self.first_warp};"
        if self.multiplies:
            yield f"const u32 team_warp = warp - {self.first_warp} + {self.warps_multiplying_before};"
        if self.multiplies and self.through_lds:
            yield f"const u32 staging = lds + {self.plan.launch.lds.staging} + team_warp * {STAGING_BYTES};"
            yield f"Result<Shape>::Held<{self.held_pieces}> held;"
        if self.in_one_thread:
            yield f"if (warp == {self.first_warp} && is_elected()) {{"
            yield from indented(self.jobs())
            yield "}"
            yield "__syncwarp();"
        else:
            yield from self.jobs()
        if self.multiplies and self.through_lds:
            yield "held.send(maps, staging);"
            yield "Result<Shape>::wait_for_stores<0>();"
        if not self.multiplies and self.plan.launch.kernel.split > 1:
            yield "wait_for_cluster();"

    def jobs(self) -> Iterator[str]:
        if not self.block.persistent:
            yield "[[maybe_unused]] constexpr u32 round = 0, lap = 0;"
            yield from self.job("blockIdx.x / Shape::SPLIT")
            return
        yield "#pragma unroll 1"
        yield "for (u32 round = 0, number = blockIdx.x; number < args.jobs; round++, number += gridDim.x) {"
        yield f"  const u32 lap = round * {self.plan.launch.grid.iterations};"
        yield from indented(self.job("number"))
        yield "}"

    def job(self, number: str) -> Iterator[str]:
        program, steady = self.program, self.program.steady_steps(self.tiles)
        if self.routed:
            yield f"const auto job = route.at_token(Job<Shape>(given, {number}));"
        else:
            yield f"const Job<Shape> job(args, {number});"
        unit = f"team_warp / {self.plan.layout.unit_threads // WARP}" if self.multiplies else None
        yield from (f"[[maybe_unused]] {line}" for line in factors_of(self.plan, unit, routed=self.routed))
        for buffer in self.registers:
            kind = f"Staging<{self.threads}>" if buffer.space is Space.STAGING else "Registers"
            owner = "Dequantizer<Shape>" if buffer.name == "W" else type_of(name_of(self.plan, buffer))
            yield f"{owner}::{kind} {self.variable(buffer)}[{self.block.copies[buffer]}];"
            if self.has_norm_beside(buffer):
                yield f"{owner}::{kind} norm_{self.variable(buffer)}[{self.block.copies[buffer]}];"
        if self.multiplies:
            yield "Sums<Shape> sums;"
            yield from _start_fused_tile(self)
        yield from self.enter(Phase.PROLOGUE)
        yield from self.steps((program.opening, *program.prologue), -len(program.prologue) - 1)
        if steady:
            yield from self.enter(Phase.STEADY)
            yield from self.loop(steady)
        if program.epilogue:
            yield from self.enter(Phase.EPILOGUE)
            yield from self.steps(program.epilogue, steady)
        if program.closing:
            yield from self.enter(program.closing_phase)
            yield from self.steps((program.closing,), 0)

    def has_norm_beside(self, buffer: Buffer) -> bool:
        """Whether it holds a folded A, and so has a twin for the weight of the kernel's norm."""
        return buffer.channel == A and self.plan.is_folded and bool(self.plan.problem.fused.norm)

    def enter(self, phase: Phase) -> Iterator[str]:
        yield f"// {phase}"

    def loop(self, count: int) -> Iterator[str]:
        unroll = self.unroll
        if min(unroll, count) > MAX_UNROLL:
            raise ValueError(f"the register depths repeat only every {unroll} steps: make one divide the other")
        if looped := count - count % unroll:
            yield "#pragma unroll 1"
            yield f"for (u32 s = 0; s < {looped}; s += {unroll}) {{"
            self.in_loop = True
            yield from indented(self.steps((self.program.steady,) * unroll, 0))
            self.in_loop = False
            if self.held_pieces:
                yield f"  if (s == {min(_STEPS_TO_DRAIN, looped - 1)}) held.send(maps, staging);"
            yield "}"
        yield from self.steps((self.program.steady,) * (count - looped), looped)

    def steps(self, steps: Iterable[Step], first: int) -> Iterator[str]:
        for step, instructions in enumerate(steps, first):
            running = [each for each in instructions if self.program.runs(each, step, self.tiles)]
            normalized = self.normalized_before(running) if self.plan.problem.fused.norm else {}
            for place, instruction in enumerate(running):
                if self.loads_ahead and place and self.is_load(running[place - 1]) and not self.is_load(instruction):
                    yield "keep_order(args);"
                if place in normalized:
                    yield from _normalize(self, normalized[place], step)
                yield from self.instruction(instruction, step)

    def is_load(self, instruction: Instruction) -> bool:
        return isinstance(instruction, Run) and self.flow.ops[instruction.op].tag == Op.LOAD_REG

    def normalized_before(self, instructions: Sequence[Instruction]) -> dict[int, Run]:
        """Each MMA, by the place at which a norm is applied to its A: before the dequantising that leads up to it.

        The norm has a branch, across which dequantised weights would all have to stay in registers.
        """
        found, first = {}, 0
        for place, instruction in enumerate(instructions):
            tag = self.flow.ops[instruction.op].tag if isinstance(instruction, Run) else None
            if isinstance(instruction, Run) and tag == Op.MMA:
                found[first] = instruction
            if tag != Op.DEQUANTIZE:
                first = place + 1
        return found

    def instruction(self, instruction: Instruction, step: int) -> Iterator[str]:
        match instruction:
            case Run():
                yield from EMITTERS[self.flow.ops[instruction.op].tag](self, instruction, step)
            case Wait(pending=pending):
                yield f"wait_for_copies<{pending}>();"
            case WgmmaWait(pending=pending):
                yield f"wgmma_wait<{pending}>();"
            case Barrier():
                yield self.barrier(self.index + 1, self.threads)
            case Expect(signal=signal, nbytes=nbytes):
                yield self.by_first_thread(f"{self.phase(signal, step)}.expect({nbytes});")
            case WaitFor(signal=signal):
                yield f"{self.phase(signal, step)}.wait();"
            case Arrive():
                yield self.arrive(instruction, step)
            case _:
                yield _PLAIN[type(instruction)]

    def barrier(self, number: int, threads: int) -> str:
        """The block's barrier is number 0, then come the roles', and last that of all the warps that multiply."""
        return "__syncthreads();" if len(self.block.roles) == 1 else f"barrier<{number}, {threads}>();"

    @property
    def meet(self) -> str:
        """A barrier for all the warps that multiply."""
        return self.barrier(len(self.block.roles) + 1, self.plan.layout.threads)

    @property
    def finish(self) -> str:
        """A function that gives what to store."""
        return f"[&](long long row, long long column, float sum) {{ return {self.epilogue or 'sum'}; }}"

    def by_first_thread(self, line: str) -> str:
        return line if self.in_one_thread else f"if (thread == 0) {line}"

    def arrive(self, arrival: Arrive, step: int) -> str:
        phase, multicast = self.phase(arrival.signal, step), self.block.multicast
        blocks = multicast if arrival.to_cluster and multicast > 1 else 0
        if arrival.per is Per.THREAD or self.in_one_thread:
            return f"{phase}.arrive_for_thread<{blocks}>();"
        chosen = f"(warp - {self.first_warp}) % {WARPGROUP_WARPS} == 0" if arrival.per is Per.WARPGROUP else ""
        return f"{phase}.arrive_for_warp<{blocks}>({chosen});"

    def counted(self, offset: int, period: int) -> str:
        """The step as the rings count it, plus `offset`. Only its remainder by `period` matters."""
        return f"lap{' + s' * self.in_loop} + {offset % period}"

    def phase(self, signal: Signal, step: int) -> str:
        ring = self.block.mbarriers[signal.mbarrier]
        period = 2 * ring.slots
        number = f"round + {signal.turn % period}" if ring.once else self.counted(step + signal.turn, period)
        return f"ring{signal.mbarrier}[{number}]"

    def variable(self, buffer: Buffer) -> str:
        return f"{name_of(self.plan, buffer)}_{buffer.space}{buffer.stage}"

    def own_place(self, ref: Ref, step: int) -> str:
        """Where a frag or a product finds its operand. A's panels follow each other along K, which units may share."""
        buffer, units = ref.access.buffer, self.plan.k_units
        if units == 1 or buffer.channel != A or buffer.space is not Space.LDS:
            return self.place(ref, step)
        return f"{self.place(ref, step)} + k_unit * {self.plan.launch.lds.slot_bytes[buffer] // units}"

    def place(self, ref: Ref, step: int) -> str:
        buffer, lds = ref.access.buffer, self.plan.launch.lds
        copies = self.block.copies[buffer]
        if buffer.space is not Space.LDS:
            return f"{self.variable(buffer)}[{self.program.slot_of(ref, step)}]"
        slot = f" + ({self.counted(step + ref.turn, copies)}) % {copies} * {lds.slot_bytes[buffer]}" * (copies > 1)
        return f"lds + {lds.buffers[buffer]}{slot}"

    def tile(self, run: Run, step: int) -> str:
        tile = self.program.tile_of(run, step)
        return f"s * {self.flow.tiles_per_iteration} + {tile}" if self.in_loop else str(tile)

    def call(self, method: str, access: Access, arguments: Iterable[str], more: str = "") -> str:
        """A method of a factor, on the part of its tile that `access` covers."""
        part = part_of(self.plan.region(access, of_unit=method in ("frag", "load", "load_folded")))
        return f"{name_of(self.plan, access.buffer)}.{method}<{part}{more}>({', '.join(arguments)});"

    def by_staging_cells(self, method: str, access: Access, *arguments: str) -> Iterator[str]:
        cells = self.plan.factors[access.buffer.channel].staging_cells
        for cell in range(int(access.start * cells), int(access.end * cells)):
            piece = access._replace(start=Fraction(cell, cells), end=Fraction(cell + 1, cells))
            yield self.call(method, piece, (*arguments, "thread"), f", {cell}")


def _written(run: Run) -> Ref:
    assert run.write
    return run.write


def _load_to_registers(writer: RoleWriter, run: Run, step: int) -> Iterator[str]:
    access, arguments = _written(run).access, (writer.place(_written(run), step), writer.tile(run, step))
    if access.buffer.space is Space.STAGING:
        yield from writer.by_staging_cells("stage", access, *arguments)
    else:
        is_folded = writer.plan.is_folded and access.buffer.channel == A
        yield writer.call("load_folded" if is_folded else "load", access, arguments)
    if writer.has_norm_beside(access.buffer):
        part = part_of(writer.plan.region(access, of_unit=True))
        yield f"fused.as_norm_weight(a).load_folded<{part}>(norm_{', '.join(arguments)});"


def _copy(writer: RoleWriter, run: Run, step: int) -> Iterator[str]:
    arguments = writer.place(_written(run), step), writer.tile(run, step), "thread"
    yield writer.call("copy", _written(run).access, arguments, f", {writer.threads}")


def _bulk_load(writer: RoleWriter, run: Run, step: int) -> Iterator[str]:
    assert run.signal
    access = _written(run).access
    read_once = "args.weights_read_once" if access.buffer.channel != A else "false"
    arguments = writer.place(_written(run), step), writer.tile(run, step), writer.phase(run.signal, step), read_once
    yield writer.by_first_thread(writer.call("bulk", access, arguments))


def _store_to_lds(writer: RoleWriter, run: Run, step: int) -> Iterator[str]:
    for ref in run.reads:
        yield from writer.by_staging_cells(
            "store", ref.access, writer.place(_written(run), step), writer.place(ref, step)
        )


def _frag(writer: RoleWriter, run: Run, step: int) -> Iterator[str]:
    for ref in run.reads:
        yield writer.call("frag", ref.access, (writer.place(_written(run), step), writer.own_place(ref, step)))


def _dequantize(writer: RoleWriter, run: Run, step: int) -> Iterator[str]:
    target = writer.place(_written(run), step)
    for part, _, codes, scales in _pairs(writer, run, step, lambda buffer: buffer.channel == B):
        yield f"Dequantizer<Shape>::run<{part}>({target}, {codes}, {scales});"


def _pairs(
    writer: RoleWriter, run: Run, step: int, is_first: Callable[[Buffer], bool]
) -> Iterator[tuple[str, str, str, str]]:
    """An op's two operands may lie in several slots. For each pair that meet: their parts, and then their places."""
    refs = [ref for ref in run.reads if ref.access.buffer.name != "C"]
    for first in (ref for ref in refs if is_first(ref.access.buffer)):
        for second in (ref for ref in refs if not is_first(ref.access.buffer)):
            one, other = (writer.plan.region(ref.access, of_unit=True) for ref in (first, second))
            if k := range(max(one.k.start, other.k.start), min(one.k.stop, other.k.stop)):
                parts = part_of(one._replace(k=k)), part_of(other._replace(k=k))
                yield *parts, writer.own_place(first, step), writer.own_place(second, step)


def _mma(writer: RoleWriter, run: Run, step: int) -> Iterator[str]:
    for row_part, column_part, rows, columns in _pairs(writer, run, step, writer.plan.gives_rows):
        if writer.plan.problem.packing and writer.plan.dequantizing.scales_sums:
            yield f"Dequantizer<Shape>::mma<{row_part}>(sums, {rows}, {columns});"
        else:
            yield f"sums.mma<{row_part}, {column_part}>({rows}, {columns});"


def _normalize(writer: RoleWriter, mma: Run, step: int) -> Iterator[str]:
    for _, part, _, a in _pairs(writer, mma, step, writer.plan.gives_rows):
        weights = f"norm_{a}" if writer.plan.is_folded else writer.tile(mma, step)
        yield f"fused.normalize<{part}>({a}, {weights});"


def _wgmma(writer: RoleWriter, run: Run, step: int) -> Iterator[str]:
    row_factor, column_factor = NAMES[writer.plan.row_channel], NAMES[1 - writer.plan.row_channel]
    for part, _, rows, columns in _pairs(writer, run, step, writer.plan.gives_rows):
        yield f"sums.wgmma<{part}>({row_factor}, {rows}, {column_factor}, {columns});"


def _start_fused_tile(writer: RoleWriter) -> Iterator[str]:
    if isinstance(launch := writer.plan.launch, FusedLaunch) and launch.fused_tile:
        place = f"memory + {launch.fused_offset}, a, b, k_unit, team_warp * {WARP} + lane_index()"
        yield f"FusedJob<Shape, Fused> fused(args, fusion, {place});"
        yield f"fused.start(args, a, [] {{ {writer.meet} }});"


def _store_result(writer: RoleWriter, run: Run, step: int) -> Iterator[str]:
    plan, lds = writer.plan, writer.plan.launch.lds
    if plan.is_folded:
        yield "sums.unfold();"
    if plan.fused_tile:
        # Where blocks split K, the last mbarrier counts the sums that they send.
        received = f"reinterpret_cast<u64*>(memory + {lds.end - MBARRIER_BYTES})" if plan.cluster > 1 else "nullptr"
        yield f"fused.finish(args, sums, b, {received}, [] {{ {writer.meet} }}, {writer.finish});"
        return
    if plan.wgmma:
        yield "wgmma_wait<0>();  // The program has finished them, but only this shows it to ptxas."
        yield "sums.settle();"
    if plan.k_units == 1:
        yield from _store_sums(writer)
        return
    thread = f"(team_warp * {WARP} + lane_index()) % Shape::MULTIPLYING_THREADS"
    yield f"add_up_in_block(sums, lds + {lds.partials}, k_unit, {thread}, [] {{ {writer.meet} }});"
    if writer.block.persistent:
        yield writer.meet
    yield "if (k_unit == 0) {"
    yield from indented(_store_sums(writer))
    yield "} else wait_for_cluster();" if plan.launch.kernel.split > 1 else "}"


def _store_sums(writer: RoleWriter) -> Iterator[str]:
    plan, lds = writer.plan, writer.plan.launch.lds
    yield f"const Result<Shape> result(args, maps, {NAMES[plan.row_channel]}, {NAMES[1 - plan.row_channel]});"
    yield f"const auto finish = {writer.finish};"
    finish = "finish" + ", Addends<Shape, Fused>{fusion, result}" * bool(plan.problem.fused)
    if plan.launch.kernel.split > 1:
        thread = f"team_warp * {WARP} + lane_index()"
        yield f"result.add_up_and_store(sums, lds + {lds.exchange}, received[0], {thread}, {finish});"
    elif writer.through_lds:
        if not writer.block.persistent:
            yield "// The results reuse the loop's LDS."
            yield writer.meet
        yield f"result.store_through_lds(sums, staging, held, {finish});"
    else:
        yield f"result.store_from_registers(sums, {finish});"


EMITTERS: dict[int, Callable[[RoleWriter, Run, int], Iterator[str]]] = {
    Op.LOAD_REG: _load_to_registers,
    Op.LOAD_LDS: _copy,
    Op.LOAD_BULK: _bulk_load,
    Op.STORE_LDS: _store_to_lds,
    Op.FRAG: _frag,
    Op.MMA: _mma,
    Op.WGMMA: _wgmma,
    Op.STORE_GLOBAL: _store_result,
    Op.DEQUANTIZE: _dequantize,
}
"""The code of each kind of op that a GEMM has."""
