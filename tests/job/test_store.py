"""Whoever else reaches the job's store can run no code on its ranks."""

import io
import os
import pickle
import socket
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from podling.checkpoint import coordinator
from podling.distributed import exchange
from podling.job import job, network, signing, unpickling
from podling.job.messages import Messages
from support.launches import Launcher, texts_of


class Code:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("sender", ["", "another"])
def test_a_message_under_another_key_is_refused(monkeypatch, sender):
    messages = Messages(dist.HashStore(), "round")
    monkeypatch.setenv("PODLING_JOB_KEY", sender)
    messages.put(1, b"hello")
    assert messages.get([1]) == [b"hello"]
    monkeypatch.setenv("PODLING_JOB_KEY", "ours")
    with pytest.raises(signing.ForgedError, match=r"round/1 .* one PODLING_JOB_KEY"):
        messages.get([1])


def test_nor_can_one_be_changed_or_moved(monkeypatch):
    monkeypatch.setenv("PODLING_JOB_KEY", "ours")
    messages = Messages(store := dist.HashStore(), "round")
    for rank in range(3):
        messages.put(rank, b"hello")
    store.set("round/1/0", store.get("round/0/0"))
    store.set("round/2/0", store.get("round/2/0").replace(b"hello", b"jello"))
    for rank in (1, 2):
        with pytest.raises(signing.ForgedError):
            messages.get([rank])


@pytest.fixture
def heard(monkeypatch):
    """What mesh_reduce makes of another rank's value."""
    two = SimpleNamespace(is_dry_run=False, place=lambda: job.Place(0, 2, 0, 1))
    monkeypatch.setattr(exchange, "job", SimpleNamespace(current=lambda: two))

    def hear(value):
        torch.save(value, file := io.BytesIO())
        monkeypatch.setattr(exchange, "gather", lambda _tag, own: [own, file.getvalue()])
        return exchange.mesh_reduce("tag", 0, list)[1]

    return hear


def test_with_no_key_mesh_reduce_takes_only_plain_data(heard, monkeypatch, tmp_path):
    monkeypatch.delenv("PODLING_JOB_KEY", raising=False)
    found = heard({"loss": np.float32(2), "rows": [torch.ones(1), np.arange(2)], "seen": {"a"}})
    assert (found["loss"], found["seen"]) == (2, {"a"})
    assert [it.tolist() for it in found["rows"]] == [[1], [0, 1]]
    with pytest.raises(TypeError, match=r"names posix\.mkdir\. Set PODLING_JOB_KEY"):
        heard(Code(tmp_path / "made"))
    assert not (tmp_path / "made").exists()
    monkeypatch.setenv("PODLING_JOB_KEY", "ours")
    assert heard(job.ALONE) == job.ALONE


def test_checkpoints_exchange_no_code(tmp_path):
    with pytest.raises(unpickling.NotAllowedError):
        coordinator._load(pickle.dumps(Code(tmp_path / "made")))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("host", "resolved", "expected"),
    [
        ("first", "127.0.1.1", "127.0.0.7"),  # Debian's /etc/hosts
        ("first", None, "127.0.0.7"),  # a pod whose name Kubernetes has yet to publish
        ("192.0.2.9", "192.0.2.9", "127.0.0.7"),  # translated
        ("0.0.0.0", "0.0.0.0", "127.0.0.7"),
        ("127.0.0.5", "127.0.0.5", "127.0.0.5"),
        ("localhost", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_the_store_listens_on_one_address(monkeypatch, host, resolved, expected):
    def resolve(name, *_, **__):
        if name == host and resolved is None:
            raise socket.gaierror
        return [(socket.AF_INET, 0, 0, "", (resolved if name == host else name, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(network, "_address_towards_any", lambda hosts: "127.0.0.7")
    monkeypatch.setenv("PODLING_HOSTS", f"{host},second")
    monkeypatch.setenv("PODLING_HOST_INDEX", "0")
    with network.listen(network.store_address()[0], 0) as listener:
        assert listener.getsockname()[0] == expected


def test_the_launcher_gives_each_job_a_key_and_logs_none(tmp_path):
    podling = Launcher(tmp_path)
    script = "import os; k = os.environ['PODLING_JOB_KEY']; print(k, k[::-1])"
    runs = [podling("run", "--simulate", "2x1", sys.executable, "-c", script) for _ in range(2)]
    keys = [{text.split()[-1][::-1] for text in texts_of(run.stdout)} for run in runs]
    (first,), (second,) = keys
    assert (len(first), first == second) == (64, False)
    assert first[::-1] in podling.logs()
    stored = [it.read_bytes() for it in tmp_path.rglob("*") if it.is_file()]
    assert not any(first.encode() in it for it in stored)
