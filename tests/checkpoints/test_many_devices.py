"""Checkpoints under SPMD on one host and on two, and among replicas in processes and threads."""

import os
import random
import signal
import threading
import time
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import podling
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from checkpoints.states import (
    SAMPLE,
    Run,
    assert_same,
    files_in,
    manager,
    rank,
    restored,
    shared_folder,
    xc,
)
from podling import _engine
from podling.job import job
from podling_host.storage import urls
from support.jobs import Job
from torch_xla.debug import metrics
from torch_xla.utils import serialization

pytestmark = pytest.mark.long

spmd = Job(__file__, "spmd", devices=4)
hosts = Job(__file__, "hosts", devices=4)
processes = Job(__file__, "fork", devices=2)
threads = Job(__file__, "threads", devices=2)

GRID = torch.arange(32.0).view(8, 4)
LARGE = torch.arange(2.0**20).view(1024, 1024)


def marked(tensor, spec, shape=(2, 2)):
    xr.use_spmd()
    mesh = xs.Mesh(range(4), shape, ("x", "y"))
    return xs.mark_sharding(tensor.to("xla"), mesh, spec).global_tensor


def sharded_run(seed, spec):
    return Run(seed, prepare=lambda model: marked(model[0].weight, spec))


def shard_shape(tensor):
    return _engine.placement(tensor)[2][0][1]


def bytes_by_rank(folder):
    sizes = {}
    for file in folder.glob("*.distcp"):
        writer = int(file.name.split("_")[3])
        sizes[writer] = sizes.get(writer, 0) + file.stat().st_size
    return sizes


def check_other_meshes():
    specs = [("x", "y"), (None, "x"), (("y", "x"), None), ("y", None), (None, None)]
    with shared_folder() as folder:
        saved = {"each": [marked(GRID, spec) for spec in specs], "odd": marked(GRID[:3], specs[0])}
        saved |= {"view": saved["each"][0][1:7, 1], "unmarked": saved["each"][0] * 2}
        manager(folder).save(0, saved)
        expected = {"each": [GRID] * 5, "odd": GRID[:3], "view": GRID[1:7, 1], "unmarked": GRID * 2}
        assert_same(restored(folder, 0), expected)
        for spec, mesh, shape in [(("y", "x"), (2, 2), [4, 2]), ((None, "y"), (1, 4), [8, 1])]:
            targets = [marked(torch.zeros(8, 4), spec, mesh) for _ in specs]
            manager(folder).restore(0, {"each": targets})
            assert [shard_shape(it) for it in targets] == [shape] * 5
            assert_same(targets, expected["each"])


def check_sharded_training_resumes():
    xr.use_spmd()
    with shared_folder() as folder:
        run, checkpoints = sharded_run(0, ("x", "y")).train(2), manager(folder)
        compiles = metrics.counter_value("UncachedCompile")
        checkpoints.save_async(2, run.objects())
        run.train(2)
        assert metrics.counter_value("UncachedCompile") == compiles
        expected = run.snapshot()

        run = sharded_run(1, ("x", "y"))
        checkpoints.restore(2, run.objects())
        assert shard_shape(run.optimizer.state[run.model[0].weight]["exp_avg"]) == [4, 2]
        assert_same(run.train(2).snapshot(), expected)


def check_planners():
    import torch.distributed.checkpoint as dcp

    xr.use_spmd()
    with shared_folder() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        run = sharded_run(0, ("x", "y")).train(1)
        expected = run.snapshot()["optimizer"]
        state = {"grid": marked(GRID, ("x", None)), "optimizer": run.optimizer.state_dict()}
        dcp.save(state, checkpoint_id=folder / "0", planner=xc().SPMDSavePlanner())
        assert_same(restored(folder, 0), {"grid": GRID, "optimizer": expected})

        run = sharded_run(1, ("y", None))
        state = {"grid": marked(torch.zeros(8, 4), (None, "x")), "optimizer": run.optimizer}
        with pytest.raises(dcp.CheckpointException, match="Call prime_optimizer"):
            dcp.load(state, checkpoint_id=folder / "0", planner=xc().SPMDLoadPlanner())
        xc().prime_optimizer(run.optimizer)
        dcp.load(state, checkpoint_id=folder / "0", planner=xc().SPMDLoadPlanner())
        assert shard_shape(state["grid"]) == [8, 2]
        assert shard_shape(run.optimizer.state[run.model[0].weight]["exp_avg"]) == [4, 4]
        assert_same([state["grid"], run.optimizer.state_dict()], [GRID, expected])


