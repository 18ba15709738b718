"""A ShardedDataset in loaders that Accelerate has prepared."""

import textwrap

import pytest

from support.forking import free_port, interpreter
from support.shards import pack_numbers

pytestmark = pytest.mark.long

PRELUDE = """
import itertools
from torch.utils.data import DataLoader, IterableDataset
from podling.data import ShardedDataset

EVERY = list(range(37))

def augment(number):
    return torch.tensor([number, torch.randint(10**9, ()).item()])

def opened(**options):
    return ShardedDataset(URL, transform=augment, **options)

def gathered(accelerator, loader, batches=None):
    rows = (accelerator.gather_for_metrics(x) for x, _ in itertools.islice(loader, batches))
    return [tuple(row) for it in rows for row in it.tolist()]

def ids(samples):
    return sorted(number for number, _ in samples)
"""


@pytest.fixture(scope="module")
def python():
    with interpreter("accelerate, transformers") as run:
        yield run


@pytest.fixture(params=[(1, False), (2, False), (2, True)], ids=["one", "two", "two cpus"])
def check(request, python, tmp_path):
    """Runs the code's `check` in each process."""
    url = pack_numbers(tmp_path / "source", tmp_path / "pack", 37, per_shard=5)
    processes, cpu = request.param

    def run(code):
        launch = f"""
            import torch_xla
            URL, CPU = {str(url)!r}, {cpu}

            def main(*_):
                check()
                print("checked", flush=True)

            if {processes} == 1:
                main()
            else:
                accelerate.notebook_launcher(main, (), 2, use_port="{free_port()}")
        """
        whole = PRELUDE + textwrap.dedent(code) + textwrap.dedent(launch)
        assert python(whole, CPU_NUM_DEVICES=2).output.count("checked") == processes

    return run


def test_every_sample_comes_once_in_each_epoch_and_is_augmented_anew(check):
    check("""
        class Wrapper(IterableDataset):
            def __init__(self, data):
                self.data = data

            def __len__(self):
                return len(self.data)

            def __iter__(self):
                return (sample for sample in self.data)

        def check():
            accelerator = accelerate.Accelerator(cpu=CPU)
            for data, workers in [
                (opened(), 0),
                (opened(batch_size=4), 2),
                (opened(batch_size=4, shuffle=False), 0),
                (opened(batch_size=4, rank=0, world_size=1), 0),
            ]:
                loader = accelerator.prepare(DataLoader(data, 4, num_workers=workers))
                assert len(loader) == -(-37 // (4 * accelerator.num_processes))
                first, second = (gathered(accelerator, loader) for _ in range(2))
                assert ids(first) == ids(second) == EVERY, (first, second)
                assert not set(first) & set(second) and data.epoch == 2
            for workers in (0, 1):
                loader = accelerator.prepare(DataLoader(Wrapper(opened()), 4, num_workers=workers))
                first, second = (set(gathered(accelerator, loader)) for _ in range(2))
                assert ids(first) == ids(second) == EVERY and not first & second, (first, second)

            accelerator.dataloader_config.split_batches = True
            loader = accelerator.prepare(DataLoader(opened(batch_size=8), 8))
            assert (len(loader), ids(gathered(accelerator, loader))) == (5, EVERY)
    """)


def test_a_run_resumes_where_it_was_saved(check):
    check("""
        def prepared():
            accelerator, data = accelerate.Accelerator(cpu=CPU), opened()
            return accelerator, data, accelerator.prepare(DataLoader(data, 4))

        def check():
            accelerator, data, loader = prepared()
            whole = [gathered(accelerator, loader) for _ in range(3)]
            before = 2 * 4 * accelerator.num_processes

            accelerator, data, loader = prepared()
            for epoch, step in itertools.product(range(2), range(len(loader))):
                batches = batches if step else iter(loader)
                next(batches)
                if (epoch, step) in [(0, len(loader) - 1), (1, 1)]:
                    accelerator.save_state(f"epoch{epoch}")
                    accelerator.wait_for_everyone()
            list(batches)

            for skips in (False, True):
                accelerator, data, loader = prepared()
                accelerator.load_state("epoch1")
                rest = accelerator.skip_first_batches(loader, 2) if skips else loader
                assert gathered(accelerator, rest) == whole[1][before:]
                assert gathered(accelerator, loader) == whole[2]
            accelerator.load_state("epoch0")
            assert gathered(accelerator, data.track(loader)) == whole[1]
            assert data.epoch == 2
    """)


def test_trainer_trains_on_every_sample_resumes_and_scores_each_once(check):
    check("""
        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                if self.training:
                    self.seen += map(tuple, x.tolist())
                return {"loss": super().forward(x[:, :1].float()).mean(), "logits": x}

        def collate(samples):
            x, labels = torch.utils.data.default_collate(samples)
            return {"x": x, "labels": labels}

        def trained(checkpoint=None):
            arguments = transformers.TrainingArguments(
                "run", use_cpu=CPU, per_device_train_batch_size=4, per_device_eval_batch_size=4,
                num_train_epochs=2, save_steps=3, disable_tqdm=True, remove_unused_columns=False,
                ddp_backend="gloo" if CPU else None,
            )
            model = Model(1, 1)
            model.seen = []
            trainer = transformers.Trainer(model, arguments, collate, opened())
            trainer.train(checkpoint)
            return trainer, model.seen

        def check():
            trainer, seen = trained()
            device = trainer.accelerator.device
            first, second = (
                list(map(tuple, trainer.accelerator.gather(it.to(device)).tolist()))
                for it in torch.tensor(seen).chunk(2)
            )
            assert set(ids(first)) == set(ids(second)) == set(EVERY)
            assert not set(first) & set(second)
            assert trained("run/checkpoint-3")[1] == seen[12:]
            assert ids(trainer.predict(opened(shuffle=False)).predictions.tolist()) == EVERY
    """)
