"""Ray Train's own TorchXLAConfig, on a Ray cluster of two hosts that have no way out."""

import secrets

import pytest

from schedulers.hosts import NAMES, SCRIPT, Command, assert_as_on_one_device
from schedulers.training import FAULTY_STEP
from support.namespaces import Cluster

pytestmark = pytest.mark.long

# With these, Ray reports no usage and asks no metadata server about a TPU.
OFFLINE = {"RAY_USAGE_STATS_ENABLED": 0, "TPU_NAME": "none", "TPU_WORKER_ID": 0}


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """Starts the driver on the head."""
    variables = OFFLINE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with Cluster(tmp_path_factory.mktemp("ray"), NAMES) as cluster:
        # Without this file it asks which cloud it is on, even with the reports off.
        (cluster.home("node1") / "ray_bootstrap_config.yaml").write_text("{}\n")
        for host, role in zip(NAMES, ("--head", "--address=node1:6379"), strict=True):
            # It learns its address from the route to this one, which here ends on the host itself.
            cluster.ip(host, f"route add local 8.8.8.8 dev lo src {cluster.addresses[host]}")
            Command(cluster, host, "ray", "start", role, "--num-cpus=2", **variables).succeed()
        driver = "python", SCRIPT.with_name("ray_driver.py")
        yield lambda *words: Command(cluster, "node1", *driver, *words, **variables)
        for host in NAMES:
            counted = Command(cluster, host, "nstat", "-asz", "IpOutNoRoutes").succeed()
            assert counted.split()[2] == "0", f"Ray has looked for a way out of {host}"


@pytest.mark.parametrize(("how", "processes"), [("ddp", 4), ("spmd", 2)])
def test_it_trains_as_one_device_does(drive, tmp_path, how, processes):
    assert "podling: error" not in drive(how, tmp_path).succeed()
    assert_as_on_one_device(tmp_path, processes)


def test_a_failing_worker_ends_the_run_with_its_error(drive, tmp_path):
    assert "ValueError: a planted fault" in drive("ddp", tmp_path, "raise").fail()


def test_a_restart_resumes(drive, tmp_path):
    drive("ddp", tmp_path, "die").succeed()
    assert_as_on_one_device(tmp_path, 2, devices=2, resumed=FAULTY_STEP - 1)
