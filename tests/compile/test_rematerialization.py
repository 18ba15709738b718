"""Barriers and activation checkpointing: PyTorch's values, and a recomputation that XLA keeps."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
from support.parity import compiled_modules, no_fallback, no_host_read
from torch_xla.distributed.fsdp import checkpoint_module
from torch_xla.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(0.5)

    def forward(self, x, debug=1):  # `debug` is also an option of torch's checkpoint
        return {"out": self.dropout(self.linear(x).tanh()).sin() * debug}


def test_a_barrier_changes_no_value_and_no_gradient():
    leaf = torch.arange(3.0).to("xla").requires_grad_()
    saved, base = leaf.exp(), torch.arange(6).to("xla")
    tensors = [leaf, saved, base[::2], torch.ones(1).to("xla").expand(2, 3), leaf.sum() > 0]
    with no_fallback(), compiled_modules() as modules:
        xm.optimization_barrier_(tensors)
        saved.sum().backward()
        torch_xla.sync(wait=True)
    assert modules[-1].count("optimization_barrier") == 1
    torch.testing.assert_close(leaf.grad.cpu(), torch.arange(3.0).exp())
    assert (base.tolist(), tensors[3].sum().item()) == (list(range(6)), 6)
    with pytest.raises(TypeError, match="expected an xla tensor"):
        xm.optimization_barrier_([torch.ones(1)])


def gradients(run, rows):
    torch.manual_seed(0)
    block, x = Block().to("xla"), torch.randn(rows, 4).to("xla").requires_grad_()
    with no_fallback(), compiled_modules() as modules:
        with no_host_read():
            run(block, x)["out"].square().sum().backward()
        torch_xla.sync(wait=True)
    return [t.grad.cpu() for t in (x, *block.parameters())], "".join(modules)


@pytest.mark.parametrize(
    ("rows", "run"),  # each size compiles anew, so that its text is seen
    [
        (6, lambda block, x: {"out": checkpoint(lambda x: block(x)["out"], x)}),
        (7, lambda block, x: checkpoint(block, x, use_reentrant=False)),
        (8, lambda block, x: checkpoint_module(block)(x=x, debug=1)),
        (9, lambda block, x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)),
    ],
    ids=["reentrant", "not reentrant", "module", "PyTorch's own"],
)
def test_checkpointing_replays_dropout_behind_a_barrier(rows, run):
    actual, text = gradients(run, rows)
    torch.testing.assert_close(actual, gradients(lambda block, x: block(x), rows)[0])
    (barrier,) = (line for line in text.splitlines() if "optimization_barrier" in line)
    assert barrier.count(f"{rows}x4xf32") >= 2  # the input, and the gradient that it waits for


def test_a_checkpointed_module_keeps_its_keys_and_signature_and_can_be_copied():
    block = Block().eval()
    assert checkpoint_module(block) is block
    assert list(block.state_dict()) == ["linear.weight", "linear.bias"]
    assert list(inspect.signature(block.forward).parameters) == ["x", "debug"]
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        twin(torch.ones(4))["out"].sum().backward()
        assert twin.linear.weight.grad is not None
        assert block.linear.weight.grad is None


def test_pytorchs_selective_checkpoint():
    def gradient(device):
        x = torch.eye(3).to(device).requires_grad_()
        kept = [torch.ops.aten.mm.default]
        contexts = torch.utils.checkpoint.create_selective_checkpoint_contexts
        torch.utils.checkpoint.checkpoint(
            lambda it: (it @ it).sin(), x, use_reentrant=False, context_fn=lambda: contexts(kept)
        ).sum().backward()
        return x.grad.cpu()

    torch.testing.assert_close(gradient("xla"), gradient("cpu"))
