"""Every dense optimizer, in each form: the CPU's weights, no host read, no recompile."""

import copy
import inspect

import pytest
import torch
from torch import nn, optim

import torch_xla
from support.parity import compiles, no_fallback, no_host_read
from torch_xla.amp import GradScaler, syncfree

OPTIONS = {
    optim.SGD: {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
    optim.Adam: {"amsgrad": True, "weight_decay": 0.1, "maximize": True},
    optim.AdamW: {},
    optim.Adagrad: {"lr_decay": 0.1, "weight_decay": 0.1},
    optim.Adadelta: {},
    optim.Adafactor: {"weight_decay": 0.1},
    optim.Adamax: {},
    optim.ASGD: {"t0": 2},
    optim.NAdam: {},
    optim.RAdam: {},
    optim.RMSprop: {"momentum": 0.5, "centered": True},
    optim.Rprop: {},
}
FORMS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
CASES = [
    pytest.param(kind, {**options, **form}, id=f"{kind.__name__}-{name}")
    for kind, options in OPTIONS.items()
    for name, form in FORMS.items()
    if form.keys() <= inspect.signature(kind).parameters.keys()
]
CASES += [
    pytest.param(optim.SGD, {"momentum": 0.9, "nesterov": True, "fused": True}, id="nesterov"),
    pytest.param(optim.SGD, {"fused": True}, id="no-momentum"),
]


class Run:
    def __init__(self, device, kind, options, bias=True):
        torch.manual_seed(0)
        self.model = nn.Linear(4, 3, bias=bias).to(device)
        self.batch = torch.randn(5, 4).to(device)
        self.optimizer = kind(self.model.parameters(), **{"lr": 0.05, **options})

    def backward(self):
        self.optimizer.zero_grad()
        loss = self.model(self.batch).square().mean()
        loss.backward()
        return loss

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
            self.optimizer.param_groups[0]["lr"] *= 0.9
        return self

    def weights(self):
        return [p.detach().cpu() for p in self.model.parameters()]


def test_every_dense_optimizer_is_listed():
    known = {getattr(optim, name) for name in optim.__all__}
    kinds = {kind for kind in known if isinstance(kind, type)} - {optim.Optimizer, optim.SparseAdam}
    assert kinds == {*OPTIONS, optim.LBFGS, optim.Muon}


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_matches_the_cpu_without_reading_or_recompiling(kind, options):
    # RAdam changes its formula at step 6.
    with no_fallback(), no_host_read():
        run = Run("xla", kind, options).train(8)
        before = compiles()
        run.train(3)
        assert compiles() == before
    torch.testing.assert_close(run.weights(), Run("cpu", kind, options).train(11).weights())


@pytest.mark.parametrize("kind", [optim.ASGD, optim.NAdam, optim.Adafactor, optim.AdamW])
def test_resumes_from_a_cpu_state_without_reading(kind):
    expected = Run("cpu", kind, {}).train(2)
    run = Run("xla", kind, {})
    run.model.load_state_dict(expected.model.state_dict())
    run.optimizer.load_state_dict(copy.deepcopy(expected.optimizer.state_dict()))
    run.train(1)
    with no_host_read():
        run.train(2)
    torch.testing.assert_close(run.weights(), expected.train(3).weights())


def test_muon():
    with no_fallback(), no_host_read():
        run = Run("xla", optim.Muon, {}, bias=False).train(3)
    # It orthogonalises in bfloat16, so the update has that dtype's tolerance.
    start = Run("cpu", optim.Muon, {}, bias=False).weights()[0]
    expected = Run("cpu", optim.Muon, {}, bias=False).train(3).weights()[0] - start
    assert (run.weights()[0] - start - expected).norm() < 1.6e-2 * expected.norm()


def test_lbfgs_reads_for_its_line_search_and_is_right():
    runs = [Run(device, optim.LBFGS, {"max_iter": 3}) for device in ("xla", "cpu")]
    with no_fallback():
        for run in runs:
            run.optimizer.step(run.backward)
    torch.testing.assert_close(runs[0].weights(), runs[1].weights())


def test_fused_takes_a_learning_rate_on_the_device():
    runs = [
        Run(device, optim.AdamW, {"fused": True, "lr": torch.tensor(0.05).to(device)})
        for device in ("xla", "cpu")
    ]
    with no_fallback():
        torch.testing.assert_close(runs[0].train(3).weights(), runs[1].train(3).weights())


@pytest.mark.parametrize("foreach", [None, False, True])
@pytest.mark.parametrize("norm", [2, 1, float("inf"), None])
def test_clipping(foreach, norm):
    def clipped(device):
        run = Run(device, optim.SGD, {})
        run.backward()
        if norm is None:
            nn.utils.clip_grad_value_(run.model.parameters(), 0.1, foreach=foreach)
        else:
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1, norm, foreach=foreach)
        return [p.grad for p in run.model.parameters()]

    with no_fallback(), no_host_read():
        actual = clipped("xla")
    torch.testing.assert_close(actual, clipped("cpu"), check_device=False)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_scaler_skips_an_overflow_on_the_device(name):
    def train(device, kind, scaler):
        run = Run(device, kind, {"weight_decay": 0.1})
        for factor in (1.0, float("inf"), 1.0, 1.0, 1.0):
            run.optimizer.zero_grad()
            scaler.scale(run.model(run.batch).square().mean() * factor).backward()
            scaler.step(run.optimizer)
            scaler.update()
        return run

    scaler = GradScaler(init_scale=8.0, growth_interval=2)
    with no_fallback(), no_host_read():
        run = train("xla", getattr(syncfree, name), scaler)
    reference = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
    expected = train("cpu", getattr(optim, name), reference)
    torch.testing.assert_close(run.weights(), expected.weights())
    assert scaler.state_dict() == reference.state_dict()


def test_syncfree_step_takes_found_inf():
    run = Run("xla", syncfree.Adam, {})
    start = run.weights()
    run.backward()
    run.optimizer.step(found_inf=torch.ones((), device=torch_xla.device()))
    torch.testing.assert_close(run.weights(), start, rtol=0, atol=0)
    run.optimizer.step(found_inf=torch.zeros((), device=torch_xla.device()))
    torch.testing.assert_close(run.weights(), Run("cpu", optim.Adam, {}).train(1).weights())
