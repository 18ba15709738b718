"""`podling run --tpu` and `xla_dist`, as a user runs them, on the stand-in for gcloud."""

import argparse
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from launcher.stand_in_cloud import NO_CAPACITY, NO_LOGIN, WHERE, Cloud
from podling_host.base.errors import CommandError
from podling_host.launcher import launcher
from support.jobs import environment
from torch_xla.distributed import xla_dist

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[2] / "examples"
PATIENCE = 600
DELETION = f"gcloud compute tpus tpu-vm delete pod {WHERE}"
REPORT = ("sh", "-c", 'echo "$PODLING_HOST_INDEX of $PODLING_HOSTS in ${HOME##*/}: $1"', "-")
WAIT = ("sh", "-c", 'echo $$ > "$HOME/pid"; exec sleep 900')


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    with Cloud(tmp_path, monkeypatch) as cloud:
        yield cloud


@pytest.fixture
def start():
    processes = []

    def start(*arguments, module="podling"):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, env=environment(), **streams))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.wait(PATIENCE)


def finish(process, status=0):
    output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, output
    return output


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


def waiting(cloud, address="127.0.0.2"):
    """The process of WAIT on that host."""
    path = cloud.home(address) / "pid"
    return int(until(lambda: path.exists() and path.read_text()))


def is_alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def take_away(cloud, pid, address="127.0.0.2"):
    """As in a preemption, the host goes before the state says so."""
    cloud.set(unreachable=[address])
    for _ in range(2):  # the command's parent is its supervisor, whose parent is the agent
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(pid, signal.SIGKILL)


def test_dry_run_changes_nothing(cloud, start):
    options = ("--create", "v5e-16", "--spot", "--delete-after", "--dry-run")
    output = finish(start("run", "--tpu", "pod", *options, "--", "python", "train.py"))
    assert (
        "tpu-vm create pod --accelerator-type=v5litepod-16 --version=v2-alpha-tpuv5-lite" in output
    )
    assert "It is to be deleted when the job ends" in output
    assert re.findall(r"PODLING_HOST_INDEX=(\d) python train.py", output) == list("0123")
    assert cloud["calls"][1:] == cloud.calls("describe")
    assert not cloud["nodes"]
    assert not (cloud.folder / "state").exists()


@pytest.mark.parametrize("kind", ["tpus tpu-vm", "instances", "instance-groups managed"])
def test_each_kind_of_host(cloud, start, kind):
    if kind == "tpus tpu-vm":
        cloud.add_tpu("pod", "v4-16")
    elif kind == "instances":
        cloud.add_instance("pod")
    else:
        cloud.add_instance("pod-a")
        cloud.add_instance("pod-b", public=False)
        cloud.set(groups={"pod": {"place": "regions/europe-west4", "members": ["pod-b", "pod-a"]}})
    text = """a  "b" 'c' $HOME"""
    output = finish(start("run", "--tpu", "pod", "--", *REPORT, text))
    addresses = ["127.0.0.2"] if kind == "instances" else ["127.0.0.2", "127.0.0.3"]
    for index, address in enumerate(addresses):
        assert f"| {index} of {','.join(addresses)} in {address}: {text}\n" in output
    assert f"still bills. To delete it:\n  gcloud compute {kind} delete pod --" in output
    assert not cloud.changes()


def test_a_failed_job_deletes_its_tpu_and_keeps_its_status(cloud, start):
    options = ("--create", "v4-16", "--spot", "--delete-after")
    output = finish(start("run", "--tpu", "pod", *options, "--", "sh", "-c", "exit 7"), 7)
    assert "is deleted, and no longer bills" in output
    assert cloud.changes() == ["create", "delete"]


def test_a_job_whose_tpu_cannot_be_deleted_does_not_succeed(cloud, start):
    cloud.fail("delete", NO_LOGIN)
    output = finish(start("run", "--tpu", "pod", "--create", "v2-8", "--delete-after", "true"), 1)
    assert "was NOT deleted, and may still bill. It deletes itself after 10 minutes" in output
    assert output.endswith(f"To delete it:\n  {DELETION}\n")


