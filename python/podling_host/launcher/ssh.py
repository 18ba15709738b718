"""Hosts that OpenSSH reaches."""

import codecs
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from podling_host.base.errors import CommandError
from podling_host.launcher.cluster import Cluster, Host

_MOST_HOSTS = 4096
_LONGEST_FILE = 1 << 20
_NAME = re.compile(
    r"(?:(?P<user>\w[\w.-]*)@)?(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9a-fA-F:.]+)\])"
    r"(?::(?P<port>[0-9]{1,5}))?",
    re.ASCII,
)
_SETTINGS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=30",
    "ServerAliveCountMax=4",
)
_REMEDIES = {
    "IDENTIFICATION HAS CHANGED": "Its host key has changed. If the host was made anew, check the "
    "new key, remove the old one with `ssh-keygen -R`, and connect once with ssh.",
    "Host key verification failed": "Its host key is not known. Connect once with ssh to check "
    "and accept it.",
    "Permission denied": "Podling cannot type a password. Install your key there with "
    "ssh-copy-id, and load it with ssh-add.",
    "python3": "The host needs python3, 3.8 or later.",
}


def remedy(stderr: str) -> str:
    """For what ssh has written."""
    known = (text for sign, text in _REMEDIES.items() if sign in stderr)
    return next(known, "Check that it is up, and that ssh reaches it.")


def shell(destination: str, *flags: str) -> tuple[str, ...]:
    """For a Host. Of two values for one setting ssh takes the first, so `flags` prevail."""
    if not shutil.which("ssh"):
        raise CommandError("there is no `ssh` on this machine. Install the OpenSSH client.")
    settings = (word for setting in _SETTINGS for word in ("-o", setting))
    return ("ssh", "-T", *flags, *settings, "--", destination)


@dataclass(frozen=True)
class SshCluster(Cluster):
    members: tuple[Host, ...]

    def __str__(self) -> str:
        return f"{len(self.members)} host(s) over SSH"

    def hosts(self) -> list[Host]:
        return list(self.members)


def _host(entry: str, where: str, flags: Sequence[str]) -> Host:
    name, *settings = entry.split()
    parts = _NAME.fullmatch(name)
    # Host files made for MPI count slots. Podling finds the devices itself.
    known = all(re.fullmatch(r"address=[\w.:-]+|(max_)?slots=\d+", it) for it in settings)
    if not parts or not known or not 0 < int(parts["port"] or 22) < 2**16:
        raise CommandError(
            f"{where}: expected [USER@]HOST[:PORT], perhaps followed by address=IP, but got "
            f"{entry.strip()[:100]!r}."
        )
    flags = [*flags, *(["-p", parts["port"]] if parts["port"] else [])]
    flags += ["-l", parts["user"]] if parts["user"] else []
    address = dict(it.split("=") for it in settings).get("address")
    return Host(name.rpartition("@")[2], shell(parts["host"] or parts["ipv6"], *flags), address)


def _cluster(entries: list[tuple[str, str]], source: str, flags: Sequence[str]) -> SshCluster:
    entries = [(entry, where) for entry, where in entries if entry.strip()]
    if not 0 < len(entries) <= _MOST_HOSTS:
        raise CommandError(f"{source} must name 1 to {_MOST_HOSTS} hosts, not {len(entries)}.")
    hosts: dict[str, Host] = {}
    for entry, where in entries:
        host = _host(entry, where, flags)
        if hosts.setdefault(host.name.lower(), host) is not host:
            raise CommandError(f"{where}: {host.name} is named twice. Name each host once.")
    return SshCluster(tuple(hosts.values()))


def from_list(names: str, flags: Sequence[str] = ()) -> SshCluster:
    return _cluster([(name, "--hosts") for name in names.split(",")], "--hosts", flags)


def from_file(path: Path, flags: Sequence[str] = ()) -> SshCluster:
    try:
        with path.open("rb") as file:
            data = file.read(_LONGEST_FILE + 1)
    except OSError as error:
        raise CommandError(f"cannot read the host file {path}: {error.strerror}.") from None
    if len(data) > _LONGEST_FILE:
        raise CommandError(f"the host file {path} is larger than 1 MiB, so it is probably none.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").splitlines()
    entries = [
        (entry, f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
        for entry in line.partition("#")[0].split(",")
    ]
    return _cluster(entries, str(path), flags)
