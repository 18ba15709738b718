"""Memory statistics, the disk cache and device traces, in this process."""

import gc
import stat

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr
from podling import _engine
from podling.runtime import disk_cache

MEGABYTE = 2**20


def used():
    gc.collect()
    torch_xla.sync(wait=True)
    return xm.get_memory_info()["bytes_used"]


def test_memory_follows_tensors():
    torch.ones(1, device="xla").add(1.5).item()  # the scalars stay on the device
    before = used()
    x = torch.ones(MEGABYTE, device="xla")
    for _ in range(3):
        x.add_(1.5)
        assert used() - before == pytest.approx(4 * MEGABYTE, abs=1000)
    del x
    assert used() - before == pytest.approx(0, abs=1000)

    info = xm.get_memory_info("xla:0")
    assert info["peak_bytes_used"] >= before + 4 * MEGABYTE
    assert info["kb_total"] == info["bytes_limit"] // 1024 > info["kb_free"] > 0


def test_memory_of_no_such_device():
    with pytest.raises(RuntimeError, match="xla:99 is out of range"):
        xm.get_memory_info("xla:99")
    with pytest.raises(ValueError, match="expected an xla device"):
        xm.get_memory_info("cpu")


@pytest.fixture
def no_cache_afterwards(monkeypatch):
    monkeypatch.setattr(disk_cache, "_chosen", None)
    yield
    _engine.set_disk_cache(None, False, 0, "")


@pytest.mark.usefixtures("no_cache_afterwards")
def test_cache_begins_at_any_time_and_is_private(tmp_path):
    torch_xla.sync()
    met.clear_counters()
    xr.initialize_cache(tmp_path / "absent", readonly=True)
    assert torch.ones(1013, device="xla").sum().item() == 1013
    folder = tmp_path / "new" / "cäche"
    xr.initialize_cache(folder)
    assert torch.ones(1019, device="xla").sum().item() == 1019
    assert met.counter_value("PersistentCacheMiss") == 2
    assert [it.name for it in tmp_path.iterdir()] == ["new"]
    assert [stat.S_IMODE(it.stat().st_mode) for it in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.usefixtures("no_cache_afterwards")
@pytest.mark.parametrize("readonly", [False, True])
def test_cache_refuses_what_is_no_folder(tmp_path, readonly):
    for path in ("", "gs://bucket/cache"):
        with pytest.raises(ValueError, match="initialize_cache: expected the path of a local"):
            xr.initialize_cache(path, readonly)
    (file := tmp_path / "file").write_text("mine")
    with pytest.raises(OSError, match=r"cannot use .* as a folder"):
        xr.initialize_cache(file, readonly)
    assert file.read_text() == "mine"


def test_the_cpu_plugin_has_no_device_trace():
    assert not _engine.start_device_trace()
    with pytest.raises(RuntimeError, match="no device trace is being recorded"):
        _engine.stop_device_trace()
