"""Runs a command in Linux namespaces of its own: it sees the host's files, but what it does to them
is thrown away, and it reaches no other process, device or network."""

import contextlib
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from podling_host.base.errors import CommandError

_CAP_SYS_ADMIN = 21
_UBUNTU_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


def _unshare() -> list[str]:
    status = Path("/proc/self/status").read_text()
    is_admin = int(re.findall(r"CapEff:\s*(\w+)", status)[0], 16) >> _CAP_SYS_ADMIN & 1
    # In a user namespace, root could not open the files of other users.
    user = [] if is_admin else ["--map-current-user", "--keep-caps"]
    return ["unshare", *user, "--mount", "--net", "--ipc", "--uts", "--pid", "--kill-child"]


def _refusal(reason: str) -> CommandError:
    remedy = (
        "It needs Linux 5.13 or later with user namespaces and overlayfs, and `unshare` from "
        "util-linux. Start a Docker container with --privileged."
    )
    if _UBUNTU_SWITCH.exists() and _UBUNTU_SWITCH.read_text().strip() == "1":
        remedy = f"Allow user namespaces: sudo sysctl kernel.{_UBUNTU_SWITCH.name}=0"
    return CommandError(
        f"fit: the script was not started, as this host cannot isolate it from your files "
        f"({reason}). {remedy}"
    )


def _expected_folders(command: Sequence[str]) -> list[str]:
    """Where the command is likely to write."""
    words = [it.rpartition("=")[2] for it in (*command, *os.environ.values())]
    words += [".", tempfile.gettempdir(), "/tmp", "/var/tmp"]
    with contextlib.suppress(PermissionError), os.scandir() as entries:
        words += [it.name for it in entries if not it.is_file(follow_symlinks=False)]
    paths = (Path(os.path.realpath(it)) for it in words)
    folders = {str(it) for path in paths for it in (path, *path.parents)}
    return list(filter(os.path.isdir, folders))


def _remove(layers: str) -> None:
    for parent, names, _ in os.walk(layers):
        for folder in (Path(parent, name) for name in names):
            if not folder.is_symlink():
                folder.chmod(0o700)  # overlayfs leaves some that nobody may enter
    shutil.rmtree(layers)


def _send(init: socket.socket, **request: Any) -> None:
    init.sendall(json.dumps(request).encode() + b"\n")


class Sandbox:
    """`listener` accepts the connections to a port of the sandbox's own loopback."""

    def __init__(
        self, init: socket.socket, command: Sequence[str], listener: socket.socket
    ) -> None:
        self._init, self._command, self.listener = init, command, listener

    def start(self, variables: Mapping[str, str]) -> None:
        _send(self._init, args=list(self._command), env=dict(variables))

    def wait(self, seconds: float | None = None) -> int | None:
        """The command's exit status, minus its signal, or None if it still runs."""
        if not select.select([self._init], [], [], seconds)[0]:
            return None
        answer = json.loads(self._init.recv(4096) or '{"status": -9}')
        if "error" in answer:
            raise CommandError(
                f"fit: cannot start {self._command[0]!r}: {answer['error']}. "
                "Give a whole command, such as: -- python train.py"
            )
        return int(answer["status"])


@contextlib.contextmanager
def isolated(command: Sequence[str], shared: Path) -> Iterator[Sandbox]:
    """Only the folder `shared` is the host's own, and the command's output goes to its file
    `output`. On leaving, every process in the sandbox has ended."""
    init = [sys.executable, "-I", "-S", str(Path(__file__).with_name("sandbox_init.py"))]
    expected = _expected_folders(command)  # first, as looking at a folder may mount it
    with contextlib.ExitStack() as stack:
        layers = os.path.realpath(tempfile.mkdtemp(prefix="podling-layers-"))
        stack.callback(_remove, layers)
        ours, theirs = map(stack.enter_context, socket.socketpair())
        with theirs, (shared / "output").open("ab") as output:
            try:
                process = subprocess.Popen(
                    [*_unshare(), *init],
                    stdin=theirs.fileno(),
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise _refusal(f"{error.filename}: {error.strerror}") from None
        stack.callback(process.wait)
        stack.callback(ours.shutdown, socket.SHUT_RDWR)
        try:
            _send(ours, layers=layers, shared=os.path.realpath(shared), expected=expected)
            descriptors = socket.recv_fds(ours, 1, 1)[1]
        except ConnectionError:
            descriptors = []
        if not descriptors:
            process.wait()
            raise _refusal((shared / "output").read_text(errors="replace").strip())
        with socket.socket(fileno=descriptors[0]) as listener:
            yield Sandbox(ours, command, listener)
