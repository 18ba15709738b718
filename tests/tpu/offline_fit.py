"""`podling fit` with the real TPU compiler, which it keeps off the network."""

import json
import sys

import pytest

from support.jobs import run_script

JOBS = __file__.replace("tpu/offline_fit.py", "cli/fit_jobs.py")


def fit(target, job, *flags):
    options = ["--json", *flags, "--target", target, "--", sys.executable, JOBS, job]
    run = run_script("-m", "podling_cli", "fit", *options, timeout=3600)
    assert run.returncode in (0, 1), run.stderr
    found = json.loads(run.stdout)
    assert (found["compiler"], found["estimate"]) == ("libtpu", False)
    return found


@pytest.mark.parametrize("target", ["v5e-8", "v4-16"])
def test_learns_how_the_compiler_splits_results(target):
    found = fit(target, "unmarked_result")
    assert found["fits"]
    split = {tuple(it["shape"] or ()): it["shape_per_device"] for it in found["largest_tensors"]}
    assert split[4096, 256] == [1024, 128]
    assert found["step"]["collective_bytes_per_device"]


def test_a_compile_that_is_stopped_early_has_the_same_memory():
    planned, whole = fit("v5e-1", "deep"), fit("v5e-1", "deep", "--whole")
    assert any("libtpu was stopped" in note for note in planned["notes"])
    assert not any("libtpu was stopped" in note for note in whole["notes"])
    for part in ("argument_bytes", "new_result_bytes", "temporary_bytes"):
        assert planned["step"]["memory"][part] == whole["step"]["memory"][part]
    assert planned["step"]["flops_per_device"] <= whole["step"]["flops_per_device"]
    assert planned["step"]["flops_per_device"] > 0.9 * whole["step"]["flops_per_device"]


def test_passes_on_the_compilers_refusal():
    found = fit("v5e-1", "large_activations")
    assert not found["fits"]
    assert "hbm" in found["refusal"].lower()
