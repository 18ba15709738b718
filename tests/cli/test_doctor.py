"""Each fault of a machine gets its remedy. Those that need a runtime are in tests/pod."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch

from podling.runtime import plugins
from podling_cli.doctor import comparing, examining, machine, operations, remedies, trials
from podling_cli.doctor.findings import Finding
from podling_host.cluster import tpu_host
from support.jobs import PATHS, environment, run_script
from support.tpu_host import cloud_tpu, fake_tpu_host
from torch_xla.debug import metrics

DOCTOR = "-m", "podling_cli", "doctor"


@pytest.fixture
def host(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    monkeypatch.setattr(machine, "DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(machine, "HUGE_PAGES", tmp_path / "huge")
    with fake_tpu_host(tmp_path) as stand_in:
        yield stand_in


def with_torch(folder, source):
    """The variables under which `import torch` runs this source."""
    (folder / "torch.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *PATHS, os.environ.get("PYTHONPATH", "")])}


@pytest.mark.parametrize(
    ("source", "detail", "remedy"),
    [
        ("__version__ = '1.13.0'", "but torch 1.13.0 is installed", "pip install torch=="),
        ("raise ImportError(\"No module named 'torch'\")", "No module named", "pip install torch"),
        ("raise OSError('undefined symbol: f')", "OSError: undefined symbol", "--force-reinstall"),
        ("import os; print('last words', flush=True); os.abort()", "last words", "--force-reins"),
    ],
)
def test_a_broken_installation_gets_a_remedy_and_no_traceback(tmp_path, source, detail, remedy):
    run = run_script(*DOCTOR, "--json", **with_torch(tmp_path, source))
    assert (run.returncode, run.stderr) == (1, "")
    report = json.loads(run.stdout)
    first, *rest = report["checks"]
    assert (report["ok"], first["check"], first["status"]) == (False, "installation", "failed")
    assert detail in first["detail"]
    assert remedy in first["remedy"]
    assert [it["status"] for it in rest] == ["skipped"] * 2


def test_the_original_torch_xla_as_text(tmp_path):
    (folder := tmp_path / "torch_xla-2.9.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: torch-xla\nVersion: 2.9.0\n")
    run = run_script(*DOCTOR, **with_torch(tmp_path, ""))
    assert (run.returncode, run.stderr) == (1, "")
    assert "FAILED   installation  torch-xla 2.9.0 is installed beside" in run.stdout
    assert "  pip uninstall -y torch-xla\n" in run.stdout
    assert run.stdout.endswith("Failed: installation.\n")


def is_running(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_doctor_that_is_stopped_leaves_no_process(tmp_path, stop):
    os.mkfifo(pipe := tmp_path / "pid")
    source = f"import os, time; print(os.getpid(), file=open({str(pipe)!r}, 'w')); time.sleep(600)"
    variables = environment(TMPDIR=tmp_path, **with_torch(tmp_path, source))
    with subprocess.Popen([sys.executable, *DOCTOR, "--json"], env=variables) as doctor:
        pid = int(pipe.read_text())
        doctor.send_signal(stop)
    deadline = time.monotonic() + 60
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not is_running(pid)


def test_a_hang_is_stopped_at_the_time_limit(tmp_path):
    run = run_script(*DOCTOR, "--timeout=1", **with_torch(tmp_path, "import time; time.sleep(600)"))
    assert run.returncode == 1
    assert "did not finish in 1 s" in run.stdout
    assert "raise --timeout" in run.stdout


def test_a_torch_xla_that_is_not_podlings(monkeypatch, tmp_path):
    (tmp_path / "torch_xla.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_xla")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "meta_path", [PathFinder])  # an editable install's finder comes first
        found = machine.installation()
    assert (found.status, str(tmp_path) in found.detail) == ("failed", True)


@pytest.mark.parametrize(("named", "status"), [("", "failed"), ("CPU", "warning")])
def test_chips_without_their_plugin(host, monkeypatch, named, status):
    host.has("v5e", 4, PJRT_DEVICE=named)
    monkeypatch.setattr(plugins, "find_spec", lambda name: None)
    (found,) = [it for it in machine.plugins() if "TPU" in it.detail]
    assert (found.status, found.remedy) == (status, "pip install 'podling[tpu]'")


def test_chips_that_are_hidden_closed_busy_or_free(host, tmp_path, monkeypatch):
    assert list(machine.chips()) == []
    host.has("v5e", 1)
    assert "--privileged" in next(machine.chips()).remedy
    (file := tmp_path / "dev" / "accel0").touch()
    with file.open():
        assert f"in use by process {os.getpid()} (" in next(machine.chips()).detail
    (tmp_path / "huge").write_text("always [madvise] never\n")
    free, slow = machine.chips()
    assert (free.status, slow.status, "echo always" in slow.remedy) == ("ok", "warning", True)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert f"chmod a+rw {file}" in next(machine.chips()).remedy


def test_hosts(host, monkeypatch):
    host.has("v3", 4, cloud_tpu("v3-32", 4, 2))
    found = machine.hosts()
    assert "Host 2 of 4 (10.0.0.0," in found.detail
    assert "use only this one" in found.detail
    os.environ["PODLING_HOSTS"] = "a,b"
    assert (machine.hosts().status, machine.hosts().remedy[:19]) == (
        "failed",
        "Set it on each host",
    )


def test_a_metadata_server_that_fails_is_a_warning(host, monkeypatch):
    monkeypatch.setattr(tpu_host, "_SECONDS_BETWEEN", 0)
    host.has("v3", 4).faults = [503] * 3
    found = machine.hosts()
    assert (found.status, "TPU_SKIP_MDS_QUERY" in found.remedy) == ("warning", True)


def test_a_wrong_result_fails(monkeypatch):
    metrics.clear_all()
    monkeypatch.setenv("XLA_USE_BF16", "1")
    assert "XLA_USE_BF16" in next(machine.variables()).detail
    with pytest.raises(comparing.WrongResult, match="on xla:0 differs from the CPU's") as raised:
        trials.computation()
    assert "Do not train" in remedies.raised("computation", "WrongResult", str(raised.value)).remedy


@pytest.mark.parametrize(
    ("trial", "wide", "narrow"),
    [
        (operations.int64, torch.int64, torch.int32),
        (operations.float64, torch.float64, torch.float32),
    ],
)
def test_a_device_that_keeps_only_32_bits_fails(monkeypatch, trial, wide, narrow):
    metrics.clear_all()
    trial()
    move = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, device: move(x.type(narrow).type(wide), device)
    )
    with pytest.raises(comparing.WrongResult, match="arithmetic"):
        trial()


def test_a_check_that_fails_does_not_hide_the_later_ones(monkeypatch):
    def probe(checks, *_):
        for check in checks:
            yield Finding(check, "failed" if check in ("kernels", "cache") else "ok", "")
            if check in ("kernels", "cache"):
                return

    monkeypatch.setattr(examining, "_probe", probe)
    found = [(it.check, it.status) for it in examining.examine(True, 1)]
    assert [it for it in found if it[1] != "ok"] == [("kernels", "failed"), ("cache", "failed")]
    assert (len(found), len(dict(found)), found[-1][0]) == (16, 16, "unequal")


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        ("UNKNOWN: TPU initialization failed: open(/dev/vfio/1): Device or resource busy", "lsof"),
        ("Couldn't open device: /dev/accel0 (Operation not permitted)", "--privileged"),
        ("operation cuInit(0) failed: CUDA_ERROR_NO_DEVICE", "nvidia-smi"),
        ("CPU_NUM_DEVICES is 'two', but must be a whole number from 1 to 127.", "Mend or unset"),
        ("the PJRT plugin for TPU is not installed. Run: pip install 'podling[tpu]'", "[tpu]"),
        ("something new", "Install the plugin anew"),
    ],
)
def test_remedies_for_errors_in_a_process_or_a_replica(message, remedy):
    trace = 'Traceback (most recent call last):\n  File "a.py", line 1\n    f()\nRuntimeError: '
    assert remedy in remedies.raised("devices", "RuntimeError", message).remedy
    found = remedies.raised("collectives", "ProcessRaisedException", trace + message)
    assert (remedy in found.remedy, "Traceback" in found.detail) == (True, False)
