"""The wheels that --setup takes, and what each needs of a host."""

import email
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from podling_host.base.errors import CommandError
from podling_host.launcher.options import Options

_BUILD = "Build one on Linux with `make wheel` in Podling's checkout, and name it with --wheel."
_ALIASES = "torch_xla-*podling*-*-*-*.whl"


@dataclass(frozen=True)
class Engine:
    """A wheel of the distribution `podling`."""

    path: Path
    python: str  # 3.11, or 3.14t without the GIL
    machine: str
    glibc: tuple[int, int]  # the oldest that it runs on
    torch: str


@dataclass(frozen=True)
class Wheels:
    engines: list[Engine]  # newest first; a host takes the first that fits
    others: list[Path]
    alias: Version | None  # of the wheel among them that is named torch_xla


def _name(path: Path) -> tuple[str, Version]:
    try:
        return parse_wheel_filename(path.name)[:2]
    except InvalidWheelFilename as error:
        raise CommandError(f"--wheel: {error}. Give the file its original name.") from None


def _requirements(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as wheel:
            (name,) = (it for it in wheel.namelist() if re.fullmatch(r"[^/]+-info/METADATA", it))
            return email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist", [])
    except (OSError, ValueError, zipfile.BadZipFile):
        raise CommandError(f"{path} cannot be read as a wheel. Copy or build it again.") from None


def _engine(path: Path) -> Engine:
    tags = re.search(r"-cp3(\d+t?)-(?:\w+\.)*?manylinux_(\d+)_(\d+)_(\w+)[\w.]*\.whl$", path.name)
    if not tags:
        raise CommandError(f"{path} is not a manylinux wheel for CPython. {_BUILD}")
    pins = [it.removeprefix("torch==") for it in _requirements(path) if it.startswith("torch==")]
    if not pins:
        raise CommandError(f"{path} does not pin the torch that it was built for. {_BUILD}")
    return Engine(path, f"3.{tags[1]}", tags[4], (int(tags[2]), int(tags[3])), pins[0])


def _paths(options: Options) -> list[Path]:
    checkout = Path(__file__).parents[4]
    usual = [folder / "dist" for folder in (options.sync or Path(), Path(), checkout)]
    paths: list[Path] = []
    for place in options.wheels or [it for it in usual if any(it.glob("podling-*.whl"))][:1]:
        if place.is_dir():
            paths += [*place.glob("podling-*-*-*-*.whl"), *place.glob(_ALIASES)]
        elif place.is_file() and place.match("*-*-*-*-*.whl"):
            paths += [place, *place.parent.glob(_ALIASES)]
        else:
            raise CommandError(
                f"--wheel takes a wheel or a folder of them, but {place} is neither."
            )
    return sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)


def find(options: Options) -> Wheels:
    engines: dict[tuple[str, str | None], Engine] = {}
    others: dict[str, Path] = {}
    for path in _paths(options):
        name, version = _name(path)
        if name == "podling":
            engine = _engine(path)
            # A conda environment has its Python already. Any other gets the newest wheel's.
            engines.setdefault((engine.machine, options.conda_env and engine.python), engine)
        elif name == "torch-xla" and version.local != "podling":
            raise CommandError(
                f"{path} is the original torch-xla, which Podling replaces. Drop it."
            )
        else:
            _requirements(path)
            others.setdefault(name, path)
    if not engines:
        raise CommandError(
            f"--setup installs Podling from a wheel, and there is none in dist/. {_BUILD}"
        )
    alias = _name(others["torch-xla"])[1] if "torch-xla" in others else None
    return Wheels(list(engines.values()), list(others.values()), alias)
