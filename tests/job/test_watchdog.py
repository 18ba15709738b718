"""Jobs of two hosts that would hang, with the launcher and without."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import environment
from support.launches import PATIENCE, Launcher, lines_of, texts_of

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).parents[1] / "support/faulty.py"
NEVER = 10**5  # a timeout that a test which passes has not waited for


def line_with(comment):
    lines = SCRIPT.read_text().splitlines()
    return f"faulty.py:{next(i for i, it in enumerate(lines, 1) if it.endswith(comment))}"


@pytest.fixture
def podling(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    assert launcher.processes() == []


def arguments(fault, mode, shape="2x1", timeout=NEVER):
    return "run", "--simulate", shape, "--timeout", timeout, sys.executable, SCRIPT, fault, mode


def report_of(run):
    return run.stderr.rpartition("podling: host")[2]


def test_replicas_span_the_hosts_and_can_be_launched_twice(podling):
    run = podling(*arguments("twice", "replicas", "2x2"))
    assert run.returncode == 0, run.stderr
    totals = [line for line in lines_of(run.stdout) if line[2] != "up"]
    assert sorted(totals) == sorted(2 * [(f"host{i // 2}", str(i), "total 32.0") for i in range(4)])


def test_a_host_that_holds_the_gil_is_not_frozen_and_executions_are_logged(podling):
    podling.variables["TF_CPP_VMODULE"] = "xla_graph_executor=5"
    run = podling(*arguments("gil", "spmd", "2x2", timeout=6))
    assert texts_of(run.stdout).count("total 8.0") == 2, run.stderr
    logged = re.findall(r"(host.).*graph hash (\w{16}) on devices: (.*)", run.stderr)
    assert len(logged) == 8
    assert len({digest for _, digest, _ in logged}) == 1
    assert {(it[0], it[2]) for it in logged} == {("host0", "CPU:0,CPU:1"), ("host1", "CPU:2,CPU:3")}


def test_watchdogs_that_seldom_get_the_gil_blame_nobody(podling):
    run = podling(*arguments("busy", "spmd", timeout=4))
    assert texts_of(run.stdout).count("total 8.0") == 2, run.stderr


@pytest.mark.parametrize("mode", ["spmd", "replicas"])
def test_different_steps_name_hosts_and_lines(podling, mode):
    run = podling(*arguments("branch", mode))
    assert run.returncode == 1
    assert "the ranks run different programs as their step 3" in report_of(run)
    for rank, comment in enumerate(("# common", "# differs")):
        assert re.search(f"rank {rank} on host{rank}: .*{line_with(comment)}", report_of(run))


@pytest.mark.parametrize(
    ("fault", "mode", "timeout", "status", "message"),
    [
        ("early", "replicas", NEVER, 1, "rank 1 on host1: finished after 2 steps"),
        ("exit", "spmd", NEVER, 5, "1 has failed with status 5"),
        ("skip", "replicas", 8, 1, "rank 1 on host1: waiting in rendezvous 'elsewhere' at"),
        ("send", "replicas", 8, 1, "rank 1 on host1: waiting in send of torch.float32 [8] on"),
        ("unheard", "replicas", NEVER, 1, "rank 1 on host1: waiting in send of torch.float32"),
        ("shapes", "replicas", NEVER, 1, "rank 1 on host1: waiting in recv of torch.float32 [3]"),
        ("raise", "replicas", NEVER, 1, "ValueError: the real cause"),
        ("version", "spmd", NEVER, 1, "0.0.1 for rank 1 on host1"),
        ("absent", "spmd", NEVER, 1, "1 has finished without joining, and host0 waits"),
    ],
)
def test_faults_are_named(podling, fault, mode, timeout, status, message):
    run = podling(*arguments(fault, mode, timeout=timeout))
    assert message in report_of(run), run.stderr
    assert run.returncode == status


def test_a_local_job_listens_on_loopback_and_a_killed_host_is_named(podling):
    process = podling.start(*arguments("endless", "replicas"))
    podling.await_lines("up", 2)
    listeners = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
    own = [
        it for it in listeners.splitlines() if any(f"pid={p}," in it for p in podling.processes())
    ]
    assert len(own) >= 4
    assert all("127.0.0.1" in line.split()[3] for line in own), listeners
    for pid in podling.processes(host=1):
        os.kill(pid, signal.SIGKILL)
    run = podling.finish(process)
    assert run.returncode == 137
    assert "the command on host1 was ended by signal 9" in run.stderr


@pytest.mark.parametrize(
    ("victim", "number", "timeout", "message"),
    [
        (0, signal.SIGKILL, NEVER, "rank 0 on host0 has died"),
        (1, signal.SIGKILL, NEVER, "rank 1 on host1 has died"),
        (0, signal.SIGSTOP, 6, "rank 0 on host0 has not answered rank 1 on host1 for 6 s"),
        (1, signal.SIGSTOP, 6, "rank 1 on host1 has not answered rank 0 on host0 for 6 s"),
    ],
)
def test_without_a_launcher(victim, number, timeout, message):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = {"PODLING_HOSTS": "127.0.0.1,127.0.0.1", "PODLING_PORT": port, "PODLING_TIMEOUT": timeout}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-u", SCRIPT, "endless", "spmd"],
            env=environment(PODLING_HOST_INDEX=i, PODLING_HOST_NAME=f"host{i}", **job),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for i in range(2)
    ]
    try:
        assert [host.stdout.readline() for host in hosts] == ["up\n"] * 2
        hosts[victim].send_signal(number)
        assert message in hosts[1 - victim].communicate(timeout=PATIENCE)[1]
        assert hosts[1 - victim].returncode == 1
    finally:
        for host in hosts:
            host.kill()
            host.communicate()
