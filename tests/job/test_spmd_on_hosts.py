"""SPMD on two hosts of which the second has device 0, as libtpu may number them."""

import os
import sys
import time

import pytest
import torch

import podling
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling.spmd import report as reporting
from support.jobs import Job
from support.launches import Launcher
from torch_xla.distributed.parallel_loader import MpDeviceLoader

pytestmark = pytest.mark.long

two_hosts = Job(__file__, "hosts", 4)


def grid(rows=8, columns=6):
    return torch.arange(float(rows * columns)).view(rows, columns)


def square(order=range(4)):
    return xs.Mesh(list(order), (2, 2), ("x", "y"))


def swap_the_hosts():
    from jaxlib import _jax

    coordinator, client = _jax.get_distributed_runtime_client, _jax.get_tfrt_cpu_client
    _jax.get_distributed_runtime_client = lambda address, node, **options: coordinator(
        address, 1 - node, **options
    )
    _jax.get_tfrt_cpu_client = lambda node_id, **options: client(node_id=1 - node_id, **options)


@two_hosts
def test_the_master_is_the_host_with_device_0():
    swap_the_hosts()
    host = int(os.environ["RANK"])
    assert xm.is_master_ordinal(local=False) == (host == 1)
    assert xm.is_master_ordinal()
    assert (xr.host_index(), xr.process_index(), xr.process_count()) == (host, 1 - host, 2)
    assert torch_xla.real_devices() == [["CPU:2", "CPU:3"], ["CPU:0", "CPU:1"]][host]


@two_hosts
def test_exchanges_are_in_the_order_of_the_processes():
    assert xm.mesh_reduce("order", xr.process_index(), list) == [0, 1]


@two_hosts
def test_the_report_reads_every_hosts_buffers():
    reporting.SECONDS_FOR_OTHERS = 300
    rows, columns = (
        xs.mark_sharding(grid().to("xla"), square(), spec) for spec in (("x", None), (None, "y"))
    )
    report = podling.sharding_report({"rows": rows, "columns": columns})
    assert report.host_of_device == {0: 1, 1: 1, 2: 0, 3: 0}
    assert [it.host_shards for it in report.tensors] == [((1,), (0,)), ((0, 1), (0, 1))]
    assert (report.bytes_per_host, report.silent_hosts) == ({0: 384, 1: 384}, ())
    assert str(report).count("its buffers") == 2
    own = rows.local_shards[0]
    assert torch.equal(own.data, grid().chunk(2)[1 - xr.host_index()])
    assert own.shard_device == torch_xla.real_devices()[0]


@two_hosts
def test_a_report_on_one_host_says_what_it_infers_and_disturbs_no_later_one():
    x = xs.mark_sharding(grid(4).to("xla"), square(), ("x", "y")) * 2
    torch_xla.sync()
    if xm.is_master_ordinal(local=False):
        reporting.SECONDS_FOR_OTHERS = 0.2
        report = podling.sharding_report({"alone": x})
        assert (report.silent_hosts, report.bytes_per_host) == ((0,), {0: 48, 1: 48})
        assert "Host 0 did not report" in str(report)
        reporting.SECONDS_FOR_OTHERS, start = 300, time.monotonic()
        podling.sharding_report({"alone": x})
        assert time.monotonic() - start < reporting.SECONDS_FOR_OTHERS  # it waits only once
    assert podling.sharding_report({"together": x}).silent_hosts == ()
    assert torch.equal(x.cpu(), grid(4) * 2)


@two_hosts
def test_hosts_load_their_rows_of_one_batch_on_any_mesh():
    first = xr.process_index() == 0
    for mesh, spec, expected in [
        (square(), ("x", "y"), [0, 1, 2, 3] if first else [4, 5, 6, 7]),
        (square([0, 2, 3, 1]), (("x", "y"), None), [0, 1, 6, 7] if first else [2, 3, 4, 5]),
        (square(), ("y", "x"), list(range(8))),
        (square(), (None, None), list(range(8))),
    ]:
        sharding = xs.ShardingSpec(mesh, spec, minibatch=True)
        rows = sharding.local_rows(8)
        assert rows == expected
        batch = {"labels": torch.arange(8)[rows], "x": grid()[rows], "table": torch.ones(3)}
        (moved,) = MpDeviceLoader([batch], "xla", input_sharding=sharding)
        assert torch.equal(moved["x"].cpu(), grid())
        assert moved["labels"].tolist() == list(range(8))
        assert moved["table"].shape == (3,)


@two_hosts
def test_minibatches_that_cannot_be_right():
    sharding = xs.ShardingSpec(square(), (("x", "y"), None), minibatch=True)
    with pytest.raises(ValueError, match=r"into 4 parts.* but it is 6"):
        sharding.local_rows(6)
    with pytest.raises(ValueError, match=r"3 rows must divide among its 2 part.*drop_last"):
        sharding.send(grid(3))
    with pytest.raises(ValueError, match="must split the first dimension"):
        xs.ShardingSpec(square(), (None, "x"), minibatch=True).send(grid())
    assert sharding.send(grid(4, 0)).shape == (8, 0)


@two_hosts
def test_hosts_that_nobody_has_seeded_draw_alike():
    drawn = xm.mesh_reduce("drawn", torch.rand(4, device="xla").tolist(), list)
    assert drawn[0] == drawn[1]


DIFFERING = """
import torch, torch_xla, torch_xla.runtime as xr, torch_xla.distributed.spmd as xs
from torch_xla.experimental.scan_layers import scan_layers
xr.use_spmd()
host = xr.process_index()
layers = torch.nn.ModuleList(torch.nn.Linear(4, 4, bias=False) for _ in range(3))
spec = xs.ShardingSpec(xs.Mesh(range(4), (2, 2), ("x", "y")), ("y", None), minibatch=True)
for step in range(3):
    total = ({}).sum()
    print("total", total.item(), flush=True)
"""


@pytest.mark.parametrize(
    ("value", "named", "is_first"),
    [
        ('torch.nn.Linear(4, 3).to("xla").weight', "a tensor of shape [3, 4] in step 1", True),
        ("spec.send(torch.ones(4, 2) + host * step)", "a tensor of shape [4, 2] in step 2", False),
        ('torch.manual_seed(host) and torch.rand(4, device="xla")', "the device's seed", True),
        ('scan_layers(layers.to("xla"), torch.ones(4).to("xla"))', "shape [4, 4]", True),
    ],
)
def test_hosts_that_give_different_values_do_not_train_on(value, named, is_first, tmp_path):
    script = DIFFERING.format(value)
    run = Launcher(tmp_path)("run", "--simulate", "2x2", "--", sys.executable, "-c", script)
    assert run.returncode != 0
    assert named in run.stdout + run.stderr
    assert ("| total" not in run.stdout) == is_first
