"""podling.capture: what is replayed gives what the function would have, or it is not replayed."""

import copy
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import podling
import torch_xla
from support.parity import compiles, no_fallback, no_host_read
from torch_xla.core import xla_model as xm
from torch_xla.debug import metrics

pytestmark = pytest.mark.filterwarnings("error::podling.CaptureWarning")
CALLS = 9


def replays():
    return metrics.counter_value("Replay") or 0


def batches(count, rows=4):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(rows, 3, generator=generator, dtype=torch.float64) for _ in range(count)]


class Training:
    def __init__(self, device, make_optimizer=optim.AdamW, dropout=0.0):
        torch.manual_seed(0)
        layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(dropout), nn.Tanh(), nn.Linear(4, 1)
        self.model = nn.Sequential(*layers).double().to(device)
        self.model[0].bias.requires_grad_(False)  # its gradient is only rounding
        self.optimizer = make_optimizer(self.model.parameters(), lr=0.01)
        self.device = device
        self.steps_done = 0

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss

    def run(self, step, data, before=lambda training, i: None):
        losses = []
        for i, x in enumerate(data):
            before(self, i)
            losses.append(step(x.to(self.device)).detach())
            self.steps_done += 1
        gradients = [p.grad for p in self.model.parameters()]
        return losses, self.model.state_dict(), gradients


def assert_trains_as_on_cpu(data, before=lambda training, i: None, tolerance=1e-10, **options):
    """Gives the number of replays."""
    cpu, xla, start = Training("cpu", **options), Training("xla", **options), replays()
    with no_fallback():
        actual = xla.run(podling.capture(xla.step), data, before)
    expected = cpu.run(cpu.step, data, before)
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=tolerance)
    return replays() - start


def decay(training, i):
    training.optimizer.param_groups[0]["lr"] = 0.02 / (1 + i)


def sgd(params, lr):
    return optim.SGD(params, lr, momentum=0.9, weight_decay=0.1)


@pytest.mark.parametrize("make", [optim.AdamW, sgd])
def test_a_step_is_replayed_under_a_schedule(make):
    assert assert_trains_as_on_cpu(batches(CALLS), decay, make_optimizer=make) == CALLS - 3


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["Adam", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]
)
def test_other_optimizers(name, request):
    # Capturable optimizers count their steps in the default dtype.
    torch.set_default_dtype(torch.float64)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    change = {} if name == "Rprop" else {"before": decay}  # whose rate only starts its state
    count = assert_trains_as_on_cpu(batches(CALLS), **change, make_optimizer=getattr(optim, name))
    assert count >= CALLS - 3


def test_a_replay_compiles_and_reads_nothing():
    training = Training("xla")
    step, data = podling.capture(training.step), batches(CALLS)
    training.run(step, data[:3])
    torch_xla.sync(wait=True)
    compiled, replayed = compiles(), replays()
    with no_host_read():
        training.run(step, data[3:], decay)
    torch_xla.sync(wait=True)
    assert compiles() == compiled
    assert replays() - replayed == CALLS - 4  # the first change of rate is recorded once more


def set_mode(training, i):
    training.model.train(i % 8 < 6)


def set_betas(training, i):
    training.optimizer.param_groups[0]["betas"] = (0.9 if i < 6 else 0.5, 0.99)


def set_momentum_of_norm(training, i):
    training.model[1].momentum = 0.1 if i < 6 else 0.5


def freeze(training, i):
    training.model[4].weight.requires_grad_(i < 6)


def swap_layer(training, i):
    if i == 6:
        training.model[3] = nn.Sigmoid()


def add_hook(training, i):
    if i == 6:
        training.model[3].register_forward_hook(lambda module, x, y: 2 * y)


def reload(training, i):
    if i == 4:
        training.saved = copy.deepcopy(
            (training.model.state_dict(), training.optimizer.state_dict())
        )
    if i == 6:
        training.model.load_state_dict(training.saved[0])
        training.optimizer.load_state_dict(training.saved[1])


def replace_data(training, i):
    if i == 6:
        training.model[4].weight.data = torch.ones_like(training.model[4].weight)


