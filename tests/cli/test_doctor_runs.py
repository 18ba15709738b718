"""`podling doctor` with real runtimes, and with plugins that crash or hang."""

import json
import re
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from support.jobs import run_script

pytestmark = pytest.mark.long

DOCTOR = "-m", "podling_cli", "doctor"
FULL = (
    *("devices", "computation", "training", "kernels", "int64", "float64", "linalg", "cache"),
    *("sharding", "collectives", "unequal"),
)


@pytest.fixture(autouse=True)
def _reports_go_to_a_folder_of_the_tests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def examine(*flags, **variables):
    run = run_script(*DOCTOR, "--json", *flags, timeout=1800, **variables)
    report = json.loads(run.stdout)
    assert (run.returncode, run.stderr) == (0 if report["ok"] else 1, "")
    return {it["check"]: it for it in report["checks"]}


def plugin(folder, body):
    source = f'#include <csignal>\n#include <unistd.h>\nextern "C" void* GetPjrtApi() {{ {body} }}'
    command = [shutil.which("c++"), "-shared", "-fPIC", "-xc++", "-", "-o", folder / "plugin.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder / "plugin.so"


def test_one_device_passes_whatever_mode_the_variables_ask_for(tmp_path):
    variables = {"XLA_USE_BF16": 1, "XLA_USE_SPMD": 1, "PODLING_CACHE_MB": 0, "CPU_NUM_DEVICES": 1}
    variables |= {"PODLING_INTERPRET_KERNELS": 1, "PODLING_JOB_KEY": "a secret"}
    found = examine("--full", "--timeout=600", **variables)
    assert [found[check]["status"] for check in FULL] == ["ok"] * 8 + ["skipped"] * 3
    assert found["variables"]["status"] == "warning"
    assert "through splash_attention and megablox" in found["kernels"]["detail"]
    (file,) = tmp_path.glob("podling-doctor-*.json")
    report = json.loads(file.read_text())
    assert {it["check"]: it for it in report["checks"]} == found
    assert (report["variables"]["XLA_USE_BF16"], "a secret" in file.read_text()) == ("1", False)


def test_every_host_of_a_pod_checks_the_whole(tmp_path):
    launcher = "-m", "podling_cli", "run", "--simulate", "2x1", "--timeout=300", "--"
    doctor = sys.executable, *DOCTOR, "--full", "--timeout=600"
    run = run_script(*launcher, *doctor, timeout=2400, XDG_STATE_HOME=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert sorted(re.findall(rf"\bok +({'|'.join(FULL)})", run.stdout)) == sorted(FULL * 2)
    assert run.stdout.count("training as 2 replicas") == 2
    assert len([*tmp_path.glob("podling-doctor-*-host?.json")]) == 2


def test_a_plugin_that_crashes(tmp_path):
    crashing = plugin(tmp_path, "raise(SIGSEGV); return nullptr;")
    found = examine("--full", "--timeout=600", PJRT_LIBRARY_PATH=crashing)
    assert [found[check]["status"] for check in FULL] == ["failed"] + ["skipped"] * 10
    assert "crashed: Segmentation fault" in found["devices"]["detail"]
    assert "PJRT_LIBRARY_PATH" in found["devices"]["remedy"]


def test_a_plugin_that_hangs(tmp_path, monkeypatch):
    from podling_cli.doctor import examining

    hanging = plugin(tmp_path, 'write(2, "waiting\\n", 8); for (;;) pause();')
    monkeypatch.setenv("PJRT_LIBRARY_PATH", str(hanging))
    # The clock jumps once the plugin has spoken, so the limit does not depend on this machine.
    logs, start = [], examining._started
    monkeypatch.setattr(examining, "_started", lambda *it: logs.append(it[1]) or start(*it))
    clock = iter(range(0, 10**12, 1000))

    def now():
        return next(clock) if "waiting" in logs[0].read_text() else 0

    monkeypatch.setattr(examining, "time", SimpleNamespace(monotonic=now, sleep=time.sleep))
    found = {it.check: it for it in examining.examine(False, 600)}
    assert (found["devices"].status, found["computation"].status) == ("failed", "skipped")
    assert re.search(r"did not finish in 600 s.*\nwaiting", found["devices"].detail)


def test_a_flag_that_xla_does_not_know():
    found = examine("--timeout=600", XLA_FLAGS="--xla_no_such_flag=1")
    (failed,) = [it for it in found.values() if it["status"] == "failed"]
    assert "xla_no_such_flag" in failed["detail"]
    assert "Take the flag out of XLA_FLAGS" in failed["remedy"]
