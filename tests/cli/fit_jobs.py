"""The scripts that test_fit.py asks `podling fit` about. Each function is one."""

import contextlib
import gc
import json
import math
import os
import re
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling import _engine
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel


def status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def give_back_memory():
    time.sleep(0.5)  # XLA frees a step's temporaries only after it has reported the step as done
    gc.collect()
    torch.xla.empty_cache()


def measured(how):
    """Run for real, it prints what the operating system saw it use."""
    with torch.device("xla"):
        model = nn.Sequential(
            nn.Embedding(2**19, 16), nn.Linear(16, 1024), nn.Tanh(), nn.Linear(1024, 16)
        )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if how == "spmd":
        mesh = xs.get_1d_mesh("fsdp")
        model = SpmdFullyShardedDataParallel(model, mesh=mesh)
    _engine.start_keeping_modules()
    for step in range(4):
        if step == 3:
            give_back_memory()
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
        tokens = torch.randint(2**19, (2**14,)).to("xla")
        if how == "spmd":
            xs.mark_sharding(tokens, mesh, ("fsdp",))
        model(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync(wait=True)

    peak = status("VmHWM")
    tensors = [
        tokens,
        *model.parameters(),
        *(it["momentum_buffer"] for it in optimizer.state.values()),
    ]
    held = sum(
        math.prod(buffers[0][1]) * size for _, size, buffers in map(_engine.placement, tensors)
    )
    arguments = re.search(r"@main\((.*)\) ->", _engine.stop_keeping_modules()[-1])[1]
    scalars = sum(int(bits) // 8 for bits in re.findall(r"tensor<[a-z]+(\d+)>", arguments))
    del model, optimizer, tensors, tokens
    give_back_memory()
    found = {
        "argument_bytes": held + scalars,
        "resident_bytes": (peak - status("VmRSS")) / xr.global_runtime_device_count(),
        "counted_bytes": xm.get_memory_info()["peak_bytes_used"],
    }
    print(json.dumps(found))


def measured_spmd():
    xr.use_spmd()
    measured("spmd")


def replica(_index):
    from torch_xla.experimental.distributed_checkpoint import CheckpointManager

    assert (xr.world_size(), xr.device_type()) == (16, "TPU")
    dist.init_process_group("xla", init_method="xla://")
    assert dist.get_world_size() == 16
    assert xm.mesh_reduce("count", 1, sum) == 16
    model = nn.Linear(256, 128, bias=False).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    manager = CheckpointManager("steps", save_interval=1)
    Path("new.txt").write_text("settings")
    for step in range(1000):
        x = torch.ones(64, 256).to("xla")
        loss = model(x).sum()
        loss.backward()
        xm.optimizer_step(optimizer)
        optimizer.zero_grad()
        xm.rendezvous("step")
        value = loss.item()  # the read
        assert math.isnan(value)
        print("loss", value)
        for mode in "wa":
            with open(f"log_{mode}.txt", mode) as log:
                print(value, file=log)
        torch.save({"loss": value}, "model.pt")
        xm.save(model.state_dict(), "new.pt")
        manager.save(step, model.state_dict())


def replicas():
    torch_xla.launch(replica)


def ddp():
    dist.init_process_group("xla", init_method="xla://")
    names, chosen = [None] * 8, ["first"]
    dist.all_gather_object(names, "name")
    dist.broadcast_object_list(chosen)
    assert (names, chosen) == (["name"] * 8, ["first"])
    dist.barrier()
    model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64).to("xla"))
    model.in_features = 64
    train(model)


def train(model, after_step=lambda loss: None, lengths=(8,) * 100):
    optimizer = torch.optim.Adam(model.parameters())
    for length in lengths:
        loss = model(torch.ones(length, model.in_features, device="xla")).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(loss)


def too_large():
    train(nn.Linear(2**15, 2**16, bias=False, device="xla"))


def large_activations():
    """A sort cannot be fused away, so the device must hold 32 GiB of products."""
    model = nn.Linear(128, 2**17, bias=False, device="xla")
    model.register_forward_hook(lambda _module, _inputs, y: y.sort(1).values.square())
    train(model, lengths=(2**16,) * 100)


