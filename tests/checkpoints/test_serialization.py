import pickletools
import zipfile

import pytest
import torch
from torch import nn

import torch_xla.core.xla_model as xm
from checkpoints.states import assert_same, files_in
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
