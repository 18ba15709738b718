"""Joins the shards of XlaFullyShardedDataParallel, also those that PyTorch/XLA has saved.

As there, a set of shards that is not complete is an AssertionError.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from podling.checkpoint import torch_save
from podling.distributed import batches, shards
from podling.distributed.fsdp import original_name
from podling_host.storage import urls
from torch_xla.utils import serialization


def _below(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def consolidate_sharded_state_dicts(
    state_dict_list: Sequence[Mapping[str, Any]], shard_metadata: Mapping[str, Any]
) -> OrderedDict[str, Any]:
    """The unwrapped model's state dict, from each rank's in order. Buffers are the first rank's."""
    if len(state_dict_list) != (count := shard_metadata["world_size"]):
        raise AssertionError(
            f"consolidate_sharded_state_dicts: expected the state dicts of all {count} ranks, but "
            f"got {len(state_dict_list)}."
        )
    sharded = {
        original_name(_below(path, key)): (_below(path, it["_orig_name"]), it["_orig_size"])
        for path, parameters in shard_metadata["shard_info"].items()
        for key, it in parameters.items()
    }
    flattened = {original_name(key): it for key, it in shard_metadata["flatten_info"].items()}
    buffers = {original_name(key): it for key, it in shard_metadata.get("buffer_info", {}).items()}
    result: OrderedDict[str, Any] = OrderedDict()
    joined: dict[Any, torch.Tensor] = {}  # tied parameters stay one tensor
    for key, value in state_dict_list[0].items():
        name = original_name(key)
        if name not in sharded:
            result[name] = value.to(buffers[name]["_orig_dtype"]) if name in buffers else value
            continue
        name, shape = original_name(sharded[name][0]), sharded[name][1]
        if (view := (*batches.view_of(value), *shape)) not in joined:
            whole = torch.cat([it[key].detach().cpu() for it in state_dict_list])
            joined[view] = shards.unpad(whole, shape).clone()
        if name not in flattened:
            result[name] = joined[view]
            continue
        names, shapes, sizes = flattened[name]
        for inner, shape, piece in zip(names, shapes, joined.pop(view).split(sizes), strict=True):
            result[original_name(_below(name.rpartition(".")[0], inner))] = piece.view(shape)
    return result


def consolidate_sharded_model_checkpoints(
    ckpt_prefix: str, ckpt_suffix: str = "*.pth", save_path: str = "", save_model: bool = True
) -> tuple[OrderedDict[str, Any], str | None]:
    """Joins the files that match, each a dict with a "model" and its "shard_metadata". Returns the
    state dict, and the path to which it was saved as the "model" of a dict."""
    op, pattern = "consolidate_sharded_model_checkpoints", f"{ckpt_prefix}{ckpt_suffix}"
    save_path = save_path or f"{ckpt_prefix}_consolidated.pth"
    found = []
    for url in urls.glob(pattern):
        file = serialization.load(url)
        if isinstance(file, Mapping) and {"model", "shard_metadata"} <= file.keys():
            found.append((file["shard_metadata"], file["model"]))
        elif urls.normalize(url) != urls.normalize(save_path):  # the result of an earlier call
            raise KeyError(
                f"{op}: {url} matches {pattern}, but lacks a 'model' or its 'shard_metadata'. Save "
                "both model.state_dict() and model.get_shard_metadata(), or narrow the pattern."
            )
    if not found:
        raise AssertionError(f"{op}: no shard matches {pattern}. Check the prefix and the suffix.")
    found.sort(key=lambda it: it[0]["rank"])
    places = [(metadata["rank"], metadata["world_size"]) for metadata, _ in found]
    if places != [(rank, len(found)) for rank in range(len(found))]:
        raise AssertionError(
            f"{op}: expected one file of each rank, but those that match {pattern} are of "
            f"{', '.join(f'rank {rank} of {count}' for rank, count in places)}. Copy the files of "
            "all hosts to one folder, with no others."
        )
    state = consolidate_sharded_state_dicts([model for _, model in found], found[0][0])
    if save_model:
        torch_save.save({"model": state}, save_path)
    return state, save_path if save_model else None