@pytest.mark.parametrize("detach", [[], ["--detach"]])
def test_a_preempted_job_goes_on_with_its_code_on_a_new_tpu(cloud, start, tmp_path, detach):
    (code := tmp_path / "code").mkdir()
    (code / "job.sh").write_text(
        f'[ "$TORCHELASTIC_RESTART_COUNT" = 0 ] || {{ echo "again on ${{HOME##*/}}"; exit; }}\n'
        f"{WAIT[2]}\n"
    )
    options = ("--create", "v5e-8", "--spot", "--delete-after", "--sync", code, *detach)
    job = start("run", "--tpu", "pod", *options, "--", "sh", "job.sh")
    first = waiting(cloud)
    try:
        cloud.fail("create", NO_CAPACITY, times=1)
        cloud.set(next_states=["READY", "PREEMPTED"])
        take_away(cloud, first)
        output = finish(job) + (finish(start("logs", "--follow")) if detach else "")
    finally:
        if is_alive(first):
            os.kill(first, signal.SIGKILL)
    assert "| again on 127.0.0.3\n" in output
    assert cloud.changes() == ["create", "delete", "create", "create", "delete"]


def test_a_detached_job_ends_when_the_users_own_tpu_is_preempted(cloud, start):
    cloud.add_tpu("pod", "v2-8")
    finish(start("run", "--tpu", "pod", "--detach", "--", *WAIT))
    pid = waiting(cloud)
    cloud.set_state("pod", "PREEMPTED")
    take_away(cloud, pid)
    os.kill(pid, signal.SIGKILL)
    assert "is PREEMPTED, not READY" in finish(start("logs", "--follow"), 255)
    assert not cloud.changes()


def test_max_hours_ends_the_job_and_the_bill(cloud, start):
    options = ("--create", "v2-8", "--max-hours", 0.004)
    output = finish(start("run", "--tpu", "pod", *options, "--", *WAIT), 124)
    assert "--max-hours" in output.splitlines()[-1]
    assert cloud.changes() == ["create", "delete"]


def test_ctrl_c_during_the_creation_deletes_the_tpu(cloud, start):
    cloud.set(slow_create=True)
    job = start("run", "--tpu", "pod", "--create", "v2-8", "--", *WAIT)
    until(lambda: cloud["nodes"])
    job.send_signal(signal.SIGINT)
    assert "no longer bills" in finish(job, 130)
    assert not cloud["nodes"]


def test_ctrl_c_during_the_job_says_what_bills_and_the_next_run_takes_it_over(cloud, start):
    command = ("run", "--tpu", "pod", "--create", "v2-8")
    job = start(*command, "--", *WAIT)
    pid = waiting(cloud)
    job.send_signal(signal.SIGINT)
    assert f"still bills. To delete it:\n  {DELETION}\n" in finish(job, 130)
    assert not is_alive(pid)
    assert "an earlier run created" in finish(start(*command, "--delete-after", "true"))
    assert cloud.changes() == ["create", "delete"]


def test_stop_ends_a_detached_job_and_deletes_its_tpu(cloud, start):
    options = ("--create", "v2-8", "--delete-after", "--detach")
    finish(start("run", "--tpu", "pod", *options, "--", *WAIT))
    pid = waiting(cloud)
    assert is_alive(pid)
    assert cloud["nodes"]
    assert "is deleted, and no longer bills" in finish(start("stop"))
    assert not is_alive(pid)
    assert not cloud["nodes"]


def test_stop_deletes_the_tpu_of_a_killed_launcher(cloud, start):
    job = start("run", "--tpu", "pod", "--create", "v2-8", "--delete-after", "--", *WAIT)
    waiting(cloud)
    job.kill()
    job.wait()
    assert "is deleted, and no longer bills" in finish(start("stop"))
    assert not cloud["nodes"]


def test_with_the_launcher_gone_a_tpu_outlasts_its_job_and_then_deletes_itself(cloud, start):
    options = ("--create", "tpu7x-16", "--spot", "--delete-after", "--detach")
    output = finish(start("run", "--tpu", "pod", *options, "--", *WAIT))
    assert "It deletes itself after 10 minutes with neither job nor launcher" in output
    pids = [waiting(cloud, address) for address in ("127.0.0.2", "127.0.0.3")]
    (record,) = (cloud.folder / "state").glob("podling/jobs/*/job.json")
    os.kill(json.loads(record.read_text())["supervisor"], signal.SIGKILL)
    cloud.change_plan("127.0.0.2", idle=0.01)  # as if the ten minutes were over
    looks = cloud.home("127.0.0.2") / "root" / "looks"
    looks.write_text("")
    until(lambda: len(looks.read_text()) > 2)
    assert cloud["groups"]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not cloud["groups"])
    assert "no longer exists, and does not bill" in finish(start("stop"))
    assert not cloud.resources()


