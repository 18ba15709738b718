"""Trains and samples a small GPT with the calls of a script for CUDA, which nanoGPT makes too.

gpt_for_cuda.py KIND FOLDER
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_xla.debug.metrics as met

BLOCK, WIDTH, TOKENS, MICRO_STEPS = 8, 16, 32, 4


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Embedding(BLOCK, WIDTH)
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, ids, targets=None):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        heads = (it.unflatten(2, (2, -1)).transpose(1, 2) for it in self.qkv(x).split(WIDTH, 2))
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        if targets is None:
            return self.head(self.norm(x)[:, [-1], :])
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits.view(-1, TOKENS), targets.view(-1), ignore_index=-1)


def main(kind, folder):
    module, device, rank, world = torch.get_device_module(kind), kind, 0, 1
    if "RANK" in os.environ:
        dist.init_process_group(backend=kind)
        rank, world, local = (int(os.environ[it]) for it in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        device = f"{kind}:{local}"
        module.set_device(device)
        own = torch.Generator(device).manual_seed(rank)
        assert torch.rand(2, generator=own, device=device).lt(torch.ones(2, device=device)).all()
        assert module.memory_allocated(device) >= 0
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = True
    text = torch.randint(TOKENS, (8, MICRO_STEPS, 2, BLOCK + 1), pin_memory=True)
    model = plain = GPT().to(device)
    scaler = torch.amp.GradScaler(kind)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    if kind != "cpu":
        model = torch.compile(model)
    if world > 1:
        model = DistributedDataParallel(model, device_ids=[local], output_device=local)

    compiles = []
    for step, batches in enumerate(text):
        optimizer.param_groups[0]["lr"] = 1e-2 / (1 + step)
        for left, rows in reversed([*enumerate(batches[rank::world])]):
            model.require_backward_grad_sync = left == 0
            x, y = (
                it.contiguous().pin_memory().to(device, non_blocking=True)
                for it in (rows[:, :-1], rows[:, 1:])
            )
            loss = model(x, y) * world / MICRO_STEPS
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        if rank == 0:
            print(step, loss.item())
        compiles.append(met.counter_value("UncachedCompile"))
    assert compiles[3] == compiles[-1], compiles

    path = Path(folder, f"{kind}{rank}.pt")
    torch.save({"model": plain.state_dict(), "optimizer": optimizer.state_dict()}, path)
    saved = torch.load(path, map_location=device)
    plain.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    ids = torch.tensor([[1] * BLOCK], device=device)
    with torch.no_grad():
        logits = plain(ids)[:, -1]
        logits[logits < logits.topk(1).values[:, [-1]]] = -torch.inf
        token = torch.multinomial(logits.softmax(-1), 1).item()
    weights = {name: it.cpu() for name, it in saved["model"].items()}
    torch.save((weights, token, ids.device.type), path)
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
