"""The metrics report, and the variables that frameworks set."""

import re

import pytest
import torch

import torch_xla
import torch_xla.debug.metrics as met
from support.jobs import run_script


def test_the_report_holds_times_bytes_and_counters():
    torch_xla.sync(wait=True)
    met.clear_all()
    for _ in range(3):
        y = torch.ones(2**18).to("xla").sin()
        torch_xla.sync(wait=True)
        y.cpu()
    entries = dict(re.findall(r"^\w+: (\S+)\n((?:  .*\n)+)", met.metrics_report(), re.MULTILINE))
    assert "TotalSamples: 3\n" in entries["ExecuteTime"]
    assert "Accumulator: 3.000MiB\n" in entries["InboundData"]
    assert "Percentiles: 1%=1.000MiB; 5%=" in entries["OutboundData"]
    assert entries["MarkStep"] == "  Value: 3\n"


@pytest.mark.long
def test_variables_that_are_set_after_the_import(tmp_path):
    script = f"""if True:
        import os, torch, torch_xla
        os.environ.update(
            PT_XLA_DEBUG="1",
            XLA_HLO_DEBUG="1",
            XLA_METRICS_FILE="{tmp_path}/metrics",
            XLA_SAVE_TENSORS_FILE="{tmp_path}/programs",
            XLA_SAVE_TENSORS_FMT="stablehlo",
        )
        model = torch.nn.Sequential(torch.nn.Tanh())
        for length in (57, 64):
            y = model(torch.ones(2, length).to("xla"))
            torch_xla.sync()
    """
    run = run_script("-c", script)
    assert run.returncode == 0, run.stderr
    assert re.search(r"compiling program 2, .*dimension 1: 57 -> 64, <string>:12", run.stderr)
    assert 'loc("Sequential/0/tanh")' in (tmp_path / "programs").read_text()
    assert re.findall(r"MetricsData; step=(\d)", (tmp_path / "metrics").read_text()) == ["1", "2"]
