"""Hosts with real sshd servers, in network namespaces that lead nowhere else. It needs root."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from support.launches import until


def _run(*command):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def _new_key(path):
    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
    return path.with_suffix(".pub").read_text()


class Network:
    """The launcher runs in the namespace "hub", whose bridge joins the hosts."""

    def __init__(self, folder, names):
        self._sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        if os.geteuid() != 0 or not self._sshd or not shutil.which("ip"):
            raise RuntimeError("these tests need root, openssh-server and iproute2")
        self.folder, self.config = folder, folder / "ssh_config"
        self.addresses = {name: f"192.0.2.{10 + i}" for i, name in enumerate(names)}
        self._prefix = f"podling-{secrets.token_hex(3)}"
        self._made, self._servers = [], {}

    def inside(self, name):
        return "ip", "netns", "exec", f"{self._prefix}-{name}"

    def ip(self, name, words):
        _run("ip", "-n", f"{self._prefix}-{name}", *words.split())

    def home(self, name):
        return self.folder / name / "home"

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self):
        Path("/run/sshd").mkdir(exist_ok=True)
        _new_key(self.folder / "user")
        for name in ("hub", *self.addresses):
            _run("ip", "netns", "add", f"{self._prefix}-{name}")
            self._made.append(name)
            self.ip(name, "link set lo up")
        self.ip("hub", "link add switch up type bridge")
        self.ip("hub", "address add 192.0.2.1/24 dev switch")
        known, config = "", ""
        for name, address in self.addresses.items():
            self.ip(
                "hub", f"link add to-{name} type veth peer name eth0 netns {self._prefix}-{name}"
            )
            self.ip("hub", f"link set to-{name} master switch up")
            self.ip(name, f"address add {address}/24 dev eth0")
            self.ip(name, "link set eth0 up")
            self.home(name).mkdir(parents=True)
            known += f"{address} {_new_key(self.folder / name / 'key')}"
            config += f"Host {name}\n  HostName {address}\n"
            self.boot(name)
        (self.folder / "known_hosts").write_text(known)
        config += f"Host *\n  IdentityFile {self.folder / 'user'}\n"
        self.config.write_text(f"{config}  UserKnownHostsFile {self.folder / 'known_hosts'}\n")

    def boot(self, name):
        folder = self.folder / name
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        (folder / "sshd_config").write_text(
            f"HostKey {folder / 'key'}\nAuthorizedKeysFile {self.folder / 'user.pub'}\n"
            f"PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\n"
            f"SetEnv HOME={self.home(name)} PATH={path} "
            f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}\n"
        )
        command = [*self.inside(name), self._sshd, "-D", "-f", folder / "sshd_config"]
        self._servers[name] = subprocess.Popen(command)
        until(lambda: ":22 " in _run(*self.inside(name), "ss", "-Hltn"))

    def processes(self, name):
        """All but its sshd server."""
        pids = set(map(int, _run("ip", "netns", "pids", f"{self._prefix}-{name}").split()))
        return pids - {server.pid for server in self._servers.values()}

    def signal(self, name, number):
        for pid in self.processes(name):
            subprocess.run(["kill", f"-{int(number)}", str(pid)], capture_output=True)

    def switch_off(self, name):
        if server := self._servers.pop(name, None):
            server.kill()
            server.wait()
        self.signal(name, signal.SIGKILL)

    def __exit__(self, *_):
        for name in self._made:
            self.switch_off(name)
            _run("ip", "netns", "delete", f"{self._prefix}-{name}")


class Cluster(Network):
    """Hosts with no sshd, but each with its own name, /etc/hosts, /run and table of processes.
    What a scheduler looks up, leaves behind or kills by name therefore stays on its host."""

    def __init__(self, folder, names):
        super().__init__(folder, names)
        self._inits = {}

    def name_hosts(self, name, names):
        """Write a host's /etc/hosts from a dict of names and addresses."""
        lines = [f"{address} {known}\n" for known, address in names.items()]
        (self.folder / name / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def boot(self, name):
        folder = self.folder / name
        self.name_hosts(name, self.addresses)
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        init = (
            'hostname "$0" && mount --bind hosts /etc/hosts && '
            "mount --bind nsswitch.conf /etc/nsswitch.conf && mount -t tmpfs -o mode=755 run /run "
            "&& mount -t tmpfs shm /dev/shm && echo up && while :; do sleep infinity & wait; done"
        )
        unshare = "unshare", "--uts", "--pid", "--mount-proc", "--kill-child"
        command = [*super().inside(name), *unshare, "bash", "-c", init, name]
        self._servers[name] = server = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE)
        with server.stdout:
            if not server.stdout.readline():
                raise RuntimeError(f"the host {name} has not started")
        self._inits[name] = _run("ps", "-o", "pid=", "--ppid", server.pid).strip()

    def inside(self, name):
        kinds = "--net", "--uts", "--pid", "--mount"
        return "nsenter", f"--target={self._inits[name]}", *kinds, f"--wd={self.folder}"
