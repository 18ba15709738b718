"""`podling run`, `podling logs` and `podling stop`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from podling_host.base.errors import CommandError
from podling_host.base.plan import Plan
from podling_host.launcher import job_control, launcher, local, records, ssh
from podling_host.launcher.cluster import Cluster
from podling_host.launcher.options import Options, parse_variables

# Whatever follows the command's first word is the command's own.
SETTINGS = {"allow_interspersed_args": False}
_IN_CLOUD = (
    *("zone", "project", "create", "spot", "queued", "flex_start", "reservation"),
    *("compute_engine", "internal_ips", "delete_after", "runtime_version"),
)

Job = Annotated[str | None, typer.Argument(help="The job's name, or a part of it.")]


def _option(name: str, value: str | None, help: str, **more: Any) -> Any:
    return typer.Option(name, metavar=value, help=help, **more)


def _only_with(where: str, is_chosen: object, **given: object) -> None:
    named = [f"--{name.replace('_', '-')}" for name, value in given.items() if value]
    if named and not is_chosen:
        raise CommandError(f"{named[0]} goes only with {where}.")


def read_plan(path: Path) -> Plan:
    try:
        return Plan.load(path)
    except (OSError, ValueError) as error:
        raise CommandError(f"--plan: {error}") from None


def run(
    context: typer.Context,
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...")] = None,
    simulate: Annotated[
        str | None,
        _option("--simulate", "SHAPE", "Rehearse here: HOSTSxDEVICES (2x4) or a TPU type (v5e-8)."),
    ] = None,
    hosts: Annotated[str | None, _option("--hosts", "A,B", "[USER@]HOST[:PORT], by SSH.")] = None,
    hostfile: Annotated[Path | None, _option("--hostfile", "FILE", "A host on each line.")] = None,
    tpu: Annotated[str | None, _option("--tpu", "NAME", "A TPU that gcloud knows.")] = None,
    zone: Annotated[str | None, _option("--zone", "ZONE", "The TPU's zone.")] = None,
    project: Annotated[str | None, _option("--project", "ID", "The TPU's project.")] = None,
    create: Annotated[str | None, _option("--create", "TYPE", "Create the TPU first.")] = None,
    runtime_version: Annotated[
        str | None, _option("--runtime-version", "NAME", "The software of a created TPU.")
    ] = None,
    spot: Annotated[
        bool, _option("--spot", None, "Create a spot TPU, and again when it is preempted.")
    ] = False,
    queued: Annotated[bool, _option("--queued", None, "Wait for capacity to create it.")] = False,
    flex_start: Annotated[
        bool, _option("--flex-start", None, "Queue for a flex-start TPU, which runs up to 7 days.")
    ] = False,
    reservation: Annotated[
        str | None, _option("--reservation", "NAME", "Create it in a Compute Engine reservation.")
    ] = None,
    compute_engine: Annotated[
        bool, _option("--compute-engine", None, "Create it in Compute Engine, as a 7x always is.")
    ] = False,
    internal_ips: Annotated[
        bool, _option("--internal-ips", None, "Create it with no external addresses.")
    ] = False,
    delete_after: Annotated[
        bool, _option("--delete-after", None, "Delete a created TPU, however the job ends.")
    ] = False,
    max_hours: Annotated[
        float | None, _option("--max-hours", "H", "Then stop the job, and delete a created TPU.")
    ] = None,
    env: Annotated[
        list[str] | None, _option("--env", "K=V", "Set a variable; K alone passes this shell's.")
    ] = None,
    plan: Annotated[
        Path | None, _option("--plan", "FILE", "Split the script's model as the file says.")
    ] = None,
    conda_env: Annotated[str | None, _option("--conda-env", "NAME", "Run in it.")] = None,
    docker_image: Annotated[str | None, _option("--docker-image", "IMAGE", "Run in it.")] = None,
    docker_flag: Annotated[
        list[str] | None, _option("--docker-flag", "FLAG", "Passed on to `docker run`.")
    ] = None,
    sync: Annotated[
        Path | None, _option("--sync", "DIR", "Copy this folder to the hosts, and run in it.")
    ] = None,
    setup: Annotated[
        bool, _option("--setup", None, "Install Podling and requirements.txt on the hosts.")
    ] = False,
    wheel: Annotated[
        list[Path] | None, _option("--wheel", "PATH", "For --setup, if not those in dist/.")
    ] = None,
    requirements: Annotated[
        Path | None, _option("--requirements", "FILE", "For --setup, if not requirements.txt.")
    ] = None,
    dry_run: Annotated[bool, _option("--dry-run", None, "Print what would run where.")] = False,
    detach: Annotated[bool, _option("--detach", None, "Return once the job has started.")] = False,
    max_restarts: Annotated[
        int, _option("--max-restarts", "N", "Restart the whole job after a failure.", min=0)
    ] = 0,
    timeout: Annotated[
        int, _option("--timeout", "SECONDS", "A host that is silent so long has failed.", min=3)
    ] = 60,
    port: Annotated[
        int | None, _option("--port", "PORT", "Of the store on the first host.", min=1, max=65535)
    ] = None,
    ssh_config: Annotated[
        Path | None, _option("--ssh-config", "FILE", "In place of ~/.ssh/config.")
    ] = None,
    log_dir: Annotated[Path | None, _option("--log-dir", "DIR", "Where the logs go.")] = None,
) -> None:
    """Run a command on every host of a pod, or rehearse that on this machine."""
    if sum(where is not None for where in (simulate, hosts, hostfile, tpu)) > 1:
        raise CommandError("give only one of --simulate, --hosts, --hostfile and --tpu.")
    _only_with("--hosts or --hostfile", hosts or hostfile, ssh_config=ssh_config)
    in_cloud = {name: context.params[name] for name in _IN_CLOUD}
    _only_with("--tpu", tpu, **in_cloud)
    planned = {"PODLING_PLAN": read_plan(plan).to_json()} if plan else {}
    options = Options(
        command=command or [],
        variables=parse_variables(env or []) | planned,
        conda_env=conda_env,
        docker_image=docker_image,
        docker_flags=docker_flag or [],
        sync=sync,
        setup=setup,
        wheels=wheel or [],
        requirements=requirements,
        creates_tpu=create is not None,
        dry_run=dry_run,
        detach=detach,
        max_restarts=max_restarts,
        max_hours=max_hours,
        timeout=timeout,
        port=port,
        log_dir=log_dir,
    )
    flags = ["-F", str(ssh_config.absolute())] if ssh_config else []
    cluster: Cluster = local.ThisMachine()
    if simulate is not None:
        cluster = local.simulation(simulate)
    elif hosts is not None:
        cluster = ssh.from_list(hosts, flags)
    elif hostfile is not None:
        cluster = ssh.from_file(hostfile, flags)
    elif tpu is not None:
        from podling_host.launcher import cloud

        options = replace(options, tpu_image=runtime_version or cloud.usual_image(create))
        cluster = cloud.cluster(tpu, max_hours=max_hours, **in_cloud)
    raise typer.Exit(launcher.run(cluster, options))


def logs(
    job: Job = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until it ends, and exit with its status.")
    ] = False,
) -> None:
    """Print a job's output; by default the latest job's."""
    raise typer.Exit(job_control.logs(records.find(job), follow))


def stop(job: Job = None) -> None:
    """Stop a job on all its hosts; by default the one that is running."""
    job_control.stop(records.find(job, running=True))
