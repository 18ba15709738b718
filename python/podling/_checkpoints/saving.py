"""One save: the ranks share out the state and copy it to their hosts, then write and commit it."""

import collections
import dataclasses
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem

from podling import _engine
from podling._checkpoints import files, party, shards, structure
from podling._checkpoints.folder import Folder, new_attempt
from podling._checkpoints.planners import SPMDSavePlanner

# Below this the first rank writes, so that buffers in which replicas differ are all from one.
_SMALL_BYTES = 1 << 20

_Report = tuple[SavePlan, dict[MetadataIndex, files.Record], list[files.Path]]


def require_same(op: str, targets: list[str]) -> None:
    if other := next((it for it in targets if it != targets[0]), None):
        raise ValueError(
            f"CheckpointManager.{op}: the ranks disagree. One is about to {targets[0]}, and "
            f"another to {other}. All must give the same path and step."
        )


class Save:
    """The constructor stalls training, and holds no device memory afterwards. `write` may run on
    another thread."""

    def __init__(self, ranks: party.Party, folder: Folder, step: int, state: Any) -> None:
        self._ranks, self._folder, self._step = ranks, folder, step
        self._contents: dict[MetadataIndex, files.Content] = {}
        self._error: Exception | None = None
        planner = SPMDSavePlanner()
        self._attempt, unshared = ranks.gather(
            "CheckpointManager.save", lambda: self._describe(planner, state), self._begin
        )
        plan = planner.create_local_plan()
        items = self._own_share(planner, plan.items, unshared)
        self._plan = dataclasses.replace(plan, items=items)
        try:
            self._contents = {item.index: planner.resolve_data(item) for item in items}
        except Exception as error:  # for all ranks to raise together
            self._error = error

    def _describe(self, planner: SPMDSavePlanner, state: Any) -> tuple[str, list[str]]:
        unpacked = structure.unpack(state)
        self._numbered = structure.numbered(unpacked)
        planner.set_up_planner(unpacked)
        for name, value in planner.state_dict.items():
            if torch.is_tensor(value) and not shards.is_plain(value):
                raise TypeError(
                    f"CheckpointManager.save: expected dense tensors with data, but {name} is a "
                    f"{type(value).__name__} with layout {value.layout} on {value.device}."
                )
        return f"save {self._folder.of(self._step)}", list(planner.state_dict)

    def _begin(self, offers: list[tuple[str, list[str]]]) -> tuple[str, dict[str, int]]:
        """The attempt's name, and who writes the entries that not every rank has."""
        require_same("save", [target for target, _ in offers])
        counts = collections.Counter(name for _, names in offers for name in names)
        self._names = set(counts)
        unshared: dict[str, int] = {}
        for rank, (_, names) in zip(self._ranks.members, offers, strict=True):
            for name in names:
                if counts[name] < len(offers):
                    unshared.setdefault(name, rank)
        return new_attempt(), unshared

    def _own_share(
        self, planner: SPMDSavePlanner, items: list[WriteItem], unshared: dict[str, int]
    ) -> list[WriteItem]:
        """Those who hold the same data take turns at it, by a rule that each works out alone."""
        sizes = {it.index.fqn: it.tensor_storage_size() or 0 for it in items}
        large = [name for name in sizes if sizes[name] >= _SMALL_BYTES and name not in unshared]
        turns = {name: i for i, name in enumerate(sorted(large, key=lambda it: (sizes[it], it)))}

        def is_own(item: WriteItem) -> bool:
            name, members = item.index.fqn, self._ranks.members
            turn = turns.get(name, 0)
            if processes := planner._processes_holding(item):
                return processes[turn % len(processes)] == _engine.process_index()
            return unshared.get(name, members[turn % len(members)]) == self._ranks.own

        return [item for item in items if is_own(item)]

    def write(self, threads: int, max_to_keep: int) -> None:
        def write_own() -> _Report:
            contents, self._contents = self._contents, {}
            if self._error:
                raise self._error
            if self._ranks.leads:
                self._folder.sweep_once(self._step, self._attempt)
            stem = f"__{self._attempt}_{self._ranks.own}"
            records = files.write_data(self._folder.of(self._step), stem, contents, threads)
            return self._plan, records, self._numbered

        self._ranks.meet(
            "commit",
            write_own,
            lambda reports: self._commit(reports, max_to_keep),
            undo=lambda: self._folder.sweep(self._step),
        )

    def _commit(self, reports: list[_Report], max_to_keep: int) -> None:
        records = {index: it for _, own, _ in reversed(reports) for index, it in own.items()}
        try:
            _, metadata = SPMDSavePlanner().create_global_plan([plan for plan, _, _ in reports])
            if lost := sorted(self._names - metadata.state_dict_metadata.keys()):
                raise ValueError(
                    f"CheckpointManager.save: the ranks' tensors differ in size, {lost[0]} or "
                    "others. Give what differs between replicas a key with the ordinal in it."
                )
            self._folder.require_files(self._step, list(records.values()))
        except Exception:
            self._folder.sweep(self._step)
            raise
        numbered = dict.fromkeys(path for _, _, paths in reports for path in paths)
        try:
            files.write_index(self._folder.of(self._step), metadata, records, list(numbered))
        except Exception:
            self._folder.is_swept = False  # not now, as the index may still arrive
            raise
        self._folder.sweep(self._step)
        if max_to_keep:
            self._folder.keep(max_to_keep, self._step)
