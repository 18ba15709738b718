"""Installations that cannot work say how to mend them, and lists that must agree do."""

import re
from importlib import metadata
from pathlib import Path

import pytest
import torch
from jaxlib import xla_client

import podling
import torch_xla
from podling import _engine, _installation
from podling_host.base import environment

DOCS = Path(__file__).parents[2] / "docs"


def test_version():
    assert torch_xla.__version__ == f"2.9.0+podling.{podling.__version__}"


def test_another_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "1.13.0+cpu")
    with pytest.raises(ImportError, match=r"torch 1\.13\.0\+cpu is installed. Build it again"):
        _installation.check_installation()


def test_the_original_torch_xla_is_refused(monkeypatch, tmp_path):
    folder = tmp_path / "torch_xla-2.9.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: torch-xla\nVersion: 2.9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("torch_xla") == "2.9.0"
    with pytest.raises(ImportError, match="pip uninstall -y torch-xla"):
        _installation.check_installation()


def test_every_variable_is_documented():
    page = (DOCS / "reference/configuration.md").read_text()
    documented = re.findall(r"`([A-Z][A-Z0-9_]+)`", page)
    assert set(environment.VARIABLES) <= set(documented)


def test_every_lowering_names_an_op():
    ops = {name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names()}
    lanczos = {"_upsample_lanczos2d_aa", "_upsample_lanczos2d_aa_backward"}
    assert set(_engine.lowered_ops()) - ops <= (lanczos if torch.__version__ < "2.16" else set())


@pytest.mark.parametrize("partitioned", [False, True])
def test_jaxlib_reads_our_compile_options(partitioned):
    serialized = _engine.CompileOptions([0, 2048], partitioned, True).serialize()
    options = xla_client.CompileOptions.ParseFromString(serialized)
    build = options.executable_build_options
    assert (build.num_replicas, build.num_partitions) == ((1, 2) if partitioned else (2, 1))
    assert build.use_spmd_partitioning == build.use_shardy_partitioner == partitioned
    assert build.allow_spmd_sharding_propagation_to_output == ([True] if partitioned else [])
    assert "2048" in str(build.device_assignment)
    assert options.parameter_is_tupled_arguments
    assert dict(options.env_option_overrides) == {
        "xla_allow_excess_precision": False,
        "xla_cpu_enable_fast_min_max": False,
    }
