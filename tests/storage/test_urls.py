import errno
import gc
import math
import os
import random
import sys
from pathlib import Path

import pytest

from podling_host.storage import gcs, urls

DATA = random.Random(0).randbytes(300_000)


@pytest.fixture(params=["local", "gs"])
def folder(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "größe [1]")
    return f"{request.getfixturevalue('bucket').url}/größe [1]"


def test_files_are_written_listed_read_and_removed(folder, tmp_path):
    assert not urls.exists(folder)
    assert urls.children(folder) == urls.files_below(folder) == {}
    urls.write(f"{folder}/a#1.bin", DATA)
    urls.write_with(f"{folder}/deep/b", lambda file: file.write(b"b"))
    urls.write(f"{folder}2/other", b"")
    assert list(urls.children(folder)) == ["a#1.bin", "deep"]
    assert list(urls.files_below(folder)) == ["a#1.bin", "deep/b"]
    assert urls.read(f"{folder}/a#1.bin", 5, 9) == DATA[5:9]
    urls.download(f"{folder}/a#1.bin", tmp_path / "copy", len(DATA))
    urls.upload(tmp_path / "copy", f"{folder}/deep/b")
    assert urls.read(f"{folder}/deep/b") == DATA
    urls.remove(f"{folder}/a#1.bin")
    with pytest.raises(FileNotFoundError, match="a#1"):
        urls.read(f"{folder}/a#1.bin")
    urls.remove(folder, recursive=True)
    assert not urls.exists(folder)
    assert urls.exists(f"{folder}2/other")


def test_a_failed_write_leaves_the_old_file(folder, monkeypatch):
    def fill(file):
        file.write(DATA)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(urls, "_BLOCK", 1 << 18)
    urls.write(f"{folder}/file", b"old")
    with pytest.raises(OSError, match="/file: No space left"):
        urls.write_with(f"{folder}/file", fill)
    gc.collect()
    assert list(urls.children(folder)) == ["file"]
    assert urls.read(f"{folder}/file") == b"old"


def test_a_url_survives_pathlib():
    assert urls.normalize(Path("gs://bucket/a/")) == "gs://bucket/a"
    assert urls.join("gs://bucket/", "a", "b") == "gs://bucket/a/b"


@pytest.mark.parametrize("kind", [429, 500, 502, 503, "cut", "reset", "stall"])
def test_passing_faults_are_retried(bucket, kind, tmp_path, monkeypatch):
    if kind == "stall":
        monkeypatch.setattr(gcs, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(urls, "_BLOCK", 1 << 18)
    times = 1 if kind == "stall" else 7  # more than gcsfs bears by itself
    faults = [bucket.fail(kind, times, "POST"), bucket.fail(kind, times, match="alt=media")]
    urls.write(f"{bucket.url}/file", DATA)
    urls.download(f"{bucket.url}/file", tmp_path / "copy", len(DATA))
    assert (tmp_path / "copy").read_bytes() == DATA
    assert [fault.hits for fault in faults] == [times, times]


@pytest.mark.parametrize("kind", [429, 503, "cut"])
def test_a_lasting_fault_is_reported_with_the_url(bucket, kind):
    urls.write(f"{bucket.url}/file", b"content")
    bucket.fail(kind, math.inf)
    with pytest.raises(OSError, match=f"cannot read {bucket.url}/file: gave up after retrying"):
        urls.read(f"{bucket.url}/file")
    assert bucket.pauses[4] > 4 * bucket.pauses[0]
    with pytest.raises(OSError, match="gave up"):
        urls.exists(f"{bucket.url}/file")


def test_http_is_retried_with_backoff(bucket):
    urls.write(f"{bucket.url}/file", DATA)
    bucket.fail(503, 2)
    bucket.fail("cut", 2)
    assert urls.read(f"{bucket.address}/{bucket.name}/file") == DATA
    assert len(bucket.pauses) == 4
    assert bucket.pauses == sorted(bucket.pauses)


@pytest.mark.parametrize("use", [urls.read, urls.exists, urls.children, urls.files_below, "write"])
def test_a_missing_bucket_says_how_to_create_it(bucket, use):
    with pytest.raises(OSError, match="gcloud storage buckets create gs://absent --location"):
        urls.write("gs://absent/a", b"x") if use == "write" else use("gs://absent/a")


def test_refusals_say_what_to_do(bucket, monkeypatch):
    bucket.fail(401)
    with pytest.raises(PermissionError, match=r"/a: this needs credentials.*default login"):
        urls.read(f"{bucket.url}/a")
    monkeypatch.setattr(gcs, "token", lambda: "google_default")  # the connection is made already
    bucket.fail(403)
    with pytest.raises(PermissionError, match=f"add-iam-policy-binding {bucket.url} "):
        urls.write(f"{bucket.url}/a", b"x")


def test_missing_gcsfs_says_what_to_install(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    with pytest.raises(OSError, match="pip install gcsfs"):
        urls.read(f"{bucket.url}/a")


def test_only_a_google_vm_may_ask_the_metadata_server(tmp_path, monkeypatch):
    for name in ("STORAGE_EMULATOR_HOST", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.setattr(gcs.tpu, "chips", list)
    monkeypatch.setattr(gcs, "PRODUCT_NAME", tmp_path / "product")
    assert gcs.token() == "anon"
    (tmp_path / "product").write_text("Google Compute Engine\n")
    assert gcs.token() == "google_default"
    (tmp_path / "product").write_text("ThinkPad\n")
    assert gcs.token() == "anon"
    (tmp_path / "application_default_credentials.json").write_text("{}")
    assert gcs.token() == "google_default"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", "http://127.0.0.1:1")
    assert gcs.token() == "anon"


def test_parent_and_child_both_read_after_a_fork(bucket):
    urls.write(f"{bucket.url}/file", DATA)
    child = os.fork()
    if child == 0:
        try:
            os._exit(urls.read(f"{bucket.url}/file") != DATA)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert urls.read(f"{bucket.url}/file") == DATA
