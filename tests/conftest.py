import os
import tempfile

import pytest

from podling_host.cluster import tpu_host

# The tests run on whichever device is there; on the CPU, some need two.
os.environ.setdefault("CPU_NUM_DEVICES", "2")
if not tpu_host.chips():
    # Then not even a test that pretends to have chips can reach the real metadata server.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Nor can a real gcloud, should one be found before the stand-in.
os.environ["CLOUDSDK_CORE_CHECK_GCE_METADATA"] = "false"
# Each run starts with an empty disk cache, and leaves the user's alone.
_programs = tempfile.TemporaryDirectory(prefix="podling-programs-", ignore_cleanup_errors=True)
os.environ.setdefault("XLA_PERSISTENT_CACHE_PATH", _programs.name)

# About half of the time.
FIRST_WORKERS = {"ops", "eager", "models", "training", "kernels"}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """The engine learns from all that its process has run. So each file of `make test` has a
    fixed worker, and the same tests before it in every run."""
    from xdist.scheduler import LoadFileScheduling

    class ByFolder(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return str(nodeid.split("/")[1] in FIRST_WORKERS)

    return ByFolder(config, log) if config.getoption("markexpr") == "not long" else None


@pytest.fixture
def bucket(monkeypatch):
    """An empty bucket in the emulator. Its `pauses` are those that retries here did not wait."""
    from support.bucket import Bucket, skip_pauses

    started = Bucket()
    for name, value in started.variables.items():
        monkeypatch.setenv(name, value)
    started.pauses = skip_pauses(monkeypatch)
    yield started
    started.close()
