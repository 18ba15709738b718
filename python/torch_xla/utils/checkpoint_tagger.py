"""Names such as "best" and "latest" for checkpoints."""

import json
from collections.abc import Callable
from typing import Any

Remover = Callable[[str], Any] | None


class CheckpointTagger:
    """Calls `remover` with a path when its last tag has moved on."""

    def __init__(self, remover: Remover = None) -> None:
        if not (remover is None or callable(remover)):
            raise AssertionError(f"CheckpointTagger: expected a function, but got {remover!r}.")
        self._remover = remover
        self.tags: dict[str, str] = {}

    def tag(self, name: str, path: str) -> None:
        earlier, self.tags[name] = self.tags.get(name, path), path
        if self._remover and earlier not in self.tags.values():
            self._remover(earlier)

    def save_to_json(self) -> str:
        return json.dumps(self.tags)

    @classmethod
    def load_from_json(cls, str_json: str, remover: Remover = None) -> "CheckpointTagger":
        tagger = cls(remover)
        tagger.tags.update(json.loads(str_json))
        return tagger
