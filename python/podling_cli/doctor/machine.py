"""The checks that need no runtime: the installation, the plugins, the chips and the hosts."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import podling
from podling.runtime import tpu_info
from podling.runtime.plugins import _PLUGINS, named_device
from podling_cli.doctor import releases
from podling_cli.doctor.findings import Finding
from podling_cli.doctor.remedies import split_remedy
from podling_host.base.environment import flag, variable
from podling_host.base.errors import REBUILD
from podling_host.cluster import discovery, tpu, tpu_host

DEVICE_FILES = Path("/dev")
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def installation() -> Finding:
    spec = find_spec("torch_xla")
    found, own = spec and spec.origin, Path(podling.__file__).parents[1] / "torch_xla"
    if not found or Path(found).resolve() != (own / "__init__.py").resolve():
        return Finding(
            "installation",
            "failed",
            f"`import torch_xla` finds {found or 'nothing'}, not Podling's files in {own}.",
            "Remove any other torch_xla from Python's path. If Podling's is missing, run:\n"
            f"  {REBUILD}",
        )
    if not any(metadata.distributions(name="torch_xla")):
        return Finding(
            "installation",
            "warning",
            "No distribution is named torch_xla, which Lightning and pip requirements look for.",
            "Run:\n  pip install --no-build-isolation PATH_TO_PODLING/packaging/torch_xla",
        )
    return Finding("installation", "ok", f"Podling {podling.__version__}, built for this torch")


def variables() -> Iterator[Finding]:
    if variable("XRT_TPU_CONFIG"):
        remedy = "Unset it. Scripts run on the TPU's hosts, and `podling run` starts them on a pod."
        yield Finding("variables", "warning", "XRT_TPU_CONFIG is ignored.", remedy)
    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if flag(name):
            detail = f"{name} multiplies float32 tensors in bfloat16. These checks run without it."
            yield Finding("variables", "warning", detail, "Unset it, and use torch.autocast.")


def plugins() -> Iterator[Finding]:
    yield from releases.mismatches()
    if path := variable("PJRT_LIBRARY_PATH"):
        yield Finding("plugins", "ok", f"PJRT_LIBRARY_PATH names {path}")
        return
    named = (named_device() or "").upper()
    for name, plugin in _PLUGINS.items():
        path, is_present = plugin.find(), plugin.has_hardware()
        if path:
            yield Finding(
                "plugins", "ok", f"{name}: {path}" + ", with no device" * (not is_present)
            )
        elif is_present:
            is_needed = named == name or (not named and name == "TPU")
            yield Finding(
                "plugins",
                "failed" if is_needed else "warning",
                f"This machine has a {name} device, but not its plugin.",
                f"pip install {plugin.requirement}",
            )
    if not find_spec("jax"):
        detail = "jax is not installed, so the CPU cannot play several processes or hosts."
        yield Finding("plugins", "skipped", detail, "pip install 'podling[simulate]'")


def _chip_files() -> list[Path]:
    return sorted([*DEVICE_FILES.glob("accel[0-9]*"), *DEVICE_FILES.glob("vfio/[0-9]*")])


def _holders(files: list[Path]) -> list[str]:
    """The processes that have one of them open, as far as this user may see."""
    names, found = set(map(str, files)), {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if any(os.path.realpath(link) in names for link in (process / "fd").iterdir()):
                # Only the program's name: its arguments may hold secrets.
                found[int(process.name)] = (process / "comm").read_text().strip()
    return [f"{pid} ({name})" for pid, name in sorted(found.items())]


def chips() -> Iterator[Finding]:
    if not tpu_host.has_tpu() or (named_device() or "TPU").upper() != "TPU":
        return
    try:
        tpu_host.require_known_chips()
    except RuntimeError as error:
        detail, remedy = split_remedy(str(error), "")
        yield Finding(
            "chips", "warning" if variable("PJRT_LIBRARY_PATH") else "failed", detail, remedy
        )
        return
    generation, files = tpu.generation(), _chip_files()
    name = "v2 or v3" if generation == "v3" else generation
    found = f"{len(tpu.chips())} TPU {name} chips"
    if not files:
        remedy = (
            "In a container, run with --privileged, or on GKE ask for google.com/tpu. On a VM, "
            "create it with the runtime version of its TPU type, which has the driver."
        )
        yield Finding("chips", "failed", f"{found}, but no /dev/accel* or /dev/vfio/*.", remedy)
    elif closed := [str(file) for file in files if not os.access(file, os.R_OK | os.W_OK)]:
        remedy = f"Run:\n  sudo chmod a+rw {' '.join(closed)}"
        yield Finding("chips", "failed", f"{found}, which this user may not open.", remedy)
    elif holders := _holders(files):
        remedy = "A chip serves one process. Stop that job, or restart that notebook's kernel."
        detail = f"{found}, in use by process {', '.join(holders)}."
        yield Finding("chips", "failed", detail, remedy)
    else:
        yield Finding("chips", "ok", found)
    is_new = generation in ("v5e", "v6e", "7x")
    if is_new and HUGE_PAGES.exists() and "[always]" not in HUGE_PAGES.read_text():
        detail = "Transparent huge pages are off, so libtpu starts and stops slowly."
        yield Finding("chips", "warning", detail, f"Run:\n  echo always | sudo tee {HUGE_PAGES}")


def spans_hosts() -> bool:
    """Whether the other hosts run the doctor too. Nothing but `podling run` promises that."""
    return "," in (variable("PODLING_HOSTS") or "")


def hosts() -> Finding:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            pod, tpu = discovery.pod(), tpu_info.simulated()
        except RuntimeError as error:
            return Finding("hosts", "failed", *split_remedy(str(error), "Mend or unset it."))
    if caught:
        return Finding("hosts", "warning", *split_remedy(str(caught[0].message), "Try again."))
    played = f", where the CPU plays a TPU {tpu.name}" if tpu else ""
    if len(pod.addresses) == 1:
        return Finding("hosts", "ok", f"This host alone{played}")
    shown = (
        pod.addresses
        if len(pod.addresses) <= 4 and all(pod.addresses)
        else (pod.addresses[0], "...")
    )
    found = f"Host {pod.index} of {len(pod.addresses)} ({', '.join(shown)}), from {pod.source}"
    alone = "\nThe checks use only this one. For all: podling run --tpu NAME -- podling doctor"
    return Finding("hosts", "ok", found + played + alone * (not spans_hosts()))


CHECKS: dict[str, Callable[[], Iterable[Finding]]] = {
    "installation": lambda: [installation()],
    "variables": variables,
    "plugins": plugins,
    "chips": chips,
    "hosts": lambda: [hosts()],
}
