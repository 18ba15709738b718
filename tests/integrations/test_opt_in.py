"""What counts as asking for xla, and changes to libraries that have changed themselves."""

import sys
import types

import pytest
import torch

from podling.integrations import import_hooks, opt_in
from support.parity import run_python


def test_only_the_users_own_import_counts(tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "probing.py").write_text("import torch_xla.core.xla_model")
    code = f"""
        import importlib.util, inspect, sys
        sys.path.append({str(packages)!r})
        import probing
        from podling.integrations import opt_in

        for statement in [
            "import probing, podling.data; importlib.reload(probing)",
            "importlib.util.find_spec('torch_xla'); hasattr(sys.modules['torch_xla'], '__path')",
            "import torch_xla",
            "import torch_xla.core.xla_model as xm",
            "from torch_xla.core import xla_model",
            "from torch_xla.runtime import world_size",
            "from torch_xla.debug.metrics import metrics_report",
            "importlib.import_module('torch_xla.amp')",
        ]:
            exec(statement)
            print(int(opt_in._is_imported), end="")
            opt_in._is_imported = False
    """
    run = run_python(code)
    assert run.stdout == "00111111", run.stderr


@pytest.mark.parametrize(
    ("variables", "has_tpu", "expected"),
    [
        ({}, False, False),
        ({"XLA_FLAGS": "--for_jax", "XLA_USE_BF16": "0", "RANK": "0"}, False, False),
        ({}, True, True),
        ({"PJRT_DEVICE": "CUDA"}, False, True),
        ({"USE_TORCH_XLA": "1"}, False, True),
        ({"PODLING_AGENT": "agent"}, False, True),
    ],
)
def test_a_tpu_or_a_variable_counts(variables, has_tpu, expected, monkeypatch):
    monkeypatch.setattr(opt_in, "_is_imported", False)
    monkeypatch.setattr(opt_in, "_has_tpu", lambda: has_tpu)
    for name in opt_in._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert opt_in.is_wanted() == expected


def double(module):
    import_hooks.wrap(module, "value", lambda original: 2 * original())


def test_a_module_that_imports_podling_halfway_is_changed_at_its_end(tmp_path, monkeypatch):
    (tmp_path / "halfway.py").write_text("import hook\nhook.run()\ndef value(): return 1")
    hook = types.SimpleNamespace(run=lambda: import_hooks.on_import("halfway", double))
    monkeypatch.setitem(sys.modules, "hook", hook)
    monkeypatch.syspath_prepend(tmp_path)
    from halfway import value

    assert value() == 2


def test_a_library_that_is_imported_late_and_lacks_the_module_is_reported(tmp_path, monkeypatch):
    for name in ("late/__init__.py", "late-1.0.dist-info/METADATA"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    import_hooks.on_import("late.gone", double)
    torch.ones(1, device="xla")
    with pytest.warns(RuntimeWarning, match=r"could not adapt late\.gone"):
        import late  # noqa: F401


@pytest.mark.parametrize(
    ("name", "reason"), [("pytest", "has no attribute 'value'"), ("pytest.a.b", "no such module")]
)
def test_a_change_whose_target_has_gone_is_reported(name, reason):
    def change():
        import_hooks.on_import(name, double)
        import_hooks.report()

    with pytest.warns(RuntimeWarning, match=f"could not adapt {name} .*{reason}"):
        change()
