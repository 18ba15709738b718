"""Each planted fault comes out first, with its line."""

import itertools
import json
import re
import runpy
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch

import podling
import torch_xla
from podling.diagnostics import compile_warnings
from podling_host.explain import page
from support.launches import Launcher, until

# Many jobs share this process, and their lines.
pytestmark = pytest.mark.filterwarnings("ignore::podling.RecompileWarning")
SCRIPT = Path(__file__).with_name("planted.py")
NEW_SIZES = itertools.count(9)  # so that no job finds another's programs compiled


def line_of(fault):
    lines = SCRIPT.read_text().splitlines()
    return f"planted.py:{next(i for i, it in enumerate(lines, 1) if f'# {fault}' in it)}"


def explained(fault, rows=None):
    torch_xla.sync(wait=True)
    with podling.explain() as explanation:
        runpy.run_path(str(SCRIPT))["train"](0, fault, rows or next(NEW_SIZES))
    return explanation


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::podling.FallbackWarning")
@pytest.mark.parametrize(
    ("fault", "kind", "what"),
    [
        ("item", "read", "in the middle of a step, 7 times"),
        ("fallback", "fallback", "aten::histogram ran on the CPU, 7 times"),
        ("branch", "recompile", "tanh now runs"),
        ("loader", "input", "waits for its input"),
        ("generator", "input", "waits for its input"),
    ],
)
def test_a_fault_comes_first(fault, kind, what):
    explanation = explained(fault)
    (finding,) = explanation.findings
    assert (finding.kind, Path(finding.line).name) == (kind, line_of(fault)), explanation
    assert re.search(what, finding.what)
    assert f"1. {finding.line}" in str(explanation)


@pytest.mark.long
def test_a_varying_length_comes_first(tmp_path):
    # In a process of its own, which learns to split this job's steps, and would split the others'.
    run = Launcher(tmp_path)("explain", "--json", "--", sys.executable, SCRIPT, "length")
    facts = json.loads(run.stdout)
    (finding,) = facts["findings"]
    assert (finding["kind"], Path(finding["line"]).name) == ("recompile", line_of("length"))
    # Lengths 8 to 10 run in parts, so the last whole step had 7.
    assert re.search(r"input \d+, dimension 0: 2 -> 1, dimension 1: 7 -> 11", finding["what"])


@pytest.mark.parametrize("fault", [None, pytest.param("padded", marks=pytest.mark.long)])
def test_a_clean_job_gets_no_finding(fault):
    explanation = explained(fault)
    facts = explanation.as_dict()
    assert facts["findings"] == [], explanation
    assert (facts["optimizer_steps"], facts["outcome"]) == (7, "ran")
    assert all(seconds > 0 for seconds in facts["seconds"].values())
    assert [read["count"] for read in facts["reads"] if read["splits"]] == []


@pytest.mark.long
def test_a_slow_generator_is_found_in_a_job_that_has_compiled_everything():
    rows = next(NEW_SIZES)
    explained(None, rows)
    explanation = explained("generator", rows)
    facts = explanation.as_dict()
    assert ([it["kind"] for it in facts["findings"]], facts["programs"]) == (["input"], [])
    assert [read["count"] for read in facts["reads"] if read["count"] > 1] == [7]


