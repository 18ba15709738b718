"""--setup: Podling's wheel, its Python and the user's requirements on a bare host."""

import json
import re
from importlib import metadata
from pathlib import Path

from podling_host.base.errors import CommandError
from podling_host.cluster import tpu_host
from podling_host.launcher import commands
from podling_host.launcher.cluster import say
from podling_host.launcher.installing import requirements, resolving, wheels
from podling_host.launcher.options import Options

# Under a host's home. Later jobs find the environment without --setup.
ENVIRONMENT = ".local/share/podling/venv"
_WHEELS = ".local/share/podling/wheels"
_NVIDIA = "0x10de"
_START = 'exec python3 -I "$HOME/$1/installer.py" "$2"'


def _check_for_tpu(options: Options, found: wheels.Wheels) -> None:
    is_newer = re.search("ubuntu-?24|-2404", options.tpu_image or "")
    system, glibc = ("Ubuntu 24.04", 39) if is_newer else ("Ubuntu 22.04", 35)
    fitting = [it for it in found.engines if it.machine == "x86_64" and it.glibc <= (2, glibc)]
    if not fitting:
        raise CommandError(
            f"{found.engines[0].path} does not fit a TPU's hosts, which are x86_64 with {system}. "
            "Run `make wheel` without --platform on an x86_64 machine."
        )
    if options.conda_env or any(name.startswith("PIP_") for name in options.variables):
        return  # the hosts have packages that this machine knows nothing of
    wanted = [path.resolve().as_uri() for path in found.others]
    if path := requirements.find(options):
        wanted.append(f'-r "{path.resolve()}"')
    resolving.check(fitting[0], wanted, glibc, options.sync)


def check(options: Options) -> None:
    """Raises what can be known without a host."""
    found = wheels.find(options)
    requirements.check(options, found)
    if options.creates_tpu:
        _check_for_tpu(options, found)
    if not found.alias:
        say(
            f"there is no torch_xla wheel beside {found.engines[0].path}, and Lightning looks for "
            "that name. `make wheel` builds both."
        )


def files(options: Options) -> dict[str, Path]:
    """What the hosts install, by name."""
    found = wheels.find(options)
    named = {it.name: it for it in (*(engine.path for engine in found.engines), *found.others)}
    if (path := requirements.find(options)) and not requirements.synced_name(options):
        named["requirements.txt"] = path
    return named


def tools() -> dict[str, Path]:
    """What they install it with. Ubuntu's Python may come without pip."""
    pip = Path(str(metadata.distribution("pip").locate_file("pip")))
    paths = (it for it in pip.rglob("*") if it.is_file() and it.suffix not in (".pyc", ".exe"))
    named = {str(path.relative_to(pip.parent)): path for path in paths}
    return named | {"installer.py": Path(__file__).with_name("installer.py")}


def folder(job: str) -> str:
    return f"{_WHEELS}/{job}"


def _extra(pci: list[list[str]]) -> str:
    if any(tpu_host.is_chip(vendor, device) for vendor, device in pci):
        return "tpu"
    return "cuda" if _NVIDIA in dict(pci) else "simulate"


def command_lines(options: Options, job: str, buses: list[list[list[str]]]) -> list[list[str]]:
    """One for each host, given the vendors and devices on its PCI bus."""
    found, listed = wheels.find(options), None
    if requirements.find(options):
        name = requirements.synced_name(options)
        listed = f"./{name}" if name else f"~/{folder(job)}/requirements.txt"
    plan = {
        "engines": [
            {"name": it.path.name, "python": it.python, "machine": it.machine, "glibc": it.glibc}
            for it in found.engines
        ],
        "others": [path.name for path in found.others],
        "requirements": listed,
        "environment": None if options.conda_env else ENVIRONMENT,
    }
    start = ["sh", "-c", _START, "podling", folder(job)]
    plans = (json.dumps(plan | {"extra": _extra(pci)}) for pci in buses)
    return [commands.in_conda(options, [*start, it]) for it in plans]
