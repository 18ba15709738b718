"""Plan files, and the arithmetic by which a search chooses among plans."""

import json
import subprocess
import sys

import pytest

from podling import Plan
from podling.dry_run import targets
from podling_cli.fit import plan_costs
from support.isolation import needs_isolation
from support.jobs import environment

# Version 1 of the format, which must always open.
SAMPLE = '{"format": 1, "data": 1, "fsdp": 4, "tensor": 2, "recompute": ["all", "none"]}'
LLAMA_8B = plan_costs.Workload(
    *(8 * 10**9, 32 * 10**9, 32 * 10**9, 2, 8, 0, 32, 8, 8192),
    hidden_bytes=8 * 8192 * 4096 * 2,
    product_bytes=32 * 8 * 8192 * 43008 * 2,
)
SCRIPT = """
import torch, podling
from torch import nn
layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
with torch.device("xla"):
    model = nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    optimizer.zero_grad()
    model(torch.ones(8, WIDTH, device="xla")).sum().backward()
    optimizer.step()
print("shard", podling.sharding_report(model).tensors[0].shard_shape)
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_opens_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "plan.json").write_text(SAMPLE + "\r\n", encoding)
    plan = Plan.load(path)
    assert plan == Plan(1, 4, tensor=2, recompute=("all", "none"))
    plan.save(path)
    assert Plan.load(path) == plan


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fsdp: 4", "is no plan, which is JSON"),
        ("[]", "is no plan"),
        ('{"format": 2}', "Upgrade it"),
        ('{"format": 1, "FSDP": 2}', "has 'FSDP', but a plan's keys are"),
        ('{"format": 1, "tensor": 2.5}', "tensor must be a whole number"),
        ('{"format": 1, "recompute": true}', "recompute must be one of"),
        ('{"format": 1, "loop": "yes"}', "loop must be true or false"),
        ('{"format": 1, "offload": ["weights"]}', "offload may have any of"),
        ('{"format": 1, "loop": true, "offload": "activations"}', "a loop cannot offload"),
        pytest.param(" " * 10**5, "at most 65536 bytes", id="large"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (path := tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        Plan.load(path)


def test_data_spans_the_slices_and_fsdp_takes_the_rest():
    assert list(Plan(tensor=2).sizes(32, slices=2).values()) == [2, 8, 1, 1, 2]
    assert Plan(fsdp=4).sizes(8)["data"] == 2
    with pytest.raises(ValueError, match="spans the 2 slices"):
        Plan(data=1).sizes(8, slices=2)


def test_arithmetic_recomputes_nothing_where_that_fits():
    target = targets.parse("h100-8")
    costs = {it: plan_costs.cost(LLAMA_8B, it) for it in plan_costs.plans(LLAMA_8B, 8)}
    fitting = [it for it in costs if plan_costs.memory_bytes(LLAMA_8B, it) < target.memory_bytes]
    best = min(fitting, key=lambda it: costs[it].seconds(target.rates))
    assert best.recompute == "none"
    # Two gathers and a scatter, of seven eighths of the weights in bfloat16.
    assert costs[Plan(1, 8, recompute="none", parameters=8 * 10**9)].network == 42e9
    assert all(it.data < 8 for it in fitting)


def podling(folder, *arguments):
    command = [sys.executable, "-m", "podling_cli", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)


def search(folder, width, target):
    (folder / "train.py").write_text(SCRIPT.replace("WIDTH", str(width)))
    options = f"--search --estimate --json --target {target} --price 1 --steps 1000000"
    return podling(folder, "fit", *options.split(), "--", sys.executable, "train.py")


@pytest.mark.long
@needs_isolation
def test_a_search_writes_a_plan_that_a_run_takes(tmp_path):
    run = search(tmp_path, 256, "v5e-4")
    assert run.returncode == 0, run.stderr
    best, second = json.loads(run.stdout)["plans"]
    assert 0 < best["cost"] <= second["cost"]
    assert best["largest_batch"] > 8
    assert json.loads((tmp_path / "plan.json").read_text()) == best["plan"]
    assert sorted(it.name for it in tmp_path.iterdir()) == ["plan.json", "train.py"]

    plan = Plan.load(tmp_path / "plan.json")
    options = ["--simulate", "2x2", "--plan", "plan.json", "--log-dir", tmp_path / "logs"]
    run = podling(tmp_path, "run", *options, sys.executable, "train.py")
    assert run.returncode == 0, run.stderr
    shape = run.stdout.partition("shard (")[2].partition(")")[0].split(",")
    assert int(shape[0]) * int(shape[1]) == 256 * 256 * plan.data / 4


@pytest.mark.long
@needs_isolation
def test_a_search_names_the_smallest_target_and_replaces_only_a_plan(tmp_path):
    run = search(tmp_path, 1 << 16, "v5e-4")
    assert (run.returncode, json.loads(run.stdout)["smallest_target"]) == (1, "v5e-16"), run.stderr
    (tmp_path / "plan.json").write_text("my notes")
    assert "the plan cannot go to plan.json" in search(tmp_path, 8, "v5e-4").stderr
    assert (tmp_path / "plan.json").read_text() == "my notes"


@pytest.mark.long
@needs_isolation
def test_a_model_that_is_built_on_xla_is_never_whole(tmp_path):
    script = SCRIPT.replace("model.parameters()", "podling.parallelize(model).parameters()")
    (tmp_path / "train.py").write_text(script.replace("WIDTH", str(1 << 14)))
    options = ["--estimate", "--json", "--target", "v5e-16", "--", sys.executable, "train.py"]
    run = podling(tmp_path, "fit", *options)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["memory"]["argument_bytes"] < 4 << 28  # of one weight
