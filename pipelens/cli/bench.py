"""`pipelens bench`."""

from pathlib import Path
from typing import Annotated

import typer

from pipelens.cli import common
from pipelens.gpu.measuring.bench import BenchRun, record, refresh
from pipelens.gpu.measuring.peers import has_torch
from pipelens.gpu.runtime.context import DeviceContext
from pipelens.sim.gemv.loading import load_gemv_schedule
from pipelens.sim.gemv.problem import as_shape
from pipelens.sim.recordings.recording import load_recording
from pipelens.sim.recordings.speeds import SpeedReport
from pipelens.sim.recordings.suites import OTHER_SHAPES, SUITES, TEN_SHAPES, trials_of

_MOST_NOTES = 10


def command(
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The recording to write, or to resume.")] = None,
    suite: Annotated[str | None, typer.Option(metavar="NAME", help=f"{', '.join(SUITES)}.  [default: ten]")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="M,N,K", help="In place of the suite's shapes. May be repeated.")
    ] = None,
    schedule: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE", help="In place of the suite's schedules. May be repeated."),
    ] = None,
    peers: Annotated[
        bool | None,
        typer.Option(
            "--peers/--no-peers",
            help="Time PyTorch and a bare read.  [default: in ten, speed, gemm, quantized]",
        ),
    ] = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Measure again the cases of --out whose programs have changed.")
    ] = False,
    report: Annotated[
        str | None,
        typer.Option(metavar="RECORDING", help="Measure nothing, and report a file or a shipped one. Needs no GPU."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the speed over cuBLAS.")] = None,
    json: common.JsonOption = False,
) -> None:
    """Time schedules and peers on the GPU, into a recording. An interrupted run resumes."""
    if report is not None and (out or stale or suite or shape or schedule or peers is not None):
        raise ValueError("--report measures nothing, so it takes only --plot and --json")
    if report is None and out is None:
        raise ValueError("name the recording to write with --out FILE, or one to read with --report RECORDING")
    if stale and (suite or shape or schedule or peers is not None):
        raise ValueError("--stale takes its cases from the recording, so it takes only --out, --plot and --json")
    common.require_outputs(plot, out)
    run = None
    if out:
        run = _refresh(out) if stale else _record(out, suite or "ten", shape or [], schedule or [], peers, plot)
        _note_outcome(run, f"{'Replaced' if stale else 'Added'} {run.measured} times {'in' if stale else 'to'} {out}")
    result = SpeedReport(run.recording if run else load_recording(report or ""))
    if plot and (result.series or not run):
        _draw(result, plot)
    if json:
        done = {"measured": run.measured, "skipped": run.skipped, "failed": run.failed} if run else {}
        common.print_json(result.to_dict() | done)
    else:
        print(result)
    if run and run.failed:
        raise typer.Exit(common.FAILED)


def _record(
    out: Path, suite: str, shape_texts: list[str], schedules: list[str], peers: bool | None, plot: Path | None
) -> BenchRun:
    shapes = list(map(as_shape, shape_texts))
    trials = trials_of(suite, shapes, [load_gemv_schedule(schedule) for schedule in schedules])
    peers = suite in ("ten", "speed", "gemm", "quantized") if peers is None else peers
    if plot and not peers:
        raise ValueError("--plot draws the speed over the peers: add --peers")
    ctx = DeviceContext()
    if peers and not has_torch():
        common.note("PyTorch is not installed, so the only peer is the bare read.")
    compiled = [shape[1:] for shape in shapes] or [*TEN_SHAPES, *OTHER_SHAPES]
    return record(ctx, trials, out, peers=peers, compiled_shapes=compiled, stages=common.progress_bar)


def _refresh(out: Path) -> BenchRun:
    load_recording(out)  # A fault in the file is told before the lack of a GPU.
    return refresh(DeviceContext(), out, common.progress_bar)


def _note_outcome(run: BenchRun, done: str) -> None:
    for what, reasons in (("skipped", run.skipped), ("FAILED", run.failed)):
        for reason in reasons[:_MOST_NOTES]:
            common.note(f"{what}: {reason}")
    common.note(f"{done}; {len(run.skipped)} skipped, {len(run.failed)} failed.")


def _draw(result: SpeedReport, plot: Path) -> None:
    from pipelens.plots import plot_speedups
    from pipelens.plots.charts import MOST_SHAPES
    from pipelens.plots.colors import SERIES

    chart = result.chart(len(SERIES), MOST_SHAPES)
    ax = plot_speedups(chart.shapes, chart.speeds, baseline=chart.baseline)
    title = result.recording.header.label
    if chart.left_out:
        title += f"; {chart.left_out} more cases are only in the tables"
    common.save_chart(ax, title, plot)
