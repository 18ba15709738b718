"""Exports functions, and runs saved exports outside Podling."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.parity import no_fallback
from torch_xla import stablehlo

RUNNER = Path(__file__).parents[2] / "examples/export/run_in_jax.py"
_WITHOUT_TORCH = f"""
import runpy, sys
sys.modules.update(torch=None, podling=None, torch_xla=None)
runpy.run_path({str(RUNNER)!r}, run_name="__main__")
"""


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def export(model, *args, kwargs=None, **options):
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    program = torch.export.export(model, args, kwargs)
    options = stablehlo.StableHLOExportOptions(**options)
    return stablehlo.exported_program_to_stablehlo(program, options)


def call(module, *args, **kwargs):
    """Its results on the CPU, which must have come from the device."""
    with no_fallback():
        results = module(*args, **kwargs)
    assert all(it.is_xla for it in tree_leaves(results) if torch.is_tensor(it))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


def run_in_jax(folder, *inputs):
    """In a process that cannot import torch."""
    given, found = folder / "inputs.npz", folder / "results.npz"
    np.savez(given, *(it.numpy() for it in inputs))
    subprocess.run([sys.executable, "-c", _WITHOUT_TORCH, folder, given, found], check=True)
    return [torch.from_numpy(it) for it in np.load(found).values()]
