import os
import pickletools
import signal
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_xla.core.xla_model as xm
from checkpoints.states import assert_same, files_in
from podling.checkpoint import torch_save
from podling.job import job
from podling_host.storage import urls
from torch_xla.utils import serialization


def test_each_tensor_gets_one_file_and_a_second_save_replaces_them(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    data = {"model": model.to("xla").state_dict(), "host": torch.ones(1), "step": 3}
    serialization.save(data, tmp_path / "a")
    assert files_in(tmp_path) == ["a", "a.tensors/tensor_0.pt", "a.tensors/tensor_1.pt"]
    loaded = serialization.load(tmp_path / "a")
    assert_same(loaded, data)
    assert loaded["model"]["0.weight"] is loaded["model"]["1.weight"]
    assert loaded["model"]["1.bias"].is_cpu
    assert loaded["model"]._metadata == data["model"]._metadata

    serialization.save([torch.ones(2).to("xla")], tmp_path / "a")
    assert files_in(tmp_path) == ["a", "a.tensors/tensor_2.pt"]
    assert_same(serialization.load(tmp_path / "a"), [torch.ones(2)])


@pytest.mark.parametrize("hosts", [1, 3], ids=["unrelated processes", "hosts of a job"])
def test_writers_that_share_a_disk(tmp_path, monkeypatch, hosts):
    states = [[torch.full((2,), 10.0 * i + j).to("xla") for j in range(4)] for i in range(3)]
    host = threading.local()
    monkeypatch.setattr(job, "process", lambda: job.Place(host.rank % hosts, hosts, 0, 1))

    def save_and_load(rank):
        host.rank = rank
        serialization.save(states[rank], tmp_path / "a")
        loaded = serialization.load(tmp_path / "a")
        assert_same(loaded, states[int(loaded[0][0]) // 10])

    with ThreadPoolExecutor(3) as pool:
        for _ in range(5):
            list(pool.map(save_and_load, range(3)))
            assert len(list(tmp_path.glob("a.tensors/tensor_*"))) == 4
    monkeypatch.undo()
    serialization.save(states[0][0], tmp_path / "a")
    assert len(files_in(tmp_path)) == 2


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    for name in ("a", "a.tensors/tensor_5.pt"):
        if (child := os.fork()) == 0:
            urls.write_with(tmp_path / name, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        os.waitpid(child, 0)
    elsewhere = [tmp_path / f".b.{'0' * 12}_1_1_{i:08}.partial" for i in range(2)]
    for file in elsewhere:
        file.touch()
    os.utime(elsewhere[0], (0, 0))
    assert len(files_in(tmp_path)) == 4

    def save_meanwhile(file):
        serialization.save(torch.ones(1).to("xla"), tmp_path / "a")
        torch_save.write(1, file)

    urls.write_with(tmp_path / "c", save_meanwhile)
    assert files_in(tmp_path) == [elsewhere[1].name, "a", "a.tensors/tensor_0.pt", "c"]


def test_references_are_named_as_in_torch_xlas_files(tmp_path):
    serialization.save(torch.ones(2).to("xla"), tmp_path / "a")
    with zipfile.ZipFile(tmp_path / "a") as archive:
        words = [word for _, word, _ in pickletools.genops(archive.read("archive/data.pkl"))]
    assert {"torch_xla.utils.serialization TensorReference", "tid"} < set(words)


def test_a_damaged_tensor_file_is_named(tmp_path):
    serialization.save(torch.ones(2).to("xla"), tmp_path / "a")
    file = tmp_path / "a.tensors" / "tensor_0.pt"
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(OSError, match=r"tensor_0\.pt is corrupt"):
        serialization.load(tmp_path / "a")


@pytest.mark.parametrize("save", [xm.save, serialization.save])
def test_any_url_of_fsspec(tmp_path, save):
    for url in (f"memory://{tmp_path.name}/a.pt", f"file://{tmp_path}/a.pt"):
        save({"a": torch.ones(2).to("xla")}, url)
        assert_same(serialization.load(url), {"a": torch.ones(2)})
