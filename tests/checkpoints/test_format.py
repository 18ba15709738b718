"""sample/ was saved in version 1 of the format by two hosts. It must always open: never make it
anew, but add another when the version changes."""

import pickle
import shutil

import pytest
import torch

from checkpoints.states import SAMPLE, Run, assert_same, manager, restored
from jobs import run_script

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


def test_a_later_version_is_refused(tmp_path):
    shutil.copytree(SAMPLE / "2", tmp_path / "2")
    index = pickle.loads((tmp_path / "2/.metadata").read_bytes())
    assert index.podling["version"] == 1
    index.podling["version"] = 2
    (tmp_path / "2/.metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(ValueError, match=r"has version 2 .* Upgrade Podling"):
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
