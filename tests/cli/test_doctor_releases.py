"""The bounds of pyproject.toml, as the doctor finds them in an installation's metadata."""

from importlib import metadata

import pytest
import tomllib
from packaging.requirements import Requirement

from podling_cli.doctor import machine, releases
from support.environments import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def add(name, version, *requirements):
        (folder := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        fields = [f"Name: {name}", f"Version: {version}"]
        fields += [f"Requires-Dist: {it}" for it in requirements]
        (folder / "METADATA").write_text("\n".join(fields))
        monkeypatch.syspath_prepend(tmp_path)

    extras = [f'{it}; extra == "{name}"' for name, wanted in EXTRAS.items() for it in wanted]
    add("podling", "0.1.0", *PROJECT["dependencies"], *extras)
    return add


def test_the_releases_that_the_tests_run_with_are_within_the_bounds(install):
    assert list(releases.mismatches()) == []


@pytest.mark.parametrize(
    ("name", "version", "bounds"),
    [
        ("libtpu", "0.0.17", ">=0.0.21,<0.0.43"),
        ("libtpu", "0.0.53.1", ">=0.0.21,<0.0.43"),
        ("jaxlib", "0.12.0.1", ">=0.10.2,<0.10.3"),
        ("jax-cuda13-pjrt", "0.11.0.dev1", ">=0.10.2,<0.10.3"),
        ("jax-cuda12-pjrt", "0.7.1", ">=0.10.2,<0.10.3"),
        ("xla-cpu-pjrt", "0.1", ">=0.0.1,<0.0.2"),
    ],
)
def test_the_doctor_names_a_mismatch(install, name, version, bounds):
    install(name, version)
    (found,) = [it for it in machine.plugins() if it.check == "releases"]
    assert (found.status, found.detail.split()[:2]) == ("warning", [name, version])
    assert found.remedy.endswith(f"\n  pip install '{name}{bounds}'")


def test_the_newest_libtpu_allowed_is_the_one_that_jax_pairs_with():
    def libtpu(requirements):
        (found,) = (it for it in map(Requirement, requirements) if it.name == "libtpu")
        return found.specifier

    ours, jaxs = libtpu(EXTRAS["tpu"]), libtpu(metadata.requires("jax"))
    assert [*ours.filter(f"0.0.{n}.1" for n in range(200))][-1] in jaxs
