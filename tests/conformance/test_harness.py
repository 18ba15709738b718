"""The harness must notice each kind of fault, and accept each kind of legitimate difference."""

import pytest
import torch

from conformance import report
from conformance.devices import Cpu
from conformance.errors import check_errors
from conformance.exceptions import reason_for
from conformance.results import Outcome, Result, ResultFile
from conformance.samples import Sample
from conformance.values import Case, check_values


class Planted(Cpu):
    """A device on which `op` is `planted` instead of `true`."""

    def __init__(self, true, planted):
        self._current, self._true, self._planted = true, true, planted

    def op(self, *args, **kwargs):
        return self._current(*args, **kwargs)

    def start_counting(self):
        self._current = self._planted

    def finish(self):
        self._current = self._true


def check(true, planted, *args, name="op", **kwargs):
    device = Planted(true, planted)
    args = args or (torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True),)
    return check_values(Case(name, "float32", device.op, [Sample(args, kwargs)]), device)


def refuse(x):
    raise RuntimeError("refused")


def clobbering_clone(x):
    result = x.clone()
    x.detach().zero_()
    return result


@pytest.mark.parametrize(
    ("planted", "detail"),
    [
        (lambda x: x + 1e-3, "output 0: 4 of 4 elements differ"),
        (lambda x: x * torch.nan, "output 0: 4 of 4 elements differ"),
        (lambda x: x.double(), "output 0 is torch.float64[2, 2]"),
        (lambda x: x.clone()[None], "output 0 is torch.float32[1, 2, 2]"),
        (lambda x: (x.clone(), x.clone()), "2 outputs, expected 1"),
        (lambda x: x.view(2, 2), "alias inputs [[0]]"),
        (clobbering_clone, "after the call, input 0"),
        (lambda x: 2 * x - x.detach(), "gradient 0"),
        (lambda x: x.detach().clone(), "0 gradients, expected 1"),
    ],
)
def test_a_planted_fault_is_wrong(planted, detail):
    result = check(torch.clone, planted)
    assert result.outcome is Outcome.WRONG
    assert detail in result.detail


def test_the_same_op_is_right():
    assert check(torch.clone, torch.clone).outcome is Outcome.RIGHT


def test_an_exception_is_not_silently_wrong():
    result = check(torch.clone, refuse)
    assert (result.outcome, result.detail) == (Outcome.RAISES, "RuntimeError: refused")


def test_a_sample_that_raises_does_not_hide_a_wrong_one():
    device = Planted(torch.clone, lambda x: refuse(x) if x.dim() else x + 1)
    case = Case("op", "float32", device.op, [Sample((torch.ones(2),)), Sample((torch.ones(()),))])
    assert check_values(case, device).outcome is Outcome.WRONG


def test_a_fallback_is_named():
    device = Cpu()
    device.fallbacks = lambda: ["aten::clone"]
    result = check_values(Case("op", "float32", torch.clone, [Sample((torch.ones(2),))]), device)
    assert (result.outcome, result.fallbacks) == (Outcome.FALLBACK, ["aten::clone"])


def test_random_samples_are_compared_in_all_but_values():
    assert check(torch.rand_like, torch.rand_like).outcome is Outcome.RIGHT
    assert check(torch.rand_like, lambda x: torch.rand(3)).outcome is Outcome.WRONG


def test_a_sum_more_accurate_than_the_cpus_is_right_and_a_less_accurate_one_is_not():
    x = torch.tensor([2.0**24, 1.0, -(2.0**24)])
    result = check(sum, lambda x: x.double().sum().to(x.dtype), x)
    assert (result.outcome, result.needed_float64) == (Outcome.RIGHT, True)
    assert check(sum, lambda x: x.new_tensor(-1), x).outcome is Outcome.WRONG


@pytest.mark.parametrize(
    ("indices", "stable", "outcome"),
    [
        ([1, 0, 2], False, Outcome.RIGHT),
        ([1, 0, 2], True, Outcome.WRONG),
        ([0, 0, 2], False, Outcome.WRONG),
        ([0, 2, 1], False, Outcome.WRONG),
    ],
)
def test_ties_may_be_broken_either_way_unless_stable(indices, stable, outcome):
    def planted(x, stable):
        return x[indices], torch.tensor(indices)

    x = torch.tensor([1.0, 1.0, 2.0], requires_grad=True)
    assert check(torch.sort, planted, x, name="sort", stable=stable).outcome is outcome