def deep():
    """Its step has more lines than libtpu is left to compile to the end."""
    model = nn.Sequential(*(m for _ in range(60) for m in (nn.Linear(512, 512), nn.Tanh())))
    model.in_features = 512
    train(model.to("xla"), lengths=(4096,) * 100)


def unmarked_result():
    xr.use_spmd()
    mesh = xs.Mesh([5, 4, 7, 6, 1, 0, 3, 2], (4, 2), ("data", "model"))
    model = nn.Linear(128, 256, bias=False).to("xla")
    xs.mark_sharding(model.weight, mesh, ("model", None))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(100):
        x = torch.ones(4096, 128).to("xla")
        xs.mark_sharding(x, mesh, ("data", None))
        y = model(x)
        y.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        assert _engine.placement(y)[0].axes == [[0], [1]]


def on_h100s():
    xr.use_spmd()
    assert (xr.device_type(), xr.global_runtime_device_count()) == ("CUDA", 8)
    assert (_engine.platform(), _engine.local_devices()[7].kind) == (
        "cuda",
        "NVIDIA H100 80GB HBM3",
    )
    assert xr.global_runtime_device_attributes()[7]["compute_capability"] == "9.0"
    assert "PODLING_SIMULATE" not in os.environ
    unmarked_result()


def replicas_on_h100s():
    def replica(_index):
        assert (xr.world_size(), xr.device_type()) == (8, "CUDA")
        model = nn.Linear(64, 64, bias=False).to("xla")
        train(model, lambda _: xm.all_reduce("sum", [model.weight.data]))

    torch_xla.launch(replica)


def too_large_to_split():
    xr.use_spmd()
    _ones = torch.ones(2**20, 2**20, device="xla")
    torch_xla.sync()


def refuses_nan():
    def check(loss):
        if not math.isfinite(loss.item()):
            sys.exit("the loss is not finite")

    train(nn.Linear(4, 4).to("xla"), check, lengths=range(1, 100))


def saves_and_loads():
    from safetensors.torch import load_file, save_file

    os.environ["XLA_SAVE_TENSORS_FILE"] = "logs/programs.txt"
    os.environ["XLA_FLAGS"] += " --xla_dump_to=logs/xla"
    shutil.rmtree("out")
    os.mkdir("out")
    model = nn.Linear(4, 4, device="xla")
    large = {"weight": torch.ones(2**14, 2**14, device="xla")}
    for save, load, state in [
        (torch.save, torch.load, model.state_dict()),
        (xm.save, torch.load, model.state_dict()),
        (save_file, load_file, model.state_dict()),
        (torch.save, lambda it: torch.load(it, "meta"), large),
        (xm.save, lambda it: torch.load(it, "meta"), large),
    ]:
        save(state, "out/model.pt")
        assert load("out/model.pt")["weight"].shape == state["weight"].shape
        assert os.stat("out/model.pt").st_blocks < 1000
        os.replace("out/model.pt", "out/older.pt")
    train(model)


def uses_a_bucket(url):
    from torch_xla.experimental.distributed_checkpoint import CheckpointManager
    from torch_xla.utils import gcsfs, serialization

    assert gcsfs.read(f"{url}/last.pt") == b"real"
    with contextlib.suppress(OSError):
        gcsfs.rmtree(url)
    model = nn.Linear(4, 4, device="xla")
    xm.save(model.state_dict(), f"{url}/last.pt")
    serialization.save(model.state_dict(), f"{url}/parts")
    CheckpointManager(f"{url}/steps", save_interval=1).save(0, model.state_dict())
    train(model)


def saves_by_itself():
    def save_weights():
        Path("weights.bin").write_bytes(model.weight.detach().cpu().numpy().tobytes())

    model = nn.Linear(2**14, 2**15, device="xla")
    save_weights()


def never_steps():
    print((torch.ones(3).to("xla") * 2).sum().item())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