def check_sigterm(signalled):
    """The ranks run at different speeds, so each is at another step when it hears."""
    with shared_folder() as folder:
        checkpoints = manager(folder, 10**9, chkpt_on_preemption=True)
        checkpoints.should_save(0)
        xm.rendezvous("all can catch it")
        step, deadline = 0, time.monotonic() + 200
        with pytest.raises(SystemExit, match="143"):  # noqa: PT012
            while time.monotonic() < deadline:
                step += 1
                time.sleep(0.001 if rank() == 0 else 0.003)
                if step == 5 and rank() in signalled:
                    os.kill(os.getpid(), signal.SIGTERM)
                    os.kill(os.getpid(), signal.SIGTERM)
                checkpoints.save_async(step, {f"step of {rank()}": step})
        assert checkpoints.reached_preemption
        assert checkpoints.all_steps() == [step]
        assert restored(folder, step) == {"step of 0": step, "step of 1": step}


@spmd
def test_one_host_restores_on_other_meshes():
    check_other_meshes()


@spmd
def test_one_host_resumes():
    check_sharded_training_resumes()


@spmd
def test_planners_on_one_host():
    check_planners()


@spmd
def test_one_host_restores_what_two_saved():
    state = {"grid": marked(torch.zeros(8, 4), (None, ("x", "y")))}
    manager(SAMPLE).restore(2, state)
    assert shard_shape(state["grid"]) == [8, 1]
    assert_same(state["grid"], GRID)


@spmd
def test_each_tile_is_downloaded_once_and_not_held_while_it_is_written():
    sources, local_shard, may_write = {}, _engine.local_shard, threading.Event()

    def download(tensor, device):
        assert device not in sources
        sources[device] = weakref.ref(tensor)
        return local_shard(tensor, device)

    with shared_folder() as folder, mock.patch.object(_engine, "local_shard", download):
        checkpoints = manager(folder)
        checkpoints._background.submit(may_write.wait, 60)
        checkpoints.save_async(0, {"a": marked(GRID, ("x", None))})
        held = {device: source() is not None for device, source in sources.items()}
        may_write.set()
        checkpoints.join()
    assert held == {0: False, 2: False}  # or the next step could not donate its inputs


@hosts
def test_two_hosts_restore_on_other_meshes():
    check_other_meshes()


@hosts
def test_two_hosts_resume():
    check_sharded_training_resumes()


@hosts
def test_each_host_writes_and_reads_only_its_share():
    specs = [("x", "y"), (None, None), (None, None), ("y", None), ("y", None)]
    with shared_folder() as folder:
        manager(folder).save(0, {str(i): marked(LARGE, spec) for i, spec in enumerate(specs)})
        sizes = bytes_by_rank(folder / "0")
        assert [round(sizes[it] / LARGE.nbytes, 2) for it in (0, 1)] == [2.5, 2.5]
        state = {"0": marked(torch.zeros(1024, 1024), ("x", None))}
        with mock.patch.object(urls, "read", side_effect=urls.read) as read:
            manager(folder).restore(0, state)
        ranges = [call.args[1:] for call in read.call_args_list if call.args[1:]]
        assert round(sum(end - start for start, end in ranges) / LARGE.nbytes, 2) == 0.5
        assert_same(state["0"], LARGE)


@hosts
def test_a_failure_on_one_host_is_raised_on_both():
    state, full = {"grid": marked(GRID, ("x", None))}, OSError(28, "No space left on device")
    with shared_folder() as folder:
        checkpoints = manager(folder, max_to_keep=1)
        checkpoints.save(0, state)
        before = files_in(folder)
        for broken in (0, 1):
            effect = full if rank() == broken else urls.write_with
            with mock.patch.object(urls, "write_with", side_effect=effect):
                checkpoints.save_async(1, state)
                with pytest.raises(OSError, match="No space left"):
                    checkpoints.join()
        with pytest.raises(TypeError, match="f cannot be saved"):
            checkpoints.save(1, {**state, "f": (lambda: 0) if rank() else 0})
        with pytest.raises(ValueError, match="the ranks disagree"):
            checkpoints.save(1 + rank(), state)
        assert files_in(folder) == before

        target = {"grid": marked(torch.zeros(8, 4), ("x", None))}
        effect = OSError("unreadable") if rank() else urls.read
        unreadable = mock.patch.object(urls, "read", side_effect=effect)
        with unreadable, pytest.raises(OSError, match="unreadable"):
            checkpoints.restore(0, target)
        assert_same(target["grid"], torch.zeros(8, 4))


