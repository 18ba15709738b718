"""--setup: Podling's wheel and the user's requirements on a bare host."""

from pathlib import Path

from podling_host.base.errors import CommandError
from podling_host.cluster import tpu_host
from podling_host.launcher import commands
from podling_host.launcher.options import Options

# Under a host's home. Later jobs find the environment without --setup.
ENVIRONMENT = ".local/share/podling/venv"
_WHEELS = ".local/share/podling/wheels"
_NVIDIA = "0x10de"

_SCRIPT = r"""
set -e
wheels=$HOME/$1 environment=$2 extra=$3
shift 3
trap 'rm -rf "$wheels"' EXIT
python=python3
if [ -n "$environment" ]; then
  python=$HOME/$environment/bin/python
  # Ubuntu's Python makes environments without pip, and its own pip then has to serve.
  "$python" -m pip --version >/dev/null 2>&1 || python3 -m venv --clear "$HOME/$environment" ||
    python3 -m venv --clear --without-pip --system-site-packages "$HOME/$environment"
fi
tag=$("$python" -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
own=$(ls "$wheels"/podling-*-"$tag"-*.whl "$wheels"/podling-*-py3-*.whl 2>/dev/null | head -n 1)
if [ -z "$own" ]; then
  echo "--setup: this host's Python is $tag, and no wheel is for it. Run make wheel with it." >&2
  exit 1
fi
[ ! -f "$wheels/requirements.txt" ] || set -- -r "$wheels/requirements.txt"
for other in "$wheels"/*.whl; do
  case ${other##*/} in podling-*) ;; *) set -- "$@" "$other" ;; esac
done
"$python" -m pip install --quiet --disable-pip-version-check "$own[$extra]" "$@"
# pip takes a rebuilt wheel of the same version for installed.
"$python" -m pip install --quiet --disable-pip-version-check --force-reinstall --no-deps "$own"
"""


def _newest_of_each_kind(wheels: list[Path]) -> list[Path]:
    newest = {}
    for wheel in sorted(wheels, key=lambda path: path.stat().st_mtime):
        name, *_, python, _, _ = wheel.name.split("-")
        newest[name, python] = wheel
    return list(newest.values())


def _wheels(options: Options) -> list[Path]:
    checkout = Path(__file__).parents[3]
    usual = [folder / "dist" for folder in (options.sync or Path(), Path(), checkout)]
    wheels = []
    for place in options.wheels or [it for it in usual if any(it.glob("podling-*.whl"))][:1]:
        if not (place.is_dir() or (place.is_file() and place.match("*-*-*-*-*.whl"))):
            raise CommandError(
                f"--wheel takes a wheel or a folder of them, but {place} is neither."
            )
        patterns = ("podling-*-*-*-*.whl", "torch_xla-*podling*-*-*-*.whl")
        wheels += [place] if place.is_file() else [it for p in patterns for it in place.glob(p)]
    if not any(wheel.name.startswith("podling-") for wheel in wheels):
        raise CommandError(
            "--setup installs Podling from a wheel, and there is none in dist/. Build one for the "
            "hosts' Python with `make wheel` in Podling's checkout, and name it with --wheel."
        )
    return _newest_of_each_kind(wheels)


def _synced_requirements(options: Options) -> str | None:
    """Its name in the synced folder, where the files that it refers to are too."""
    path = options.requirements or (options.sync or Path()) / "requirements.txt"
    if options.sync and path.is_file() and path.resolve().is_relative_to(options.sync.resolve()):
        return str(path.resolve().relative_to(options.sync.resolve()))
    return None


def files(options: Options) -> dict[str, Path]:
    """What the hosts need, by name."""
    found = {wheel.name: wheel for wheel in _wheels(options)}
    requirements = options.requirements or (options.sync or Path()) / "requirements.txt"
    if options.requirements and not requirements.is_file():
        raise CommandError(f"--requirements: there is no file {requirements}.")
    if requirements.is_file() and not _synced_requirements(options):
        found["requirements.txt"] = requirements
    return found


def folder(job: str) -> str:
    return f"{_WHEELS}/{job}"


def command(options: Options, job: str, pci: list[list[str]]) -> list[str]:
    """For a host with these vendors and devices on its PCI bus."""
    has_tpu = any(tpu_host.is_chip(vendor, device) for vendor, device in pci)
    extra = "tpu" if has_tpu else "cuda" if _NVIDIA in dict(pci) else "simulate"
    environment = "" if options.conda_env else ENVIRONMENT
    requirements = ["-r", name] if (name := _synced_requirements(options)) else []
    arguments = [folder(job), environment, extra, *requirements]
    return commands.in_conda(options, ["sh", "-c", _SCRIPT, "podling", *arguments])
