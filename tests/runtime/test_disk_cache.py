"""A second run of a job compiles nothing, with either client, and counts the same memory."""

import json
import sys
from pathlib import Path

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from support.jobs import run_script

pytestmark = pytest.mark.long
WIDTH = 512
WEIGHT_BYTES = 4 * WIDTH**2


@pytest.mark.parametrize("how", ["spmd", "replicas"])
def test_second_run(how, tmp_path):
    cache = tmp_path / "cache"

    def run():
        variables = {"CPU_NUM_DEVICES": 2, "XLA_PERSISTENT_CACHE_PATH": cache}
        done = run_script(__file__, how, tmp_path, **variables)
        assert done.returncode == 0, done.stderr
        return done.stderr, [json.loads(it.read_text()) for it in sorted(tmp_path.glob("*.json"))]

    _, first = run()
    assert len(first) == (1 if how == "spmd" else 2)
    assert any(it["misses"] for it in first)  # a rank may find what the other has just stored
    log, second = run()
    assert log == ""
    for cold, warm in zip(first, second, strict=True):
        assert warm["misses"] == 0
        assert warm["hits"] == cold["hits"] + cold["misses"]
        assert warm["values"] == cold["values"]
        assert warm["memory"] == cold["memory"]
        held = WEIGHT_BYTES // 2 if how == "spmd" else WEIGHT_BYTES
        assert warm["memory"][0] == pytest.approx(held, abs=10_000)
        assert warm["memory"][1] > 2.5 * held  # with the product, which is a temporary

    if how == "spmd":
        damaged = max(cache.iterdir(), key=lambda it: it.stat().st_size)
        whole = damaged.stat().st_size
        damaged.write_bytes(damaged.read_bytes()[:100])
        log, (third,) = run()
        assert "it is damaged. It is compiled again." in log
        assert (third["misses"], third["values"]) == (1, first[0]["values"])
        assert damaged.stat().st_size == pytest.approx(whole, rel=0.1)


def test_it_is_on_by_default_and_never_stops_a_job(tmp_path):
    code = (
        "import torch, torch_xla; print(torch.ones(2, device='xla').sum().item(),"
        " torch_xla.debug.metrics.counter_value('PersistentCacheHit'))"
    )

    def run(home, **variables):
        return run_script("-c", code, HOME=home, XLA_PERSISTENT_CACHE_PATH="", **variables)

    assert [run(tmp_path).stdout for _ in range(2)] == ["2.0 None\n", "2.0 1\n"]
    assert (tmp_path / ".cache/podling/programs").stat().st_mode & 0o777 == 0o700
    assert run(tmp_path, PODLING_CACHE_MB=0).stdout == "2.0 None\n"
    homeless = run("/dev/null")
    assert homeless.stdout == "2.0 None\n"
    assert "Set XLA_PERSISTENT_CACHE_PATH" in homeless.stderr


def job(_index, folder):
    weight = torch.eye(WIDTH).to("xla")
    if xr.is_spmd():
        xs.mark_sharding(weight, xs.get_1d_mesh("rows"), ("rows", None))
    for _ in range(3):
        weight.add_(xm.all_reduce("sum", weight @ weight.T), alpha=0.1)
        sums = weight.sum(1)  # the compiler chooses its sharding
        torch_xla.sync(wait=True)
    memory = xm.get_memory_info()
    outcome = {
        "memory": [memory["bytes_used"], memory["peak_bytes_used"]],
        "values": sums.tolist(),
        "hits": met.counter_value("PersistentCacheHit") or 0,
        "misses": met.counter_value("PersistentCacheMiss") or 0,
    }
    Path(folder, f"{xr.global_ordinal()}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    if sys.argv[1] == "spmd":
        xr.use_spmd()
        job(0, sys.argv[2])
    else:
        torch_xla.launch(job, (sys.argv[2],), "fork")
