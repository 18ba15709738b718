"""Hosts that are processes of this machine."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec

from podling_host.base.errors import CommandError
from podling_host.cluster import tpu_host, tpu_types
from podling_host.launcher.cluster import Cluster, Host

_LOOPBACK = "127.0.0.1"
_MOST_HOSTS = 64
_MOST_DEVICES_OF_A_HOST = 64


class ThisMachine(Cluster):
    is_local = True

    def __str__(self) -> str:
        return "this machine"

    def hosts(self) -> list[Host]:
        # If it belongs to a pod, the command finds the other hosts as it would with no launcher.
        return [Host("localhost", None, _LOOPBACK, {"PODLING_HOSTS": ""})]


@dataclass(frozen=True)
class Simulation(Cluster):
    host_count: int
    device_count: int  # of each
    tpu: str = ""
    slices: int = 1
    is_local = True

    def __str__(self) -> str:
        shape = f"{self.host_count} x {self.device_count} CPU devices"
        played = f"{self.slices} slices of" if self.slices > 1 else "a"
        return f"{shape} that present themselves as {played} TPU {self.tpu}" if self.tpu else shape

    def hosts(self) -> list[Host]:
        threads = max(len(os.sched_getaffinity(0)) // (self.host_count * self.device_count), 1)
        variables = {
            "PJRT_DEVICE": "CPU",
            "CPU_NUM_DEVICES": str(self.device_count),
            "PODLING_SIMULATE": self.tpu,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
        }
        return [
            Host(f"host{i}", None, _LOOPBACK, variables | self._megascale(i))
            for i in range(self.host_count)
        ]

    def _megascale(self, host: int) -> dict[str, str]:
        own = tpu_host.Multislice(self.slices, host * self.slices // self.host_count, _LOOPBACK)
        return own.variables() if self.slices > 1 else {}


def simulation(shape: str) -> Simulation:
    if counts := re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", shape.strip()):
        cluster = Simulation(int(counts[1]), int(counts[2]))
    else:
        several = re.fullmatch(r"([0-9]{1,9})[xX](.*)", shape.strip())
        slices, name = (int(several[1]), several[2]) if several else (1, shape)
        try:
            tpu = tpu_types.parse(name)
        except ValueError as error:
            raise CommandError(
                f"--simulate takes HOSTSxDEVICES, such as 2x4, a TPU type, or slices of one, such "
                f"as 2xv5e-8. {error}"
            ) from None
        cluster = Simulation(slices * tpu.hosts, tpu.devices_per_host, tpu.name, slices)
    if not (
        0 < cluster.host_count <= _MOST_HOSTS
        and 0 < cluster.device_count <= _MOST_DEVICES_OF_A_HOST
    ):
        raise CommandError(
            f"--simulate {shape} has {cluster.host_count} hosts of {cluster.device_count} devices, "
            f"but the limits are 1 to {_MOST_HOSTS} hosts of 1 to {_MOST_DEVICES_OF_A_HOST}."
        )
    if cluster.host_count > 1 and not find_spec("jax"):
        raise CommandError("--simulate needs JAX. Run: pip install 'podling[simulate]'")
    return cluster
