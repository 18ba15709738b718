"""Varies each number in OpInfo's samples, and names those that compile though no shape changes.

PYTHONPATH=tests python -m conformance.static_numbers [ENTRY ...]
"""

import contextlib
import sys
import warnings

import torch
from torch.utils import _pytree as pytree

import torch_xla
from conformance.entries import ENTRIES, _sample, _spread
from conformance.samples import Sample
from support.parity import compiles

SAMPLES = 12
# The first may be constants, and an offset is one until it has moved. The last must be free.
ROUNDS = 4


def _run(entry, sample, device):
    """With the backward pass. Gives the results' shapes."""
    sample = sample.copy_to(device)
    results = pytree.tree_leaves(entry.op(*sample.args, **sample.kwargs))
    results = [it for it in results if torch.is_tensor(it)]
    outputs = [it for it in results if it.requires_grad]
    inputs = [it for it in sample.tensors() if it.requires_grad]
    if outputs and inputs:
        seeds = [torch.ones_like(it) for it in outputs]
        results += torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
    if device == "xla":
        torch_xla.sync(wait=True)
    return [it.shape for it in results if it is not None]


def _variants(entry, sample, position):
    """Samples that differ only in one number, and in no shape."""
    leaves, spec = pytree.tree_flatten((sample.args, sample.kwargs))
    number = leaves[position]
    for step in (1, -1) if isinstance(number, int) else (0.013, -0.013):
        variants = []
        for i in range(ROUNDS):
            leaves[position] = number + i * step
            variants.append(Sample(*pytree.tree_unflatten(leaves, spec)))
        with contextlib.suppress(Exception):  # the CPU refuses the number
            shapes = [_run(entry, it, "cpu") for it in variants]
            if any(it.numel() for it in shapes[0]) and shapes.count(shapes[0]) == ROUNDS:
                return variants
    return []


def static_numbers(entry):
    torch.manual_seed(0)
    has_gradient = torch.float32 in entry.supported_backward_dtypes("cpu")
    given = entry.sample_inputs("cpu", torch.float32, requires_grad=has_gradient, set_seed=False)
    seen = set()
    for sample in (_sample(entry, it) for it in _spread(list(given), SAMPLES)):
        if any(it.layout != torch.strided for it in sample.tensors()):
            continue
        paths = pytree.tree_leaves_with_path((sample.args, sample.kwargs))
        for position, (path, number) in enumerate(paths):
            name = f"{entry.full_name}{pytree.keystr(path[1:2])}"
            if type(number) not in (int, float) or name in seen or "dim" in pytree.keystr(path):
                continue
            if variants := _variants(entry, sample, position):
                seen.add(name)
                for variant in variants:
                    before = compiles()
                    _run(entry, variant, "xla")
                if compiles() > before:
                    yield name


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for key in sys.argv[1:] or ENTRIES:
        if torch.float32 in ENTRIES[key].supported_dtypes("cpu"):
            for static in static_numbers(ENTRIES[key]):
                print(static, flush=True)
