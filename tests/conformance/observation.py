"""Makes one call, forward and backward, and keeps everything that it can be judged by."""

import dataclasses

import torch
from torch.utils import _pytree as pytree


@dataclasses.dataclass
class Observation:
    outputs: list
    # For each output: the inputs that it aliases, and whether it requires a gradient.
    aliases: list
    requires_grad: list
    # The outputs that are not on the device of the call.
    strays: list
    inputs: list
    gradients: list

    def read(self):
        """The same on the CPU."""
        outputs, inputs, gradients = pytree.tree_map_only(
            torch.Tensor, torch.Tensor.cpu, (self.outputs, self.inputs, self.gradients)
        )
        return dataclasses.replace(self, outputs=outputs, inputs=inputs, gradients=gradients)


def observe(op, sample, device, *, backward, widen=False):
    """Runs `op` on a copy of `sample`. Nothing is read, so many calls can share one program."""
    sample = sample.copy_to(device, widen=widen)
    inputs = sample.tensors()
    result = op(*sample.args, **sample.kwargs)
    outputs = pytree.tree_leaves(result)
    return Observation(
        outputs=[_snapshot(output) for output in outputs],
        aliases=[[i for i, x in enumerate(inputs) if _aliases(output, x)] for output in outputs],
        requires_grad=[_requires_grad(output) for output in outputs],
        strays=[i for i, x in enumerate(outputs) if torch.is_tensor(x) and x.device.type != device],
        inputs=[_snapshot(x) for x in inputs],
        gradients=_gradients(sample.differentiable_part(result), inputs) if backward else [],
    )


def _gradients(result, inputs):
    outputs = list(filter(_requires_grad, pytree.tree_leaves(result)))
    leaves = list(filter(_requires_grad, inputs))
    if not outputs or not leaves:
        return []
    generator = torch.Generator().manual_seed(0)
    cotangents = [_cotangent(output, generator) for output in outputs]
    gradients = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
    return [
        torch.zeros(leaf.shape, dtype=leaf.dtype) if gradient is None else _snapshot(gradient)
        for leaf, gradient in zip(leaves, gradients, strict=True)
    ]


def _cotangent(output, generator):
    # Drawn in bfloat16, so that the values are the same in every precision.
    real, imaginary = torch.randn(2, *output.shape, generator=generator).bfloat16().float()
    values = torch.complex(real, imaginary) if output.is_complex() else real.clone()
    return values.to(output.dtype).to(output.device)


def _snapshot(value):
    if not torch.is_tensor(value):
        return value
    if value.layout != torch.strided:
        return value.detach().to_dense()
    # A view that was first read after the sync could need a program of its own.
    return value.detach().clone(memory_format=torch.contiguous_format)


def _requires_grad(value):
    return torch.is_tensor(value) and value.requires_grad


def _aliases(output, tensor):
    strided = torch.is_tensor(output) and output.layout == tensor.layout == torch.strided
    return strided and torch._C._is_alias_of(output, tensor)
