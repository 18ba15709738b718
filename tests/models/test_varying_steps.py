"""What keeps changing in a step is cut from the model, which is not compiled again."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from support.parity import compiled_modules, compiles, no_fallback
from torch_xla.debug import metrics

pytestmark = pytest.mark.filterwarnings("ignore::podling.RecompileWarning")

# The engine remembers steps, so each test has a model that no other has.
widths = itertools.count(37)


class Trainer:
    """Each of `before`, `between` and `after` takes a tensor and the step's size."""

    def __init__(self, device, width, before=None, between=None, after=None, dropout=0.0):
        torch.manual_seed(0)
        layers = [nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Tanh()]
        self.model = nn.Sequential(*layers, nn.Linear(width, width), nn.Linear(width, 3))
        self.model.to(device, torch.float64)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.x = torch.randn(24, 4, dtype=torch.float64).to(device)
        self.before, self.between, self.after = before, between, after

    def step(self, size, label=0):
        self.optimizer.zero_grad()
        labels = torch.tensor([label] + [1, 2] * 11 + [0]).to(self.x.device)
        logits = self.model(self.before(self.x, size) if self.before else self.x)
        losses = F.cross_entropy(logits, labels, reduction="none")
        loss = self.between(losses, size) if self.between else losses.mean()
        loss.backward()
        self.optimizer.step()
        return self.after(losses.detach(), size) if self.after else loss.detach()


def centred(x, size):
    return x - x[:size].mean(0)


def hardest(losses, size):
    return losses.topk(size).values.mean()


def summed_one_by_one(losses, size):
    for _ in range(size):
        losses = losses.sin().cos()
    return losses.sum()


def splits():
    return metrics.counter_value("SplitStep") or 0


def has_products(modules):
    return any("dot_general" in it for it in modules)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize(
    ("varying", "warm_up"),
    [
        pytest.param({"before": centred}, 3, id="augmentation", marks=pytest.mark.long),
        pytest.param({"between": hardest}, 3, id="loss", marks=pytest.mark.long),
        pytest.param({"after": hardest}, 3, id="metric"),
        pytest.param({"after": summed_one_by_one}, 6, id="longer_metric", marks=pytest.mark.long),
    ],
)
def test_the_model_is_not_compiled_again(varying, warm_up):
    width = next(widths)
    trainer, reference = Trainer("xla", width, **varying), Trainer("cpu", width, **varying)
    torch_xla.sync()
    sizes = range(2, warm_up + 4)
    with no_fallback():
        results = [trainer.step(size).item() for size in sizes[:warm_up]]
        with compiled_modules() as modules:
            results += [trainer.step(size).item() for size in sizes[warm_up:]]
    assert modules
    assert not has_products(modules)
    assert results == pytest.approx([reference.step(size).item() for size in sizes])
    assert_same(trainer.model.state_dict(), reference.model.state_dict())


@pytest.mark.long
def test_the_parts_update_weights_in_place_and_draw_the_same_numbers():
    def noisy(losses, size):
        return (losses[:size] * torch.rand_like(losses[:size])).mean()

    def train(step):
        torch.manual_seed(1)
        results = [step(size).item() for size in (2, 3, 4, 5)]
        return results, trainer.model.state_dict()

    width = next(widths)
    trainer = Trainer("xla", width, between=noisy, dropout=0.5)
    initial, before = copy.deepcopy(trainer.model.state_dict()), splits()
    with compiled_modules() as modules:
        split = copy.deepcopy(train(trainer.step))
    assert splits() - before == 2
    aliases = [it.count("tf.aliasing_output") for it in modules]
    assert aliases[0] > 0
    assert sum(aliases[2:5]) == aliases[0]

    trainer.model.load_state_dict(initial)
    torch_xla.sync()
    whole = train(torch_xla.compile(trainer.step, full_graph=True))
    assert splits() - before == 2
    assert_same(split, whole)


@pytest.mark.parametrize("place", ["between", pytest.param("after", marks=pytest.mark.long)])
def test_a_failed_part_leaves_what_the_cpu_leaves(place):
    def picked(losses, size):
        rows = torch.tensor([99 if size == 7 else 1])  # other tests decide if two get a bucket
        return losses.topk(size).values[rows.to(losses.device)].mean()

    def train(device):
        trainer, skipped = Trainer(device, width, **{place: picked}), []
        torch_xla.sync()
        for size in range(2, 9):
            try:
                trainer.step(size, label=9 if size == 6 else 0).item()
            except IndexError:
                skipped.append(size)
        assert skipped == [6, 7]
        return trainer.model.state_dict()

    width, before = next(widths), splits()
    assert_same(train("xla"), train("cpu"))
    assert splits() - before >= 4


@pytest.mark.long
def test_a_part_that_does_not_fit_changes_no_weight():
    def spread(losses, size):
        points = torch.arange(size, device=losses.device) * losses.mean()
        return (points[:, None] * points).softmax(1).square().sum()

    trainer, before = Trainer("xla", next(widths), between=spread), splits()
    torch_xla.sync()
    for size in (2, 3, 4):
        trainer.step(size).item()
    weights = [it.detach().cpu() for it in trainer.model.parameters()]
    with pytest.raises(torch.OutOfMemoryError):
        trainer.step(1 << 23).item()  # more bytes than a process has addresses for
    assert splits() - before == 2
    assert_same(list(trainer.model.parameters()), weights)
    assert trainer.step(4).isfinite()


@pytest.mark.long
def test_the_forms_of_an_ordinary_loop_stay_whole():
    trainer, total = Trainer("xla", next(widths)), 0
    before = compiles(), splits()
    for step in range(8):
        total = total + trainer.step(0)
        if step % 4 == 2:
            norm = trainer.model[0].weight.detach().norm()
        if step % 4 == 3:
            total.item()
            with torch.no_grad():
                trainer.model.eval()(trainer.x)[0, 0].item()
            trainer.model.train()
        torch_xla.sync()
    assert norm > 0
    assert (compiles() - before[0], splits() - before[1]) == (5, 0)


@pytest.mark.long
def test_ops_that_nothing_needs_do_not_compile_it_again():
    trainer = Trainer("xla", next(widths))
    torch_xla.sync()
    for size in range(2, 7):
        loss = trainer.step(size)
        centred(trainer.x, size)
        loss.item()
        if size == 4:
            before = compiles()
    assert compiles() == before


@pytest.mark.long
def test_what_has_come_to_rest_is_one_program_again():
    def step(size):
        y = weights[0].cos()
        for weight in weights:
            y = (y @ weight).tanh() + size
        return y[:size].sum().item()

    weights = [it.to("xla") for it in [torch.eye(next(widths))] * 4]
    first = splits()
    for size in [2, 3] + [4] * 1000:
        step(size)
    before = splits(), metrics.counter_value("CachedCompile")
    assert before[0] - first >= 999
    step(4)
    assert (splits(), metrics.counter_value("CachedCompile")) == (before[0], before[1] + 1)
