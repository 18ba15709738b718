"""`podling run --tpu`: hosts in Google Cloud, through gcloud."""

import math
import re
import time
from collections.abc import Sequence

from podling_host.base.errors import CommandError
from podling_host.cluster import tpu_types
from podling_host.launcher.cloud import gcloud
from podling_host.launcher.cloud.existing import ExistingMachines
from podling_host.launcher.cloud.managed import ManagedTpu, TpuRequest
from podling_host.launcher.cluster import Cluster

# Google's choice for PyTorch on each generation.
_RUNTIME_VERSIONS = {
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_OLDER_RUNTIME_VERSION = "tpu-ubuntu2204-base"


def _check_name(flag: str, name: str) -> None:
    # gcloud would read anything else as a flag, a user or a path into another project.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", name):
        raise CommandError(
            f"{flag} is {name!r}, but must be a name of up to 100 letters, digits, hyphens and "
            f"underscores that starts with a letter or digit. --zone and --project say where it is."
        )


def _order(kind: str, spot: bool, runtime_version: str | None) -> TpuRequest:
    try:
        tpu = tpu_types.parse(kind)
    except ValueError as error:
        raise CommandError(f"--create: {error}") from None
    usual = _RUNTIME_VERSIONS.get(tpu.generation, _OLDER_RUNTIME_VERSION)
    return TpuRequest(tpu, spot, runtime_version or usual)


def cluster(
    name: str,
    zone: str | None,
    project: str | None,
    create: str | None = None,
    spot: bool = False,
    delete_after: bool = False,
    runtime_version: str | None = None,
    max_hours: float | None = None,
) -> Cluster:
    _check_name("--tpu", name)
    if create is None and (spot or runtime_version):
        flag = "--spot" if spot else "--runtime-version"
        raise CommandError(f"{flag} describes a TPU to create. Add --create TYPE, or drop it.")
    if max_hours is not None and not max_hours > 0:
        raise CommandError(f"--max-hours is {max_hours}, but must be above 0.")
    order = None if create is None else _order(create, spot, runtime_version)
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
