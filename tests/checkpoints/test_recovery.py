"""Pod jobs that are interrupted end with exactly the weights of one that is not."""

import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from checkpoints.states import assert_same, manager, restored
from podling_host.storage import urls
from support.jobs import environment, run_script
from torch_xla.utils import serialization

pytestmark = pytest.mark.long

JOB = Path(__file__).parent / "pod_job.py"
EXAMPLE = Path(__file__).parents[2] / "examples" / "frames_from_bucket/train.py"
KILLS = 10


@pytest.fixture
def frames(bucket, tmp_path, monkeypatch):
    """Ten videos each of reddish and bluish noise, of which four are held out."""
    from PIL import Image

    from podling.data.pack.options import Options
    from podling.data.pack.writer import pack

    monkeypatch.setenv("PODLING_DATA_CACHE", str(tmp_path / "cache"))
    noise = random.Random(0)
    for video in range(20):
        folder = tmp_path / "frames" / ("red", "blue")[video % 2] / f"video{video}"
        folder.mkdir(parents=True)
        for frame in range(5):
            pixels = [noise.randrange(128) + 127 * (i % 3 == video % 2 * 2) for i in range(192)]
            Image.frombytes("RGB", (8, 8), bytes(pixels)).save(folder / f"{frame}.png")
    pack(tmp_path / "frames", f"{bucket.url}/frames", Options(test_fraction=0.2, shard_size=30_000))
    return f"{bucket.url}/frames"


def machine(folder):
    """The variables of a host with a new disk."""
    (folder / "home").mkdir(parents=True)
    # Beside the test's own folder: a loader's worker has a socket there, whose path must be short.
    own = next(it for it in folder.parents if it.name.startswith("test_"))
    short = tempfile.mkdtemp(dir=own.parent)
    caches = {"XDG_CACHE_HOME": folder / "cache", "PODLING_DATA_CACHE": folder / "cache" / "data"}
    return {"HOME": folder / "home", "XDG_STATE_HOME": folder, "TMPDIR": short, **caches}


def test_a_job_that_is_killed_at_ten_random_moments(bucket, frames, tmp_path):
    def run(name, plan):
        result = run_script(
            *("-m", "podling_cli", "run", "--simulate", "2x2", "--max-restarts", len(plan), "--"),
            *(sys.executable, JOB, frames, f"{bucket.url}/{name}", json.dumps(plan)),
            timeout=3000,
            **machine(tmp_path / name),
        )
        log = result.stdout + result.stderr
        assert result.returncode == 0, log
        return log

    dice = random.Random(6)  # six steps always complete a save, so the job gets on
    plan = [
        {
            "host": dice.randrange(2),
            "kind": kind,
            "count": dice.randint(6, 9) if kind == "step" else dice.randint(1, 4),
            "delay": dice.uniform(0, 0.01),
        }
        for kind in ["step", "save"] * (KILLS // 2)
    ]
    plan.append({"host": 1, "kind": "step", "count": 4, "number": signal.SIGTERM})
    run("calm", [])
    log = run("stormy", plan)

    assert re.findall(r"striking in a (\w+)", log) == [it["kind"] for it in plan]
    starts = [int(it) for it in re.findall(r"starting after step (\d+)", log)]
    assert len(starts) == len(plan) + 1
    assert starts == sorted(starts)
    assert len(set(starts)) > KILLS // 2
    assert f"SIGTERM: step {starts[-1]} is saved" in log
    assert manager(f"{bucket.url}/stormy").all_steps() == [120]
    stormy, calm = (restored(f"{bucket.url}/{name}", 120) for name in ("stormy", "calm"))
    assert_same(stormy, calm)
    assert len(urls.files_below(f"{bucket.url}/stormy")) == 3  # the index, and each host's file


@contextlib.contextmanager
def example_on_two_hosts(addresses, folder, frames, output):
    with socket.create_server((addresses[0], 0)) as free:
        pod = {"PODLING_HOSTS": ",".join(addresses), "PODLING_PORT": free.getsockname()[1]}
    command = [sys.executable, EXAMPLE, "--data", frames, "--output", output, "--model", "tiny"]
    command += ["--image-size=8", "--batch-size=4", "--epochs=3", "--lr=0.02", "--workers=0"]
    hosts = []
    try:
        for i in range(2):
            own = {**pod, **machine(folder / str(i)), "PODLING_HOST_INDEX": i, "CPU_NUM_DEVICES": 1}
            with (folder / f"{i}.log").open("w") as log:
                hosts.append(
                    subprocess.Popen(
                        [*command, "--save-every=4"],
                        env=environment(**own),
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
                )
        yield hosts
    finally:
        switch_off(hosts)


def switch_off(hosts):
    for host in hosts:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(host.pid, signal.SIGKILL)
    for host in hosts:
        host.wait()


def test_the_example_whose_hosts_all_vanish_with_their_disks(bucket, frames, tmp_path):
    def run(name, addresses, output, until=None):
        record = bucket.record
        output = f"{bucket.url}/{output}"
        with example_on_two_hosts(addresses, tmp_path / name, frames, output) as hosts:

            def record_and_strike(*request):
                line = record(*request)
                if until and re.search(until, line):
                    switch_off(hosts)
                return line

            bucket.record = record_and_strike
            statuses = [host.wait(1200) for host in hosts]
            bucket.record = record
        log = "".join(file.read_text() for file in sorted((tmp_path / name).glob("*.log")))
        assert statuses == [-signal.SIGKILL if until else 0] * 2, log
        return log

    calm = run("calm", ["127.0.0.1", "127.0.0.1"], "calm")
    assert "test accuracy: 100.0% of 20 frames" in calm
    run("before", ["127.0.0.2", "127.0.0.3"], "stormy", until=r"/upload.*stormy/16/.*distcp")
    after = run("after", ["127.0.0.4", "127.0.0.5"], "stormy")
    assert "resuming from step 12" in after  # within the second epoch
    assert "test accuracy: 100.0% of 20 frames" in after
    weights = [serialization.load(f"{bucket.url}/{name}/model.pt") for name in ("stormy", "calm")]
    assert_same(*weights)


def test_the_example_says_in_one_line_what_is_missing(bucket, frames):
    import frames_from_bucket.train as frames_from_bucket

    with pytest.raises(SystemExit, match=r"error: .*nowhere"):
        frames_from_bucket.main(["--data", f"{bucket.url}/nowhere", "--output", bucket.url])
    with pytest.raises(SystemExit, match=r"error: .*the bucket no-such-bucket does not exist"):
        frames_from_bucket.main(["--data", frames, "--output", "gs://no-such-bucket/run"])