@pytest.mark.long
@pytest.mark.parametrize("every", [1, 3])
def test_accumulated_gradients_a_total_and_a_loop_that_yields_are_no_faults(every):
    def steps(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _epoch in range(2):
            total = 0
            for batch in range(9):
                loss = model(torch.ones(2, model.in_features).to("xla")).square().mean()
                loss.backward()
                total += loss.detach()
                if (batch + 1) % every == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    time.sleep(0.05)  # the loop's own work, not its input
                torch_xla.sync()
                yield

    torch_xla.sync(wait=True)
    with podling.explain() as explanation:
        list(steps(torch.nn.Linear(next(NEW_SIZES), 3).to("xla")))
    facts = explanation.as_dict()
    assert (facts["findings"], len(facts["steps"])) == ([], 18 // every), explanation


@pytest.mark.long
def test_the_command_finds_a_replicated_weight_on_a_pod_and_writes_a_page(tmp_path):
    on_pod = sys.executable, "-m", "podling_cli", "run", "--simulate", "2x1"
    job = *on_pod, "--env", "XLA_USE_SPMD=1", sys.executable, SCRIPT, "replicated"
    run = Launcher(tmp_path)("explain", "--json", "--html", "page.html", "--", *job)
    facts = json.loads(run.stdout)
    (finding,) = facts["findings"]
    assert (finding["kind"], Path(finding["line"]).name) == ("replicated", line_of("replicated"))
    assert (facts["processes"], run.returncode) == (2, 0)
    assert {it["name"]: it["shard_of_device"] for it in facts["weights"]}["head.weight"] == [0, 1]
    assert "table.weight" in (tmp_path / "page.html").read_text()

    hostile = re.sub(r"planted\.py|head", "<script>&", run.stdout)
    html = page.render(json.loads(hostile))
    assert "<script" not in html
    assert "&lt;script&gt;&amp;.weight" in html


@pytest.mark.long
def test_pt_xla_debug_in_forked_replicas(tmp_path):
    launcher = Launcher(tmp_path)
    launcher.variables |= {
        "PT_XLA_DEBUG_LEVEL": 2,
        "PT_XLA_DEBUG_FILE": "log",
        "CPU_NUM_DEVICES": 2,
    }
    run = launcher("explain", "--", sys.executable, SCRIPT, "branch", "replicas")
    # The short last batch is a finding too, and which has cost more depends on the clock.
    assert re.search(rf"[12]\. \S*{line_of('branch')}", run.stdout), run.stdout + run.stderr
    log = (tmp_path / "log.1").read_text()
    assert re.search(rf"compiling program \d+, .*tanh now runs, \S*{line_of('branch')}", log)
    assert "podling: running" in log
    assert "What to do first" in log


@pytest.mark.parametrize(
    ("command", "status", "outcome"), [("exit 3", 3, "failed"), ("echo hello", 1, "no steps")]
)
def test_a_command_that_fails_or_never_steps(tmp_path, command, status, outcome):
    run = Launcher(tmp_path)("explain", "--json", "--html", "page.html", "sh", "-c", command)
    assert (run.returncode, json.loads(run.stdout)["outcome"]) == (status, outcome)


@pytest.mark.long
def test_an_endless_job_is_explained_when_it_is_stopped_in_the_background(tmp_path):
    script = """
        import pathlib, torch, torch_xla
        while True:
            (torch.ones(2).to("xla") + 1).tolist()
            pathlib.Path("running").touch()
    """
    launcher = Launcher(tmp_path, ("sh", "-c", 'trap "" INT; exec "$@"', "sh"))
    job = launcher.start("explain", "--json", "--", sys.executable, "-c", textwrap.dedent(script))
    until((tmp_path / "running").exists)
    job.terminate()
    run = launcher.finish(job)
    assert (run.returncode, json.loads(run.stdout)["outcome"]) == (130, "no optimizer")


def test_a_long_compile_shows_that_it_is_working(monkeypatch, capsys):
    class Recipe:
        number, op_count, compiled = -1, 12345, False

    monkeypatch.setattr(compile_warnings, "_LONG_COMPILE_SECONDS", 0.01)
    with compile_warnings.report_long_compile(Recipe):
        while not (said := capsys.readouterr().err):
            time.sleep(0.01)
    assert "still compiling the 12,345 ops" in said


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("text", "v0 = cos(input0) : f32[30, 83]"),
        ("dot", "input0 -> v0"),
        ("stablehlo", "stablehlo.cosine"),
        pytest.param("hlo", " cosine(", marks=pytest.mark.long),
    ],
)
def test_programs_are_saved(monkeypatch, tmp_path, form, expected):
    torch_xla.sync()
    monkeypatch.setenv("XLA_SAVE_TENSORS_FILE", str(tmp_path / "programs"))
    monkeypatch.setenv("XLA_SAVE_TENSORS_FMT", form)
    torch.ones(len(expected), 83).to("xla").cos().tolist()  # a new program each time
    saved = (tmp_path / "programs").read_text()
    assert expected in saved
    assert Path(__file__).name in saved
