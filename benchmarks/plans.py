"""What `podling fit --search` costs for Llama 3, and what a loop over its blocks and an axis for
Mixtral's experts save.

It needs the extra `cuda`. Memory is summed over the command, the script and the compiler.
"""

import argparse
import json
import sys
import tempfile
import time

import torch

import podling
import torch_xla
from fit import run_measured
from podling.dry_run import targets
from podling.dry_run.cost import cost_of
from podling.dry_run.journal import Settings
from podling_cli.fit import command, findings

LENGTH, WORDS = 8192, 128256
# Layers, width, inner width, heads and devices, each of which gets one row.
SIZES = {"8B": (32, 4096, 14336, 32, 8), "70B": (80, 8192, 28672, 64, 64)}
MOST_BYTES, MOST_SECONDS, MOST_RATIO = 8e9, 900, 2


def train(size: str, layers: int | None, kind: str, clips: bool) -> None:
    """Prints the seconds that each step takes to record and compile."""
    import transformers

    depth, width, inner, heads, rows = SIZES[size]
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers or depth,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=LENGTH,
    )
    with torch.device("xla"):
        model = getattr(transformers, f"{kind}ForCausalLM")(config)
    podling.parallelize(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=clips or None)
    for _ in range(6):
        start, ids = time.perf_counter(), torch.randint(WORDS, (rows, LENGTH)).to("xla")
        model.zero_grad()
        with torch.autocast("xla", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        torch_xla.sync(wait=True)
        print("seconds", time.perf_counter() - start)


def search(size: str) -> bool:
    target = f"h100-{SIZES[size][-1]}"
    with tempfile.TemporaryDirectory() as folder:
        options = ["--search", "--plan", f"{folder}/plan.json"]
        job = [sys.executable, __file__, "--train", size]
        answer, peak, _, seconds = run_measured(target, options, job)
    print(json.dumps(answer), file=sys.stderr)
    if not answer["fits"]:
        return False
    best = answer["plans"][0]
    print(
        f"| {size} | {target} | {best['name']} | {best['peak_bytes'] / 2**30:.1f} "
        f"| {best['modelled_seconds']:.2f} | {peak / 1e9:.1f} | {seconds:.0f} |",
        flush=True,
    )
    return peak < MOST_BYTES and seconds < MOST_SECONDS


def second_step(layers: int, clips: bool) -> float:
    job = [sys.executable, __file__, "--train", "70B", f"--layers={layers}"]
    job += ["--clip"] * clips
    plan = podling.Plan(recompute="all", loop=True)
    with command.dry_run(job, Settings("h100-64", False, 0), plan, False) as (journal, _):
        lines = command.last_output(journal).splitlines()
    return [float(it.split()[-1]) for it in lines if "| seconds" in it][1]


def compare_depths(clips: bool) -> bool:
    shallow, deep = (second_step(it, clips) for it in (8, 80))
    name = "Fused, with clipping" if clips else "Default"
    print(f"| {name} | {shallow:.1f} | {deep:.1f} | {deep / shallow:.1f} |", flush=True)
    return deep <= MOST_RATIO * shallow


def show_experts(plan: podling.Plan, name: str) -> None:
    job = [sys.executable, __file__, "--train", "8B", "--layers=2", "--kind=Mixtral"]
    target = targets.parse("h100-8")
    settings = Settings(target.name, False, 0, keeps_hlo=True)
    with command.dry_run(job, settings, plan, False) as (journal, events):
        found = findings.draw(events, target, "")
        (number,) = findings.step_programs(events, found["step"]["number"])
        cost = cost_of(journal.hlo_path(number).read_text(encoding="utf-8"), target.rates)
    print(
        f"| {name} | {found['memory']['peak_bytes'] / 2**30:.1f} | {cost.network / 1e9:.1f} "
        f"| {cost.seconds(target.rates):.3f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", choices=list(SIZES), help="be the script that is asked about")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--kind", default="Llama", choices=["Llama", "Mixtral"])
    parser.add_argument("--clip", action="store_true", help="with the defaults of Trainer")
    args = parser.parse_args()
    if args.train:
        return train(args.train, args.layers, args.kind, args.clip)
    print("| Model | Target | Winner | GiB a device | Modelled step, s | Host GB | Wall s |")
    print("|---|---|---|---|---|---|---|")
    results = [search(size) for size in SIZES]
    print("\n| AdamW | 8 layers, s | 80 layers, s | Ratio |\n|---|---|---|---|")
    results += [compare_depths(it) for it in (False, True)]
    print("\n| Plan | GiB a device | Network, GB | Modelled step, s |\n|---|---|---|---|")
    show_experts(podling.Plan(fsdp=8, recompute="all"), "fsdp 8")
    show_experts(podling.Plan(expert=8, recompute="all"), "expert 8")
    if not all(results):
        sys.exit(f"missed: {MOST_BYTES / 1e9:g} GB, {MOST_SECONDS} s or a ratio of {MOST_RATIO}")


if __name__ == "__main__":
    main()
