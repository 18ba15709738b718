"""What the user has asked of a job."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from podling_host.base.errors import CommandError


@dataclass(frozen=True)
class Options:
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    conda_env: str | None = None
    docker_image: str | None = None
    docker_container: str | None = None
    docker_flags: list[str] = field(default_factory=list)
    sync: Path | None = None
    setup: bool = False
    wheels: list[Path] = field(default_factory=list)
    requirements: Path | None = None
    # With --create, --setup knows the hosts before they exist. No image means the default one.
    creates_tpu: bool = False
    tpu_image: str | None = None
    dry_run: bool = False
    detach: bool = False
    max_restarts: int = 0
    max_hours: float | None = None
    timeout: int = 60
    port: int | None = None
    log_dir: Path | None = None

    def __post_init__(self) -> None:
        if not self.command:
            raise CommandError("give the command after `--`, as in: podling run -- python train.py")
        if self.docker_image and (self.conda_env or self.setup):
            raise CommandError(
                "--docker-image brings its own environment, so it goes with neither --conda-env "
                "nor --setup."
            )
        if (self.docker_image or "").startswith("-"):
            raise CommandError(f"{self.docker_image!r} is not the name of a Docker image.")
        if (self.docker_container or self.docker_flags) and not self.docker_image:
            raise CommandError("a container's name and flags need --docker-image.")
        if (self.wheels or self.requirements) and not self.setup:
            raise CommandError("--wheel and --requirements say what --setup installs: add --setup.")
        if self.sync and not self.sync.is_dir():
            raise CommandError(f"--sync takes a folder, but {self.sync} is none.")
        if self.max_hours is not None and not 0 < self.max_hours < 10**5:
            raise CommandError(f"--max-hours is {self.max_hours}, but must be above 0.")


def parse_variables(settings: list[str]) -> dict[str, str]:
    """From NAME=VALUE, or NAME for this shell's value. No error repeats a value."""
    variables = {}
    for position, setting in enumerate(settings, 1):
        name, has_value, value = setting.partition("=")
        is_name = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)
        if not is_name or not (has_value or name in os.environ):
            raise CommandError(
                f"--env number {position} must be NAME=VALUE, or the name of a variable that is "
                "set here. A name has only letters, digits and underscores."
            )
        variables[name] = value if has_value else os.environ[name]
    return variables
