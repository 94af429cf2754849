"""The manual's links lead somewhere, and its worked pages do what they say."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import pipelens
from pipelens.sim.gemv.builtin import ring
from pipelens.sim.gemv.problem import Problem
from pipelens.sim.recordings.programs import fingerprint
from support.commands import EXAMPLES, run

ROOT = EXAMPLES.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
WORKED = ["bodies", "gemm", "kernels", "numerics", "scheduling", "triton", "trust"]
"""Pages whose Python and commands are run, and whose `text` blocks are what those print."""
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")
DIFFERENCE = re.compile(r" [+-]\d+\.\d+$", re.MULTILINE)
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [code for kind, code in FENCE.findall(page.read_text(encoding="utf-8")) if kind == language]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


def run_commands(page):
    printed = ""
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "pipelens"
        printed += run(*arguments, status=int(line.endswith("exits with 1"))).stdout
    return printed


def is_like(quoted, printed):
    """The same words, and figures that a small change to the model would leave."""
    if NUMBER.sub("0", quoted).split() != NUMBER.sub("0", printed).split():
        return False
    pairs = zip(NUMBER.findall(quoted), NUMBER.findall(printed), strict=True)
    if "." not in quoted and "%" not in quoted and "TFLOP" not in quoted:
        return all(one == other for one, other in pairs)
    figures = ([float(figure.replace(",", "")) for figure in pair] for pair in pairs)
    return all(one == pytest.approx(other, rel=0.1, abs=2) for one, other in figures)


def shown(page):
    return "".join(blocks(page, "text"))


def misquoted(output, printed):
    """The lines of a page's output that were not printed. Differences follow from the figures beside them."""
    quoted, lines = (DIFFERENCE.sub("", text).splitlines() for text in (output, printed))
    return [line for line in quoted if line.strip(" .") and not any(is_like(line, other) for other in lines)]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^):\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    folders = "benchmarks|examples|gpu|pipelens|plots|reference|sim|tests|timeline"
    named = re.findall(rf"(?<![\w/])(?:{folders})/[\w/]+\.(?:py|cuh|cu)\b", page.read_text(encoding="utf-8"))
    assert [path for path in named if not (ROOT / path).is_file()] == []


@pytest.mark.parametrize(
    ("page", "example"),
    [
        ("tutorial", "tutorial"),
        ("tutorial", "producer_consumer"),
        ("gemm", "producer_consumer"),
        ("gemm", "producer_consumer_by_hand"),
        ("kernels", "attention"),
    ],
)
def test_a_page_shows_its_example_file(page, example):
    source = (EXAMPLES / f"{example}.py").read_text(encoding="utf-8")
    assert any(source.endswith(code) for code in blocks(ROOT / "docs" / f"{page}.md", "python"))


@pytest.mark.parametrize("name", WORKED)
def test_a_worked_page_prints_what_it_quotes(name, checkout, capsys):
    page = ROOT / "docs" / f"{name}.md"
    exec("\n".join(blocks(page, "python")), {})
    assert misquoted(shown(page), capsys.readouterr().out + run_commands(page)) == []


def test_the_readmes_schedules_are_valid_and_within_the_evidence():
    names = {}
    exec("\n".join(blocks(ROOT / "README.md", "python")[:2]), names)
    assert [pipelens.check(names[name]).valid for name in ("gemv", "gemm")] == [True, True]
    assert pipelens.simulate(names["gemv"], (1, 4096, 4096)).trust.warnings == names["run"].trust.warnings == ()


@pytest.mark.parametrize(
    "session",
    [
        code
        for name in ("commands", "checking", "fusions")
        for code in blocks(ROOT / "docs" / f"{name}.md", "console")
        if "$" in code
    ],
    ids=lambda session: session.split()[2],
)
def test_a_command_prints_what_its_page_shows(session, checkout):
    command, _, quoted = session.partition("\n")
    printed = run(*shlex.split(command)[2:], status=int("NOT valid" in quoted)).stdout
    assert misquoted(quoted, printed) == []


def test_the_api_page_has_every_public_name():
    quoted = " ".join(re.findall(r"`([^`]+)`", prose(ROOT / "docs" / "api.md")))
    methods = [name for name in vars(pipelens.PipelineBody) if not name.startswith("_")]
    assert {*pipelens.__all__, *pipelens.Op.__members__, *methods} - set(re.findall(r"\w+", quoted)) == set()


def test_the_tutorials_python_gives_the_figures_that_it_quotes(checkout):
    names = {}
    exec("\n".join(blocks(TUTORIAL, "python")), names)
    runs = names["runs"]
    assert [runs[1].time_us, runs[4].time_us, runs[1].bound_us] == pytest.approx([23, 13, 10], rel=0.15)
    assert (runs[1].bottleneck, runs[4].bottleneck) == ("DRAM latency", "DRAM bandwidth")
    assert max(runs[1].pressure.values()) <= 0.5
    loads = [span for span in runs[4].timeline.spans if span.track == "DRAM"]
    assert max(sum(other.start_ns <= load.start_ns < other.end_ns for other in loads) for load in loads) == 3
    assert runs[8].time_us > 0.9 * runs[4].time_us
    assert names["result"].valid
    assert names["result"].measured_source
    assert Path("depth.png").is_file()
    # The shipped recording is of the built-in ring.
    problem = Problem.of(names["shape"])
    assert fingerprint(names["deep"], problem) == fingerprint(ring(depth=4), problem)


def test_the_tutorials_gemm_stalls_with_two_stages_and_not_with_four():
    two, four = (pipelens.compare("producer-consumer", (4096,) * 3, depth=n, use_gpu=False).to_dict() for n in (2, 4))
    waits = [next(wait for wait in result["waits"] if wait["name"] == "consumer") for result in (two, four)]
    for side in ("simulated_us", "measured_us"):
        assert two[side] > 1.2 * four[side]
        assert waits[0][side] > 3 * waits[1][side]


def test_the_tutorials_commands_run(checkout):
    assert misquoted(shown(TUTORIAL), run_commands(TUTORIAL)) == []
    folders = ("pipelens-out", "two-stages", "four-stages")
    pictures = {path.as_posix() for path in Path().rglob("*.png")}
    assert pictures == {"shallow.png", "deeper.png", *(f"{folder}/timeline.png" for folder in folders)}
