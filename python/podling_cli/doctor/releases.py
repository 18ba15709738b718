"""Whether the runtimes are releases that Podling is made for. Its metadata has the bounds."""

from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement

from podling_cli.doctor.findings import Finding

_EXTRAS = ("tpu", "cuda", "simulate")
# No extra installs it, but it is the same release of XLA.
_TWINS = {"jax-cuda13-pjrt": "jax-cuda12-pjrt"}


def _bounded() -> dict[str, Requirement]:
    found = {}
    for wanted in map(Requirement, metadata.requires("podling") or ()):
        applies = (not wanted.marker or wanted.marker.evaluate({"extra": it}) for it in _EXTRAS)
        if any(applies) and any(it.operator in ("<", "<=") for it in wanted.specifier):
            found[wanted.name] = found[_TWINS.get(wanted.name, wanted.name)] = wanted
    return found


def mismatches() -> Iterator[Finding]:
    for name, wanted in _bounded().items():
        installed = next(iter(metadata.distributions(name=name)), None)
        if installed and not wanted.specifier.contains(installed.version, prereleases=True):
            bounds = ",".join(sorted(map(str, wanted.specifier), reverse=True))
            yield Finding(
                "releases",
                "warning",
                f"{name} {installed.version} is installed, but Podling is made for {bounds}.",
                f"Another release may crash or refuse its programs. Run:\n"
                f"  pip install '{name}{bounds}'",
            )
