"""torch.compile on xla: the CPU's results, and one cached program a step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import podling
import torch_xla
from support.parity import assert_parity, compiles, no_fallback, no_host_read
from torch_xla import experimental
from torch_xla.debug import metrics

pytestmark = pytest.mark.long
both_backends = pytest.mark.parametrize("backend", ["openxla", "inductor"])


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def counts():
    torch_xla.core.xla_model.wait_device_ops()
    return compiles(), (metrics.metric_data("ExecuteTime") or [0])[0]


def assert_steady(step, warm_up=3, steps=3):
    """After a few steps, each is one program that has been compiled before."""
    with no_fallback(), no_host_read():
        for _ in range(warm_up):
            step()
        compiled, ran = counts()
        for _ in range(steps):
            step()
    assert counts() == (compiled, ran + steps)


def convnet():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)), (5, 2, 6, 6)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(32, 3)), (5, 4, 8)


@pytest.mark.parametrize(
    ("build", "backend", "compiled_part"),
    [
        (convnet, "openxla", "model"),
        (transformer, "openxla", "model"),
        (convnet, "openxla", "step"),
        (convnet, "inductor", "model"),
    ],
)
def test_training_then_evaluating(build, backend, compiled_part):
    original, shape = build()
    images, labels = torch.randn(shape, dtype=torch.float64), torch.randint(3, shape[:1])

    def prepare(device, compile):
        model = copy.deepcopy(original).to(device, torch.float64)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        forward = compile(model) if compiled_part == "model" else model
        x, y = images.to(device), labels.to(device)

        def step():
            optimizer.zero_grad()
            F.cross_entropy(forward(x), y).backward()
            optimizer.step()

        @torch.no_grad()
        def outcome():
            model.eval()
            return [t.cpu() for t in (compile(model)(x), *model.state_dict().values())]

        return compile(step) if compiled_part == "step" else step, outcome

    step, outcome = prepare("xla", lambda it: torch.compile(it, backend=backend))
    assert_steady(step)
    cpu_step, expected = prepare("cpu", lambda it: it)
    for _ in range(6):
        cpu_step()
    with no_fallback():
        torch.testing.assert_close(outcome(), expected())


@both_backends
def test_inference_needs_no_sync(backend):
    model, kept = torch.compile(nn.Linear(3, 3).to("xla"), backend=backend), []
    with torch.inference_mode():
        assert_steady(lambda: kept.append(model(torch.ones(3).to("xla"))))
    assert len({tuple(result.tolist()) for result in kept}) == 1


def on_xla(function, **options):
    """Compiled for xla tensors; the CPU runs it as it is."""
    compiled = torch.compile(function, backend="openxla", fullgraph=True, **options)
    return lambda x, *rest: (compiled if x.is_xla else function)(x, *rest)


def test_mutated_and_aliased_inputs():
    def update(x, row, y):
        x.mul_(2)
        y[1:].add_(row[:2])
        return x[0], y.sum()

    compiled = on_xla(update)

    def run(x, y):
        view, total = compiled(x, x[1], y)
        view.neg_()
        return total

    assert_parity(run, torch.randn(2, 3), torch.randn(3))


def test_changing_shapes_and_numbers():
    compiled = on_xla(lambda x, factor: (x.flatten() * factor).cumsum(0) / len(x))
    for rows, factor in [(2, 0.5), (3, 1.5), (5, 2.5), (1, 0.5)]:
        assert_parity(compiled, torch.randn(rows, 2, requires_grad=True), factor)


def test_tensors_made_inside():
    def shift(x):
        return x + torch.arange(3, device=x.device.type) + torch.tensor([1.0, 2, 3]).to(x.device)

    assert_parity(on_xla(shift), torch.randn(3))


def test_channels_last():
    x = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    compiled = on_xla(lambda x, weight: F.conv2d(x, weight).flatten(1).sin())
    assert_parity(compiled, x, torch.randn(4, 3, 2, 2, requires_grad=True))


def test_dropout_draws_anew_follows_the_seed_and_stops_in_eval():
    dropout = nn.Dropout(0.5)
    compiled = torch.compile(dropout, backend="openxla")

    def draw():
        x = torch.ones(256).to("xla").requires_grad_()
        (y := compiled(x)).sum().backward()
        assert x.grad.tolist() == y.tolist()
        return y.tolist()

    with no_fallback():
        first, before = draw(), compiles()
        assert (draw() != first, compiles()) == (True, before)
        assert 96 < first.count(0) == 256 - first.count(2) < 160
        torch.manual_seed(0)
        assert draw() == first
        dropout.eval()
        assert draw() == [1] * 256


def test_autocast():
    model, x = nn.Linear(4, 4).to("xla"), torch.randn(2, 4).to("xla")
    with no_fallback(), torch.autocast("xla"):
        actual, expected = torch.compile(model, backend="openxla")(x), model(x)
    assert actual.dtype == torch.bfloat16
    assert actual.tolist() == expected.tolist()


def test_in_eager_mode_a_graph_is_one_program():
    compiled, x = (
        torch.compile(lambda x: (x * 2 + 1).neg(), backend="openxla"),
        torch.ones(2).to("xla"),
    )
    with experimental.eager_mode_context(True):
        assert_steady(lambda: compiled(x), warm_up=1)


def test_inductor_still_gets_the_graphs_of_the_cpu(monkeypatch):
    from torch._inductor import compile_fx

    graphs = []
    monkeypatch.setattr(compile_fx, "compile_fx", lambda gm, *_, **__: graphs.append(gm) or gm)
    compiled = torch.compile(lambda x: x + 1)
    assert (compiled(torch.ones(1).to("xla")).item(), len(graphs)) == (2, 0)
    assert (compiled(torch.ones(1)).item(), len(graphs)) == (2, 1)


@pytest.mark.parametrize("compiler", ["torch", "torch_xla", "capture"])
def test_the_example_learns_digits(compiler):
    import compiling.train as compiling

    before = compiles()
    with no_fallback():
        assert compiling.main([f"--compiler={compiler}", "--epochs=1"]) > 0.85
    assert compiles() - before <= 4  # at most three programs to train and one to evaluate


def test_graphs_are_replayed_with_new_inputs_shapes_and_masks():
    def run(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU()).to("xla")
        forward, results = compile(model), []
        for i in range(12):
            model.train(i % 6 < 4)
            forward(torch.randn(4 + i % 2, 3).to("xla")).square().sum().backward()
            results += [model[0].weight.grad.cpu(), model[1].running_var.cpu()]
            model.zero_grad()
        noisy = compile(lambda x: x + torch.rand_like(x))
        return results, [noisy(torch.zeros(2, device="xla")).cpu() for _ in range(4)]

    before = metrics.counter_value("Replay") or 0
    actual = run(lambda it: torch.compile(it, backend="openxla"))
    assert metrics.counter_value("Replay") - before >= 12
    torch.testing.assert_close(actual, run(lambda it: it), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["openxla", "inductor", "aot_eager"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_numbers_again(backend, use_reentrant):
    def block(x):
        return (F.dropout(x) * torch.rand(64, device=x.device)).square()

    @torch.compile(backend=backend, fullgraph=True)
    def model(x):
        return checkpoint(block, x, use_reentrant=use_reentrant) * F.dropout(torch.ones_like(x))

    outputs = []
    for _ in range(4):
        x = torch.ones(64, device="xla", requires_grad=True)
        outputs.append(model(x))
        state = torch.xla.get_rng_state()
        outputs[-1].sum().backward()
        torch.testing.assert_close(x.grad.cpu(), 2 * outputs[-1].cpu())
        assert torch.equal(torch.xla.get_rng_state(), state)
    assert len({tuple(output.tolist()) for output in outputs}) == 4


def test_a_captured_function_follows_what_only_compiled_code_reads():
    model = nn.LeakyReLU(0.5)
    step, x = podling.capture(torch.compile(model, backend="openxla")), -torch.ones(1).to("xla")
    assert [step(x).item() for _ in range(5)] == [-0.5] * 5
    model.negative_slope = 0.25
    assert step(x).item() == -0.25


@both_backends
def test_ops_with_an_autograd_kernel_of_the_device(backend):
    def function(x):
        y = x * 2
        y[1].zero_()
        y[2].copy_(x[0])
        y[3].fill_(3)
        return y, x.as_strided((4, 2, 2), (4, 1, 1)) * 2

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    assert_parity(
        lambda x: (compiled if x.is_xla else function)(x), torch.randn(4, 4).requires_grad_()
    )
