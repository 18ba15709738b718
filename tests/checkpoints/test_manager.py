import collections
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import podling
import torch_xla
import torch_xla.core.xla_model as xm
from checkpoints.states import Run, assert_same, files_in, manager, restored, xc
from podling_host.storage import urls
from torch_xla.debug import metrics


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint of step 2, and the state after two more."""
    folder = tmp_path_factory.mktemp("déjà [1] *")
    run = Run().train(2)
    checkpoints = manager(folder)
    assert checkpoints.save_async(2, {**run.objects(), "step": 2})
    expected = run.train(2).snapshot()
    checkpoints.join()
    return folder, expected


def test_objects_resume_exactly(trained):
    folder, expected = trained
    run = Run(seed=1)
    state = {**run.objects(), "step": 0}
    manager(folder).restore(2, state)
    assert state["step"] == 2
    assert run.optimizer.param_groups[0]["lr"] == 0.05
    assert run.optimizer.state[run.model[0].weight]["exp_avg"].is_xla
    assert_same(run.train(2).snapshot(), expected)
    assert run.schedule.milestones == collections.Counter([1, 3])


@pytest.mark.parametrize("primed", [False, True])
def test_state_dicts_resume_exactly(trained, primed):
    folder, expected = trained
    run = Run(seed=1)
    if primed:
        xc().prime_optimizer(run.optimizer)
    state = run.dicts()
    manager(folder).restore(2, state)
    run.load(state)
    assert_same(run.train(2).snapshot(), expected)


def test_a_part_is_restored_alone(trained):
    bias = torch.zeros(8, dtype=torch.float64)
    state = {"model": {"0.bias": bias}}
    manager(trained[0]).restore(2, state)
    assert_same(state, {"model": {"0.bias": restored(trained[0], 2)["model"]["0.bias"].double()}})
    assert state["model"]["0.bias"] is bias


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"setp": 0}, r"has setp, but .*/2 has only model, optimizer"),
        ({"model": {"0.weight": torch.zeros(4, 8)}}, r"shape \[4, 8\], but was saved with \[8, 4"),
        ({"model": {"1.weight": torch.zeros(1)}}, "has model.1.weight, but"),
        ({"model": torch.zeros(1)}, "holds a dict there"),
        ({"step": torch.zeros(1)}, "another kind of value"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_left_as_it_was(trained, extra, message):
    run = Run(seed=1)
    before = run.snapshot()
    with pytest.raises(ValueError, match=message):
        manager(trained[0]).restore(2, {**run.objects(), **extra})
    assert_same(run.snapshot(), before)


def test_every_kind_of_value_comes_back(tmp_path):
    grid = torch.arange(24.0).view(2, 3, 4)

    def state(device):
        return {
            "views": [grid.to(device)[:, 1], grid.to(device).mT, grid.to(device)[:0]],
            "dtypes": {str(it): grid.to(it).to(device) for it in (torch.bfloat16, torch.bool)},
            "scalar": torch.tensor(1 + 2j).to(device),
            "nothing": [{}, [{}], {"none": None}],
            "by number": {-1: "a", 7: {"0": [1, 2]}},
            "pair": (grid.to(device), "é"),
        }

    manager(tmp_path).save(0, state("xla"))
    got, expected = restored(tmp_path, 0), state("cpu")
    assert got["pair"][0].is_cpu
    assert_same(list(got.pop("pair")), list(expected.pop("pair")))
    assert_same(got, expected)

    target = torch.zeros(2, 3, 4).to("xla")
    manager(tmp_path).restore(0, {"views": [target[:, 1], None, None]})
    assert_same(target, grid * torch.tensor([[0], [1], [0]]))


@pytest.mark.parametrize(
    "table",
    [
        {np.int64(3): 0.9, np.int64(1): 0.8},
        {0.5: 1, (1, 2): 2, None: 3, True: 4, b"\xff": 5, torch.bfloat16: 6},
        {0: 0.9, "mean": 0.8, "0": 0.7},
        {1: {"a": torch.ones(1)}, "1": {"b": torch.zeros(1)}, -1.5: [{(): 1}]},
    ],
    ids=["numpy", "many kinds", "equal as text", "nested"],
)
def test_keys_keep_their_types_and_order(tmp_path, table):
    manager(tmp_path).save(0, {"table": table, 7: "top"})
    for state in ({}, {"table": {}, 7: None}, {"table": {np.int64(9): 0}, 7: ""}):
        manager(tmp_path).restore(0, state)
        assert_same(state, {"table": table, 7: "top"})
        assert list(state["table"]) == list(table)


def layers(depth, seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth))).to("xla")


class Wrapper:
    def __init__(self, model):
        self.state_dict = lambda: {"inner": model.state_dict()}
        self.load_state_dict = lambda state: model.load_state_dict(state["inner"])


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize(
    "form",
    [lambda it: it, nn.Module.state_dict, list, Wrapper, lambda it: list(it.parameters())],
    ids=["module", "state dict", "layers", "wrapped", "parameters"],
)
def test_another_models_checkpoint_changes_nothing(tmp_path, form, depth):
    manager(tmp_path).save(0, {"first": torch.ones(2), "model": form(layers(depth, 0))})
    model, first = layers(2, 1), torch.zeros(2)
    with pytest.raises(ValueError, match=r"of another model|the state dict has model"):
        manager(tmp_path).restore(0, {"first": first, "model": form(model)})
    assert_same([first, model.state_dict()], [torch.zeros(2), layers(2, 1).state_dict()])


@pytest.mark.parametrize("primed", [False, True])
def test_another_optimizers_checkpoint_changes_nothing(trained, primed):
    run = Run(seed=1)
    run.optimizer = torch.optim.Adam(run.model[0].parameters())
    if primed:
        xc().prime_optimizer(run.optimizer)
    before = run.snapshot()
    with pytest.raises(ValueError, match=r"param_groups\.0\.params has 4 entries, not 2"):
        manager(trained[0]).restore(2, run.objects())
    assert_same(run.snapshot(), before)


class Tally:
    def __init__(self, kind, **seen):
        self.kind, self.seen = kind, seen

    def state_dict(self):
        return {"kind": self.kind, "seen": self.seen}

    def load_state_dict(self, state):
        if state["kind"] != self.kind:
            raise KeyError("another kind")
        self.seen = state["seen"]


def test_an_object_that_refuses_its_state_leaves_the_others_as_they_were(tmp_path):
    manager(tmp_path).save(0, {**Run().train(1).objects(), "tally": Tally("words", a=1)})
    run, tally = Run(seed=1), Tally("labels", b=2)
    before = run.snapshot()
    with pytest.raises(KeyError, match="another kind"):
        manager(tmp_path).restore(0, {**run.objects(), "tally": tally})
    assert_same([run.snapshot(), tally.seen], [before, {"b": 2}])

    manager(tmp_path).restore(0, {"tally": (tally := Tally("words", a=5, later=1))})
    assert tally.seen == {"a": 1}


def test_a_module_may_take_entries_that_it_lacks(tmp_path):
    class Growing(nn.Linear):
        def _load_from_state_dict(self, state, *more):
            self.register_buffer("scale", torch.empty_like(state["scale"]))
            super()._load_from_state_dict(state, *more)

    saved, model = Growing(2, 2), Growing(2, 2)
    saved.register_buffer("scale", torch.ones(3))
    manager(tmp_path).save(0, {"model": saved})
    manager(tmp_path).restore(0, {"model": model})
    assert_same(model.state_dict(), saved.state_dict())


def test_primed_state_that_was_never_saved_is_dropped(tmp_path):
    optimizer = torch.optim.Adam([nn.Parameter(torch.ones(2))])
    manager(tmp_path).save(0, {"optimizer": optimizer})
    manager(tmp_path).restore(0, {"optimizer": xc().prime_optimizer(optimizer)})
    assert not optimizer.state


def test_priming_changes_no_parameter_or_gradient():
    param = nn.Parameter(torch.ones(2).to("xla"))
    param.grad = grad = torch.full((2,), 3.0).to("xla")
    optimizer = xc().prime_optimizer(torch.optim.AdamW([param], lr=1.0, weight_decay=0.5))
    assert sorted(optimizer.state[param]) == ["exp_avg", "exp_avg_sq", "step"]
    assert param.tolist() == [1, 1]
    assert param.grad is grad


def test_the_background_writes_the_state_as_it_was_at_the_call(tmp_path, monkeypatch):
    may_write, write_with = threading.Event(), urls.write_with
    monkeypatch.setattr(urls, "write_with", lambda *it: may_write.wait(60) and write_with(*it))
    state = {"device": torch.ones(3).to("xla"), "host": torch.ones(3), "seen": [1]}
    checkpoints = manager(tmp_path)
    torch_xla.sync(wait=True)
    compiles = metrics.counter_value("UncachedCompile")
    checkpoints.save_async(0, state)
    assert metrics.counter_value("UncachedCompile") == compiles
    state["device"].copy_(torch.zeros(3))
    state["host"].zero_()
    state["seen"].append(2)
    assert checkpoints.all_steps() == []
    may_write.set()
    checkpoints.join()
    ones = torch.ones(3)
    assert_same(restored(tmp_path, 0), {"device": ones, "host": ones, "seen": [1]})


def test_the_interval_and_max_to_keep(tmp_path):
    (tmp_path / "3").mkdir()
    (tmp_path / "3" / "notes.txt").write_text("mine")
    checkpoints = manager(tmp_path, 3, max_to_keep=2, max_pending_async=2, num_of_threads=2)
    saved = [step for step in range(13) if checkpoints.save_async(step, {"step": step})]
    checkpoints.join()
    assert saved == [0, 3, 6, 9, 12]
    assert checkpoints.all_steps() == [9, 12]
    assert checkpoints.save(1, {"step": 1}, force=True)
    assert checkpoints.all_steps() == [1, 12]
    del checkpoints
    assert sorted(it.name for it in tmp_path.iterdir()) == ["1", "12", "3"]
    assert files_in(tmp_path / "3") == ["notes.txt"]


def test_saving_a_step_again_replaces_it(tmp_path):
    manager(tmp_path).save(5, {"a": torch.ones(2)})
    manager(tmp_path).save(5, {"b": 2})
    assert restored(tmp_path, 5) == {"b": 2}
    assert len(files_in(tmp_path)) == 2


def test_leftovers_are_invisible_and_removed_by_the_next_save(tmp_path):
    manager(tmp_path).save(1, {"step": 1})
    dead = f"__{'a' * 16}_1_0.distcp"
    leftovers = [f"1/{dead}", f"2/{dead}", f"3/.{dead}.0f.partial", "3/..metadata.0f.partial"]
    for name in leftovers:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("half")
    checkpoints = manager(tmp_path)
    assert checkpoints.all_steps() == [1]
    with pytest.raises(FileNotFoundError, match=r"no whole checkpoint of step 2.* are \[1\]"):
        checkpoints.restore(2, {})
    assert set(leftovers) < set(files_in(tmp_path))  # a reader must not disturb a running job

    checkpoints.save(2, {"step": 2})
    assert [name[0] for name in files_in(tmp_path)] == ["1", "1", "2", "2"]
    assert not (tmp_path / "3").exists()
    assert [restored(tmp_path, step) for step in (1, 2)] == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda it: manager(it, 0), ValueError, "at least 1 for save_interval, but got 0"),
        (lambda it: manager(it, max_to_keep=-1), ValueError, "max_to_keep"),
        (lambda it: manager(""), ValueError, "empty path"),
        (lambda it: manager(it).save(1.5, {}), ValueError, "for step, but got 1.5"),
        (lambda it: manager(it).save(1, nn.ReLU()), TypeError, "expected a dict"),
        (lambda it: manager(it).save(1, {"f": lambda: 0}), TypeError, "f cannot be saved"),
        (lambda it: manager(it).save(1, {"a": (nn.ReLU(),)}), TypeError, "in a list or a dict"),
        (lambda it: manager(it).save(1, {"a": torch.ones(1, device="meta")}), TypeError, "on meta"),
        (lambda it: manager(it).save(1, {"a.b": 1, "a": {"b": 2}}), ValueError, "key a.b"),
    ],
)
def test_bad_arguments(tmp_path, call, kind, message):
    with pytest.raises(kind, match=message):
        call(tmp_path)
    assert files_in(tmp_path) == []


def test_random_state_covers_every_generator(tmp_path):
    def draw():
        return xm.get_rng_state(), torch.rand(1).item(), np.random.randn(), random.gauss(0, 1)

    draw()
    xm.save(podling.RandomState().state_dict(), tmp_path / "random.pt")
    expected = draw()
    xm.set_rng_state(7)
    podling.RandomState().load_state_dict(torch.load(tmp_path / "random.pt"))
    assert draw() == expected