@pytest.mark.parametrize(
    "change",
    [
        set_mode,
        set_betas,
        reload,
        replace_data,
        *(
            pytest.param(change, marks=pytest.mark.long)
            for change in (set_momentum_of_norm, freeze, swap_layer, add_hook)
        ),
    ],
)
def test_a_change_between_calls_is_followed(change):
    assert assert_trains_as_on_cpu(batches(16), change) >= 9


def test_each_shape_has_its_recording():
    data = [x for pair in zip(batches(6), batches(6, rows=2), strict=True) for x in pair]
    assert assert_trains_as_on_cpu(data) == 7


def test_dropout_draws_as_it_would_have():
    plain, data = Training("xla", dropout=0.5), batches(CALLS)
    expected = plain.run(plain.step, data), torch.rand(2, device="xla")
    captured, start = Training("xla", dropout=0.5), replays()
    actual = captured.run(podling.capture(captured.step), data), torch.rand(2, device="xla")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)
    assert replays() - start == CALLS - 3


def test_checkpointed_dropout_and_gradients_that_accumulate():
    def run(wrap):
        torch.manual_seed(0)
        weight = torch.ones(8, device="xla", requires_grad=True)
        step = wrap(
            lambda x: (
                checkpoint(lambda: F.dropout(weight * x), use_reentrant=False).sum().backward()
            )
        )
        for i in range(CALLS):
            step(torch.full((8,), i + 1.0).to("xla"))
        return weight.grad.cpu()

    start = replays()
    torch.testing.assert_close(run(podling.capture), run(lambda step: step))
    assert replays() - start == CALLS - 3


def test_nested_arguments_results_views_and_constants():
    def step(batch, *, scale):
        total = batch["a"] * scale + torch.tensor([1.0, 2.0], device=batch["a"].device)
        batch["b"][0].add_(1)
        return {"total": total, "first": total[:1], "same": batch["a"], "name": "x"}, None

    captured, start = podling.capture(step), replays()
    data, counts = torch.arange(40.0), torch.zeros(20)
    on_xla = data.to("xla"), counts.to("xla")
    for i in range(12):
        scale = 2 if i < 6 else 2.5
        expected, actual = (
            call({"a": a[i : i + 2], "b": [b[i : i + 3]]}, scale=scale)
            for call, (a, b) in ((step, (data, counts)), (captured, on_xla))
        )
        assert actual[0].pop("name") == expected[0].pop("name")
        actual[0]["first"].mul_(2), expected[0]["first"].mul_(2)
        torch.testing.assert_close(actual, expected, check_device=False)
    torch.testing.assert_close(on_xla[1].cpu(), counts)
    assert replays() - start == 8


def test_an_ellipsis_among_the_arguments_is_no_tensor():
    step, start = podling.capture(lambda index, x: x[index] * 2), replays()
    for x in batches(CALLS):
        torch.testing.assert_close(step((..., 1), x.to("xla")).cpu(), x[..., 1] * 2)
    assert replays() > start


def test_overlapping_slices_that_are_only_read_are_replayed():
    tokens, start = torch.arange(20.0).to("xla"), replays()
    step = podling.capture(lambda x, y: x * y + tokens[0])
    for i in range(CALLS):
        products = step(tokens[i : i + 2], tokens[i + 1 : i + 3])
        assert products.tolist() == [i * (i + 1), (i + 1) * (i + 2)]
    assert replays() - start == CALLS - 4  # two calls show that it writes to neither


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("route", ["base", "argument", "view"])
def test_a_view_sees_what_is_written_to_its_memory(route, inference):
    def run(device, wrap):
        data = torch.arange(12.0).to(device)

        def through_base(x, _):
            data.mul_(2)
            return x + 0

        def through_argument(x, y):
            y.add_(10)
            return x + 0

        def through_view(x, _):
            x.add_(10)
            return data + 0

        steps = {"base": through_base, "argument": through_argument, "view": through_view}
        step, other = wrap(steps[route]), torch.zeros(2).to(device)
        results = [
            step(data[i : i + 2], data[i + 1 : i + 3] if route == "argument" else other)
            for i in (0, 1, 2, 2, 2, 2, 3)
        ]
        return [x.tolist() for x in (*results, data)]

    with torch.inference_mode(inference):
        assert run("xla", podling.capture) == run("cpu", lambda step: step)


