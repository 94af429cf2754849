"""The command line: it parses and prints, and leaves the work to the functions of `pipelens`."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from pipelens.cli import accuracy, bench, calibrate, check, compare, plot, simulate, tune, validate
from pipelens.cli.common import guarded

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for _module in (compare, simulate, check, validate, plot, tune, calibrate, bench, accuracy):
    app.command(_module.__name__.rpartition(".")[2])(guarded(_module.command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pipelens {version('pipelens')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Schedule, check, simulate and run a GPU kernel's main loop from one description."""


def main() -> None:
    """Run the command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="pipelens")
