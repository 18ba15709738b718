"""A step that fails leaves what the CPU leaves, where the op itself raises."""

import copy
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
from support.jobs import Job
from support.parity import compiles, no_fallback, run_python

threads = Job(__file__, "threads", 2)
processes = Job(__file__, "fork", 2)

OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=0.1),
    "fused_adam": functools.partial(torch.optim.Adam, lr=0.1, fused=True),
    "nadam": functools.partial(torch.optim.NAdam, lr=0.1),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
}
GOOD, BAD = [1, 2, 3, 5], [1, 2, 99, 5]


class Trainer:
    def __init__(self, device, optimizer="adamw"):
        generator = torch.Generator().manual_seed(0)
        self.device = device
        self.model = nn.Sequential(nn.Embedding(10, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        for parameter in self.model.parameters():
            nn.init.normal_(parameter, generator=generator)
        self.model.to(device, torch.float64)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())

    def loss(self, ids=GOOD, labels=GOOD):
        logits = self.model(torch.tensor(ids).to(self.device))
        return F.cross_entropy(logits, torch.tensor(labels).to(self.device))

    def step(self, ids=GOOD, labels=GOOD):
        self.optimizer.zero_grad()
        loss = self.loss(ids, labels)
        loss.backward()
        self.optimizer.step()
        return loss

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()["state"]}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize(
    ("optimizer", "failing"),
    [("adamw", 0), ("adamw", 3), ("fused_adam", 3), ("nadam", 3), ("momentum", 0)],
)
def test_a_loop_skips_the_batch_with_a_bad_id(optimizer, failing):
    def train(device):
        trainer, skipped = Trainer(device, optimizer), []
        for step in range(6):
            try:
                trainer.step(BAD if step == failing else GOOD).item()
            except IndexError:
                skipped.append(step)
        assert skipped == [failing]
        return trainer.state()

    with no_fallback():
        assert_same(train("xla"), train("cpu"))


def test_what_precedes_a_bad_label_stays_done():
    def train(device):
        trainer = Trainer(device)
        trainer.step()
        with pytest.raises(IndexError):
            trainer.step(labels=BAD).item()
        assert trainer.model[1].num_batches_tracked == 2
        return trainer.state()

    assert_same(train("xla"), train("cpu"))


def test_the_steps_after_a_failure_that_nobody_has_heard_of_change_nothing():
    def train(device):
        trainer = Trainer(device)

        def loop():
            for step in range(12):
                trainer.step(BAD if step == 4 else GOOD)

        with pytest.raises(IndexError):
            loop()
        before = copy.deepcopy(trainer.state())
        trainer.step()
        return before, trainer.state()

    assert_same(train("xla"), train("cpu"))


def test_accumulated_gradients_lack_only_the_bad_batch():
    def accumulate(device):
        trainer = Trainer(device)
        for ids in (BAD, GOOD, BAD, GOOD):
            try:
                loss = trainer.loss(ids)
                loss.backward()
                loss.item()
            except IndexError:
                continue
        return [parameter.grad for parameter in trainer.model.parameters()]

    assert_same(accumulate("xla"), accumulate("cpu"))


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_loop_halves_the_batch_that_does_not_fit(earlier_steps):
    def step(trainer, rows):
        trainer.optimizer.zero_grad()
        y = trainer.model(torch.arange(rows, device=trainer.device) % 10)
        loss = (y @ y.T).softmax(1).square().sum()
        loss.backward()
        trainer.optimizer.step()
        return loss.item()

    trainers = Trainer("xla"), Trainer("cpu")
    for trainer in trainers * earlier_steps:
        step(trainer, 16)
    before = compiles()
    with pytest.raises(torch.OutOfMemoryError, match="xla out of memory"):
        step(trainers[0], 1 << 23)  # more bytes than a process has addresses for
    assert compiles() - before <= 2, "it has looked for the part at fault"
    for trainer in trainers:
        step(trainer, 16)
    assert_same(*(trainer.state() for trainer in trainers))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("opens_the_file", [False, True])
def test_a_save_that_hears_of_the_failure_leaves_a_whole_file(tmp_path, opens_the_file, zipped):
    trainer, path = Trainer("xla"), tmp_path / "last.pt"

    def save():
        if not opens_the_file:
            return torch.save(trainer.state(), path, _use_new_zipfile_serialization=zipped)
        with path.open("wb") as file:
            torch.save(trainer.state(), file, _use_new_zipfile_serialization=zipped)

    trainer.step()
    save()
    good = torch.load(path, map_location="cpu", weights_only=zipped)
    trainer.step(BAD)
    with pytest.raises(IndexError):
        save()
    assert_same(torch.load(path, map_location="cpu", weights_only=zipped), good)


def test_a_tensor_with_no_value_is_refused_before_the_file_is_opened(tmp_path):
    (path := tmp_path / "loss.pt").write_text("earlier")
    loss = Trainer("xla").loss(BAD)
    with pytest.raises(IndexError):
        loss.item()
    with pytest.raises(RuntimeError, match="has no value"):
        torch.save({"loss": loss}, path)
    assert path.read_text() == "earlier"


def test_the_closure_of_a_failed_step_does_not_run():
    trainer, seen = Trainer("xla"), []
    for step, ids in enumerate((GOOD, BAD, GOOD)):
        loss = trainer.step(ids)
        xm.add_step_closure(seen.append, (step,))
        try:
            loss.item()
        except IndexError:
            continue
    torch_xla.sync()
    assert seen == [0, 2]


def test_the_error_goes_to_the_thread_that_has_caused_it():
    table, read = torch.ones(4).to("xla"), []
    bad = table[torch.tensor([9]).to("xla")]
    other = threading.Thread(target=lambda: read.append((table * 2).sum().item()))
    other.start()
    other.join()
    assert read == [8]
    with pytest.raises(IndexError):
        bad.cpu()


def test_a_failure_of_the_last_step_is_the_status_of_the_script():
    run = run_python("""
        import torch, torch_xla
        model = torch.nn.Linear(4, 3).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        logits = model(torch.ones(2, 4).to("xla"))
        torch.nn.functional.cross_entropy(logits, torch.tensor([0, 7]).to("xla")).backward()
        optimizer.step()
    """)
    assert run.returncode == 1
    assert "IndexError" in run.stderr


def one_replica_has_a_bad_id():
    trainer, reference, skipped = Trainer("xla"), Trainer("cpu"), []
    for step in range(5):
        trainer.optimizer.zero_grad()
        try:
            loss = trainer.loss(BAD if (step, xm.get_ordinal()) == (2, 1) else GOOD)
            loss.backward()
            xm.optimizer_step(trainer.optimizer)
            torch_xla.sync(wait=True)
        except IndexError:
            skipped.append(step)
    for _ in range(4):
        reference.step()
    assert skipped == [2]
    assert_same(list(trainer.model.parameters()), list(reference.model.parameters()))
    assert_same(trainer.state()["optimizer"], reference.state()["optimizer"])


@threads
def test_threads_all_skip_the_step_that_fails_on_one():
    one_replica_has_a_bad_id()


@processes
def test_processes_all_skip_the_step_that_fails_on_one():
    one_replica_has_a_bad_id()
