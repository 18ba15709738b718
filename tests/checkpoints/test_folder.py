"""Which steps a folder offers and keeps, when runs go back, start again or meet in it."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from checkpoints.states import files_in, manager, restored
from podling.checkpoint import lease
from podling_host.storage import urls
from support.jobs import environment

ELSEWHERE = f".lease-{'0' * 12}_1_1-0"


def run(path, steps, resumes=None, keep=0, name="live"):
    checkpoints = manager(path, max_to_keep=keep)
    if resumes:
        checkpoints.restore(resumes, {})
    for step in steps:
        checkpoints.save(step, {"run": name})
    return checkpoints.all_steps()


def on_disk(path):
    return sorted(int(it.name) for it in path.iterdir())


def test_after_a_rollback_the_abandoned_steps_go_first(tmp_path):
    run(tmp_path, [10, 20, 30], name="diverged")
    assert run(tmp_path, [], resumes=10) == [10, 20, 30]
    assert run(tmp_path, [11], resumes=10, keep=3) == [10, 11]
    assert on_disk(tmp_path) == [10, 11, 30]
    assert run(tmp_path, [12], resumes=11, keep=3) == on_disk(tmp_path) == [10, 11, 12]


def test_abandoned_steps_can_be_restored_and_saved_again(tmp_path):
    run(tmp_path, [10, 20, 30, 40], name="diverged")
    assert run(tmp_path, [30], resumes=10) == [10, 30]
    assert restored(tmp_path, 20) == {"run": "diverged"}
    assert run(tmp_path, [40], resumes=30) == [10, 30, 40]
    assert restored(tmp_path, 40) == {"run": "live"}


def test_reading_an_earlier_step_abandons_nothing(tmp_path):
    run(tmp_path, [10, 20, 30])
    assert run(tmp_path, [30, 31], resumes=10) == [10, 20, 30, 31]


def test_a_run_that_starts_anew_removes_nothing_that_is_ahead_of_it(tmp_path, caplog):
    run(tmp_path, [20, 30], name="earlier")
    assert run(tmp_path, [1, 2, 3], keep=2) == [2, 3]
    assert "does not continue steps [20, 30]" in caplog.text
    assert run(tmp_path, [4], resumes=3, keep=2) == [3, 4]
    assert [restored(tmp_path, step) for step in (20, 30)] == [{"run": "earlier"}] * 2


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", 0.05)


def test_a_job_on_another_machine_keeps_its_folder(tmp_path, quick_leases):
    run(tmp_path, [1, 2], name="first")
    before, ended, url = files_in(tmp_path), threading.Event(), str(tmp_path / ELSEWHERE)
    lease._renew(url)
    (first := threading.Thread(target=lease._renew_until, args=(url, ended))).start()
    try:
        with pytest.raises(OSError, match=f"another job, process {os.getpid()} on .*, is saving"):
            run(tmp_path, [2], resumes=1, keep=1)
    finally:
        ended.set()
        first.join()
    assert files_in(tmp_path) == before
    assert run(tmp_path, [3], keep=1) == [3]


@pytest.mark.parametrize(("age", "silence"), [(0, 0.1), (1000, 10**9)])
def test_a_machine_that_has_vanished_locks_nobody_out(
    tmp_path, quick_leases, monkeypatch, age, silence
):
    monkeypatch.setattr(lease, "_SILENCE_SECONDS", silence)
    (tmp_path / ELSEWHERE).write_text(f"{time.time() - age}\nprocess 1 on gone")
    assert run(tmp_path, [1]) == on_disk(tmp_path) == [1]


def test_a_job_that_was_taken_for_dead_commits_nothing(tmp_path, monkeypatch):
    checkpoints, write_with = manager(tmp_path, max_to_keep=1), urls.write_with
    checkpoints.save(1, {"run": "frozen"})
    successors = tmp_path / f"2/__{'a' * 16}_0_0.distcp"

    def take_over(url, fill):
        write_with(url, fill)
        successors.touch()
        for file in tmp_path.glob(".lease-*"):
            file.unlink()

    monkeypatch.setattr(urls, "write_with", take_over)
    with pytest.raises(OSError, match="another job has taken it over"):
        checkpoints.save(2, {"run": "frozen"})
    assert checkpoints.all_steps() == [1]
    assert list(successors.parent.iterdir()) == [successors]


FIRST = """
import sys
from checkpoints.states import manager

checkpoints = manager(sys.argv[1])
checkpoints.save(1, {"run": "first"})
print("saved", flush=True)
sys.stdin.readline()
"""


@pytest.mark.long
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_second_job_is_refused_until_the_first_is_killed(tmp_path, request, place):
    path = f"{request.getfixturevalue('bucket').url}/run" if place == "bucket" else str(tmp_path)
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FIRST, path], env=environment(), **pipes) as first:
        assert first.stdout.readline() == b"saved\n"
        with pytest.raises(OSError, match=f"another job, process {first.pid} on"):
            run(path, [1, 2], keep=1)
        assert restored(path, 1) == {"run": "first"}
        first.send_signal(signal.SIGKILL)
        os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)  # a zombie holds nothing
        assert run(path, [2], resumes=1, keep=1) == [2]
    gc.collect()  # of the refused manager
    assert list(urls.children(path)) == ["2"]
