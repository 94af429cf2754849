"""Runs the command line in this process."""

import json
from pathlib import Path

from typer.testing import CliRunner

from pipelens.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json(*arguments, status=0):
    """The one strict JSON object that the command prints."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    fields = json.loads(run(*arguments, "--json", status=status).stdout, parse_constant=refuse)
    assert isinstance(fields, dict)
    return fields


def refusal(*arguments):
    """The message of a command that must refuse its input."""
    result = run(*arguments, "--json", status=2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    return result.stderr