def test_xla_dist_gives_each_old_flag_a_meaning(cloud, monkeypatch, capsys):
    def execute(*arguments):
        xla_dist.resolve_and_execute(xla_dist.get_args_parser().parse_args(arguments))
        return runs.pop()

    runs = []
    monkeypatch.setattr(launcher, "run", lambda *arguments: runs.append(arguments))
    cluster, options = execute(
        *("--tpu=pod", "--docker-image=lab/torch", "--docker-container=box"),
        *("--docker-run-flag=--shm-size=9G", "--env", "A=b c=d", "--tpuvm-server-port=51011"),
        *("--restart-tpuvm-pod-server", "--", "python", "train.py", "--fake_data"),
    )
    assert str(cluster).startswith("TPU pod in")
    assert options.command == ["python", "train.py", "--fake_data"]
    assert (options.docker_image, options.docker_container) == ("lab/torch", "box")
    assert (options.docker_flags, options.variables) == (["--shm-size=9G"], {"A": "b c=d"})
    assert options.port == 51011
    assert "--restart-tpuvm-pod-server is not needed" in capsys.readouterr().err

    cloud.add_instance("a")
    cloud.add_instance("b")
    cluster, options = execute("--tpu=pod", "--vm=b", "--vm=a", "--conda-env=lab", "true")
    assert [host.name for host in cluster.preview()[1]] == ["b", "a"]
    assert options.conda_env == "lab"
    with pytest.raises(CommandError, match="--docker-image"):
        execute("--tpu=pod", "--conda-env=lab", "--docker-image=lab/torch", "true")


def test_xla_dist_as_accelerate_calls_it(cloud, capsys):
    cloud.add_tpu("pod", "v4-16")
    cloud.set(config={"core": {"project": cloud["project"]}})
    defaults = ["--tpu", "pod", "--positional", "", "--restart-tpuvm-pod-server"]
    flags, _ = xla_dist.get_args_parser().parse_known_args(defaults)
    assert all(value in ("", None) for name, value in vars(flags).items() if "docker_" in name)
    settings = {"vm": [], "tpu_zone": cloud["zone"], "env": ["ACCELERATE_IN_TPU_POD=1"]}
    settings["positional"] = ["sh", "-c", "exit $((ACCELERATE_IN_TPU_POD + 4))"]
    assert set(settings) <= set(vars(flags))
    with pytest.raises(SystemExit, match="5"):
        xla_dist.resolve_and_execute(argparse.Namespace(**vars(flags) | settings))
    assert DELETION in capsys.readouterr().err


def test_resnet_trains_in_bfloat16_on_four_hosts_through_xla_dist(cloud, start):
    cloud.add_tpu("pod", "v3-32")
    kept = ("PYTHONPATH", "PJRT_DEVICE", "OMP_NUM_THREADS", "XLA_FLAGS")
    variables = {name: environment()[name] for name in kept}
    variables |= {"CPU_NUM_DEVICES": "1", "TPU_SKIP_MDS_QUERY": "1"}
    cloud.set(host_variables=cloud["host_variables"] | variables)
    sizes = "--model resnet18 --img_dim 32 --batch_size 4 --num_epochs 1 --num_steps 2 --lr 0.001"
    script = (
        EXAMPLES / "resnet_imagenet/train.py",
        "--fake_data",
        "--log_steps=1",
        "--num_workers=0",
    )
    command = (
        "--tpu=pod",
        "--env",
        "XLA_USE_BF16=1",
        "--",
        *("sh", "-c", 'echo "XLA_USE_BF16 is $XLA_USE_BF16"; exec "$0" "$@"'),
        sys.executable,
        *script,
        *sizes.split(),
    )
    output = finish(start(*command, module="torch_xla.distributed.xla_dist"))
    lines = re.findall(
        r"pod-(\d) rank (\d) .*Device=xla:\d/(\d) Epoch=1 Step=(\d) Loss=(\S+)", output
    )
    assert sorted(line[:4] for line in lines) == [(n, n, n, step) for n in "0123" for step in "12"]
    for *_, text in lines:
        assert abs(float(text) - math.log(1000)) < 2
    assert output.count("| XLA_USE_BF16 is 1") == 4, output
