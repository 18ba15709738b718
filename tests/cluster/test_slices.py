"""Jobs on several TPU slices."""

import os
import sys

import pytest

from podling.distributed import spawn
from podling_host.cluster import discovery, tpu
from podling_host.launcher import local
from support.launches import Launcher, texts_of
from support.tpu_host import cloud_tpu, fake_tpu_host

MEGASCALE = "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID", "MEGASCALE_COORDINATOR_ADDRESS"
TRAINING = """
import torch, torch_xla.distributed.spmd as xs, torch_xla.runtime as xr
from torch_xla._internal import tpu
from support import workload

xr.use_spmd()
mesh = xs.HybridMesh(ici_mesh_shape=(1, 4), dcn_mesh_shape=(2, 1), axis_names=("data", "fsdp"))
slices = [it["slice_index"] for it in xr.global_runtime_device_attributes()]
model = workload.model().to("xla")
for weight in model.parameters():
    xs.mark_sharding(weight, mesh, ("fsdp", *[None] * (weight.dim() - 1)))
split = lambda x: xs.mark_sharding(x.to("xla"), mesh, (("data", "fsdp"), *[None] * (x.dim() - 1)))
batches = ([split(x).global_tensor for x in batch] for batch in workload.batches())
workload.assert_cpu_losses([loss.item() for loss in workload.train(model, batches)])
print(tpu.worker_id(), [[slices[it] for it in row] for row in mesh.get_logical_mesh()])
"""


@pytest.fixture
def host(tmp_path):
    with fake_tpu_host(tmp_path) as stand_in:
        yield stand_in


def megascale():
    return tuple(map(os.environ.get, MEGASCALE))


def queued(slice_id, worker):
    attributes = cloud_tpu("v4-16", 2, worker, "1,1,2")
    values = zip(MEGASCALE, (3, slice_id, "10.9.0.1:8080"), strict=True)
    attributes["tpu-env"] += "".join(f"{name}: '{value}'\n" for name, value in values)
    return attributes


def test_the_slices_of_a_queued_resource_meet_at_the_coordinator(host):
    host.has("v4", 4, queued(slice_id=1, worker=1))
    pod = discovery.pod()
    assert (pod.addresses, pod.index) == (("10.9.0.1", "", "10.0.0.0", "10.0.0.1", "", ""), 3)
    tpu.prepare(0, 1)
    assert (megascale(), os.environ.get("TPU_PROCESS_BOUNDS")) == ((None,) * 3, None)


def test_gkes_slices_of_one_host_each(host):
    variables = dict(zip(MEGASCALE, (2, 1, "job-0-0.job"), strict=True))
    host.has("v6e", 8, TPU_WORKER_HOSTNAMES="localhost", TPU_HOST_BOUNDS="1,1,1", **variables)
    assert (discovery.pod().addresses[0], discovery.pod().index) == ("job-0-0.job", 1)
    tpu.prepare(0, 1)
    assert megascale() == ("2", "1", "job-0-0.job")


def test_slices_that_only_the_launcher_has_put_together(host):
    hosts = "10.1.0.0,10.1.0.1,10.0.0.1,10.0.0.0"
    host.has("v4", 4, cloud_tpu("v4-16", 2, 1, "1,1,2"), PODLING_HOSTS=hosts, PODLING_HOST_INDEX=2)
    for _ in range(2):
        tpu.prepare(0, 1)
        assert megascale() == ("2", "1", "10.1.0.0")


def test_their_hosts_must_be_listed_slice_by_slice(host):
    hosts = "10.1.0.0,10.0.0.0,10.1.0.1,10.0.0.1"
    host.has("v4", 4, cloud_tpu("v4-16", 2, 0, "1,1,2"), PODLING_HOSTS=hosts, PODLING_HOST_INDEX=1)
    with pytest.raises(RuntimeError, match="List them slice by slice"):
        tpu.prepare(0, 1)


@pytest.mark.parametrize("hosts", ["localhost", "10.0.0.0,10.0.0.1"])
def test_a_job_on_less_does_not_wait_for_the_other_slices(host, hosts):
    host.has("v4", 4, queued(slice_id=1, worker=0), PODLING_HOSTS=hosts, PODLING_HOST_INDEX=0)
    tpu.prepare(0, 1)
    assert megascale()[:2] == ("1", "0")


@pytest.mark.parametrize("is_simulated", [False, True])
def test_replicas_are_refused(host, is_simulated):
    if is_simulated:
        os.environ.update(local.simulation("3xv5e-4").hosts()[0].variables)
    else:
        host.has("v4", 4, queued(slice_id=0, worker=0))
        with pytest.raises(RuntimeError, match="3 TPU slices"):
            tpu.prepare(0, 4)
    with pytest.raises(RuntimeError, match=r"3 TPU slices.*use_spmd"):
        spawn._check_start("spawn")


@pytest.mark.long
def test_two_simulated_slices_train_as_one_device_does(tmp_path):
    run = Launcher(tmp_path)("run", "--simulate", "2xv5e-4", sys.executable, "-c", TRAINING)
    assert run.returncode == 0, run.stderr
    assert texts_of(run.stdout) == ["0 [[0, 0, 0, 0], [1, 1, 1, 1]]"] * 2
