"""Makes the value that a dataset yields from a sample's members."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from podling.data import decoding
from podling.data.bit_depth import Levels
from podling.data.layout import LABEL
from podling.data.seeding import seeded

Transform = Callable[[Any], Any] | None

KEY = "__key__"
ANY_IMAGE = "image"


def _default_fields(members: dict[str, bytes], what: str) -> list[str]:
    content = [field for field in members if field != LABEL]
    if LABEL in members and len(images := [it for it in content if decoding.is_image(it)]) == 1:
        content = images
    if len(content) != 1:
        remedy = (
            f"Choose among them, as with fields={tuple(content[:2])}."
            if content
            else "A sample's files must follow each other: make the shard with `tar --sort=name`."
        )
        raise ValueError(f"{what} has the fields {', '.join(members)}. {remedy}")
    return [*content, LABEL] if LABEL in members else content


def _resolve(wanted: str, members: dict[str, bytes], what: str) -> str:
    for name in wanted.lower().split(";"):
        if name in members or name == KEY:
            return name
        if name == ANY_IMAGE and (image := next(filter(decoding.is_image, members), None)):
            return image
    raise ValueError(f"{what} has no field {wanted!r}, only {', '.join(members)}.")


@dataclasses.dataclass(frozen=True)
class SampleDecoder:
    fields: Sequence[str] | None
    decode: bool
    transform: Transform
    target_transform: Transform
    levels: Levels | None

    def values(self, members: dict[str, bytes], key: str, url: str, seed: int) -> list[Any]:
        what = f"the sample {key} in {url}"
        if self.fields is None:
            fields = _default_fields(members, what)
        else:
            fields = [_resolve(wanted, members, what) for wanted in self.fields]
        values: list[Any] = []
        for field in fields:
            if field == KEY:
                values.append(key)
            elif self.decode or field == LABEL:
                name = f"{key}.{field} in {url}"
                values.append(decoding.decode(field, members[field], name, self.levels))
            else:
                values.append(members[field])
        if self.target_transform and len(values) < 2:
            raise ValueError(f"{what} has no label for target_transform.")
        if self.transform or self.target_transform:
            with seeded(seed):
                for place, transform in enumerate((self.transform, self.target_transform)):
                    if transform:
                        values[place] = transform(values[place])
        kept = 1 if self.transform else 0  # what a transform returns is the user's choice
        return values[:kept] + [decoding.as_tensor(value) for value in values[kept:]]
