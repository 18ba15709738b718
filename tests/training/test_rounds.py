"""Loops with no sync: a program for each round, the same few however many rounds there are."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
from support.parity import compiled_modules, compiles, no_fallback, run_python


def products_in(modules):
    return max(module.count("dot_general") for module in modules)


def small_model(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 2))


def accumulate(model, optimizer, count, device="xla", context=contextlib.nullcontext):
    total = 0
    for batch in range(count):
        with context():
            loss = model(torch.full((4, model[0].in_features), batch / count).to(device)).sum()
        loss.backward()
        total += loss
    optimizer.step()
    optimizer.zero_grad()
    return total.item()


@pytest.mark.parametrize("width", [3, 5])
def test_accumulation_takes_the_same_programs_whatever_the_count(width):
    context = (lambda: torch.autocast("xla")) if width == 5 else contextlib.nullcontext
    model = small_model(width).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with no_fallback(), compiled_modules() as modules:
        accumulate(model, optimizer, 4, context=context)
    assert products_in(modules) == 5  # of one batch
    before = compiles()
    for count in (7, 12):
        accumulate(model, optimizer, count, context=context)
    assert compiles() == before


def test_accumulation_has_the_results_of_the_cpu():
    def train(device):
        model = small_model(6).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return [accumulate(model, optimizer, n, device) for n in (3, 5)], list(model.parameters())

    torch.testing.assert_close(train("xla"), train("cpu"), check_device=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("width", "contexts"),
    [
        (7, [torch.no_grad]),
        (9, [torch.inference_mode]),
        (11, [torch.no_grad, lambda: torch.autocast("xla")]),
        (13, []),
    ],
)
def test_evaluation_holds_one_batch_at_a_time(width, contexts):
    model, total = small_model(width).to("xla"), 0
    with no_fallback(), compiled_modules() as modules:
        for _ in range(9):
            with contextlib.ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context())
                total = total + model(torch.ones(4, width).to("xla")).detach().float().sum()
        total.item()
    assert products_in(modules) == 2
    assert len(modules) <= 3


def test_a_layer_that_a_step_uses_twice_does_not_split_it():
    layer, teacher = nn.Linear(15, 15).to("xla"), nn.Linear(15, 15).to("xla")
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    with compiled_modules() as modules:
        for _ in range(4):
            x = torch.ones(2, 15).to("xla")
            with torch.no_grad():
                target = teacher(x)
            optimizer.zero_grad()
            F.mse_loss(layer(layer(x)), target).backward()
            optimizer.step()
        torch_xla.sync()
    assert {module.count("dot_general") for module in modules} == {6}


def test_a_decoding_loop_is_not_unrolled():
    def decode(device):
        generator = torch.Generator().manual_seed(0)
        state, weight = (
            torch.randn(n, 17, generator=generator).double().to(device) for n in (1, 17)
        )
        tokens = torch.zeros(300, dtype=torch.long, device=device)
        for t in range(300):
            state = torch.tanh(state @ weight / 3)
            tokens[t] = state.argmax()
        return tokens.cpu()

    with no_fallback(), compiled_modules() as modules:
        assert torch.equal(decode("xla"), decode("cpu"))
    assert products_in(modules) == 1
    assert len(modules) <= 4


def test_closures_see_their_own_step_and_the_last_one_runs():
    run = run_python("""
        import torch, torch_xla.core.xla_model as xm
        weight = torch.nn.Parameter(torch.zeros((), device="xla"))
        optimizer = torch.optim.SGD([weight], 1.0)
        for step in range(1, 5):
            optimizer.zero_grad()
            (-weight).backward()
            optimizer.step()
            xm.add_step_closure(lambda step: print(step, int(weight.item())), (step,))
        xm.add_step_closure(print, ("in the background",), run_async=True)
    """)
    assert run.stdout.splitlines() == ["1 1", "2 2", "3 3", "4 4", "in the background"], run.stderr


def test_the_closures_of_an_evaluation_run_before_training_goes_on():
    model, seen = small_model(19).to("xla"), []
    x = torch.ones(4, 19).to("xla")
    with torch.no_grad():
        for batch in range(3):
            xm.add_step_closure(lambda y, batch=batch: seen.append((batch, y.numel())), (model(x),))
            assert len(seen) == batch
    model(x)
    assert seen == [(0, 8), (1, 8), (2, 8)]


def test_a_closure_can_use_autograd():
    model, gradients = small_model(21).to("xla"), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def closure():
        x = torch.ones(2, requires_grad=True)
        gradients.append(torch.autograd.grad((x[1:] * 3).sum(), x)[0].tolist())

    for _ in range(2):
        model(torch.ones(4, 21).to("xla")).sum().backward()
        optimizer.step()
        xm.add_step_closure(closure)
    torch_xla.sync()
    assert gradients == [[0, 3], [0, 3]]