def test_a_recording_without_views_does_not_serve_a_view_of_what_it_writes():
    data = torch.ones(4).to("xla")
    step = podling.capture(lambda x: data.add_(1)[0] * 0 + x)
    assert [step(torch.zeros(1).to("xla")).item() for _ in range(4)] == [0] * 4
    assert step(data[1:2]).item() == 6


@pytest.mark.parametrize("told_by", ["argument", "setting"])
def test_a_view_sees_a_write_that_only_a_late_call_makes(told_by):
    def run(device, wrap):
        data, options = torch.arange(20.0).to(device), types.SimpleNamespace(writes=False)

        @wrap
        def step(x, writes):
            if writes or options.writes:
                data.mul_(2)
            return x + data[0]

        results = []
        for i in range(1, 12):
            options.writes = i == 8 and told_by == "setting"
            results.append(step(data[i : i + 2], i == 8 and told_by == "argument").tolist())
        return results

    start = replays()
    assert run("xla", podling.capture) == run("cpu", lambda step: step)
    assert replays() - start >= 6


def test_changes_to_the_lists_and_dicts_among_the_arguments_reach_the_caller():
    x, start = torch.ones(1).to("xla"), replays()
    step = podling.capture(lambda batch: batch.pop("labels") + batch["x"])
    for _ in range(5):
        batch = {"x": x, "labels": x + 1}
        assert (step(batch).item(), list(batch)) == (3, ["x"])
    assert replays() - start == 3

    @podling.capture
    def count(x, *, state):
        state["seen"][0] += 1
        return x * state["seen"][0]

    state = {"seen": (seen := [0])}
    assert [count(x, state=state).item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert seen == [5]


def test_a_branch_on_the_learning_rate_is_followed():
    weight = torch.ones(1, device="xla", requires_grad=True)
    optimizer = optim.SGD([weight], lr=1.0)
    step = podling.capture(lambda: weight * (2 if optimizer.param_groups[0]["lr"] < 0.15 else 3))
    factors = []
    for i in range(1, 9):
        optimizer.param_groups[0]["lr"] = 1 / i
        factors.append(step().item())
    assert factors == [3] * 6 + [2] * 2


def test_slices_in_inference_mode():
    data, double, start = torch.arange(12.0).to("xla"), podling.capture(lambda x: 2 * x), replays()
    with torch.inference_mode():
        assert [double(data[i : i + 2]).sum().item() for i in range(6)] == [2, 6, 10, 14, 18, 22]
    assert replays() - start == 4


def test_arguments_that_share_a_value_or_memory_only_at_times():
    def step(a, b):
        a.add_(1)
        return a * 10 + b

    captured = podling.capture(step)
    for how in ["value"] * 3 + ["nothing"] * 3 + ["memory"] * 3 + ["nothing", "value"]:
        a = torch.ones(2).to("xla")
        b = {"value": a.clone(), "memory": a, "nothing": torch.zeros(2).to("xla")}[how]
        assert captured(a, b).tolist() == [{"value": 21, "memory": 22, "nothing": 20}[how]] * 2


def test_settings_globals_and_host_tensors_are_followed():
    options, factor = types.SimpleNamespace(shift=0.0), torch.tensor(1.0)
    captured = podling.capture(lambda x: (x @ x) * factor + options.shift)
    x = torch.ones(1, 1).to("xla")

    def outcomes():
        return {(y.item(), y.dtype) for y in [captured(x) for _ in range(4)]}

    assert outcomes() == {(1.0, torch.float32)}
    options.shift = 2.0
    assert outcomes() == {(3.0, torch.float32)}
    factor.fill_(5)
    assert outcomes() == {(7.0, torch.float32)}
    with torch.autocast("xla", torch.bfloat16):
        assert outcomes() == {(7.0, torch.bfloat16)}


def test_a_replayed_write_is_seen_by_autograd():
    weight = torch.ones(2, device="xla")
    grow = podling.capture(lambda: weight.add_(1))
    for _ in range(3):
        grow()
    loss = (torch.ones(2, device="xla", requires_grad=True) * weight).sum()
    assert grow() is weight
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def obstacles(device):
    """Functions with an effect that no replay has, and what the warning says of each."""
    log, count, hidden = [], iter(range(100)), torch.zeros(())
    own, bits, table = random.Random(0), np.random.default_rng(1), np.zeros(1 << 22)
    weight = torch.ones(2, device=device, requires_grad=True)
    optimizer = optim.SGD([weight], lr=0.5)
    schedule = optim.lr_scheduler.StepLR(optimizer, 5)

    def scheduled(x):
        weight.grad = x
        optimizer.step()
        schedule.step()
        return weight + 0

    return {
        "reads a tensor's value": lambda x: x * x[0].item(),
        "changes `log`": lambda x: log.append(x + 1) or x * len(log),
        "can read `count`, a range_iterator whose": lambda x: x * (next(count) % 5 == 4),
        "changes `own`": lambda x: x * (own.random() < 0.2),
        "changes `bits`": lambda x: x * bool(bits.random() < 0.2),
        "calls `time.time`": lambda x: x * (time.time() > 0),
        "`table`, which is too large": lambda x: x + float(table[0]),
        "draws random numbers on the host": lambda x: x + (random.random() < 0.2),
        "changes `hidden`": lambda x: x * hidden.add_(1),
        "changes `schedule": scheduled,
    }


@pytest.mark.parametrize("reason", obstacles("cpu"))
def test_what_cannot_be_replayed_runs_and_says_why(reason):
    def run(device, wrap):
        random.seed(0)
        step = wrap(obstacles(device)[reason])
        return [step(torch.full((2,), i + 1.0).to(device)).detach().cpu() for i in range(20)]

    start = replays()
    with pytest.warns(podling.CaptureWarning, match=reason) as caught:
        actual = run("xla", podling.capture)
    torch.testing.assert_close(actual, run("cpu", lambda step: step))
    assert (len(caught), caught[0].filename, replays()) == (1, __file__, start)


def test_a_seed_a_generator_or_a_closure_prevents_replay():
    generator, ran = torch.Generator("xla"), iter(range(100))

    def seeded():
        torch_xla.manual_seed(3)
        return torch.rand(2, device="xla")

    start = replays()
    for step, different in (
        (seeded, 1),
        (lambda: torch.rand(2, device="xla", generator=generator), 6),
        (lambda: xm.add_step_closure(next, (ran,)) or torch.zeros(1, device="xla"), 1),
    ):
        captured = podling.capture(step)
        assert len({tuple(captured().tolist()) for _ in range(6)}) == different
    assert (replays(), next(ran)) == (start, 6)


def test_a_bad_index_still_raises():
    pick = podling.capture(lambda x, i: x[i])
    x = torch.arange(3.0).to("xla")
    assert [pick(x, torch.tensor([i]).to("xla")).item() for i in range(3)] == [0, 1, 2]
    with pytest.raises(IndexError):
        pick(x, torch.tensor([3]).to("xla")).item()


def test_an_exception_leaves_the_optimizer_usable():
    training = Training("xla")
    training.optimizer.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        podling.capture(training.step)(batches(1)[0].to("xla"))
    assert training.optimizer.param_groups[0]["lr"] == 0.01
    double = podling.capture(lambda x: 2 * x)
    assert [double(torch.ones(1).to("xla")).item() for _ in range(4)] == [2] * 4


def test_bad_arguments():
    step = podling.capture(lambda x: x)
    for on_host in (torch.ones(2), {"x": torch.ones(2).numpy()}):
        with pytest.raises(TypeError, match=r'is on the host.*\.to\("xla"\)'):
            step(on_host)
    with pytest.raises(ValueError, match="has a grad_fn"):
        step(torch.ones(2, device="xla", requires_grad=True) * 2)
    with pytest.raises(TypeError, match="expected a function, but got int"):
        podling.capture(3)
