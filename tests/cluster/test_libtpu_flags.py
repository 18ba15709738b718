"""The compiler flags of each TPU generation, with files that stand in for libtpu."""

import os

import pytest

from podling import _engine
from podling.dry_run import targets
from podling.dry_run.compiler import Compiler
from podling.dry_run.journal import Journal, Settings
from podling.runtime import plugins
from podling_host.cluster import tpu_flags
from support.tpu_host import fake_tpu_host

BARRIER = "xla_tpu_use_enhanced_launch_barrier"
GATHER = "xla_enable_async_all_gather"
FUSION = "xla_tpu_enable_async_collective_fusion"
VMEM = "xla_tpu_scoped_vmem_limit_kib"


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(_engine, "started", lambda: False)  # whatever other tests have done
    with fake_tpu_host(tmp_path) as stand_in:
        os.environ.pop("XLA_FLAGS", None)
        yield stand_in


@pytest.fixture
def libtpu(tmp_path):
    def write(*strings):
        path = tmp_path / "libtpu.so"
        path.write_bytes(b"\x7fELF\0" + b"".join(f"{it}\0".encode() for it in strings))
        return str(path)

    return write


@pytest.mark.parametrize(
    ("generation", "more"),
    [
        ("v3", []),
        ("7x", []),
        ("v4", [f"{GATHER}=true"]),
        ("v5e", [f"{GATHER}=true", f"{FUSION}=true"]),
        ("v5p", [f"{GATHER}=true", f"{FUSION}=false"]),
        ("v6e", [f"{GATHER}=true", f"{FUSION}=true", f"{VMEM}=98304"]),
    ],
)
@pytest.mark.parametrize("path_variable", ["TPU_LIBRARY_PATH", "PJRT_LIBRARY_PATH"])
def test_a_run_gets_the_flags_of_its_chips(host, libtpu, generation, more, path_variable):
    library = {path_variable: libtpu(BARRIER, GATHER, FUSION, VMEM)}
    host.has(generation, 4, PJRT_DEVICE="TPU", LIBTPU_INIT_ARGS="--mine=1", **library)
    expected = [f"--{it}" for it in (f"{BARRIER}=false", *more, "mine=1")]
    for _ in range(2):  # as in a child process, which inherits them
        plugins._find_plugin()
        assert os.environ["LIBTPU_INIT_ARGS"].split() == expected


def test_only_a_whole_name_counts(host, libtpu):
    near_misses = (f"{FUSION}_multiple_steps", f"old_{GATHER}", f"--{BARRIER} was removed")
    found = tpu_flags.init_args("v6e", libtpu(*near_misses))
    assert found == f"--{FUSION}_multiple_steps=true"


@pytest.mark.parametrize("name", ["LIBTPU_INIT_ARGS", "XLA_FLAGS"])
@pytest.mark.parametrize("spelling", ["--{}", "--{}=false", "--no{}", "-{}=1", "--a=b\n--{} true"])
def test_the_users_own_wins(host, libtpu, name, spelling):
    os.environ[name] = given = " ".join(map(spelling.format, (BARRIER, FUSION)))
    found = tpu_flags.init_args("v5e", libtpu(BARRIER, FUSION, f"{FUSION}_multiple_steps"))
    assert found == f"--{FUSION}_multiple_steps=true" + f" {given}" * (name != "XLA_FLAGS")


def test_a_longer_flag_of_the_users_does_not_hide_a_shorter_one(host, libtpu):
    os.environ["LIBTPU_INIT_ARGS"] = own = f"--{FUSION}_multiple_steps=false"
    assert tpu_flags.init_args("v5e", libtpu(FUSION)) == f"--{FUSION}=true {own}"


def test_a_library_that_cannot_be_read_gets_none(host, tmp_path):
    (tmp_path / "empty.so").touch()
    for name in ("empty.so", "absent.so", "."):
        assert tpu_flags.init_args("v6e", str(tmp_path / name)) == ""


def test_a_dry_run_gets_the_flags_of_its_target(host, libtpu, tmp_path):
    host.has("v4", 4, TPU_LIBRARY_PATH=libtpu(VMEM), LIBTPU_INIT_ARGS="--mine=1")
    journal = Journal.create(tmp_path, Settings("v6e-8", False, 0))
    variables = Compiler(journal, targets.parse("v6e-8"))._variables
    assert variables["LIBTPU_INIT_ARGS"] == f"--{VMEM}=98304 --mine=1"
