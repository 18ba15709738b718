"""sample/, by two hosts, and sample-values/ were saved in version 1 of the format, and sample-2/ by
two replicas in version 2. They must always open: never make one anew, but add another when the
version changes."""

import os
import pickle
import random
import shutil
import sys

import numpy as np
import pytest
import torch

from checkpoints.states import SAMPLE, Phase, Progress, Run, assert_same, manager, restored, values
from podling.checkpoint.files import Checkpoint
from support.jobs import run_script
from torch_xla.distributed.spmd import Mesh, get_1d_mesh

GRID = torch.arange(32.0).view(8, 4)


def test_the_sample_opens():
    assert manager(SAMPLE).all_steps() == [2]
    run = Run(seed=1)
    state = {**run.objects(), "grid": torch.zeros(8, 4).to("xla"), "step": 0}
    manager(SAMPLE).restore(2, state)
    assert_same([state["grid"], state["step"]], [GRID, 2])
    assert_same(run.model[0].weight.detach(), GRID / 32)
    moments = run.optimizer.state[run.model[0].weight]
    assert_same([moments["exp_avg"], moments["step"]], [-GRID, torch.tensor(2.0)])
    assert (run.schedule.last_epoch, run.optimizer.param_groups[0]["lr"]) == (2, 0.05)
    assert torch.xla.initial_seed() == torch.initial_seed() == 1234


def test_the_sample_of_values_opens():
    state = {"common": None, "progress": Progress()}
    manager(SAMPLE.with_name("sample-values")).restore(1, state)
    assert_same(state, values())


def test_the_sample_of_version_2_opens():
    for rank in (0, 1):
        manager(SAMPLE.with_name("sample-2")).restore(1, state := {}, rank=rank)
        assert_same(state, {"grid": GRID, "own": {(rank, 0.5): torch.full((2,), float(rank))}})


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)

    def __str__(self):
        return "key"


@pytest.mark.parametrize("place", ["value", "key"])
def test_no_function_in_a_checkpoint_is_called(tmp_path, place):
    call = MakesFolder(tmp_path / "called")
    part = {"note": call} if place == "value" else {call: 0}
    manager(tmp_path).save(0, {"weight": torch.ones(2), "part": part})
    state = {"weight": torch.zeros(2), "part": part}
    with pytest.raises(ValueError, match=r"names posix\.mkdir.*add_safe_globals"):
        manager(tmp_path).restore(0, state)
    assert not (tmp_path / "called").exists()
    assert_same(state["weight"], torch.zeros(2))
    manager(tmp_path).restore(0, state := {"weight": None})
    assert_same(state["weight"], torch.ones(2))


