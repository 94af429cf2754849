"""The command line: it parses and prints, and leaves the work to the functions of `pipelens`."""

from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Annotated

import typer

from pipelens.cli.common import guarded

_COMMANDS = ("compare", "simulate", "check", "validate", "plot", "tune", "calibrate", "bench", "accuracy")

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for _name in _COMMANDS:
    if find_spec(f"{__name__}.{_name}"):
        app.command(_name)(guarded(import_module(f"{__name__}.{_name}").command))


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
    app(prog_name="pipelens")
