"""Timelines, scopes and the server."""

import gzip
import json
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torch_xla
import torch_xla.debug.profiler as xp
from podling import _engine
from support.launches import Launcher

KINDS = {"input", "recording", "compile", "upload", "download", "execute"}


def work(width):
    model = nn.Sequential(nn.Linear(width, 2), nn.Sequential(nn.Tanh())).to("xla")
    for step, batch in enumerate(DataLoader(torch.ones(2, width))):
        with xp.StepTrace("train", step_num=step), xp.Trace('a "100%" é\n'):
            y = model(batch.to("xla"))
        y.tolist()


def spans_in(folder):
    (path,) = folder.glob("plugins/profile/*/podling.trace.json")
    return [row for row in json.loads(path.read_text())["traceEvents"] if row["ph"] == "X"]


def test_a_trace_holds_every_kind_of_time_and_names_reach_the_program(tmp_path):
    torch_xla.sync()
    _engine.start_keeping_modules()
    xp.start_trace(tmp_path)
    with pytest.raises(RuntimeError, match="already running"):
        xp.start_trace(tmp_path)
    work(91)
    xp.stop_trace()
    (module,) = _engine.stop_keeping_modules()
    assert r'loc("train/a \22100\25\22 \C3\A9\0A/Sequential/1/0/tanh")' in module
    spans = spans_in(tmp_path)
    assert KINDS | {"train step_num=1"} < {span["name"] for span in spans}
    for a in spans:  # Perfetto drops events of a track that overlap without nesting
        inner = [
            b for b in spans if b["tid"] == a["tid"] and a["ts"] < b["ts"] < a["ts"] + a["dur"]
        ]
        assert all(b["ts"] + b["dur"] <= a["ts"] + a["dur"] for b in inner)
    with pytest.raises(RuntimeError, match="no trace is running"):
        xp.stop_trace()
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.long
def test_torch_profiler_shows_the_device_on_its_own_clock(tmp_path):
    with torch.profiler.profile() as profile:
        work(92)
    profile.export_chrome_trace(str(tmp_path / "trace.json.gz"))
    rows = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    first = {
        row["name"]: row["ts"]
        for row in sorted(rows, key=lambda it: -it.get("ts", 0))
        if row["ph"] == "X"
    }
    last_tanh = max(row["ts"] for row in rows if row["name"] == "aten::tanh")
    assert set(first) > KINDS
    assert first["aten::tanh"] < first["compile"] < last_tanh


def test_a_running_job_is_traced_through_loopback(tmp_path):
    server = xp.start_server(0)
    try:
        assert server._http.server_address[0] == "127.0.0.1"
        tracing = xp.trace_detached(f"localhost:{server.port}", tmp_path, 200, 100)
        while tracing.is_alive():
            (torch.ones(2).to("xla") + 1).tolist()
    finally:
        server.close()
    assert spans_in(tmp_path)
    with pytest.raises(RuntimeError, match="Call start_server in the job"):
        xp.trace(f"localhost:{server.port}", tmp_path, num_tracing_attempts=1)


@pytest.mark.long
def test_the_hosts_of_a_pod_share_one_timeline(tmp_path):
    script = """
        import torch, torch_xla.core.xla_model as xm, torch_xla.debug.profiler as xp, torch_xla

        def total(number):
            return xm.all_reduce("sum", torch.tensor(number).to("xla")).item()

        def replica(ordinal):
            server = xp.start_server(0)
            xp.start_trace(f"own{ordinal}")
            total(1)
            xp.stop_trace()
            asking = ordinal == 0 and xp.trace_detached(f"localhost:{server.port}", "served", 2000)
            while total(int(asking and asking.is_alive())):
                pass

        torch_xla.launch(replica, start_method="fork")
    """
    run = Launcher(tmp_path)(
        "run", "--simulate", "2x1", sys.executable, "-c", textwrap.dedent(script)
    )
    assert run.returncode == 0, run.stderr
    for folder in ("own0", "own1", "served"):
        executions = [span for span in spans_in(tmp_path / folder) if span["name"] == "execute"]
        assert len({span["pid"] for span in executions}) == 2


def test_a_plugins_own_trace_is_saved_for_xprof(monkeypatch, tmp_path):
    """The engine's side is tested with a stand-in plugin, in tests/engine."""
    monkeypatch.setattr(_engine, "start_device_trace", lambda: True)
    monkeypatch.setattr(_engine, "stop_device_trace", lambda: b"\x0a\xffspace")
    xp.start_trace(tmp_path)
    xp.stop_trace()
    (path,) = tmp_path.glob("plugins/profile/*/*-rank0.xplane.pb")
    assert path.read_bytes() == b"\x0a\xffspace"
