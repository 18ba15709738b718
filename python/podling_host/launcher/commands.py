"""The command line that a host runs: the user's, within conda or Docker if they ask for that."""

import re
from collections.abc import Iterable

from podling_host.launcher.options import Options

# Scripts take what the user has typed as arguments, never as part of their text.
_IN_CONDA = """
for conda in "$CONDA_EXE" "$(type -P conda)" \\
    {~,/opt,}/{miniconda3,anaconda3,miniforge3,conda}/bin/conda
do
  if [ -x "$conda" ]; then
    eval "$("$conda" shell.bash hook)" && conda activate "$1" && shift && exec "$@"
    exit
  fi
done
echo "--conda-env: there is no conda on this host, in PATH or in the usual places." >&2
exit 127
"""
_MOUNTING_FOLDER = 'exec docker run --volume "$PWD:$PWD" --workdir "$PWD" "$@"'
# The chips need the privilege, and the other hosts the network.
_DOCKER_FLAGS = ("--rm", "--init", "--privileged", "--network=host", "--ipc=host")


def in_conda(options: Options, command: list[str]) -> list[str]:
    if not options.conda_env:
        return command
    return ["bash", "-c", _IN_CONDA, "podling", options.conda_env, *command]


def command(options: Options, mark: str, variables: Iterable[str]) -> list[str]:
    if not options.docker_image:
        return in_conda(options, options.command)
    start = ["sh", "-c", _MOUNTING_FOLDER, "podling"] if options.sync else ["docker", "run"]
    # By name only: Docker takes the values from its environment.
    passed = [f"--env={name}" for name in (*variables, "PODLING_AGENT", "PODLING_JOB")]
    container = options.docker_container or "podling-" + re.sub(r"[^\w.-]", "-", mark)
    names = [f"--name={container}", f"--label=podling.job={mark}"]
    flags = [*_DOCKER_FLAGS, *names, *passed, *options.docker_flags]
    return [*start, *flags, options.docker_image, *options.command]


def clean_up(options: Options, mark: str) -> list[str]:
    """A container outlives a killed `docker run`."""
    if not options.docker_image:
        return []
    # By its label, so that a container of the user's with the same name is left alone.
    script = 'docker ps --quiet --filter "label=podling.job=$1" | xargs -r docker rm --force'
    return ["sh", "-c", script, "podling", mark]
