"""Copies and files keep values, strides and what tensors share."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
from support.parity import compiled_modules, compiles, no_fallback, run_python


def family(device):
    grid = torch.arange(12.0).view(3, 4).to(device)
    complex_row = torch.tensor([1 + 2j, 3 - 4j]).to(device)
    return {
        "grid": grid,
        "column": grid[1:, 2],
        "parameter": nn.Parameter(grid.t()),
        "images": torch.rand(2, 3, 2, 2, generator=torch.Generator().manual_seed(0)).to(
            device, torch.bfloat16, memory_format=torch.channels_last
        ),
        "conjugate": complex_row.conj(),
        "mask": torch.tensor([True, False]).to(device),
        "count": torch.tensor(7).to(device),
        "nothing": torch.empty(0, 3, device=device),
    }


def assert_is_family(tensors, device):
    expected = family("cpu")
    assert {t.device.type for t in tensors.values()} == {device}
    for change in (0, 100):
        tensors["grid"].add_(change)
        expected["grid"].add_(change)
        torch.testing.assert_close(
            tensors, expected, rtol=0, atol=0, check_device=False, check_stride=True
        )
    assert isinstance(tensors["parameter"], nn.Parameter)
    assert tensors["parameter"].requires_grad


def saved(data, save=torch.save, **keywords):
    file = io.BytesIO()
    save(data, file, **keywords)
    file.seek(0)
    return file


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("source", "map_location", "target"),
    [
        ("xla", None, "xla"),
        ("xla", "cpu", "cpu"),
        ("xla", {"xla:0": "cpu"}, "cpu"),
        ("xla", lambda storage, _: storage, "cpu"),
        ("cpu", "xla", "xla"),
        ("cpu", torch.device("xla", 0), "xla"),
    ],
)
def test_save_and_load(source, map_location, target, zipped):
    with no_fallback():
        file = saved(family(source), _use_new_zipfile_serialization=zipped)
        assert_is_family(torch.load(file, map_location, weights_only=zipped), target)


def test_a_mapped_file_loads_on_any_device(tmp_path):
    last = torch_xla.devices()[-1]
    torch.save(family("xla"), tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt", last, mmap=True)
    assert loaded["grid"].device == last
    assert_is_family(loaded, "xla")


def test_plain_pytorch_opens_the_files(tmp_path):
    torch.save(family("xla"), tmp_path / "torch.pt")
    xm.save(family("xla"), tmp_path / "xm.pt")
    result = run_python(f"""
        import os, sys, torch
        os.chdir({str(tmp_path)!r})
        for data in torch.load("torch.pt", "cpu", weights_only=True), torch.load("xm.pt"):
            data["grid"].neg_()
            print(data["column"].tolist(), data["column"].device)
        assert "podling" not in sys.modules
    """)
    assert result.stdout == "[-6.0, -10.0] cpu\n" * 2, result.stderr


def test_xm_save_writes_cpu_tensors_and_leaves_torch_save_alone():
    assert_is_family(torch.load(saved(family("xla"), xm.save)), "cpu")
    assert torch.load(saved(torch.ones(1).to("xla"))).is_xla


def test_a_failed_xm_save_keeps_the_older_file(tmp_path):
    path = tmp_path / "state.pt"
    xm.save(torch.ones(2).to("xla"), path)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        xm.save({"unpicklable": lambda: None}, path)
    assert torch.load(path).tolist() == [1, 1]
    assert list(tmp_path.iterdir()) == [path]


def test_saving_loading_and_copying_compile_nothing():
    tensors = {"weight": torch.rand(37, 5).to("xla") * 2}
    torch_xla.sync(wait=True)
    before = compiles()
    loaded = torch.load(saved(copy.deepcopy(tensors)))
    assert torch.equal(loaded["weight"].cpu(), tensors["weight"].cpu())
    assert compiles() == before


@pytest.mark.parametrize(
    "reopen", [lambda x: torch.load(saved(x)), lambda x: pickle.loads(pickle.dumps(x))]
)
def test_programs_do_not_see_loaded_tensors_as_bytes(reopen):
    weight = torch.rand(41, 3)
    loaded = reopen(weight.to("xla"))
    with compiled_modules() as modules:
        assert torch.equal((loaded.t() * 2).cpu(), weight.t() * 2)
    assert not any("ui8" in text for text in modules)


def test_deepcopy_keeps_sharing_within_the_copy_only():
    original = family("xla")
    original["second"] = original["grid"][1]
    original["grid"].note = "kept"
    twin = copy.deepcopy(original)
    twin["grid"].zero_()
    assert twin["second"].tolist() == [0, 0, 0, 0]
    assert original["second"].tolist() == [4, 5, 6, 7]
    assert twin["grid"].note == "kept"
    assert twin["column"].stride() == (4,)
    assert twin["conjugate"].tolist() == [1 - 2j, 3 + 4j]


def test_a_shallow_copy_shares_the_storage():
    row = torch.arange(6.0).to("xla")
    copy.copy(row[::2]).neg_()
    assert row.tolist() == [0, 1, -2, 3, -4, 5]


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_pickling_copies(dumps):
    original = torch.arange(6.0).view(2, 3).to("xla").t()
    twin = pickle.loads(dumps(original))
    assert (twin.device, twin.stride()) == (original.device, (1, 3))
    twin.add_(1)
    assert torch.equal(twin.cpu(), original.cpu() + 1)


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def test_safetensors(tmp_path):
    path = tmp_path / "model.safetensors"
    model = tied_model().to("xla")
    with pytest.raises(RuntimeError, match="share memory"):
        safetensors.torch.save_file(model.state_dict(), path)
    safetensors.torch.save_model(model, path)
    for device in ("cpu", "xla"):
        loaded = safetensors.torch.load_file(path, device=device)
        assert sorted(loaded) == ["0.weight", "1.bias"]
        assert loaded["1.bias"].device.type == device
        assert loaded["0.weight"].tolist() == model[0].weight.tolist()
    other = tied_model().to("xla")
    safetensors.torch.load_model(other, path)
    assert other[1].weight.tolist() == model[0].weight.tolist()


def test_training_resumes_from_a_checkpoint():
    def build():
        model = tied_model().to("xla")
        return model, torch.optim.Adam(model.parameters(), lr=0.1)

    def step(model, optimizer):
        optimizer.zero_grad()
        model[1](model[0].weight).square().sum().backward()
        optimizer.step()

    first, second = build(), build()
    step(*first)
    states = torch.load(saved([part.state_dict() for part in first], xm.save))
    for part, state in zip(second, states, strict=True):
        part.load_state_dict(state)
    step(*first)
    step(*second)
    torch.testing.assert_close(second[0][0].weight.cpu(), first[0][0].weight.cpu())
