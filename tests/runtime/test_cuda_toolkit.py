"""Which toolkit the CUDA plugin is told to use. tests/install compiles with it."""

import os
from types import SimpleNamespace

import pytest

from podling.runtime import cuda_toolkit, plugins


@pytest.fixture
def nvidia(tmp_path, monkeypatch):
    """The second of two folders of pip's namespace package, and the one with the toolkit."""
    folders = [tmp_path / "torch's", tmp_path / 'my "env"']
    (folders[0] / "cu13/lib").mkdir(parents=True)
    for name in ("cu13", "cuda_nvcc"):
        (folders[1] / name / "nvvm/libdevice").mkdir(parents=True)
    spec = SimpleNamespace(submodule_search_locations=folders)
    monkeypatch.setattr(cuda_toolkit, "find_spec", lambda _: spec)
    return f'{tmp_path}/my \\"env\\"'


@pytest.mark.parametrize(("plugin", "name"), [("xla_cuda13", "cu13"), ("xla_cuda12", "cuda_nvcc")])
def test_the_runtime_names_the_toolkit_of_its_plugin(nvidia, monkeypatch, plugin, name):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=x")
    monkeypatch.setenv("PJRT_LIBRARY_PATH", f"/jax_plugins/{plugin}/xla_cuda_plugin.so")
    for _ in range(2):
        plugins._cuda_options()
    assert os.environ["XLA_FLAGS"].count("--xla_gpu_cuda_data_dir") == 1
    assert f'--xla_gpu_cuda_data_dir="{nvidia}/{name}" --xla_dump_to=x' in os.environ["XLA_FLAGS"]


@pytest.mark.parametrize("flags", ["--xla_gpu_cuda_data_dir=/mine", "/a/file/of/flags"])
def test_the_users_choice_stays(nvidia, monkeypatch, flags):
    monkeypatch.setenv("XLA_FLAGS", flags)
    cuda_toolkit.prepare(None)
    assert os.environ["XLA_FLAGS"] == flags
