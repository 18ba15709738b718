"""Offsets that move from step to step are run-time inputs; those that stay are constants."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from support.parity import compiled_modules, no_fallback


def numbers(*shape, device):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).to(device)


def run_on_both(loop):
    """Compares `loop(device)` with the CPU's, and returns the programs that it took."""
    with no_fallback(), compiled_modules() as modules:
        actual = loop("xla").cpu()
    torch.testing.assert_close(actual, loop("cpu"))
    return modules


def integer_arguments(module):
    """But for the earlier program's status, of which it takes a remainder first."""
    arguments = re.findall(r"(%\d+): tensor<i32>", re.search(r"@main\((.*?)\) ->", module)[1])
    return sum(f'"stablehlo.remainder"({it},' not in module for it in arguments)


STEPS = {
    "rows": lambda x, out, i: out[i : i + 3].copy_(x[i + 1 : i + 4] * 2),
    "one row": lambda x, out, i: out[-1 - i].add_(x[i]),
    "columns": lambda x, out, i: out.view(4, 210)[:, i].copy_(x.view(2, 2, 210)[1, :, i].sum()),
    "across rows": lambda x, out, i: out.view(-1)[i : i + 3].sub_(x.view(-1)[3 * i : 3 * i + 3]),
    "with gaps": lambda x, out, i: out[i : i + 9 : 4, 1::2].add_(x[i : i + 5 : 2, :2]),
    "windows": lambda x, out, i: out[:2].add_(x.view(-1)[i:].unfold(0, 4, 3)[:2]),
    "a range": lambda x, out, i: out[i, :3].copy_(torch.arange(i, i + 3, device=x.device)),
    "a triangle": lambda x, out, i: out.add_(x.tril(-2 - i)),
}


@pytest.mark.parametrize("step", STEPS)
def test_200_steps_take_at_most_three_programs(step):
    def loop(device):
        x, out = numbers(210, 4, device=device), numbers(210, 4, device=device)
        for i in range(200):
            STEPS[step](x, out, i)
            torch_xla.sync()
        return out

    assert len(run_on_both(loop)) <= 3


def test_training_on_moving_slices_of_data_and_parameters():
    def loop(device):
        torch.manual_seed(0)
        data = torch.randn(204, 3, dtype=torch.float64).to(device)
        table = nn.Parameter(torch.randn(205, 3, dtype=torch.float64).to(device))
        optimizer = torch.optim.SGD([table], lr=0.1, momentum=0.5)
        for i in range(200):
            optimizer.zero_grad()
            F.mse_loss(table[i : i + 4] * table[204 - i], data[i : i + 4]).backward()
            optimizer.step()
        return table.detach()

    assert len(run_on_both(loop)) == 2  # as for a loop in which nothing moves


def test_a_decoding_loop_with_a_cache():
    def loop(device):
        torch.manual_seed(0)
        words, places, weight = (
            torch.randn(shape, dtype=torch.float64).to(device)
            for shape in [(11, 8), (64, 8), (8, 24)]
        )
        cache = torch.zeros(2, 3, 2, 64, 4, dtype=torch.float64, device=device)
        tokens = torch.arange(3, device=device)[:, None].repeat(1, 65)
        for t in range(64):
            q, k, v = ((words[tokens[:, t]] + places[t]) @ weight).view(3, 2, 12).chunk(3, -1)
            cache[0, :, :, t], cache[1, :, :, t] = k, v
            seen = torch.arange(64, device=device)[None] <= t
            mixed = F.scaled_dot_product_attention(q[:, :, None], cache[0], cache[1], seen)
            tokens[:, t + 1] = (mixed.reshape(3, 8) @ words.T).argmax(-1)
            tokens[0, t + 1].item()
        return tokens

    modules = run_on_both(loop)
    assert len(modules) <= 3
    assert "stablehlo.scatter" not in modules[-1]


def test_what_does_not_move_stays_static():
    def loop(device):
        data, total = numbers(9, 7, 6, device=device), torch.zeros(7, 2).to(device)
        for i in range(9):
            q, k, v = (data[i] + 1).chunk(3, -1)
            total += q * k - v
            torch_xla.sync()
        return total

    first, last = run_on_both(loop)
    assert (first.count("dynamic_slice"), integer_arguments(first)) == (0, 0)
    assert (last.count("dynamic_slice"), integer_arguments(last)) == (1, 1)


def unrolled(device, stride):
    data, state = numbers(300, 2, device=device), torch.zeros(2).to(device).requires_grad_()
    for start in range(4):
        for t in range(260):  # enough rounds for a tape to be cut, if they were all alike
            state = torch.maximum(-state, data[start * stride + t])
        state = state.detach().requires_grad_()
        torch_xla.sync()
    return state.detach()


def test_an_unrolled_loop_is_one_static_program():
    (module,) = run_on_both(lambda device: unrolled(device, 0))
    assert "dynamic_slice" not in module


def test_offsets_that_move_in_step_share_an_argument_until_they_part():
    def loop(device):
        data, total = numbers(50, 5, device=device), torch.zeros(5).to(device)
        for i in range(9):
            for t in range(20):
                total = total * 0.5 + data[t + (i if t < 10 or i < 5 else 2 * i)]
            torch_xla.sync()
        return total

    assert [integer_arguments(module) for module in run_on_both(loop)] == [0, 1, 2]


def test_a_known_view_is_refused_beyond_a_shrunken_storage():
    x = numbers(8, device="xla")
    inside, outside = x[:2], x[5:7]
    x.untyped_storage().resize_(6 * x.itemsize)
    assert (inside + 1).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="does not fit its storage"):
        outside + 1
