"""In a dry run this process is the first replica, and the others say whatever it says."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from podling import _engine
from podling.dry_run import targets
from podling.dry_run.journal import Journal
from podling.integrations.pytorch.dry_run import is_large
from podling.job.job import Job
from podling_host.storage import urls


class DryRunJob(Job):
    is_dry_run = True

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal, self._store = journal, dist.HashStore()
        self.played_devices = targets.parse(journal.settings.target).devices_per_host

    def connect(self) -> dist.Store:
        return self._store

    def all_gather(self, message: bytes, members: Sequence[int]) -> list[bytes]:
        return [message] * len(members)

    def takes_over_save(self, url: urls.Url, data: Any = None) -> bool:
        """Buckets are out of its reach, and a save of several files needs the other processes."""
        if data is None or not urls.is_local(url):
            _engine.flush()  # as saving would
            self._journal.add("skipped", path=urls.normalize(url))
        elif is_large(data):
            torch.save(data, urls.normalize(url))  # which leaves holes
        else:
            return False
        return True
