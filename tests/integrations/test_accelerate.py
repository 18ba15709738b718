"""Accelerate, unmodified, against its own run on the CPU."""

import re

import pytest

from support.forking import free_port, interpreter

pytestmark = pytest.mark.long

STEPS_PER_EPOCH = 12
AS_KAGGLE = {"KAGGLE_KERNEL_RUN_TYPE": "Interactive", "TPU_NAME": "local"}


def epochs(run):
    found = re.findall(r"on (\d+ x \w+): loss ([\d.]+), accuracy ([\d.]+) of (\d+)", run.output)
    assert len(found) == 4, run.output
    places, losses, accuracies, counts = zip(*found, strict=True)
    return places[0], [float(loss) for loss in losses], float(accuracies[-1]), set(counts)


@pytest.fixture(scope="module")
def expected_losses():
    with interpreter("accelerate_loop", USE_TORCH_XLA=0) as run:
        place, losses, _, _ = epochs(run("accelerate_loop.main([])"))
    assert place == "1 x cpu"
    return losses


@pytest.fixture(scope="module")
def python():
    with interpreter("accelerate_loop, accelerate") as run:
        yield run


@pytest.mark.parametrize(
    ("processes", "options", "variables", "expected_place"),
    [
        (1, [], {}, "1 x xla"),
        (2, [], {}, "2 x xla"),
        (2, [], AS_KAGGLE, "2 x xla"),
        (1, ["--cpu"], {}, "1 x cpu"),
        (2, ["--cpu"], {}, "2 x cpu"),
    ],
    ids=["one", "two", "two as on Kaggle", "cpu", "two cpus"],
)
def test_the_example_learns_as_on_the_cpu(
    python, expected_losses, processes, options, variables, expected_place
):
    argv = ["--processes", str(processes), "--port", str(free_port()), *options]
    code = f"""
        torch.ones(1, requires_grad=True).sum().backward()  # as an earlier cell might
        accelerate_loop.main({argv})
    """
    run = python(code, CPU_NUM_DEVICES=2, **variables)
    place, losses, accuracy, counts = epochs(run)
    assert place == expected_place
    assert losses == pytest.approx(expected_losses, abs=1e-3)
    assert accuracy > 0.9
    assert counts == {"261"}
    if not options:
        run.assert_steady(processes, last=2 * STEPS_PER_EPOCH)


def test_loaders_and_forked_models_among_replicas(python):
    code = """
        def check():
            accelerator = accelerate.Accelerator(gradient_accumulation_steps=4)
            seen, synced = [], []
            for batch in accelerator.prepare(torch.utils.data.DataLoader(range(37), 2)):
                assert batch.is_xla
                seen += accelerator.gather_for_metrics(batch).tolist()
                with accelerator.accumulate():
                    synced.append(accelerator.sync_gradients)
            assert seen == list(range(37)), seen
            assert [i for i, now in enumerate(synced, 1) if now] == [4, 8, 10], synced
            # Trainer saves the model that it was given, so that one has to be trained.
            model = torch.nn.Linear(2, 2)
            assert accelerator.prepare(model) is model
            print("checked", flush=True)

        accelerate.notebook_launcher(check)
    """
    assert python(code, CPU_NUM_DEVICES=2, **AS_KAGGLE).output.count("checked") == 2


def test_a_notebooks_first_replica_may_finish_first_and_any_may_fail(python):
    run = python(f"""
        import time

        def finish(error):
            accelerator = accelerate.Accelerator()
            total = accelerator.reduce(torch.ones(1, device=accelerator.device)).item()
            if not accelerator.is_main_process:
                time.sleep(3)
                if error:
                    raise ValueError(error)
                print("late", (total * torch.ones(1, device=accelerator.device)).item(), flush=True)

        accelerate.notebook_launcher(finish, (None,), 2, use_port="{free_port()}")
        try:
            accelerate.notebook_launcher(finish, ("bad batch",), 2, use_port="{free_port()}")
        except Exception as error:
            print("reported", "bad batch" in str(error))
    """)
    assert "late 2.0" in run.output
    assert "reported True" in run.output, run.output


@pytest.mark.parametrize("device", ["CPU", "CUDA", "TPU"])
@pytest.mark.parametrize("variables", [{}, {"ACCELERATE_DOWNCAST_BF16": "true"}])
def test_mixed_precision_is_autocast(python, device, variables):
    code = f"""
        import argparse, os, torch_xla
        torch_xla.runtime.device_type = lambda: "{device}"
        args = argparse.Namespace(mixed_precision="bf16", downcast_bf16=False, debug=False)
        os.environ.update(accelerate.utils.prepare_tpu(args, {{}})[1])  # as its launcher does

        accelerator = accelerate.Accelerator()
        model, seen = torch.nn.Linear(2, 2), []
        model.forward = lambda x: seen.append((x @ model.weight).dtype)
        accelerator.prepare(model)(torch.ones(2, 2, device=accelerator.device))
        assert (seen, model.weight.dtype) == ([torch.bfloat16], torch.float32)
        assert not {{"XLA_USE_BF16", "XLA_DOWNCAST_BF16"}} & set(os.environ)
    """
    python(code, **variables)


def test_load_state_restores_the_weights_the_optimizer_and_dropout(python):
    python("""
        accelerator = accelerate.Accelerator()
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

        def step():
            accelerator.backward(model(torch.ones(8, device=accelerator.device)).square().sum())
            optimizer.step()
            optimizer.zero_grad()
            return model[0].weight.cpu()

        first = step()
        accelerator.save_state("saved")
        second = step()
        accelerator.load_state("saved")
        assert accelerator.device.type == "xla" and not torch.equal(first, second)
        assert torch.equal(step(), second)
    """)
