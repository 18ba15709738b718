"""The flags of `python -m torch_xla.distributed.xla_dist`, in terms of `podling run`."""

import argparse
import sys

from podling_host.base.errors import CommandError
from podling_host.launcher import cloud, launcher
from podling_host.launcher.cluster import say
from podling_host.launcher.options import Options, parse_variables


def get_args_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torch_xla.distributed.xla_dist",
        description="Runs a command on every host of a TPU. `podling run --tpu` can do more.",
    )
    add = parser.add_argument
    add("--tpu", required=True, help="a Cloud TPU, a TPU instance or an instance group")
    add("--vm", action="append", help="run on these instances instead, in this order")
    # Accelerate fills in every destination that it has a setting for, and this is its name.
    add("--zone", dest="tpu_zone", metavar="ZONE", help="by default gcloud's, or this TPU host's")
    add("--project", help="by default gcloud's")
    add("--env", action="append", metavar="NAME=VALUE", help="set a variable")
    add("--conda-env", default="", help="run in this conda environment")
    add("--docker-image", default="", help="run in a container of this image")
    add("--docker-container", default="", help="the container's name")
    add("--docker-run-flag", action="append", help="passed on to `docker run`")
    add("--tpuvm-server-port", type=int, help="port of the job's store on the first host")
    add("--restart-tpuvm-pod-server", action="store_true", help="not needed: jobs share no server")
    add("positional", nargs="+", help="the command, after `--`")
    return parser


def resolve_and_execute(flags: argparse.Namespace) -> None:
    """Raises SystemExit if the job fails, since callers do not look at a result."""
    port = flags.tpuvm_server_port
    if port is not None and not 0 < port < 2**16:
        raise CommandError(f"--tpuvm-server-port is {port}, but must be from 1 to 65535.")
    options = Options(
        command=list(flags.positional),
        variables=parse_variables(flags.env or []),
        conda_env=flags.conda_env or None,
        docker_image=flags.docker_image or None,
        docker_container=flags.docker_container or None,
        docker_flags=flags.docker_run_flag or [],
        port=port,
    )
    # A caller that builds the flags itself knows nothing of these two.
    zone, project = getattr(flags, "tpu_zone", None), getattr(flags, "project", None)
    if flags.restart_tpuvm_pod_server:
        say("--restart-tpuvm-pod-server is not needed: every job starts its own runtime.")
    if flags.vm:
        say(f"running on the --vm instances, with their own chips; {flags.tpu} is not looked up.")
        cluster = cloud.instances(flags.vm, zone, project)
    else:
        cluster = cloud.cluster(flags.tpu, zone, project)
    if status := launcher.run(cluster, options):
        sys.exit(status)


def main() -> None:
    try:
        resolve_and_execute(get_args_parser().parse_args())
    except CommandError as error:
        say(str(error))
        sys.exit(error.status)
