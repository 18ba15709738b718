"""The user's requirements file: where it is, and what in it is sure to fail on a host."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from podling_host.base.errors import CommandError
from podling_host.launcher import syncing
from podling_host.launcher.installing.wheels import Engine, Wheels
from podling_host.launcher.options import Options

_INCLUDE = re.compile(r"(?:-r|-c|--requirement|--constraint)[\s=]*(\S+)")
_LOCAL = re.compile(r"(?:(?:-e|--editable)[\s=]*)?(\.[^\s\[;]*|[\w/][^\s:@]*\.whl(?![^\s\[;]))")
_ORIGINAL_BY_URL = re.compile(r"[/=]torch[_-]xla\b|github\.com/pytorch/xla\b")


def find(options: Options) -> Path | None:
    path = options.requirements or (options.sync or Path()) / "requirements.txt"
    if options.requirements and not path.is_file():
        raise CommandError(f"--requirements: there is no file {path}.")
    return path if path.is_file() else None


def _synced(options: Options) -> set[Path]:
    """The files that --sync copies, and their folders."""
    if not options.sync:
        return set()
    root = options.sync.resolve()
    names = map(Path, syncing.code_files(root))
    return {root / it for name in names for it in (name, *name.parents)}


def synced_name(options: Options) -> str | None:
    """Its name in the synced folder, where the files that it refers to are too."""
    path = find(options)
    if path and options.sync and path.resolve() in _synced(options):
        return str(path.resolve().relative_to(options.sync.resolve()))
    return None


def _lines(
    path: Path, need: Callable[[str, Path], None], within: tuple[Path, ...] = ()
) -> Iterator[tuple[str, str]]:
    """Each with its place, and with those of the files that it includes."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CommandError(f"--setup cannot read the requirements: {error}") from None
    is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")  # as PowerShell writes them
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    for whole in re.sub(r"\\\r?\n", "", text).splitlines():
        line = re.sub(r"(^|\s)#.*", "", whole).strip()
        place = f"{path} has `{line.partition(' --hash')[0].strip()}`"
        if not (included := _INCLUDE.fullmatch(line)):
            yield place, line
        elif not re.search(r"^/|://|\$\{", included[1]):  # those are the host's to find
            other = Path(os.path.normpath(path.resolve().parent / included[1]))
            need(place, other)
            if other in within:
                raise CommandError(f"{place}, which includes itself. Remove that line.")
            yield from _lines(other, need, (*within, other))


def _applies(wanted: Requirement, engine: Engine) -> bool:
    python = engine.python.removesuffix("t")
    host = {"python_version": python, "python_full_version": f"{python}.99"}
    host |= {"sys_platform": "linux", "platform_system": "Linux"}
    return not wanted.marker or wanted.marker.evaluate(host | {"platform_machine": engine.machine})


def _problem(line: str, wheels: Wheels) -> str | None:
    replaced = "but Podling replaces that torch-xla. Remove the line, or write only `torch_xla`."
    if re.search(r"(^|\s)--(require-hashes|hash\b)", line):
        return "with hashes, which pip then demands of Podling's wheel too. Write it without them."
    if _ORIGINAL_BY_URL.search(line) and "podling" not in line:
        return replaced
    try:
        wanted = Requirement(re.split(r"\s--\w", line)[0])
    except InvalidRequirement:
        is_other = re.search(r"^$|^[-.]|/|\$\{|\.(whl|zip|tar)", line)  # an option, a path or a URL
        return None if is_other else "which pip cannot read. Write it like numpy==2.0."
    name, engines = canonicalize_name(wanted.name), wheels.engines
    if not all(_applies(wanted, engine) for engine in engines):
        return None
    if name == "torch-xla":
        if not wheels.alias:
            return "which would replace Podling's files. Add the torch_xla wheel of `make wheel`."
        return replaced if wanted.url or wheels.alias not in wanted.specifier else None
    # Another build of the same release, such as +cpu, serves as well.
    releases = [it.version.partition("+")[0] for it in wanted.specifier if "+" in it.version]
    if name == "torch" and not any(
        it.torch in releases or wanted.specifier.contains(it.torch, prereleases=True)
        for it in engines
    ):
        return (
            f"but {engines[0].path.name} fits only torch {engines[0].torch}. Remove the line, or "
            "build for another release with `make wheel TORCH=RELEASE`."
        )
    return None


def check(options: Options, wheels: Wheels) -> None:
    if not (path := find(options)):
        return
    synced = _synced(options)

    def need(place: str, *files: Path | None) -> None:
        if not all(file and Path(os.path.normpath(file)) in synced for file in files):
            raise CommandError(
                f"{place}, but the hosts will not have that. Keep it and the requirements in the "
                "--sync folder, out of .gitignore, and name it by a relative path."
            )

    for place, line in _lines(path, lambda place, file: need(place, path.resolve(), file)):
        if problem := _problem(line, wheels):
            raise CommandError(f"{place}, {problem}")
        local = _LOCAL.match(line)
        if local and options.creates_tpu:  # which has nothing but what is copied
            root = None if local[1].startswith("/") else options.sync
            need(place, root and root.resolve() / local[1])
