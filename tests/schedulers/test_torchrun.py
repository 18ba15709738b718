"""Real torchrun agents, one on each of two hosts."""

import pytest

from schedulers.hosts import NAMES, SCRIPT, Command, assert_as_on_one_device
from schedulers.training import FAULTY_STEP
from support.namespaces import Cluster

pytestmark = pytest.mark.long


@pytest.fixture
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), NAMES) as hosts:
        yield hosts


def static(rank):
    return "--master-addr=node1", f"--node-rank={rank}"


def c10d(_rank):
    return "--rdzv-backend=c10d", "--rdzv-endpoint=node1"


def torchrun(cluster, rendezvous, *words):
    return [
        Command(cluster, host, "torchrun", "--nnodes=2", *rendezvous(rank), *words)
        for rank, host in enumerate(NAMES)
    ]


@pytest.mark.parametrize(
    ("rendezvous", "how", "each"), [(static, "replicas", 2), (c10d, "spmd", 1)]
)
def test_it_trains_as_one_device_does(cluster, tmp_path, rendezvous, how, each):
    for agent in torchrun(cluster, rendezvous, f"--nproc-per-node={each}", SCRIPT, how, tmp_path):
        agent.succeed()
    assert_as_on_one_device(tmp_path, 2 * each)


def test_hosts_whose_own_names_stand_for_loopback(cluster, tmp_path):
    for name in NAMES:  # as Debian and Ubuntu install themselves
        cluster.name_hosts(name, cluster.addresses | {name: "127.0.1.1"})
        cluster.ip(name, "route add default via 192.0.2.1")  # the hub, which leads nowhere
    for agent in torchrun(cluster, static, SCRIPT, "spmd", tmp_path):
        agent.succeed()
    assert_as_on_one_device(tmp_path, 2)


@pytest.mark.parametrize(
    ("fault", "told"), [("raise", "has failed: ValueError: a planted fault"), ("die", "has died")]
)
def test_a_failing_rank_ends_the_job_on_the_other_host(cluster, tmp_path, fault, told):
    first, second = torchrun(cluster, static, SCRIPT, "replicas", tmp_path, fault)
    second.fail()
    assert f"rank 1 on node2 {told}" in first.fail()


@pytest.mark.parametrize("rendezvous", [static, c10d])
def test_a_restart_resumes(cluster, tmp_path, rendezvous):
    words = "--max-restarts=1", SCRIPT, "replicas", tmp_path, "die"
    for agent in torchrun(cluster, rendezvous, *words):
        agent.succeed()
    assert_as_on_one_device(tmp_path, 2, devices=2, resumed=FAULTY_STEP - 1)


@pytest.mark.parametrize("rendezvous", [static, c10d])
def test_a_restart_that_only_one_agent_counts(cluster, tmp_path, rendezvous):
    """A rank fails before it has joined, so no rank on the other host fails with it."""
    words = "--max-restarts=1", SCRIPT, "replicas", tmp_path, "early"
    for agent in torchrun(cluster, rendezvous, *words):
        agent.succeed()
    assert_as_on_one_device(tmp_path, 2, devices=2)
