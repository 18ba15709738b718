"""Ordinary training loops: the CPU's results, and a bounded number of compiles."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
from common.models import resnet20
from support.parity import compiled_modules, compiles, no_fallback, run_python
from torch_xla.debug import metrics


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), (6, 8)


def resnet():
    return resnet20(3, 4), (6, 3, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(40, 4)), (6, 5, 8)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=1e-4)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-3)


def setup(build, device, dtype=torch.float32):
    torch.manual_seed(0)
    model, shape = build()
    x, y = torch.randn(shape), torch.randint(4, shape[:1])
    return model.to(device, dtype), x.to(device, dtype), y.to(device)


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


@pytest.mark.parametrize("build", [mlp, resnet, transformer])
def test_one_float32_step_has_the_loss_and_gradients_of_the_cpu(build):
    def run(device, dtype=torch.float32):
        model, x, y = setup(build, device, dtype)
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return [t.cpu() for t in (loss, *(p.grad for p in model.parameters()), *model.buffers())]

    with no_fallback(), compiled_modules() as modules:
        actual = run("xla")
    torch.testing.assert_close(actual, run("cpu"))
    assert not any("f64" in module for module in modules)


@pytest.mark.parametrize(("build", "optimize"), [(mlp, sgd), (resnet, sgd), (transformer, adamw)])
def test_ten_float64_steps_have_the_losses_of_the_cpu(build, optimize):
    def losses(device):
        model, x, y = setup(build, device, torch.float64)
        optimizer = optimize(model.parameters())
        return [step(model, optimizer, x, y).item() for _ in range(10)]

    with no_fallback():
        assert losses("xla") == pytest.approx(losses("cpu"), rel=0, abs=1e-8)


@pytest.mark.parametrize("optimize", [sgd, adamw])
@pytest.mark.parametrize("marked", [False, True])
def test_a_schedule_compiles_nothing_after_the_third_step(optimize, marked):
    model, x, y = setup(mlp, "xla")
    optimizer = optimize(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=200)
    for number in range(1, 201):
        loss = step(model, optimizer, x.cpu().to("xla"), y)
        schedule.step()
        if marked:
            xm.mark_step()
        if number % 50 == 0:
            loss.item()
        if number == 3:
            before, runs = compiles(), metrics.counter_value("CachedCompile") or 0
    assert compiles() == before
    assert metrics.counter_value("CachedCompile") - runs in (197, 198)  # one program a step
    assert loss.item() < 0.5


def with_ema(model, x, y):
    optimizer, average = sgd(model.parameters()), copy.deepcopy(model)
    while True:
        step(model, optimizer, x, y)
        with torch.no_grad():
            for mean, param in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(param, 0.1)
        yield average


def with_two_optimizers(model, x, y):
    optimizers = sgd(model[0].parameters()), adamw(model[2].parameters())
    while True:
        for optimizer in optimizers:
            step(model, optimizer, x, y)
        yield model


def with_accumulation(model, x, y):
    optimizer = adamw(model.parameters())
    while True:
        for part in range(3):
            F.cross_entropy(model(x * part), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield model


@pytest.mark.parametrize("loop", [with_ema, with_two_optimizers, with_accumulation])
def test_compiling_stops_once_the_loop_has_repeated(loop):
    rounds = zip(loop(*setup(mlp, "xla")), loop(*setup(mlp, "cpu")), strict=True)
    for _ in range(3):
        next(rounds)
    before = compiles()
    for _ in range(20):
        actual, expected = next(rounds)
    assert compiles() == before
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), check_device=False)


def test_optimizers_default_to_their_foreach_form():
    model, x, y = setup(mlp, "xla")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for optimize in (sgd, adamw):
            step(model, optimize(model.parameters()), x, y)
    assert {"aten::_foreach_add_", "aten::_foreach_addcdiv_"} <= {e.name for e in profile.events()}


def test_parameters_are_updated_in_their_own_memory():
    model, x, y = setup(mlp, "xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, nesterov=True, momentum=0.3)
    with compiled_modules() as modules:
        for _ in range(2):
            step(model, optimizer, x, y)
            torch_xla.sync()
    assert modules[-1].count("tf.aliasing_output") == 2 * len(list(model.parameters()))


def test_a_snapshot_survives_the_steps_after_it():
    model, x, y = setup(mlp, "xla")
    optimizer = sgd(model.parameters())
    snapshots = []
    for _ in range(6):
        step(model, optimizer, x, y)
        snapshots.append((model[0].weight.detach().clone(), model[0].weight.detach().cpu()))
    for held, copied in snapshots:
        assert torch.equal(held.cpu(), copied)


def test_xm_optimizer_step_passes_arguments_and_syncs():
    model, x, y = setup(mlp, "xla")

    def closure():
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    before = metrics.counter_value("MarkStep") or 0
    loss = xm.optimizer_step(sgd(model.parameters()), True, {"closure": closure})
    assert metrics.counter_value("MarkStep") == before + 1
    reference, x, y = setup(mlp, "cpu")
    torch.testing.assert_close(loss.cpu(), step(reference, sgd(reference.parameters()), x, y))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)


def test_nothing_accumulates_over_long_loops():
    # The allocator's count of bytes in use is exact, where the resident size is not.
    run = run_python("""
        import ctypes, torch, torch_xla

        class Info(ctypes.Structure):
            _fields_ = [(f"f{i}", ctypes.c_size_t) for i in range(10)]

        libc = ctypes.CDLL(None)
        libc.mallinfo2.restype = Info

        def megabytes():
            torch_xla.sync(wait=True)
            info = libc.mallinfo2()
            return (info.f4 + info.f7) / 2**20

        model = torch.nn.Linear(512, 512).to("xla")
        optimizer = torch.optim.AdamW(model.parameters())
        for number in range(1, 201):
            optimizer.param_groups[0]["lr"] = 1e-3 / number
            optimizer.zero_grad()
            model(torch.randn(512, 512).to("xla")).sum().backward()
            optimizer.step()
            if number == 20:
                start = megabytes()
        print(megabytes() - start)

        x = torch.zeros(1024, device="xla")
        for number in range(100_000):
            x = x + 1
            if number == 20_000:
                start = megabytes()
        print(megabytes() - start, x[0].item())
    """)
    assert run.returncode == 0, run.stderr
    after_steps, after_ops, total = map(float, run.stdout.split())
    assert after_steps < 8  # a leak of one tensor a step would be 180
    assert after_ops < 32
    assert total == 100_000
