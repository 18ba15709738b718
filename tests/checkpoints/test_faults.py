"""Whatever goes wrong in storage, the checkpoint before stays whole."""

import contextlib
import math
import resource
import signal

import pytest
import torch

import torch_xla.core.xla_model as xm
from checkpoints.states import assert_same, files_in, manager, restored
from podling_host.storage import urls
from support.jobs import run_script
from torch_xla.utils import serialization

pytestmark = pytest.mark.long


def state(value, size=100_000):
    return {"weight": torch.full((size,), float(value)).to("xla"), "step": value}


@contextlib.contextmanager
def full_disk():
    """The kernel refuses to grow a file past 64 KiB, in the middle of a write."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (65536, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("step", [1, 2], ids=["same step", "next step"])
def test_a_full_disk(tmp_path, step):
    checkpoints = manager(tmp_path, max_to_keep=1)
    checkpoints.save(1, state(1))
    before = files_in(tmp_path)
    with full_disk():
        assert checkpoints.save_async(step, state(2))
        with pytest.raises(OSError, match=f"cannot write {tmp_path}/{step}/.*: File too large"):
            checkpoints.save_async(3, state(3))
    assert files_in(tmp_path) == before
    assert_same(restored(tmp_path, 1), state(1))
    checkpoints.save(3, state(3))
    assert checkpoints.all_steps() == [3]


@pytest.mark.parametrize("save", [xm.save, serialization.save])
def test_a_full_disk_under_a_single_file(tmp_path, save):
    save(state(1), tmp_path / "a.pt")
    before = files_in(tmp_path)
    with full_disk(), pytest.raises(OSError, match="File too large") as raised:
        save({"small": torch.ones(1).to("xla"), **state(2)}, tmp_path / "a.pt")
    assert f"{tmp_path}/a.pt" in str(raised.value)
    assert files_in(tmp_path) == before
    assert_same(serialization.load(tmp_path / "a.pt"), state(1))


@pytest.mark.parametrize("step", [1, 2], ids=["same step", "next step"])
@pytest.mark.parametrize("file", ["distcp", "metadata"])
def test_a_failed_upload(bucket, file, step):
    url = f"{bucket.url}/run"
    checkpoints = manager(url, max_to_keep=1)
    checkpoints.save(1, state(1))
    bucket.fail(503, times=math.inf, match=rf"/upload.*\.{file}")
    with pytest.raises(OSError, match=rf"cannot write {url}/{step}/.*{file}: gave up"):
        checkpoints.save(step, state(2))
    assert checkpoints.all_steps() == [1]
    assert_same(restored(url, 1), state(1))

    bucket.heal()
    checkpoints.save(3, state(3))
    assert [name[:2] for name in urls.files_below(url) if ".lease" not in name] == ["3/", "3/"]


@pytest.mark.parametrize("fault", [429, 503, "reset"])
def test_passing_faults_are_retried(bucket, fault):
    url = f"{bucket.url}/run"
    upload = bucket.fail(fault, times=8, match="upload_id")
    manager(url).save(1, state(1))
    download = bucket.fail(fault, times=8, match="/download")
    assert_same(restored(url, 1), state(1))
    assert upload.hits == download.hits == 8


@pytest.mark.parametrize("fault", ["cut", "flip"])
def test_a_damaged_download_is_read_again(bucket, fault):
    manager(bucket.url).save(1, state(1))
    download = bucket.fail(fault, match="/download.*distcp")
    assert_same(restored(bucket.url, 1), state(1))
    assert download.hits == 1


def test_a_checkpoint_of_many_tensors_takes_few_requests(bucket):
    manager(bucket.url).save(1, {"parts": [torch.ones(2) for _ in range(50)]})
    assert len(restored(bucket.url, 1)["parts"]) == 50
    assert len(bucket.downloads()) == 2


def test_a_missing_bucket_is_not_taken_for_a_new_run(bucket):
    with pytest.raises(OSError, match="gcloud storage buckets create"):
        manager("gs://no-such-bucket/run").all_steps()


def test_a_bucket_that_forbids_deleting_still_takes_checkpoints(bucket, caplog):
    checkpoints = manager(bucket.url, max_to_keep=1)
    checkpoints.save(1, state(1))
    bucket.fail(403, times=math.inf, method="DELETE")
    checkpoints.save(2, state(2))
    assert checkpoints.all_steps() == [1, 2]
    assert "could not be removed" in caplog.text


@pytest.mark.parametrize("save", [xm.save, serialization.save])
def test_single_files_in_a_bucket(bucket, save):
    url = f"{bucket.url}/déjà/model.pt"
    bucket.fail(503, times=2, match="upload_id")
    save(state(1, 5_000_000), url)  # more than one piece of an upload
    bucket.fail(403, times=math.inf, match="/upload")
    with pytest.raises(PermissionError, match=url):
        save(state(2), url)
    assert_same(serialization.load(url), state(1, 5_000_000))


def flip(data):
    return data[:200_000] + bytes([data[200_000] ^ 1]) + data[200_001:]


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.distcp", flip, "distcp is corrupt: the bytes of weight"),
        ("*.distcp", lambda data: data[:-10], "distcp is corrupt"),
        ("*.distcp", None, "distcp: there is no such file"),
        (".metadata", lambda data: data[:-10], "metadata is corrupt"),
    ],
)
def test_a_corrupt_checkpoint_is_named_and_changes_nothing(tmp_path, pattern, damage, message):
    manager(tmp_path).save(1, state(1))
    (file,) = (tmp_path / "1").glob(pattern)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    target = state(0)
    with pytest.raises(OSError, match=message):
        manager(tmp_path).restore(1, target)
    assert_same(target, state(0))


def test_a_script_waits_for_its_last_saves_and_fails_with_them(bucket):
    script = f"""
import sys, time, torch
from podling_host.storage import urls
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

write_with = urls.write_with
urls.write_with = lambda *arguments: time.sleep(1) or write_with(*arguments)
for name in ("allowed", "forbidden"):
    CheckpointManager(f"{bucket.url}/{{name}}", 1).save_async(1, {{"a": torch.ones(2)}})
"""
    bucket.fail(403, times=math.inf, match="/upload.*forbidden")
    result = run_script("-c", script)
    assert result.returncode == 1
    assert "The checkpoint of step 1 was not saved" in result.stderr
    assert_same(restored(f"{bucket.url}/allowed", 1), {"a": torch.ones(2)})
