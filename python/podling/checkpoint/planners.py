"""Planners that show torch.distributed.checkpoint the shards of xla tensors."""

import collections
import io
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_local_load_plan,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import (
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    ReadItem,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)

from podling.checkpoint import shards, torch_save
from podling.runtime.devices import is_xla


def _pickled(name: str, value: Any) -> io.BytesIO:
    file = io.BytesIO()
    try:
        torch_save.write(value, file)
    except Exception as error:
        raise TypeError(f"{name} cannot be saved: {error}") from error
    return file


class SPMDSavePlanner(DefaultSavePlanner):
    """Each process writes the shards that it holds; of equal ones, the first rank's is kept."""

    def __init__(self) -> None:
        super().__init__(flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True)
        self._shards: dict[MetadataIndex, shards.Shard] = {}
        self._values: dict[str, io.BytesIO] = {}
        self._flushes = True

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        entries = self.state_dict.items()
        tensors = {name: it for name, it in entries if shards.is_plain(it)}
        split = shards.split(tensors, self._flushes)
        self._shards = {
            MetadataIndex(name, shard.chunk.offsets): shard
            for name, parts in split.items()
            for shard in parts
        }
        # On every rank, because a value may contain a tensor that the hosts must read together.
        self._values = {name: _pickled(name, it) for name, it in entries if not torch.is_tensor(it)}

    def create_local_plan(self) -> SavePlan:
        others = {name: it for name, it in self.state_dict.items() if not shards.is_plain(it)}
        items = create_default_local_save_plan(others, self.is_coordinator).items
        for index, shard in self._shards.items():
            tensor = self.state_dict[index.fqn]
            data = TensorWriteData(shard.chunk, TensorProperties(tensor.dtype), tensor.shape)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items, planner_data=self.mappings)
        return self.plan

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        plans, metadata = super().create_global_plan(all_plans)
        # PyTorch checks this only among several ranks.
        for name, saved in metadata.state_dict_metadata.items():
            if not isinstance(saved, TensorStorageMetadata):
                continue
            if sum(chunk.sizes.numel() for chunk in saved.chunks) != saved.size.numel():
                raise RuntimeError(
                    f"SPMDSavePlanner: other hosts hold parts of {name}, but take no part in this "
                    "save. Call dist.init_process_group('gloo', init_method='xla://') first, or "
                    "use CheckpointManager, which needs no process group."
                )
        return plans, metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        """Lets go of the shards that others write. `resolve_data` lets go of the rest."""
        own = {item.index for item in new_plan.items}
        self._shards = {index: shard for index, shard in self._shards.items() if index in own}
        return super().finish_plan(new_plan)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        if shard := self._shards.pop(write_item.index, None):
            return shard.download()
        if shards.is_dtensor(value := self.state_dict[write_item.index.fqn]):
            return value.to_local().detach().to("cpu", copy=True)
        return self._values.get(write_item.index.fqn) or super().resolve_data(write_item)

    def _processes_holding(self, item: WriteItem) -> list[int] | None:
        shard = self._shards.get(item.index)
        return shard.processes if shard else None


class SPMDLoadPlanner(DefaultLoadPlanner):
    """Loads in place. Each process reads only what its devices hold of a marked tensor."""

    def __init__(self) -> None:
        super().__init__(flatten_sharded_tensors=False)
        self._shard_loaders: dict[str, shards.ShardLoader] = {}
        self._unread: collections.Counter[str] = collections.Counter()

    def _require_primed(self, saved_names: list[str]) -> None:
        for name in self.state_dict:
            if not name.endswith("param_groups.0.params"):
                continue
            state = name.removesuffix("param_groups.0.params") + "state."
            is_fresh = not any(it.startswith(state) for it in self.state_dict)
            if is_fresh and any(it.startswith(state) for it in saved_names):
                raise ValueError(
                    f"SPMDLoadPlanner: {state[:-1]} is empty, so the saved optimizer state would "
                    "be left out. Call prime_optimizer(optimizer) before taking its state dict."
                )

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        described = self.metadata.state_dict_metadata
        self._require_primed(list(described))
        self._shard_loaders = {
            name: shards.ShardLoader(name, value, saved)
            for name, value in self.state_dict.items()
            if is_xla(value) and isinstance(saved := described.get(name), TensorStorageMetadata)
        }
        others = {
            name: it for name, it in self.state_dict.items() if name not in self._shard_loaders
        }
        reads = [read for loader in self._shard_loaders.values() for read in loader.reads]
        self._unread = collections.Counter(read.dest_index.fqn for read in reads)
        return LoadPlan(create_default_local_load_plan(others, self.metadata).items + reads)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        loader = self._shard_loaders.get(read_item.dest_index.fqn)
        return loader.region(read_item) if loader else super().resolve_tensor(read_item)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        name = read_item.dest_index.fqn
        self._unread[name] -= 1
        if name in self._shard_loaders and not self._unread[name]:
            self._shard_loaders.pop(name).upload()


@torch.no_grad()
def prime_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Create the state that a first step would, so that a checkpoint can be loaded into it.
    Parameters and gradients stay as they are."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    lacking = {param for param in params if param.requires_grad and not optimizer.state.get(param)}
    if not lacking:
        return optimizer
    before = [(param, param.clone() if param in lacking else None, param.grad) for param in params]
    try:
        for param in params:
            param.grad = torch.zeros_like(param) if param in lacking else None
        optimizer.step()
    finally:
        for param, value, grad in before:
            param.grad = grad
            if value is not None:
                param.copy_(value)
    return optimizer
