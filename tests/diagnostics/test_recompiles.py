"""What counts as a recompile, whose line it is, and what is advised."""

import itertools
import runpy
import warnings

import pytest
import torch
from torch import nn

import podling
import torch_xla
from podling import _engine
from podling.diagnostics import compile_warnings, recompiles
from podling.job import compiles

WIDTHS = itertools.count(41)  # so that no job finds another's programs compiled
# A library's line is known by its path.
LIBRARY = """
import torch

def histogram(ids):
    return ids.flatten().bincount().float().mean().item()  # line 5

def resized(x, size):
    return torch.nn.functional.interpolate(x[None], size=size).mean()  # line 8

def appended(ids):
    return torch.cat([ids, ids.sum(1, keepdim=True) % 7], 1)  # line 11

def embedded(model, ids):
    return model(ids)  # line 14
"""


@pytest.fixture(autouse=True)
def unwarned(monkeypatch):
    torch_xla.sync(wait=True)
    monkeypatch.setattr(compile_warnings, "_has_warned", False)
    monkeypatch.setattr(compile_warnings, "_history", recompiles.History(knows_lines=False))


@pytest.fixture
def library(tmp_path):
    def install(name):
        (path := tmp_path / "site-packages" / name).parent.mkdir(parents=True)
        path.write_text(LIBRARY)
        return runpy.run_path(str(path))

    return install


def train(lengths, forward=lambda model, ids: model(ids), meter=lambda step, ids, hidden: None):
    model = nn.Sequential(nn.Embedding(16, next(WIDTHS)), nn.Dropout()).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with podling.explain() as explanation:
        for step, length in enumerate(lengths):
            ids = (torch.arange(2 * length).view(2, -1) % (step + 2)).to("xla")
            hidden = forward(model, ids)
            torch_xla.sync()  # as Accelerate does, for each metric
            meter(step, ids, hidden)
            hidden.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
    return explanation


def recompiles_in(explanation):
    return [it for it in explanation.findings if it.kind == "recompile"]


@pytest.mark.long
def test_a_first_step_and_an_evaluation_are_no_recompiles():
    def forward(model, ids):
        for is_training in (False, True):
            with torch.set_grad_enabled(is_training):
                hidden = model.train(is_training)(ids)
                hidden.sum().item()
        return hidden

    def meter(step, ids, hidden):
        for size in range(1, 6):
            hidden[:, :size].detach().clone().cpu().to("xla").sum().item()
        (ids > 0).any().item()
        (ids < 9).any().item()

    facts = train([9] * 3, forward, meter).as_dict()
    assert len(facts["programs"]) > 10
    assert {it["kind"] for it in facts["programs"]} <= {"new", "warm-up"}


@pytest.mark.long
def test_a_batch_that_compiles_several_programs_is_one_finding_with_the_librarys_argument(library):
    embedded = library("trl/trainer/sft_trainer.py")["embedded"]
    explanation = train([5, 9, 6, 8], embedded, lambda _, ids, hidden: hidden.max().item())
    (finding,) = recompiles_in(explanation)
    assert (finding.line, finding.count) == ("trl/trainer/sft_trainer.py:14", 9)
    assert "test_recompiles.py" in finding.callers[0]
    assert "pad_to_multiple_of" in finding.remedy
    assert finding.callers[0] in str(explanation)
    assert finding.callers[0] in explanation.as_html()


@pytest.mark.long
def test_a_padded_job_is_not_told_to_pad(library):
    histogram = library("trl/trainer/dpo_trainer.py")["histogram"]
    explanation = train([16, 32, 16, 64, 16, 48, 32], meter=lambda _, ids, hidden: histogram(ids))
    found = {it.line: it.remedy for it in recompiles_in(explanation)}
    assert "override its histogram()" in found.pop("trl/trainer/dpo_trainer.py:5")
    assert [it.partition(",")[0] for it in found.values()] == ["The batches are padded already"]
    assert "Pad to" not in str(explanation)


@pytest.mark.long
def test_a_size_from_a_python_number_is_blamed_on_the_innermost_line(library):
    resized = library("timm/data/mixup.py")["resized"]
    explanation = train([7] * 5, meter=lambda step, _, x: resized(x, (3, 5 + step)).item())
    (finding,) = recompiles_in(explanation)
    assert finding.line == "timm/data/mixup.py:8"
    assert 'before .to("xla")' in finding.remedy


def decode(appended, tokens):
    ids = torch.ones(next(WIDTHS), 3, dtype=torch.long).to("xla")
    for _ in range(tokens):
        for _ in range(recompiles.FEWEST_OPS):
            ids = ids + 1
        ids = appended(ids)
        ids.tolist()


def test_a_tensor_that_grows_is_blamed_on_its_cat(library):
    with podling.explain() as explanation:
        decode(library("transformers/generation/utils.py")["appended"], 4)
    (finding,) = explanation.findings
    assert finding.line == "transformers/generation/utils.py:11"
    assert 'cache_implementation="static"' in finding.remedy


def test_a_run_of_recompiles_warns_once_with_both_lines(library, monkeypatch):
    monkeypatch.setattr(compile_warnings, "_RUN_OF_RECOMPILES", 4)
    with pytest.warns(podling.RecompileWarning) as caught:
        decode(library("other/loop.py")["appended"], 5)
    (warning,) = caught
    assert warning.filename == __file__
    assert "dimension 1: 5 -> 6, other/loop.py:11, called from " in str(warning.message)


def test_one_line_that_runs_different_work_does_not_warn(monkeypatch):
    monkeypatch.setattr(compile_warnings, "_RUN_OF_RECOMPILES", 2)
    width = next(WIDTHS)
    with warnings.catch_warnings():
        warnings.simplefilter("error", podling.RecompileWarning)
        for x in (torch.ones(width), torch.ones(width, 2), torch.ones(width).long()):
            sum([x.to("xla")] * 9).tolist()


def test_lines_of_ops_are_found_only_for_a_while(monkeypatch):
    seen = []
    monkeypatch.setattr(compiles, "observers", [lambda it: seen.append(it) or torch.no_grad()])
    x = torch.ones(next(WIDTHS)).to("xla")
    _engine.locate_next_ops(2)
    x.sin().cos().exp().tanh().tolist()
    assert [bool(op[4]) for op in seen[0].ops()] == [True, True, False, False]
