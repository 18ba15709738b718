"""Each kind of plan on each kind of model, on one host and on simulated pods. It is also the script
that they run."""

import itertools
import sys
import tempfile
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla.distributed.spmd as xs
from podling import Plan
from spmd.test_plans import assert_cpu_losses, image_loss, language_model, token_loss
from stacked_xlmr.model import StackedEncoders
from support import workload
from support.jobs import run_script

pytestmark = pytest.mark.long

PLANS = [
    Plan(fsdp=1, recompute="none"),
    Plan(recompute="all", offload=("activations", "optimizer")),
    Plan(data=2, tensor=2, recompute="cheap"),
    Plan(context=2, recompute="cheap", loop=True),
    Plan(tensor=2, recompute="all", loop=True),
]
# Under several plans, one small model would pass for a step that varies, and be split.
WIDTHS = itertools.count(16, 8)


def stacked_xlmr():
    with tempfile.TemporaryDirectory() as folder:
        language_model("XLMRoberta", "Model", num_hidden_layers=3).save_pretrained(folder)
        return StackedEncoders(folder, 4).train()


def text_loss(model, step, device):
    ids = torch.randint(2, 96, (8, 16), generator=torch.Generator().manual_seed(step))
    mask = torch.arange(16) < torch.arange(9, 17)[:, None]
    return F.cross_entropy(model(ids.to(device), mask.to(device)), (ids[:, 0] % 4).to(device)) / 10


def without_blocks():
    torch.manual_seed(0)
    width = next(WIDTHS)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, width), nn.Tanh(), nn.Linear(width, 8))


def mixtral():
    options = {"num_local_experts": 4, "num_key_value_heads": 2}
    return language_model("Mixtral", num_hidden_layers=3, **options)


MODELS = {
    "llama": (lambda: language_model(num_hidden_layers=3), token_loss),
    "experts": (mixtral, token_loss),
    "vit": (lambda: workload.model(depth=3), image_loss),
    "stacked-xlmr": (stacked_xlmr, text_loss),
    "no-blocks": (without_blocks, image_loss),
}


def simulated(pod, folder):
    return ["-m", "podling_cli", "run", "--simulate", pod, "--log-dir", folder, sys.executable]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("hosts", [1, 2])
def test_the_losses_are_one_devices(model, hosts, tmp_path):
    if hosts == 1:
        run = run_script(__file__, model, CPU_NUM_DEVICES=8)
    else:
        run = run_script(*simulated("2x4", tmp_path), __file__, model, timeout=1200)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("agrees") == hosts * (len(PLANS) + (model == "experts"))


def test_data_parallelism_spans_two_slices(tmp_path):
    run = run_script(*simulated("2xv5e-4", tmp_path), __file__, "llama", "default")
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("agrees on {'data': 2, 'fsdp': 4}") == 2


if __name__ == "__main__":
    warnings.filterwarnings("error", "The blocks of")
    make, loss_of = MODELS[sys.argv[1]]
    for plan in [None] if sys.argv[2:] else PLANS + [Plan(expert=4)] * (make is mixtral):
        assert_cpu_losses(make(), plan, loss_of)
        print("agrees on", dict(xs.get_global_mesh().shape()))
