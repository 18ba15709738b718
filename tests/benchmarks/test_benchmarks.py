import dataclasses
import math
import sys

import pytest
import torch

import findings
import run
import targets
from measure import Measurement, WorkerError, worker
from workloads import WORKLOADS


def measurement(**changes):
    agreed = Measurement(
        host=[0.01, 0.02, 0.9],
        step=[0.04],
        first_step=[2.0],
        second_start=[0.2],
        peak_bytes=2**28,
        loss=2.3,
        gradient_norms=[3.0, 4.0],
        float64_losses=[2.3, 2.2],
    )
    return dataclasses.replace(agreed, **changes)


def test_a_run_prints_every_measure(capsys):
    assert run.main(["--workloads", "mlp", "--backends", "cpu", "--rounds", "1"]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "| mlp |" in line]
    rows = [row for row in rows if row[1].strip() != "Measure"]
    assert [row[1].strip() for row in rows] == list(findings.MEASURES)


def test_a_worker_that_dies_is_reported_with_its_output(tmp_path):
    with (
        worker("unknown", "cpu", sys.executable, str(tmp_path)) as ask,
        pytest.raises(WorkerError, match="KeyError: 'unknown'"),
    ):
        ask("first_step")


def test_the_peer_needs_its_interpreter(capsys):
    with pytest.raises(SystemExit):
        run.main(["--backends", "torch-xla"])
    assert "needs --peer-python" in capsys.readouterr().err


def test_the_command_offers_every_workload():
    assert tuple(WORKLOADS) == run.WORKLOADS


@pytest.mark.parametrize("name", ["transformer", "resnet", "vit"])
def test_weights_and_batches_do_not_depend_on_torchs_generator(name):
    workload = WORKLOADS[name]

    def draw(seed):
        torch.manual_seed(seed)
        return workload.model(torch.float32).state_dict(), workload.batches(torch.float32)

    torch.testing.assert_close(draw(1), draw(2), rtol=0, atol=0)


def test_backends_that_agree_have_no_problems():
    assert findings.problems({"podling": measurement(), "cpu": measurement()}) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": 2.301}, "the first loss"),
        ({"loss": math.nan}, "the first loss"),
        ({"second_loss": 0.1}, "the second loss"),
        ({"compiles_at_second_start": 1}, "compiled at its second start"),
        ({"gradient_norms": [3.0, 4.1]}, "the first gradients"),
        ({"float64_losses": [2.3, 2.2000001]}, "the float64 loss of step 2"),
        ({"float64_losses": [math.nan, 2.2]}, "the float64 loss of step 1"),
        ({"fallbacks": ["aten::mm"]}, "podling ran on the CPU: aten::mm"),
    ],
)
def test_a_mismatch_or_a_fallback_is_a_problem(changes, message):
    [problem] = findings.problems({"podling": measurement(**changes), "cpu": measurement()})
    assert message in problem


def test_ratios_and_targets_use_medians():
    measured = {
        "podling": measurement(),
        "torch-xla": measurement(host=[0.08]),
        "cpu": measurement(host=[0.01], step=[0.01]),
    }
    host_row = findings.table({"transformer": measured}).splitlines()[2]
    assert host_row.replace("|", " ").split()[-3:] == ["20", "80", "10"]
    ratios = [row.split()[-2] for row in targets.table({"transformer": measured}).splitlines()[2:]]
    assert ratios == ["**0.25**", "1.00", "**4.00**", "1.00", "0.10", "1.00"]
