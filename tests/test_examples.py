"""Every example that needs no GPU, run as its own docstring says."""

import re
import shlex

import pytest

from support.commands import EXAMPLES, run_json

ON_A_GPU = {"decoder_layer", "own_kernel_spans", "torch_profile"}
RACY = "racy_ring"


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - ON_A_GPU))
def test_an_example_runs_as_it_says(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = EXAMPLES / f"{name}.py"
    commands = re.findall(r"^ *pipelens (.*)$", path.read_text(encoding="utf-8"), re.MULTILINE)
    assert commands
    for command in commands:
        verb, file, *options = shlex.split(command)
        assert file == f"examples/{name}.py"
        fields = run_json(verb, path, *options, status=int(name == RACY))
        if verb == "simulate":
            assert fields["time_us"] >= fields["bound_us"] > 0
            assert fields["race"] is None
        else:
            assert fields["valid"] == (name != RACY)


@pytest.mark.parametrize("name", sorted(ON_A_GPU))
def test_an_example_that_is_left_out_says_that_it_needs_a_gpu(name):
    assert "Needs a GPU" in (EXAMPLES / f"{name}.py").read_text(encoding="utf-8").splitlines()[0]
