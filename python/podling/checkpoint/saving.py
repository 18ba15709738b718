"""One save: the ranks share out the state and copy it to their hosts, then write and commit it."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from podling import _engine
from podling.checkpoint import digests, files, shards, structure, variants
from podling.checkpoint.coordinator import Coordinator
from podling.checkpoint.folder import Folder, new_attempt
from podling.checkpoint.planners import SPMDSavePlanner
from podling.checkpoint.variants import Variant
from podling.runtime import ranks

_log = logging.getLogger("podling.checkpoints")

# Below this the first rank writes, so that a restore finds the small entries in few requests.
_SMALL_BYTES = 1 << 20

_Offer = tuple[str, structure.Tree, dict[str, Any]]
_Report = tuple[SavePlan, dict[MetadataIndex, files.Record]]


def require_same(op: str, targets: list[str]) -> None:
    if other := next((it for it in targets if it != targets[0]), None):
        raise ValueError(
            f"CheckpointManager.{op}: the ranks disagree. One is about to {targets[0]}, and "
            f"another to {other}. All must give the same path and step."
        )


class Save:
    """The constructor stalls training, and holds no device memory afterwards. `write` may run on
    another thread.

    With `verify`, the constructor runs beside the loop instead. It then ends no program, as the
    ranks' loops are at different ops, and calls `verify` once it has copied the state.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        folder: Folder,
        step: int,
        state: Any,
        verify: Callable[[], None] | None = None,
    ) -> None:
        self._coordinator, self._folder, self._step = coordinator, folder, step
        self._is_in_loop = verify is None
        self._contents: dict[MetadataIndex, files.Content] = {}
        self._error: Exception | None = None
        planner = SPMDSavePlanner()
        planner._flushes = self._is_in_loop
        self._attempt, differing = coordinator.begin(
            "CheckpointManager.save", lambda: self._describe(planner, state), self._begin
        )
        own = variants.of_rank(differing, coordinator.rank)
        items, paths = [], dict(planner.mappings)
        try:
            for item in self._own_share(planner, own):
                index = item.index
                if index.fqn in own and (name := own[index.fqn].name) != index.fqn:
                    index, paths[name] = MetadataIndex(name, index.offset), (name,)
                self._contents[index] = planner.resolve_data(item)
                items.append(dataclasses.replace(item, index=index))
            if verify:
                verify()
        except Exception as error:  # for all ranks to raise together
            self._error = error
        self._plan = SavePlan(items, planner_data=paths)

    def _describe(self, planner: SPMDSavePlanner, state: Any) -> _Offer:
        labelled, tree = structure.describe(structure.unpack(state))
        planner.set_up_planner(labelled)
        entries = planner.state_dict
        # Ranks of different meshes may hold different values under one name.
        meshes = {
            name: tuple(it.device_mesh.mesh.flatten().tolist())
            for name, it in entries.items()
            if shards.is_dtensor(it)
        }
        for name, value in entries.items():
            if torch.is_tensor(value) and not shards.is_plain(value) and name not in meshes:
                raise TypeError(
                    f"CheckpointManager.save: expected dense tensors with data, but {name} is a "
                    f"{type(value).__name__} with layout {value.layout} on {value.device}. A "
                    "DTensor must have no Partial placement, and this rank in its mesh."
                )
        items = planner.create_local_plan().items
        found = dict.fromkeys(entries) | meshes
        if len(self._coordinator.members) > 1:
            # Under SPMD the hosts hold one tensor between them.
            whole = {it.index.fqn for it in items if not planner._processes_holding(it)} - {*meshes}
            own = {name: it for name, it in entries.items() if name in whole}
            found |= digests.of_entries(own, self._is_in_loop and not ranks.is_spmd())
        return f"save {self._folder.of(self._step)}", tree, found

    def _begin(self, offers: list[_Offer]) -> tuple[str, dict[str, list[Variant]]]:
        """The attempt's name, and the entries in which the ranks differ."""
        require_same("save", [target for target, _, _ in offers])
        by_rank = dict(zip(self._coordinator.members, offers, strict=True))
        differing = variants.find({rank: found for rank, (_, _, found) in by_rank.items()})
        trees = {rank: tree for rank, (_, tree, _) in by_rank.items()}
        self._trees = variants.trees_by_rank(trees, differing)
        self._names = {name for _, _, found in offers for name in found}
        return new_attempt(), differing

    def _own_share(self, planner: SPMDSavePlanner, own: dict[str, Variant]) -> list[WriteItem]:
        """Those who hold the same data take turns at it, by a rule that each works out alone."""
        sizes = {it.index.fqn: it.tensor_storage_size() or 0 for it in planner.plan.items}
        large = [name for name in sizes if sizes[name] >= _SMALL_BYTES and name not in own]
        turns = {name: i for i, name in enumerate(sorted(large, key=lambda it: (sizes[it], it)))}

        def is_own(item: WriteItem) -> bool:
            name = item.index.fqn
            if shards.is_dtensor(value := planner.state_dict[name]):
                return shards.is_first_holder(value)
            turn = turns.get(name, 0)
            if processes := planner._processes_holding(item):
                return processes[turn % len(processes)] == _engine.process_index()
            holders = own[name].ranks if name in own else self._coordinator.members
            return holders[turn % len(holders)] == self._coordinator.rank

        return [item for item in planner.plan.items if is_own(item)]

    def write(self, threads: int, max_to_keep: int) -> None:
        def require_copy() -> None:
            if self._error:
                raise self._error

        def write_own() -> _Report:
            stem = f"__{self._attempt}_{self._coordinator.rank}"
            records = files.write_data(self._folder.of(self._step), stem, self._contents, threads)
            self._contents.clear()
            return self._plan, records

        try:
            self._coordinator.gather("claim", require_copy, lambda _: self._folder.claim())
            self._coordinator.gather(
                "commit",
                write_own,
                lambda reports: self._commit(reports, max_to_keep),
                undo=lambda: self._folder.discard(self._step, self._attempt),
            )
        except Exception as error:
            _log.error("The checkpoint of step %d was not saved: %s", self._step, str(error))
            raise
        finally:  # before anyone hears that it has ended, so that the lease goes with the manager
            del self._contents, self._folder

    def _commit(self, reports: list[_Report], max_to_keep: int) -> None:
        records = {index: it for _, own in reversed(reports) for index, it in own.items()}
        try:
            _, metadata = SPMDSavePlanner().create_global_plan([plan for plan, _ in reports])
            if lost := sorted(self._names - metadata.state_dict_metadata.keys()):
                raise ValueError(
                    f"CheckpointManager.save: no rank has written {lost[0]}. Under SPMD, all hosts "
                    "must give the same xla tensors."
                )
            self._folder.require_files(self._step, list(records.values()))
        except Exception:
            self._folder.discard(self._step, self._attempt)
            raise
        try:
            files.write_index(self._folder.of(self._step), metadata, records, self._trees)
        except Exception:
            self._folder.is_swept = False  # not now, as the index may still arrive
            raise
        self._folder.follow(self._step)
        self._folder.sweep(self._step)
        if max_to_keep:
            self._folder.keep(max_to_keep, self._step)