@hosts
def test_hosts_with_disks_of_their_own_are_told_so():
    write_with = urls.write_with
    with shared_folder() as folder:

        def write_to_own_disk(url, fill):
            write_with(url.replace("/run/", "/elsewhere/") if rank() else url, fill)

        own_disks = mock.patch.object(urls, "write_with", write_to_own_disk)
        with own_disks, pytest.raises(OSError, match="All hosts must share the folder"):
            manager(folder / "run").save(0, {"grid": marked(GRID, ("x", None))})
        assert manager(folder / "run").all_steps() == []


@hosts
def test_single_files_from_two_hosts():
    grid = marked(GRID, ("x", "y"))
    xm.save(grid, "memory://grid.pt")
    assert_same(serialization.load("memory://grid.pt"), GRID)
    with shared_folder() as folder:
        serialization.save(grid, folder / "grid", global_master=True)
        xm.rendezvous("saved")
        assert_same(serialization.load(folder / "grid"), GRID)


@hosts
def test_each_host_gets_back_its_own_values():
    with shared_folder() as folder:
        state = {"grid": marked(GRID, ("x", None)), "seen": rank(), "host": GRID + rank()}
        manager(folder).save(0, state)
        assert_same(restored(folder, 0), state)


@hosts
def test_hosts_that_share_a_disk_leave_one_save():
    with shared_folder() as folder:
        for i in range(3):
            serialization.save(
                [marked(GRID + i, ("x", "y")), marked(-GRID, ("x", None))], folder / "a"
            )
            assert_same(serialization.load(folder / "a"), [GRID + i, -GRID])
            xm.rendezvous("loaded")  # or a faster host's next save could be what this one loads
        assert len(list(folder.glob("a.tensors/tensor_*"))) == 2


@hosts
def test_sigterm_to_either_host_or_both():
    for signalled in ([0], [1], [0, 1]):
        check_sigterm(signalled)


@hosts
def test_planners_need_a_process_group_on_two_hosts():
    import torch.distributed.checkpoint as dcp

    state = {"grid": marked(GRID, ("x", None))}
    with shared_folder() as folder, pytest.raises(dcp.CheckpointException, match="take no part"):
        dcp.save(state, checkpoint_id=folder, planner=xc().SPMDSavePlanner())
    dist.init_process_group("gloo", init_method="xla://")
    check_planners()


@hosts
def test_two_hosts_restore_what_one_saved():
    first = dist.new_group([0])
    with shared_folder() as folder:
        if rank() == 0:
            state = {"grid": GRID, "random": podling.RandomState()}
            manager(folder, process_group=first).save(0, state)
        xm.rendezvous("saved")
        torch.manual_seed(rank())
        state = {"grid": marked(torch.zeros(8, 4), ("x", "y")), "random": podling.RandomState()}
        manager(folder).restore(0, state)
        assert_same(state["grid"], GRID)
        assert len(xm.mesh_reduce("draws", (xm.get_rng_state(), torch.rand(1).item()), set)) == 1


@hosts
def test_a_save_on_the_master_alone_ends_with_an_error():
    both = dist.new_group([0, 1])
    with shared_folder() as folder:
        if rank() == 0:
            impatient = mock.patch.dict(os.environ, PODLING_STALL_TIMEOUT="1")
            with impatient, pytest.raises(RuntimeError, match=r"rank\(s\) \[1\] did not join"):
                manager(folder, process_group=both).save(0, {})


def check_replicas_share_the_writing():
    own = torch.full((2,), float(rank())).to("xla")
    state = {"a": LARGE.to("xla"), "b": LARGE.to("xla"), "buffer": own, f"own {rank()}": own}
    with shared_folder() as folder:
        manager(folder).save(0, state)
        sizes = bytes_by_rank(folder / "0")
        assert [round(sizes[it] / LARGE.nbytes, 2) for it in (0, 1)] == [1, 1]
        zeros, ones = torch.zeros(2), torch.ones(2)
        expected = {"a": LARGE, "b": LARGE, "buffer": own, "own 0": zeros, "own 1": ones}
        assert_same(restored(folder, 0), expected)


