"""`podling fit` from the outside, with XLA's CPU compiler and, if it is installed, the GPU's."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from podling.dry_run import targets
from podling_host.storage import urls
from support.isolation import needs_isolation, snapshot
from support.jobs import environment, run_script

pytestmark = [pytest.mark.long, needs_isolation]
JOBS = Path(__file__).with_name("fit_jobs.py")
needs_plugin = pytest.mark.skipif(
    not targets.parse("h100-1").plugin.find(), reason="pip install jax-cuda13-pjrt"
)


def fit(folder, options, *job):
    command = [sys.executable, "-m", "podling_cli", "fit", *options.split(), "--"]
    command += [sys.executable, *(job if JOBS in job else [JOBS, *job])]
    return subprocess.run(
        command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=1800
    )


def answer(folder, options, *job, status=0):
    run = fit(folder, f"{options} --estimate --json", *job)
    assert run.returncode == status, run.stderr
    return json.loads(run.stdout)


@pytest.mark.parametrize(("devices", "job"), [(1, ["measured", "alone"]), (4, ["measured_spmd"])])
def test_agrees_with_a_real_run(devices, job, tmp_path):
    found = answer(tmp_path, f"--target v5e-{devices}", *job)
    # Then the allocator gives back what is freed, and the operating system's count is the truth.
    run = run_script(
        JOBS, *job, CPU_NUM_DEVICES=devices, MALLOC_MMAP_THRESHOLD_=65536, timeout=1800
    )
    assert run.returncode == 0, run.stderr
    real, step = json.loads(run.stdout), found["step"]["memory"]
    assert step["argument_bytes"] == real["argument_bytes"]
    assert step["peak_bytes"] == pytest.approx(real["resident_bytes"], rel=0.15)
    assert found["memory"]["peak_bytes"] == pytest.approx(real["counted_bytes"], rel=0.01)

    assert (found["estimate"], found["devices_used"], found["notes"]) == (True, devices, [])
    table = next(it for it in found["largest_tensors"] if it["name"] == "0.weight")
    assert (table["count"], table["shape_per_device"]) == (2, [2**19, 16 // devices])
    products = 6 * 2 * 2**14 * 16 * 1024
    assert products <= found["step"]["flops_per_device"] * devices < 1.25 * products
    assert bool(found["step"]["collective_bytes_per_device"]) == (devices > 1)


def test_replicas_on_a_pod_that_read_and_save(tmp_path):
    older = [tmp_path / name for name in ("log_w.txt", "log_a.txt", "model.pt")]
    for path in older:
        path.write_text("from a real run")
    found = answer(tmp_path, "--target v5e-16 --price 1.5 --steps 1000000000", "replicas")
    assert (found["mode"], found["devices_used"], found["notes"]) == ("replicas", 16, [])
    assert found["step"]["collective_bytes_per_device"]["all-reduce"] == pytest.approx(
        256 * 128 * 4, abs=8
    )
    assert found["cost"]["least"] == pytest.approx(
        found["step"]["flops_per_device"] / 197e12 * 1e9 / 3600 * 16 * 1.5
    )
    line = next(i for i, it in enumerate(JOBS.read_text().splitlines(), 1) if "# the read" in it)
    assert found["unknown_reads"] == [f"{JOBS}:{line}"]

    assert [path.read_text() for path in older] == ["from a real run"] * 3
    assert set(tmp_path.iterdir()) == set(older)
    assert found["skipped_saves"] == [str(tmp_path / "steps")]


def test_ddp_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port}".split()
    found = answer(tmp_path, "--target v5e-8", *torchrun, JOBS, "ddp")
    assert found["step"]["collective_bytes_per_device"]["all-reduce"] == pytest.approx(
        65 * 64 * 4, abs=8
    )
    assert (found["devices_used"], found["notes"], found["unknown_reads"]) == (8, [], [])


def save_programs(path, monkeypatch):
    path.write_text("from an earlier run\n")
    monkeypatch.setenv("XLA_SAVE_TENSORS_FILE", path.name)
    monkeypatch.setenv("XLA_SAVE_TENSORS_FMT", "stablehlo")
    return lambda: re.findall(r"## BEGIN_GRAPH\n(.*?)## END_GRAPH", path.read_text(), re.S)


@pytest.mark.parametrize("compiler", ["cpu", pytest.param("cuda", marks=needs_plugin)])
def test_h100s(compiler, tmp_path, monkeypatch):
    saved = save_programs(tmp_path / "programs.txt", monkeypatch)
    (tmp_path / "hlo").mkdir()
    for name in ("step-7.hlo", "step-mine.hlo"):
        (tmp_path / "hlo" / name).write_text("from an earlier run")
    options = "--target h100-8 --json --hlo hlo" + " --estimate" * (compiler == "cpu")
    run = fit(tmp_path, options, "on_h100s")
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert (found["compiler"], found["devices_used"], found["notes"]) == (compiler, 8, [])
    assert found["step"]["memory"]["temporary_bytes"] > 0
    products = 2 * 2 * 4096 * 128 * 256
    assert products <= found["step"]["flops_per_device"] * 8 < 1.25 * products
    assert found["step"]["collective_bytes_per_device"]["all-reduce"] == 128 * 128 * 4

    assert "tf.aliasing_output" in saved()[-1]
    assert {it.name for it in (tmp_path / "hlo").iterdir()} == {"step-0.hlo", "step-mine.hlo"}
    hlo = (tmp_path / "hlo/step-0.hlo").read_text()
    assert "is_scheduled=true" in hlo
    assert "f32[1024,128]" in hlo
    assert ("gemm" in hlo or "cublas" in hlo) == (compiler == "cuda")


@needs_plugin
def test_replicas_on_h100s(tmp_path):
    run = fit(tmp_path, "--target h100-8 --hlo hlo", "replicas_on_h100s")
    assert run.returncode == 0, run.stderr
    assert "The figures are the GPU compiler's." in run.stdout
    assert "16 KiB all-reduce" in run.stdout
    # A matrix would get a layout that depends on the rest of the program.
    assert "f32[4096]{0} all-reduce" in (tmp_path / "hlo/step-0.hlo").read_text()


def test_the_program_that_ends_a_dry_run_is_saved(tmp_path, monkeypatch):
    saved = save_programs(tmp_path / "programs.txt", monkeypatch)
    found = answer(tmp_path, "--target h100-8 --hlo hlo", "too_large_to_split", status=1)
    assert "tensor<1048576x1048576xf32>" in saved()[-1]
    assert found["notes"][-1].startswith("No HLO was left in hlo")


def test_refuses_what_is_too_large_without_allocating_it(tmp_path):
    run = fit(tmp_path, "--target v5e-8 --estimate", "too_large")
    assert run.returncode == 1, run.stderr
    assert run.stdout.startswith("Does not fit on v5e-8: at least 24 GiB of 16 GiB on each device.")
    assert "8 GiB  3 x f32 [65536, 32768], whole, shaped like weight" in run.stdout
    assert "podling.parallelize" in run.stdout
    assert "Only the temporaries" not in run.stdout
    assert "uses 1 of the 8 devices" in run.stdout


def test_an_estimate_says_when_only_its_temporaries_are_too_large(tmp_path):
    found = answer(tmp_path, "--target v5e-1", "large_activations", status=1)
    assert "Only the temporaries are too large" in found["notes"][0]


def test_a_script_that_refuses_nan(tmp_path):
    run = fit(tmp_path, "--target v5e-1 --estimate", "refuses_nan")
    assert (run.returncode, run.stdout) == (2, "")
    for part in ("failed with status 1", "| the loss is not finite", "pass --placeholder 1"):
        assert part in run.stderr
    found = answer(tmp_path, "--target v5e-1 --placeholder 1", "refuses_nan")
    assert "Every step compiled a new program" in found["notes"][0]


def test_a_script_reads_back_what_it_saves_and_only_podlings_outputs_stay(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.pt").write_text("from a real run")
    before = snapshot(tmp_path / "out")
    found = answer(tmp_path, "--target v5e-1", "saves_and_loads")
    assert (found["notes"], found["unknown_reads"], found["skipped_saves"]) == ([], [], [])
    assert snapshot(tmp_path / "out") == before
    assert {it.name for it in tmp_path.iterdir()} == {"out", "logs"}
    assert "## BEGIN_GRAPH" in (tmp_path / "logs/programs.txt").read_text()
    assert list((tmp_path / "logs/xla").glob("*after_optimizations*"))


def test_a_script_reads_a_bucket_and_goes_on_without_saving_there(tmp_path, bucket):
    urls.write(f"{bucket.url}/last.pt", b"real")
    bucket.requests.clear()
    found = answer(tmp_path, "--target v5e-1 --network", "uses_a_bucket", bucket.url)
    assert found["skipped_saves"] == [f"{bucket.url}/{it}" for it in ("last.pt", "parts", "steps")]
    assert found["notes"] == []
    assert {it.split()[0] for it in bucket.requests} == {"GET"}


@pytest.mark.parametrize(
    ("job", "message"),
    [("never_steps", "the script never stepped"), ("saves_by_itself", "in save_weights(), from")],
)
def test_gives_no_answer(job, message, tmp_path):
    run = fit(tmp_path, "--target v5e-1 --estimate", job)
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr
    assert list(tmp_path.iterdir()) == []
