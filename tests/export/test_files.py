"""An export's folder: saving, loading, and what must never happen then."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from podling.export import files
from support.exports import call, export, run_in_jax
from torch_xla import stablehlo
from torch_xla.stablehlo import StableHLOGraphModule

# Written by the first release of format 1. Never write it again: a new format adds a folder.
SAMPLE = Path(__file__).with_name("format_1")
IDS = torch.tensor([2, 0, 1])
long = pytest.mark.long


def expected(ids):
    """The sample's model, whose table holds (-2, -1), (0, 1) and (2, 3), in bfloat16."""
    rows = torch.arange(-2.0, 4).view(3, 2)[ids]
    return {"logits": rows.erf() + torch.tensor([0.5, -0.5]), "positive": rows[rows > 0]}


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "export"))


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def save_array(path, array):
    with path.open("wb") as file:
        np.save(file, array)


def test_the_sample_opens():
    module = StableHLOGraphModule.load(SAMPLE)
    for _ in range(2):
        found = call(module, IDS)
    assert found.pop("calls") == 2
    torch.testing.assert_close(found, expected(IDS))


@long
def test_the_sample_runs_in_jax(folder):
    logits, positive, _, calls, count = run_in_jax(folder, IDS)
    torch.testing.assert_close({"logits": logits, "positive": positive[:count]}, expected(IDS))
    assert calls == 1


def test_saving_again_gives_the_same_files(tmp_path):
    StableHLOGraphModule.load(SAMPLE).save("memory://exports/sample")
    StableHLOGraphModule.load("memory://exports/sample").save(tmp_path)
    assert contents(tmp_path) == contents(SAMPLE)


def contents(folder):
    return {it.relative_to(folder): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def test_weights_can_be_replaced(folder):
    save_array(folder / "data/bias", np.array([1.5, 0.5], ">f4"))
    found = call(StableHLOGraphModule.load(folder), IDS)
    torch.testing.assert_close(found["logits"], expected(IDS)["logits"] + 1)


def test_nothing_is_unpickled(folder):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    save_array(folder / "data/bias", np.array([Payload()]))
    with pytest.raises(ValueError, match=r"data/bias: Object arrays"):
        StableHLOGraphModule.load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "context"),
    [
        ("builtins.dict", json.dumps([{"__enum__": True, "fqn": "payload:A", "name": "a"}] * 3)),
        (
            "collections.defaultdict",
            {"default_factory_module": "payload", "default_factory_name": "A", "dict_context": []},
        ),
        ("payload.A", '["a", "b", "c"]'),
    ],
)
def test_nothing_is_imported(folder, monkeypatch, kind, context):
    (folder / "payload.py").write_text("A = None")
    monkeypatch.syspath_prepend(folder)

    def rename(meta):
        protocol, node = json.loads(meta["output_pytree_spec"])
        node |= {"type": kind, "context": context}
        meta["output_pytree_spec"] = json.dumps([protocol, node])

    edit(folder / "functions/forward.meta", rename)
    assert len(StableHLOGraphModule.load(folder)(IDS)) == 3
    assert "payload" not in sys.modules


def test_names_stay_inside_the_folder(folder):
    shutil.copy(folder / "data/bias", folder.parent / "outside")
    meta = folder / "functions/forward.meta"
    meta.write_text(meta.read_text().replace('"bias"', '"../../outside"'))
    with pytest.raises(FileNotFoundError, match=r"data/\.\.%2F\.\.%2Foutside"):
        StableHLOGraphModule.load(folder)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("data/bias", halve, "data/bias"),
        ("data/bias", Path.unlink, "data/bias: there is no such file"),
        ("data/bias", lambda it: save_array(it, np.ones(2)), r"float64\[2\].* float32\[2\]"),
        ("functions/forward.bytecode", halve, "forward.bytecode: its SHA-256"),
        ("functions/forward.meta", halve, "forward.meta"),
        ("functions/forward.meta", Path.unlink, "has no functions/"),
        ("functions/forward.meta", lambda it: it.write_text("{}"), "lacks 'name'"),
        (
            "functions/forward.meta",
            lambda it: edit(it, lambda meta: meta["output_signature"][0].update(shape=[9])),
            "not those of its bytecode",
        ),
        ("manifest.json", Path.unlink, "do not agree"),
        ("manifest.json", lambda it: it.write_text('{"format": 2}'), "format 2.*Upgrade"),
    ],
)
def test_damage_is_named(folder, name, damage, message):
    damage(folder / name)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        StableHLOGraphModule.load(folder)


def test_a_failed_save_leaves_the_old_export(folder, monkeypatch):
    write = files._write

    def fill_the_disk(content, file):
        if isinstance(content, bytes):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(content, file)

    module = StableHLOGraphModule.load(folder)
    module(IDS)
    monkeypatch.setattr(files, "_write", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        module.save(folder)
    assert contents(folder) == contents(SAMPLE)


@long
def test_a_folder_with_no_manifest_opens(tmp_path):
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    stablehlo.save_torch_model_as_stablehlo(model, (x,), tmp_path)
    (tmp_path / "manifest.json").unlink()
    torch.testing.assert_close(call(StableHLOGraphModule.load(tmp_path), x), model(x))
    text = (tmp_path / "functions/forward.meta").read_text()
    meta = json.loads(text, object_hook=stablehlo.stablehlo_obj_hook)
    assert meta.input_locations[0] == stablehlo.InputLocation.parameter("weight")
    assert torch.utils._pytree.treespec_loads(meta.input_pytree_spec).num_leaves == 1


@long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.complex64, torch.bool])
def test_odd_names_and_dtypes(dtype, tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = torch.nn.ModuleDict({"a/b %0 é": torch.nn.Module()})
            self.parts["a/b %0 é"].register_buffer("w", torch.randn(2, 3).to(dtype).t(), False)

        def forward(self):
            return self.parts["a/b %0 é"].w.to(torch.complex64)

    model = Model()
    export(model).save(tmp_path)
    torch.testing.assert_close(call(StableHLOGraphModule.load(tmp_path)), model())


@long
def test_weights_may_come_later(tmp_path):
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    export(model, x).save(tmp_path, stablehlo.StableHLOExportOptions(save_weights=False))
    with pytest.raises(RuntimeError, match="has no weight weight"):
        StableHLOGraphModule.load(tmp_path)(x)

    hollow = torch.nn.Linear(3, 2, device="meta"), x.to("meta")
    with pytest.raises(RuntimeError, match=r"meta device.*export_weights=False"):
        export(*hollow)
    export(*hollow, export_weights=False).save(tmp_path)
    for name, weight in model.state_dict().items():
        save_array(tmp_path / "data" / name, weight.numpy())
    torch.testing.assert_close(call(StableHLOGraphModule.load(tmp_path), x), model(x))