@processes
def test_processes_share_the_writing():
    check_replicas_share_the_writing()


def own_state(own):
    signs, swapped = LARGE.clone(), LARGE.bfloat16()
    if own:
        signs[5, :2] *= -1
        swapped[[1, 2]] = swapped[[2, 1]]
    return {
        "same": {"set": {"a", "b", "c"}, "large": LARGE.to("xla"), "ordinals": {f"of {own}": own}},
        "signs": signs.to("xla"),
        "swapped": swapped.to("xla"),
        "sized": torch.ones(1 + own),
        "queue": [torch.ones(2)] * own,
        "counts": {["cat", "dog"][own]: 3},
        "moments": {2 * own: {"step": own}},
        "norm": {"1.running_mean": torch.full((2,), float(own)).to("xla")},
    }


@processes
def test_each_replica_gets_back_its_own_state():
    with shared_folder() as folder:
        manager(folder).save(0, own_state(rank()))
        assert round(sum(bytes_by_rank(folder / "0").values()) / LARGE.nbytes, 1) == 1 + 2 + 1
        assert_same(restored(folder, 0), own_state(rank()))
        state = {name: torch.zeros_like(own_state(0)[name]) for name in ("signs", "swapped")}
        manager(folder).restore(0, state)
        assert_same(state, {name: own_state(rank())[name] for name in state})

        with mock.patch.object(job.Job, "place", return_value=job.ALONE):
            manager(folder).restore(0, state := {"same": None, "norm": None})
            same = own_state(0)["same"] | {"ordinals": {"of 0": 0, "of 1": 1}}
            assert_same(state, {"same": same, "norm": own_state(0)["norm"]})
            for name in own_state(0).keys() - state.keys():
                with pytest.raises(ValueError, match=f"{name} differed between the 2 ranks"):
                    manager(folder).restore(0, {name: None})
            manager(folder).restore(0, state := {}, rank=1)
            assert_same(state, own_state(1))


@processes
def test_replicas_resume_with_their_own_random_numbers():
    with shared_folder() as folder:
        run, checkpoints = Run(), manager(folder)
        torch.manual_seed(rank())
        random.seed(rank())
        checkpoints.save_async(2, run.train(2).objects())
        expected = run.train(2).snapshot()
        run = Run(seed=7)
        checkpoints.restore(2, run.objects())
        assert_same(run.train(2).snapshot(), expected)
        assert len(xm.mesh_reduce("draws", torch.rand(1).item(), set)) == 2
        assert len(xm.mesh_reduce("programs", tuple(_engine.fingerprints()), set)) == 1


@processes
def test_sigterm_to_one_replica():
    check_sigterm([1])


@processes
def test_replicas_with_a_process_group():
    import torch.distributed.checkpoint as dcp

    dist.init_process_group("xla", init_method="xla://")
    check_replicas_share_the_writing()
    with shared_folder() as folder:
        dcp.save({"a": GRID.to("xla")}, checkpoint_id=folder, planner=xc().SPMDSavePlanner())
        state = {"a": torch.zeros(8, 4).to("xla")}
        dcp.load(state, checkpoint_id=folder, planner=xc().SPMDLoadPlanner())
        assert_same(state["a"], GRID)
    dist.reduce(count := torch.ones(1), dst=1)  # like a gather of objects, only the root reads it
    dist.all_reduce(count)
    assert count.item() == 3


@processes
def test_processes_that_only_their_process_group_joins():
    with shared_folder() as folder:
        name, alone = str(rank()), mock.patch.object(job.Job, "place", return_value=job.ALONE)
        with alone:
            manager(folder).save(0, {name: 1})
        assert restored(folder, 0) == {"0": 1, "1": 1}


@threads
def test_threads_share_the_writing():
    check_replicas_share_the_writing()


@threads
def test_threads_restore_their_own_device():
    with shared_folder() as folder:
        xm.set_rng_state(rank())
        manager(folder).save(0, {"random": podling.RandomState(), "grid": GRID.to("xla")})
        xm.set_rng_state(7)
        state = {"random": podling.RandomState(), "grid": torch.zeros(8, 4).to("xla")}
        manager(folder).restore(0, state)
        assert (xm.get_rng_state(), state["grid"].device.index) == (rank(), rank())
        assert_same(state["grid"], GRID)


@threads
def test_sigterm_to_a_process_of_two_replicas():
    check_sigterm([1])
