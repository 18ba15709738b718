"""Copies and files keep values, strides and what tensors share."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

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


class Tagged(torch.Tensor):
    __slots__ = ("tag",)

    def new_empty(self, size):
        return torch.empty(size, dtype=self.dtype, device=self.device).as_subclass(Tagged)


@pytest.mark.parametrize("device", ["cpu", "xla"])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda it: torch.load(saved(it), weights_only=False)]
)
def test_copies_keep_subclasses_and_rare_dtypes(clone, device):
    row = torch.arange(4.0).to(device)
    tagged, pair = row[2:].as_subclass(Tagged), TwoTensor(row[:2] * 1, row[2:] * 1)
    tagged.tag = "kept"
    narrow = row.to(torch.float8_e4m3fn)
    row, tagged, pair, narrow = clone([row, tagged, pair, narrow])
    assert (type(pair), pair.b.tolist(), pair.device.type) == (TwoTensor, [2, 3], device)
    assert (narrow.dtype, narrow.float().tolist()) == (torch.float8_e4m3fn, [0, 1, 2, 3])
    row.neg_()
    assert (type(tagged), tagged.tag, tagged.cpu().tolist()) == (Tagged, "kept", [-2, -3])


def test_deepcopy_keeps_the_gradient_and_refuses_what_is_no_leaf():
    x = torch.ones(2, device="xla", requires_grad=True)
    (x * 3).sum().backward()
    twin = copy.deepcopy(x)
    x.grad.zero_()
    assert (twin.requires_grad, twin.grad.tolist()) == (True, [3, 3])
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(x * 2)


def test_a_sharded_tensor_that_was_imported_first_is_still_copied():
    result = run_python("""
        import copy, torch
        from torch.distributed._shard import sharded_tensor, sharding_spec
        from torch.testing._internal.distributed.fake_pg import FakeStore
        import podling

        torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
        ones = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu"]), 2)
        print(copy.deepcopy(ones).local_tensor().tolist())
    """)
    assert result.stdout == "[1.0, 1.0]\n", result.stderr


def test_torch_save_pickles_once(tmp_path):
    class Counted:
        times = 0

        def __reduce__(self):
            self.times += 1
            return list, ([torch.ones(1, device="xla")],)

    torch.save(counted := Counted(), tmp_path / "state.pt")
    assert counted.times == 1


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
