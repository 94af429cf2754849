import sys
from pathlib import Path

import pytest

from pipelens import OpDesc, Tiling
from pipelens.sim.gemv.builtin import BUILTIN, ring
from pipelens.sim.gemv.loading import load_gemv_schedule, load_schedule
from support.commands import EXAMPLES

RING = (EXAMPLES / "design_ring.py").read_text()


def test_names_objects_and_depths():
    assert [load_schedule(name).name for name in BUILTIN] == list(BUILTIN)
    schedule = ring()
    assert load_schedule(schedule) is schedule
    assert load_schedule("ring", {0: 2, 1: 7}).depth == {0: 2, 1: 7}
    assert load_schedule(iter(schedule.ops)) == schedule.ops


@pytest.mark.parametrize("content", [RING, "\ufeff" + RING, RING.replace("\n", "\r\n")], ids=["plain", "bom", "crlf"])
def test_a_file_names_its_unnamed_schedule(content):
    Path("my ring.py").write_bytes(content.encode())
    schedule = load_schedule("my ring.py")
    assert (schedule.name, schedule.depth, schedule.tiling) == ("my ring", {0: 1, 1: 8}, Tiling(8, 256, 512))


def test_a_named_schedule_keeps_its_name():
    assert load_schedule(EXAMPLES / "racy_ring.py").name == "racy-ring"


def test_a_bare_body_loads_but_makes_no_kernel():
    path = EXAMPLES / "upstream_ping_pong.py"
    assert [type(op) for op in load_schedule(path, depth=2)] == [OpDesc] * 24
    with pytest.raises(ValueError, match=r"upstream_ping_pong\.py is a bare body"):
        load_gemv_schedule(path)


def test_a_file_imports_its_neighbours_and_prints_to_stderr(capsys):
    Path("kernels").mkdir()
    Path("kernels/ring_beside.py").write_text(RING)
    Path("kernels/mine.py").write_text("from ring_beside import schedule\nprint('hello')\n")
    before = list(sys.path)
    assert load_schedule("kernels/mine.py").name == "mine"
    assert capsys.readouterr() == ("", "hello\n")
    assert sys.path == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x = 1\n1 / 0\n", r"mine\.py, line 2 raised ZeroDivisionError"),
        (b"from pipelens import Tiling\n\nTiling(1, 33, 8)\n", r"line 3 raised ValueError: .* multiple of 32"),
        (b"import sys\nsys.exit(0)\n", "line 2 exits with 0"),
        (b"x = 1\nschedule = (\n", "line 2 is not valid Python"),
        ("schedule = 1".encode("utf-16"), "not valid Python in UTF-8"),
        (b"if __name__ == '__main__':\n    schedule = 1\n", "does not define `schedule`"),
        (b"schedule = 'ring'\n", "`schedule` has type str"),
        (b"schedule = [1]\n", "`schedule` has type list"),
    ],
)
def test_a_bad_file_names_its_fault(content, message):
    Path("mine.py").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_schedule("mine.py")


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [("rign", ValueError, "unknown schedule 'rign'.*ring"), ("gone.py", ValueError, "no file"), (3, TypeError, "int")],
)
def test_what_is_no_schedule(spec, error, message):
    with pytest.raises(error, match=message):
        load_schedule(spec)
