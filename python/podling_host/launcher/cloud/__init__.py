"""`podling run --tpu`: hosts in Google Cloud, through gcloud."""

import math
import re
import time
from collections.abc import Sequence
from typing import Any

from podling_host.base.errors import CommandError
from podling_host.cluster import tpu_types
from podling_host.launcher.cloud import gcloud, orders
from podling_host.launcher.cloud.existing import ExistingMachines
from podling_host.launcher.cloud.managed import ManagedTpu
from podling_host.launcher.cluster import Cluster


def usual_image(create: str | None) -> str | None:
    """Of that type in Compute Engine. The Cloud TPU API's has the same Ubuntu."""
    tpu = tpu_types.find(create or "")
    return orders.MACHINES[tpu.generation][1] if tpu and tpu.generation in orders.MACHINES else None


def _check_name(flag: str, name: str) -> None:
    # gcloud would read anything else as a flag, a user or a path into another project.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name):
        raise CommandError(
            f"{flag} is {name!r}, but must be a name of up to 100 letters, digits, hyphens and "
            f"underscores that starts with a letter or digit. --zone and --project say where it is."
        )


def cluster(
    name: str,
    zone: str | None,
    project: str | None,
    create: str | None = None,
    *,
    delete_after: bool = False,
    max_hours: float | None = None,
    **wishes: Any,
) -> Cluster:
    """`wishes` are for `orders.choose`, and are named as their flags are."""
    _check_name("--tpu", name)
    order = None
    if create is not None:
        try:
            tpu = tpu_types.parse(create)
        except ValueError as error:
            raise CommandError(f"--create: {error}") from None
        order = orders.choose(name, tpu, **wishes)
        if order.flex_start and 3600 * (max_hours or 0) > orders.FLEX_START_SECONDS:
            raise CommandError("a --flex-start TPU runs for 168 hours at most: lower --max-hours.")
    elif given := [it for it, value in wishes.items() if value]:
        flag = f"--{given[0].replace('_', '-')}"
        raise CommandError(f"{flag} describes a TPU to create. Add --create TYPE, or drop it.")
    deadline = math.inf if max_hours is None else time.time() + 3600 * max_hours
    place = gcloud.configured(project, zone, deadline)
    if order or delete_after:
        return ManagedTpu(place, name, order, delete_after)
    return ExistingMachines(place, name)


def instances(names: Sequence[str], zone: str | None, project: str | None) -> Cluster:
    """Compute Engine instances, in this order."""
    for name in names:
        _check_name("--vm", name)
        if names.count(name) > 1:
            raise CommandError(f"--vm names {name} twice. Give each instance once.")
    return ExistingMachines(gcloud.configured(project, zone), ", ".join(names), tuple(names))
