"""`podling run` on simulated hosts, with commands that need no PyTorch."""

import os
import signal
import sys

import pytest

from support.launches import Launcher, lines_of, texts_of, until

pytestmark = pytest.mark.long

ON_TWO = ("run", "--simulate", "2x1")
# One child leaves its session, one its environment, and one ignores SIGTERM.
STRAYS = "setsid sleep 600 & env -i sleep 601 & (trap '' TERM; sleep 602) & "
IDLE = ("sh", "-c", "setsid sleep 600 & echo up; sleep 600")


@pytest.fixture
def podling(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    assert launcher.processes() == []


def test_lines_carry_time_host_and_rank_and_each_host_has_a_log(podling, tmp_path):
    script = "echo out $PODLING_HOST_INDEX of $PODLING_HOSTS; printf 'a\\rb\\rlast' >&2"
    run = podling(*ON_TWO, "--log-dir", "logs", "--", "sh", "-c", script)
    assert run.returncode == 0, run.stderr
    hosts = "127.0.0.1,127.0.0.1"
    assert sorted(lines_of(run.stdout)) == [
        (f"host{i}", str(i), f"out {i} of {hosts}") for i in (0, 1)
    ]
    assert texts_of(run.stderr).count("last") == 2
    assert "2 x 1 CPU devices:\n  0  host0  127.0.0.1\n  1  host1  127.0.0.1" in run.stderr
    log = (tmp_path / "logs/host1.log").read_text()
    assert "out 1" in log
    assert "out 0" not in log
    assert podling("logs").stdout.count("| out") == 2


def test_the_first_failure_gives_the_status_and_its_traceback_comes_last(podling):
    script = """if True:
        import os, sys, time
        if os.environ["PODLING_HOST_INDEX"] == "0":
            time.sleep(600)
        try:
            {}["cause"]
        except KeyError:
            import atexit; atexit.register(os._exit, 7); 1 / 0
    """
    run = podling(*ON_TWO, "--", sys.executable, "-c", script)
    assert run.returncode == 7
    report = run.stderr.rpartition("podling: ")[2]
    assert report.startswith("host1 has failed with status 7:\nTraceback")
    assert "KeyError: 'cause'" in report
    assert report.endswith("ZeroDivisionError: division by zero\n")


def test_nothing_is_left_of_a_job_that_has_finished(podling):
    run = podling(*ON_TWO, "--", "sh", "-c", STRAYS + "sleep 0.5; pgrep -s 0 -fx 'sleep 601'")
    assert run.returncode == 0
    assert len(texts_of(run.stdout)) == 2
    for pid in texts_of(run.stdout):
        assert not os.path.exists(f"/proc/{pid}/cwd")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_nothing_outlives_the_launcher(podling, number):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    process = podling.start(*ON_TWO, "--", *IDLE)
    signal.signal(signal.SIGHUP, inherited)
    podling.await_lines("up", 2)
    process.send_signal(number)
    status = podling.finish(process).returncode
    if number == signal.SIGKILL:
        until(lambda: not podling.processes())
    else:
        assert status == 128 + number


def test_a_stopped_job_may_save_until_a_second_interrupt(podling):
    script = "trap 'echo saving' TERM; echo up; while true; do sleep 0.1; done"
    process = podling.start(*ON_TWO, "--", "sh", "-c", script)
    podling.await_lines("up", 2)
    process.send_signal(signal.SIGINT)
    podling.await_lines("saving", 2)
    assert podling.processes()
    process.send_signal(signal.SIGINT)
    assert podling.finish(process).returncode == 130


@pytest.mark.parametrize(("restarts", "status"), [(1, 3), (2, 0)])
def test_the_whole_job_restarts(podling, restarts, status):
    script = """echo try $TORCHELASTIC_RESTART_COUNT
        [ $TORCHELASTIC_RESTART_COUNT = 2 ] && exit
        [ $PODLING_HOST_INDEX = 0 ] && exec sleep 600
        sleep 0.5; exit 3"""
    run = podling(*ON_TWO, "--max-restarts", restarts, "--", "sh", "-c", script)
    assert run.returncode == status
    assert texts_of(run.stdout) == [f"try {i}" for i in range(restarts + 1) for _ in range(2)]


def test_max_hours_ends_a_job_for_good(podling):
    run = podling(*ON_TWO, "--max-hours", 0.001, "--max-restarts", 3, "--", *IDLE)
    assert run.returncode == 124
    assert "restart" not in run.stderr


def test_a_detached_job_is_followed_restarted_and_stopped(podling):
    script = "[ $TORCHELASTIC_RESTART_COUNT = 0 ] && exit 1; echo up; sleep 600"
    run = podling(*ON_TWO, "--detach", "--max-restarts", 1, "--", "sh", "-c", script)
    assert run.returncode == 0, run.stderr
    podling.await_lines("up", 2)
    following = podling.start("logs", "--follow", run.stdout.strip())
    assert "the job was stopped" in podling("stop").stdout
    followed = podling.finish(following)
    assert (followed.stdout.count("| up"), followed.returncode) == (2, 143)
    assert "no job is running" in podling("stop").stderr


def test_a_dry_run_runs_nothing_and_shows_no_value(podling, tmp_path):
    run = podling("run", "--simulate", "v3-32", "--dry-run", "--env", "KEY=hunter2", "touch", "a b")
    assert run.stdout.count("CPU_NUM_DEVICES=8") == run.stdout.count("KEY=... touch 'a b'") == 4
    assert "hunter2" not in run.stdout + run.stderr
    assert list(tmp_path.iterdir()) == []


def stand_in(podling, name, script):
    path = podling.home / "bin" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    podling.variables |= {"PATH": f"{path.parent}:{os.environ['PATH']}", "CONDA_EXE": ""}


def test_conda_env(podling):
    hook = 'conda() { [ "$2" = "my env" ] && export ACTIVE="$2"; }'
    stand_in(podling, "conda", f'[ "$*" = "shell.bash hook" ] && echo \'{hook}\'')
    run = podling("run", "--conda-env", "my env", "--", "printenv", "ACTIVE")
    assert texts_of(run.stdout) == ["my env"]
    run = podling("run", "--conda-env", "other", "--", "echo", "ran")
    assert (run.returncode, run.stdout) == (1, "")


def test_docker_gets_values_by_name_and_its_container_is_removed(podling, tmp_path):
    script = """case $1 in
        run) printf "%s\\n" "$@" "is $KEY";;
        ps) echo c0ffee;;
        rm) echo "$@" > ~/rm;;
    esac"""
    stand_in(podling, "docker", script)
    run = podling("run", "--docker-image", "me/image", "--env", "KEY=v", "--", "train", "a b")
    words = [text for _, _, text in lines_of(run.stdout)]
    assert words[-4:] == ["me/image", "train", "a b", "is v"]
    assert {"--network=host", "--privileged", "--env=KEY", "--env=PODLING_HOST_INDEX"} < set(words)
    assert (tmp_path / "rm").read_text() == "rm --force c0ffee\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((), 2, "give the command after `--`"),
        (("--simulate", "2x", "true"), 2, "The known ones are v2-8"),
        (("--simulate", "1000x1", "true"), 2, "limits are 1 to 64 hosts"),
        (("--simulate", "2x1", "--hosts", "a", "true"), 2, "only one of"),
        (("--spot", "true"), 2, "--spot goes only with --tpu"),
        (("--env", "not a name=x", "true"), 2, "--env number 1 must be NAME=VALUE"),
        (("--sync", "missing", "true"), 2, "--sync takes a folder"),
        (("--hosts", "a", "--setup", "--wheel", ".", "true"), 2, "make wheel"),
        (("no-such-program",), 127, "cannot run 'no-such-program'"),
    ],
)
def test_bad_input(podling, arguments, status, message):
    run = podling("run", *arguments)
    assert run.returncode == status
    assert message in run.stderr
    assert "Traceback" not in run.stderr