def test_no_function_in_an_index_is_called(tmp_path):
    manager(tmp_path).save(0, {"a": 1})
    (tmp_path / "0/.metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "called")))
    (tmp_path / f"0/__{'0' * 16}_0_0.distcp").touch()  # which a save looks up in the index
    with pytest.raises(OSError, match="no index of a checkpoint"):
        restored(tmp_path, 0)
    manager(tmp_path).save(1, {"a": 1})
    assert not (tmp_path / "called").exists()


def test_a_class_is_loaded_if_the_state_holds_it_or_it_is_declared_safe(tmp_path):
    saved = {"progress": [Progress(Phase.DECAY, 7)], "by phase": {Phase.DECAY: 1}}
    manager(tmp_path).save(0, saved)
    with pytest.raises(ValueError, match=r"names checkpoints\.states\.P"):
        restored(tmp_path, 0)
    manager(tmp_path).restore(0, state := {"progress": [Progress()], "by phase": {}})
    assert state == saved
    manager(tmp_path).restore(0, state := {"by phase": {Phase.WARMUP: 0}})
    assert_same(state["by phase"], saved["by phase"])
    with torch.serialization.safe_globals([Progress, Phase]):
        assert restored(tmp_path, 0) == saved


@pytest.mark.parametrize("module", ["podling._mesh", "podlings._mesh"])
def test_a_class_of_podlings_is_found_in_whichever_module_it_was(tmp_path, monkeypatch, module):
    with monkeypatch.context() as earlier:
        for name in {module.partition(".")[0], module} - sys.modules.keys():
            earlier.setitem(sys.modules, name, sys.modules[Mesh.__module__])
        earlier.setattr(Mesh, "__module__", module)
        manager(tmp_path).save(0, {"mesh": get_1d_mesh("saved")})
    state, refusal = {"mesh": get_1d_mesh("own")}, rf"names {module}\.Mesh"
    with pytest.raises(ValueError, match=refusal):
        restored(tmp_path, 0)
    if module != "podling._mesh":
        with pytest.raises(ValueError, match=refusal):
            manager(tmp_path).restore(0, state)
        return
    manager(tmp_path).restore(0, state)
    with torch.serialization.safe_globals([Mesh]):
        meshes = [state["mesh"], restored(tmp_path, 0)["mesh"]]
    assert [(type(it), it.axis_names) for it in meshes] == [(Mesh, ("saved",))] * 2


def test_generators_are_plain_data(tmp_path):
    saved = {"new": np.random.default_rng(1), "old": np.random.RandomState(2)}
    manager(tmp_path).save(0, saved | {"python": random.Random(3)})
    expected = [it.random() for it in (*saved.values(), random.Random(3))]
    assert [it.random() for it in restored(tmp_path, 0).values()] == expected


def test_damage_anywhere_in_the_index_is_noticed(tmp_path):
    manager(tmp_path).save(0, {"a": torch.ones(2), "b": 1})
    index = tmp_path / "0/.metadata"
    sound = index.read_bytes()
    flipped = (sound[:i] + bytes([sound[i] ^ 3]) + sound[i + 1 :] for i in range(len(sound)))
    for damaged in (*flipped, *(sound[:-count] for count in range(1, 40))):
        index.write_bytes(damaged)
        with pytest.raises(OSError, match="metadata is corrupt"):
            Checkpoint(str(index.parent))


def test_a_later_version_is_refused(tmp_path):
    shutil.copytree(SAMPLE / "2", tmp_path / "2")
    index = pickle.loads((tmp_path / "2/.metadata").read_bytes())
    assert index.podling["version"] == 1
    index.podling["version"] = 3
    (tmp_path / "2/.metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(ValueError, match=r"has version 3 .* Upgrade Podling"):
        restored(tmp_path, 2)


def test_the_index_holds_only_what_every_supported_torch_can_unpickle(tmp_path):
    manager(tmp_path).save(0, {"a": torch.ones(2).to("xla"), "b": 1})
    states, named = [], set()

    class Properties:
        def __setstate__(self, state):
            states.append(state)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}".removeprefix("torch.distributed.checkpoint."))
            return Properties if name == "TensorProperties" else super().find_class(module, name)

    with (tmp_path / "0/.metadata").open("rb") as file:
        Unpickler(file).load()
    assert [len(state) for state in states] == [5]
    kinds = ["", "BytesStorage", "ChunkStorage", "TensorStorage"]
    assert named == {
        *(f"metadata.{kind}Metadata" for kind in kinds),
        *("metadata.MetadataIndex", "metadata.TensorProperties", "metadata._MEM_FORMAT_ENCODING"),
        *("filesystem._StorageInfo", "torch.serialization._get_layout"),
        *("torch.Size", "torch.float32"),
    }


PLAIN = """
import sys, torch, torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

sys.modules["podling"] = sys.modules["torch_xla"] = None
folder, output = sys.argv[1:]
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
dcp.load({"model": model}, checkpoint_id=folder)

dcp_to_torch_save(folder, f"{output}/all.pt")
state = torch.load(f"{output}/all.pt", weights_only=False)
optimizer = torch.optim.Adam(model.parameters())
state["optimizer"]["state"] = {int(k): v for k, v in state["optimizer"]["state"].items()}
optimizer.load_state_dict(state["optimizer"])
again = {"model": model, "optimizer": optimizer, "step": state["step"]}
dcp.save(again, checkpoint_id=f"{output}/2")
"""


@pytest.mark.long
def test_plain_pytorch_opens_the_sample_and_podling_opens_what_that_saves(tmp_path):
    result = run_script("-c", PLAIN, SAMPLE / "2", tmp_path)
    assert result.returncode == 0, result.stderr
    expected = {key: restored(SAMPLE, 2)[key] for key in ("model", "optimizer", "step")}
    assert_same(restored(tmp_path, 2), expected)


@pytest.mark.long
def test_pytorch_reads_what_is_saved_today(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    manager(tmp_path).save(0, {"model": {"grid": GRID.to("xla")}, "step": 0})
    dcp_to_torch_save(tmp_path / "0", tmp_path / "all.pt")
    assert_same(torch.load(tmp_path / "all.pt"), {"model": {"grid": GRID}, "step": 0})
