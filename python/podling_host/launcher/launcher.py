"""A job from start to end: preparing the hosts, running, restarting and releasing them."""

import contextlib
import math
import secrets
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from podling_host.base.errors import CommandError
from podling_host.launcher import commands, detaching, installing, reachability, running, syncing
from podling_host.launcher.agent_pool import AgentPool, UnreachableError
from podling_host.launcher.cluster import Cluster, Host, listener
from podling_host.launcher.console import Console
from podling_host.launcher.link import Message
from podling_host.launcher.options import Options
from podling_host.launcher.records import Record
from podling_host.launcher.running import Failure, Run

_SECONDS_FOR_A_HOST_TO_RETURN = 15


@contextlib.contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    def interrupt(number: int, _frame: Any) -> None:
        if number == signal.SIGHUP:  # A closing terminal sends two, and a TPU is to be deleted.
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, interrupt) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _Job:
    def __init__(self, cluster: Cluster, options: Options, record: Record) -> None:
        self._cluster, self._options, self._record = cluster, options, record
        self._key = {"PODLING_JOB_KEY": secrets.token_hex(32)}
        self._console = Console(Path(record["logs"]), self._key | options.variables)
        self._deadline = time.time() + 3600 * (options.max_hours or math.inf)
        self._attempt = 0
        self._has_started = self._is_prepared = False
        self._leave_terminal: Callable[[], None] | None = None

    def _spec(self, index: int, host: Host, command: list[str], **more: Any) -> dict[str, Any]:
        """What podling_host.launcher.agent.supervisor takes."""
        options, folder = self._options, None
        if options.sync:
            synced = f"~/{syncing.destination(options.sync)}"
            folder = synced if host.shell else str(options.sync.resolve())
        uses_setup = host.shell and not options.conda_env
        return {
            "command": command,
            "variables": options.variables,
            "secrets": options.variables,
            "folder": folder,
            "path": [f"~/{installing.ENVIRONMENT}/bin"] if uses_setup else [],
            "mark": self._record.mark(index),
            "clean_up": [],
            "is_detached": False,
            "grace": running.GRACE,
            # A detached job keeps to --max-hours even if this machine is switched off.
            "seconds": options.max_hours and max(self._deadline - time.time(), 0) + 1,
            **more,
        }

    def _command_spec(self, index: int, host: Host, addresses: list[str], port: int) -> Any:
        options, mark = self._options, self._record.mark(index)
        # A host alone may be one of a pod whose others have launchers of their own.
        key = self._key if len(addresses) > 1 else {}
        variables = {
            **key,
            "PODLING_HOSTS": ",".join(addresses),
            "PODLING_HOST_INDEX": str(index),
            "PODLING_HOST_NAME": host.name,
            "PODLING_PORT": str(port),
            "PODLING_TIMEOUT": str(options.timeout),
            "TORCHELASTIC_RESTART_COUNT": str(self._attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(options.max_restarts),
            "PYTHONUNBUFFERED": "1",
            **host.variables,
            **options.variables,
        }
        return self._spec(
            index,
            host,
            commands.command(options, mark, variables),
            variables=variables,
            secrets=key | options.variables,
            clean_up=commands.clean_up(options, mark),
            is_detached=options.detach,
        )

    def _prepare(self, agents: AgentPool, host_infos: list[Message]) -> Failure | None:
        options, hosts, name = self._options, agents.hosts, self._record.name
        if self._cluster.is_local:
            if options.setup:
                self._console.say("--setup is left out: these hosts use this machine's Python")
            return None
        if options.sync:
            files, folder = syncing.code_files(options.sync), syncing.destination(options.sync)
            self._console.say(f"copying {len(files)} file(s) to ~/{folder}")
            for host, kept in syncing.copy(files, folder, hosts).items():
                more = f" and {len(kept) - 10} more" if len(kept) > 10 else ""
                self._console.say(
                    f"{host} keeps its newer {', '.join(kept[:10])}{more}. To replace one, touch "
                    "it here or remove it there."
                )
        if not options.setup:
            return None
        files = installing.files(options)
        self._console.say(f"installing {', '.join(files)}")
        syncing.copy(files | installing.tools(), installing.folder(name), hosts, is_code=False)
        lines = installing.command_lines(options, name, [it["pci"] for it in host_infos])
        # Outside the environment, which may have to be replaced.
        specs = [self._spec(i, host, lines[i], path=[]) for i, host in enumerate(hosts)]
        run = Run(agents, self._console, specs)
        failure = run.complete(self._deadline, self._cluster.preempted)
        return failure and replace(
            failure, summary=f"--setup: {failure.summary}", may_restart=False
        )

    def _on_start(self) -> None:
        self._has_started = True
        if leave_terminal := self._leave_terminal:
            name = self._record.name
            self._console.say(f"detached. Follow it: podling logs -f {name}")
            self._console.say(f"Stop it: podling stop {name}")
            print(name, flush=True)
            self._console.is_quiet, self._leave_terminal = True, None
            leave_terminal()

    def _try(self) -> Failure | None:
        try:
            hosts = self._cluster.hosts()
        finally:
            self._record.update(self._cluster)
        self._record.update(hosts=hosts)
        with AgentPool(hosts, self._options.timeout) as agents:
            host_infos = agents.handshake()
            addresses = reachability.find_addresses(agents, host_infos)
            if not self._is_prepared:
                rows = zip(range(len(hosts)), hosts, addresses, strict=True)
                table = "".join(f"\n  {i}  {host.name}  {address}" for i, host, address in rows)
                self._console.say(f"job {self._record.name} on {self._cluster}:{table}")
                self._console.say(f"logs are in {self._record['logs']}")
            port = reachability.check(agents, addresses, self._options.port)
            if not self._is_prepared and (failure := self._prepare(agents, host_infos)):
                return failure
            self._is_prepared = True
            specs = [self._command_spec(i, host, addresses, port) for i, host in enumerate(hosts)]
            run = Run(agents, self._console, specs)
            return run.complete(self._deadline, self._cluster.preempted, self._on_start)

    def _run_with_restarts(self) -> Failure | None:
        restarts, most = 0, self._options.max_restarts
        while True:
            pause = 0
            try:
                failure = self._try()
            except UnreachableError as error:
                failure = Failure(error.status, str(error), may_restart=self._has_started)
                pause = _SECONDS_FOR_A_HOST_TO_RETURN
            if failure is None:
                return None
            if time.time() > self._deadline:
                return running.out_of_time()
            if self._cluster.preempted():
                self._console.say("the hosts have been preempted; starting again on new ones")
                self._is_prepared = False
            elif failure.may_restart and restarts < most:
                restarts += 1
                self._console.say(f"{failure.summary}; restart {restarts} of {most}")
                time.sleep(pause)
            else:
                return failure
            self._attempt += 1

    def _report(self, failure: Failure) -> None:
        words = self._console.last_error(failure.host) if failure.host is not None else ""
        self._console.say(f"{failure.summary}:\n{words}" if words else failure.summary)

    def supervise(self, leave_terminal: Callable[[], None] | None = None) -> int:
        self._leave_terminal = leave_terminal
        self._record.supervise()
        status, listening = 1, listener.set(self._console.say)
        try:
            with _interrupted_by_signals():
                try:
                    failure = self._run_with_restarts()
                except KeyboardInterrupt as interrupt:
                    number = interrupt.args[0] if interrupt.args else signal.SIGINT
                    failure = Failure(128 + number, "the job was stopped")
                except CommandError as error:
                    failure = Failure(error.status, str(error))
                finally:
                    status = self._release()
            if failure:
                self._report(failure)
                status = failure.status
            elif self._console.is_quiet:
                self._console.say("the job has finished")
            return status
        finally:
            listener.reset(listening)
            self._record.finish(status)

    def _release(self) -> int:
        try:
            self._cluster.release()
        except CommandError as error:
            self._console.say(str(error))
            return error.status
        return 0


def _preview(cluster: Cluster, options: Options) -> None:
    steps, hosts = cluster.preview()
    print(f"On {cluster}; nothing is run.", *steps, sep="\n")
    if options.sync and not cluster.is_local:
        count, folder = len(syncing.code_files(options.sync)), syncing.destination(options.sync)
        print(f"Copy {count} file(s) from {options.sync} to ~/{folder}, and run there.")
    if options.setup and not cluster.is_local:
        print(f"Install {', '.join(installing.files(options))}.")
    for index, host in enumerate(hosts):
        variables = [f"{name}={value}" for name, value in host.variables.items() if value]
        variables += [f"{name}=..." for name in options.variables]
        command = options.command
        if options.docker_image:
            command = commands.command(options, f"JOB/{index}", options.variables)
        print(f"{host.name}: {shlex.join(host.shell) if host.shell else 'on this machine'}")
        if options.conda_env:
            print(f"  conda activate {shlex.quote(options.conda_env)}")
        print("  " + " ".join([f"PODLING_HOST_INDEX={index}", *variables, shlex.join(command)]))


def run(cluster: Cluster, options: Options) -> int:
    """The exit status of the first failure, or 0."""
    # What can be refused is, before any host is paid for.
    if not cluster.is_local:
        if options.sync:
            syncing.code_files(options.sync)
        if options.setup:
            installing.check(options)
    if options.dry_run:
        _preview(cluster, options)
        return 0
    record = Record.create(cluster, options.log_dir, options.detach)
    job = _Job(cluster, options, record)
    if options.detach:
        return detaching.in_background(job.supervise, Path(record["logs"], "podling.log"))
    return job.supervise()
