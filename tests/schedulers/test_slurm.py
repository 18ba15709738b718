"""A real Slurm of two nodes, whose controller is on a third host that the user logs in to."""

import secrets
import shutil

import pytest

from schedulers.hosts import NAMES, SCRIPT, Command, assert_as_on_one_device
from schedulers.training import FAULTY_STEP
from support.launches import until
from support.namespaces import Cluster

pytestmark = pytest.mark.long

CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    """Starts a command on the login host."""
    if not shutil.which("slurmctld", path="/usr/sbin"):
        raise RuntimeError("these tests need Debian's slurm-wlm")
    folder = tmp_path_factory.mktemp("slurm")
    (configuration := folder / "slurm.conf").write_text(CONFIGURATION)
    # Version 2 would have slurmd ask this machine's systemd for a cgroup, though it uses none.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (key := folder / "munge.key").write_bytes(secrets.token_bytes(128))
    key.chmod(0o600)
    munged = "munged", "--force", f"--key-file={key}", "--log-file=/run/log", "--seed-file=/run/s"
    with Cluster(folder, ("login", *NAMES)) as cluster:

        def start(*words, host="login", **variables):
            return Command(cluster, host, *words, SLURM_CONF=configuration, **variables)

        for host in cluster.addresses:
            start("mkdir", "/run/munge", "/run/slurmctld", "/run/slurmd", host=host).succeed()
            start(*munged, host=host).succeed()
            start("slurmctld" if host == "login" else "slurmd", "-D", host=host)
        until(lambda: start("sinfo", "--noheader", "--format=%D %t").succeed() == "2 idle\n")
        yield start


def sbatch(login, folder, *lines):
    """Returns once the job has ended, with what it has printed."""
    script = folder / "job.sh"
    script.write_text("\n".join(["#!/bin/bash", "#SBATCH --nodes=2", *lines, ""]))
    status = login("sbatch", "--wait", f"--output={folder}/out", script).wait()
    assert status == 0, (folder / "out").read_text()


@pytest.mark.parametrize(
    ("flags", "how", "processes"),
    [
        ("", "replicas", 4),
        ("", "spmd", 2),
        ("--ntasks-per-node=2 --distribution=cyclic", "replicas", 4),
    ],
)
def test_srun(login, tmp_path, flags, how, processes):
    login("srun", "--nodes=2", *flags.split(), "python", SCRIPT, how, tmp_path).succeed()
    assert_as_on_one_device(tmp_path, processes)


def test_sbatch_with_two_steps_and_a_command_of_its_own(login, tmp_path):
    for name in ("replicas", "spmd", "alone"):
        (tmp_path / name).mkdir()
    sbatch(
        login,
        tmp_path,
        "#SBATCH --ntasks-per-node=2",
        "set -e",
        "export PODLING_JOB_KEY=$(openssl rand -hex 32)",
        f"srun python {SCRIPT} replicas {tmp_path}/replicas",
        f"srun --ntasks=2 --ntasks-per-node=1 python {SCRIPT} spmd {tmp_path}/spmd",
        f"python {SCRIPT} spmd {tmp_path}/alone",
    )
    assert_as_on_one_device(tmp_path / "replicas", 4)
    assert_as_on_one_device(tmp_path / "spmd", 2)
    assert_as_on_one_device(tmp_path / "alone", 1, devices=2, hosts=["node1"])


def test_srun_starts_torchrun(login, tmp_path):
    torchrun = "torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=$(hostname)"
    sbatch(login, tmp_path, f"srun {torchrun} {SCRIPT} spmd {tmp_path}")
    assert_as_on_one_device(tmp_path, 2)


def test_tasks_spread_unevenly_are_refused(login, tmp_path):
    """Slurm fills the first node first, so of these four it gets three."""
    step = login("srun", "--nodes=2", "--ntasks=4", "python", SCRIPT, "replicas", tmp_path)
    assert "Give it --ntasks-per-node" in step.fail()


@pytest.mark.parametrize(
    ("fault", "told"), [("raise", "has failed: ValueError: a planted fault"), ("die", "has died")]
)
def test_a_failing_task_ends_the_step_and_the_next_resumes(login, tmp_path, fault, told):
    """By default, srun lets the other tasks run on."""
    words = "srun", "--nodes=2", "python", SCRIPT, "spmd", tmp_path, fault
    assert f"rank 1 on node2 {told}" in login(*words).fail()
    login(*words).succeed()
    assert_as_on_one_device(tmp_path, 2, resumed=FAULTY_STEP - 1)


def test_kill_on_bad_exit_ends_a_step_that_a_task_never_joins(login, tmp_path):
    words = "--nodes=2", "--kill-on-bad-exit", "python", SCRIPT, "spmd", tmp_path, "early"
    assert "ValueError: a planted fault" in login("srun", *words).fail()
