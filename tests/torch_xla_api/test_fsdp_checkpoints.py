"""What FSDP and its checkpoint functions do in one process."""

import functools
import os
import sys

import pytest
import torch
from torch import nn

from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP
from torch_xla.distributed.fsdp import consolidate_sharded_ckpts, wrap
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer


def test_bad_arguments_leave_the_module_whole():
    layer = nn.Linear(2, 3)
    for error, match, module, options in [
        (RuntimeError, "wrapped already", FSDP(nn.ReLU()), {}),
        (RuntimeError, "ModuleList has no forward", nn.ModuleList([layer]), {}),
        (ValueError, "compute_dtype", layer, {"compute_dtype": torch.int8}),
        (ValueError, "needs sharding_rank=0", layer, {"sharding_groups": [[0]]}),
        (ValueError, "each of the 1 replicas", layer, {"sharding_groups": [[0, 1]]}),
    ]:
        with pytest.raises(error, match=match):
            FSDP(module, **options)
    with pytest.raises(AssertionError, match="expected xla parameters"):
        ZeroRedundancyOptimizer(layer.parameters(), torch.optim.SGD)
    assert layer.weight.shape == (3, 2)


def test_a_write_before_the_backward_pass_raises_as_in_pytorch():
    model = FSDP(nn.Linear(2, 2), disable_reshard_on_root=False)
    loss = model(torch.ones(2).to("xla").requires_grad_()).sum()
    nn.init.zeros_(model.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_policy_of_sizes_counts_what_is_not_wrapped_yet():
    policy = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=20)
    model = FSDP(
        nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))), auto_wrap_policy=policy
    )
    assert [type(it) for it in (model[0], *model[0])] == [nn.Sequential, FSDP, nn.Linear]
    names = [name for name, _ in model.get_original_names_and_sharded_parameters()]
    assert names == ["0.0.weight", "0.0.bias", "0.1.weight", "0.1.bias"]


def test_the_command_joins_shards_in_the_format_of_pytorch_xla(tmp_path, monkeypatch):
    def key(name):
        return f"_fsdp_shard.{name}".replace(".", "_FSDP_SHARD_SEPARATOR_")

    flat, plain = "_fsdp_wrapped_module.flat_param_0", "_fsdp_wrapped_module._fpw_module.weight"
    inside, values = "_fsdp_wrapped_module._fpw_module", torch.arange(8.0)
    metadata = {
        "shard_info": {
            "": {key(flat): {"_orig_name": flat, "_orig_size": torch.Size([7])}},
            "_fsdp_wrapped_module.b": {key(plain): {"_orig_name": plain, "_orig_size": (2, 3)}},
        },
        "flatten_info": {flat: (["_fpw_module.a.weight", "_fpw_module.c"], [(3, 2), (1,)], [6, 1])},
        "world_size": 2,
    }
    for rank, part in enumerate(values.chunk(2)):
        model = {
            key(flat): part,
            f"_fsdp_wrapped_module.b.{key(plain)}": -part,
            f"{inside}.n": part,
        }
        file = {"model": model, "shard_metadata": metadata | {"rank": rank}}
        torch.save(file, tmp_path / f"run-{1 - rank}.pth")
    monkeypatch.setattr(sys, "argv", ["", "--ckpt_prefix", f"{tmp_path}/run"])
    consolidate_sharded_ckpts.main()
    expected = {"a.weight": values[:6].view(3, 2), "c": values[6:7], "n": values[:4]}
    expected["b.weight"] = -values[:6].view(2, 3)
    torch.testing.assert_close(torch.load(tmp_path / "run_consolidated.pth")["model"], expected)


def test_files_that_are_no_shards_are_refused_and_run_no_code(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(AssertionError, match="no shard matches"):
        fsdp.consolidate_sharded_model_checkpoints(f"{tmp_path}/")
    for contents, error, match in [({}, KeyError, "lacks a 'model'"), (Code(), Exception, "mkdir")]:
        torch.save(contents, tmp_path / "a.pth")
        with pytest.raises(error, match=match):
            fsdp.consolidate_sharded_model_checkpoints(f"{tmp_path}/")
    assert os.listdir(tmp_path) == ["a.pth"]