@pytest.mark.parametrize(("scale", "outcome"), [(-1, Outcome.RIGHT), (2, Outcome.WRONG)])
def test_eigenvectors_may_differ_in_sign_only(scale, outcome):
    def planted(x):
        values, vectors = torch.linalg.eigh(x)
        return values, vectors * scale

    x = torch.tensor([[2.0, 1.0], [1.0, 3.0]])
    assert check(torch.linalg.eigh, planted, x, name="linalg.eigh").outcome is outcome


def test_copies_keep_strides_offsets_and_sharing():
    base = torch.arange(12.0).view(3, 4)
    copy = Sample((base, base.t()[1:, ::2]), {"device": "cpu"}).copy_to("meta")
    whole, view = copy.args
    assert (view.device.type, view.stride(), view.storage_offset()) == ("meta", (1, 8), 1)
    assert torch._C._is_alias_of(whole, view)
    assert copy.kwargs == {"device": "meta"}


@pytest.mark.parametrize(
    ("error", "outcome", "reworded"),
    [
        (IndexError("out of range"), Outcome.RIGHT, 0),
        (IndexError("too far"), Outcome.RIGHT, 1),
        (RuntimeError("out of range"), Outcome.RAISES, 0),
        (None, Outcome.WRONG, 0),
    ],
)
def test_errors_are_compared_by_type_and_messages_noted(error, outcome, reworded):
    errors = iter([IndexError("out of range"), error])

    def op(x):
        if raised := next(errors):
            raise raised

    result = check_errors("op", op, [(Sample((torch.ones(1),)), "range")], Cpu())
    assert (result.outcome, len(result.other_messages)) == (outcome, reworded)


def test_the_file_keeps_the_last_result_for_the_same_settings(tmp_path):
    file = ResultFile(tmp_path / "results.jsonl", samples=12)
    latest = Result("add", "bool", Outcome.FALLBACK, fallbacks=["aten::add"])
    file.append(Result("add", "bool", Outcome.WRONG))
    file.append(latest)
    ResultFile(tmp_path / "results.jsonl", samples=1).append(Result("add", "bool", Outcome.RIGHT))
    assert file.load() == {("add", "bool"): latest}


@pytest.mark.parametrize(
    ("right", "fallback", "raises", "wrong", "missed"),
    [(85, 12, 3, 0, 0), (85, 11, 4, 0, 1), (84, 16, 0, 0, 1), (99, 0, 0, 1, 1)],
)
def test_targets(right, fallback, raises, wrong, missed):
    outcomes = [Outcome.RIGHT] * right + [Outcome.FALLBACK] * fallback
    outcomes += [Outcome.RAISES] * raises + [Outcome.WRONG] * wrong
    results = [Result(str(i), "float32", outcome) for i, outcome in enumerate(outcomes)]
    assert len(report.missed_targets(results)) == missed


def test_an_exception_covers_only_the_listed_outcome():
    assert "sparse" in reason_for(Result("to_sparse", "float32", Outcome.RAISES))
    assert reason_for(Result("to_sparse", "float32", Outcome.CRASHED)) is None


def test_the_page_names_fallbacks_failures_and_the_sample_limit():
    results = [
        Result("mode", "float32", Outcome.FALLBACK, fallbacks=["aten::mode"]),
        Result("add", "float32", Outcome.WRONG, "output 0 differs"),
    ]
    page = report.page(results, "xla", 12, "2.0")
    assert "at most 12 evenly spread samples" in page
    assert "| float32 | 2 | 1 (50.0%) | 0 | 1 (50.0%) | 0 | 1 (50.0%) | 0 | 0 |" in page
    assert "| `mode` | float32 | `aten::mode` |" in page
    assert "| `add` | float32 | wrong | Unexplained: output 0 differs |" in page
