"""Programs as text."""

from pipelens.sim.pipeline.program import (
    Await,
    Barrier,
    Commit,
    GridRelease,
    GridWait,
    Instruction,
    Phase,
    Prefetch,
    Program,
    Reduce,
    Ref,
    Run,
    Wait,
)

_PLAIN = {
    Commit: "commit",
    Barrier: "barrier",
    GridWait: "wait for the previous kernel",
    GridRelease: "release the next kernel",
    Reduce: "reduce and store",
}


def describe(program: Program, instruction: Instruction, step: int | None = None) -> str:
    """One instruction, in a given step or, with none, relative to the current step s and its first tile t."""

    def tile(item: Run | Await) -> str:
        return f"tile t{item.tile:+}" if step is None else f"tile {program.tile_of(item, step)}"

    def place(ref: Ref) -> str:
        buffer, start, end = ref.access
        copies = program.copies[buffer]
        slot = f"(s{ref.turn:+})%{copies}" if step is None else str(program.slot_of(ref, step))
        return str(buffer) + (f"[{slot}]" if copies > 1 else "") + (f"[{start}:{end}]" if end - start < 1 else "")

    match instruction:
        case Run(op=op, reads=reads, write=write):
            source = f" from {', '.join(map(place, reads))}" if reads else ""
            target = f" into {place(write)}" if write else ""
            return f"op {op} {program.flow.ops[op]}: {tile(instruction)}{source}{target}"
        case Prefetch(channel=channel, start=first):
            return f"prefetch channel {channel} into L2, from tile {first}"
        case Wait(pending=pending):
            return f"wait, leaving {pending} in flight"
        case Await(op=op):
            return f"wait for op {op}, {tile(instruction)}"
    return _PLAIN[type(instruction)]


def listing(program: Program) -> str:
    """The whole program."""
    lines = [f"{Phase.PROLOGUE}:", *(f"  {describe(program, item)}" for item in program.opening)]
    for step, instructions in enumerate(program.prologue, -len(program.prologue)):
        lines += [f"  {describe(program, item, step)}" for item in instructions]
    span = program.flow.tiles_per_iteration
    lines.append(f"{Phase.STEADY}, for each step s with t = {span} * s, while tile t{program.reach:+} exists:")
    lines += [f"  {describe(program, item)}" for item in program.steady]
    lines.append(f"{Phase.EPILOGUE}:")
    for number, instructions in enumerate(program.epilogue, 1):
        lines += [f"  step {number}:", *(f"    {describe(program, item)}" for item in instructions)]
    lines += [f"{Phase.REDUCTION}:", *(f"  {describe(program, item)}" for item in program.closing)]
    return "\n".join(lines)
