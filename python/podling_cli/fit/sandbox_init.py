"""The first process in a sandbox's namespaces. It mounts a copy-on-write view of the host's files,
and runs a command in it. It is run by its path, with the standard library alone."""

import contextlib
import ctypes
import fcntl
import json
import os
import re
import shutil
import socket
import stat
import struct
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MS_NODEV, _MS_BIND, _MS_REC = 4, 1 << 12, 1 << 14
_MNT_DETACH = 2
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAPABILITY_VERSION = 0x20080522
# Root keeps those over files and users, from CAP_CHOWN to CAP_SETUID. CAP_DAC_READ_SEARCH would
# open the host's files by their handles.
_KEPT_CAPABILITIES = 0b11111011

_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
_DEVICE_LINKS |= {name: f"fd/{i}" for i, name in enumerate(("stdin", "stdout", "stderr"))}
_MOST_COPIED_BYTES = 16 << 20

_libc = ctypes.CDLL(None, use_errno=True)


def _call(what: str, function: str, *arguments: Any) -> None:
    words = [ctypes.c_long(it) if isinstance(it, int) else it for it in arguments]
    if getattr(_libc, function)(*words) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def _mount(kind: str, target: Path, options: str = "", flags: int = 0) -> None:
    names = (os.fsencode(it) for it in (kind, target, kind))
    _call(f"mounting {kind}", "mount", *names, flags, options.encode())


def _bind(source: Path, target: Path, writable: bool = False) -> None:
    _call(f"binding {source}", "mount", bytes(source), bytes(target), 0, _MS_BIND | _MS_REC, 0)
    if not writable:
        change = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
        where = _AT_FDCWD, bytes(target), _AT_RECURSIVE
        _call("mount_setattr", "syscall", _SYS_MOUNT_SETATTR, *where, change, len(change))


def _mount_points() -> Iterator[Path]:
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        name = re.sub(rb"\\([0-7]{3})", lambda it: bytes([int(it[1], 8)]), line.split(b" ")[4])
        yield Path(os.fsdecode(name))


def _below(folder: Path, paths: set[Path]) -> set[Path]:
    return {it for it in paths if folder in it.parents}


def _make_like(real: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # it may be gone, and only root can give a folder away
        about = real.stat()
        folder.chmod(stat.S_IMODE(about.st_mode) | stat.S_IRWXU)
        os.utime(folder, ns=(about.st_atime_ns, about.st_mtime_ns))
        os.chown(folder, about.st_uid, about.st_gid)


class View:
    """The host's files at `root`. Whatever is written there lands in the current folder."""

    def __init__(self, expected: list[str]) -> None:
        self._mounts = set(_mount_points())
        self._expected = {it for path in map(Path, expected) for it in (path, *path.parents)}
        self.root = self._new_folder()
        trial = self._new_folder()
        try:
            self._overlay(trial, self.root)
        except OSError:  # not every disk can hold an overlay's changes: NFS, or a container's
            _mount("tmpfs", layers := Path.cwd())
            os.chdir(layers)
            self.root = self._new_folder()
            self._overlay(self._new_folder(), self.root)
        self.root = self.root.absolute()

    def at(self, path: Path | str) -> Path:
        return self.root / Path(path).relative_to("/")

    def mirror(self, path: Path) -> None:
        """What cannot be read, and every socket, pipe and device, is left out."""
        if str(path) in _KERNEL_FOLDERS:
            return self.at(path).mkdir(exist_ok=True)
        try:
            about = path.lstat()
        except OSError:
            return
        if stat.S_ISDIR(about.st_mode):
            self._mirror_folder(path)
        elif stat.S_ISLNK(about.st_mode):
            self.at(path).symlink_to(path.readlink())
        elif stat.S_ISREG(about.st_mode):
            if about.st_uid == os.getuid() and about.st_size <= _MOST_COPIED_BYTES:
                with contextlib.suppress(OSError):
                    shutil.copy2(path, self.at(path))
                    return
            self.at(path).touch()
            _bind(path, self.at(path))

    def _mirror_folder(self, path: Path) -> None:
        target, mounts = self.at(path), _below(path, self._mounts)
        target.mkdir(parents=True, exist_ok=True)
        try:
            self._overlay(path, target)
            parts = {it for it in mounts if mounts.isdisjoint(it.parents)}
        except OSError:
            if not mounts:
                return _bind(path, target)
            # Only root may overlay a folder that has mounts inside, so each entry gets its own.
            _make_like(path, folder := self._new_folder())
            _bind(folder, target, writable=True)
            known = _below(path, self._mounts | self._expected)
            parts = {path / it.relative_to(path).parts[0] for it in known}
            with contextlib.suppress(PermissionError):
                parts.update(path.iterdir())
        for part in parts:
            self.mirror(part)

    def _overlay(self, path: Path, target: Path) -> None:
        upper, work = self._new_folder(), self._new_folder()
        # A user namespace cannot copy up a folder of another owner, as /var/tmp is, by itself.
        for folder in sorted({path, *_below(path, self._expected)}, reverse=True):
            _make_like(folder, upper / folder.relative_to(path))
        lower = os.open(path, os.O_PATH)  # a name would need its commas and colons escaped
        options = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work},volatile"
        is_root = Path("/proc/self/uid_map").read_text().split()[2] == str(2**32 - 1)
        options += ",redirect_dir=on" if is_root else ",userxattr"
        try:
            _mount("overlay", target, options, _MS_NODEV)
        finally:
            os.close(lower)

    def _new_folder(self) -> Path:
        return Path(os.path.basename(tempfile.mkdtemp(dir=".")))


def _add_kernel_folders(view: View) -> None:
    _mount("proc", view.at("/proc"))
    for settings in map(view.at, ("/proc/sys", "/proc/sysrq-trigger")):
        if settings.exists():
            _bind(settings, settings)
    _bind(Path("/sys"), view.at("/sys"))
    _mount("tmpfs", devices := view.at("/dev"), "mode=755")
    for name in _DEVICES:
        (devices / name).touch()
        _bind(Path("/dev", name), devices / name)
    for name, target in _DEVICE_LINKS.items():
        (devices / name).symlink_to(target)
    (devices / "pts").mkdir()
    _mount("devpts", devices / "pts", "newinstance,ptmxmode=666")
    view.mirror(Path("/dev/shm"))


def _enter(layers: str, shared: str, expected: list[str]) -> None:
    start = os.getcwd()
    os.chdir(layers)
    view = View(expected)
    view.mirror(Path("/"))
    _add_kernel_folders(view)
    _mount("tmpfs", view.at(layers))
    _bind(Path(shared), view.at(shared), writable=True)
    os.chdir(view.root)
    _call("pivot_root", "pivot_root", b".", b".")
    _call("leaving the host's files", "umount2", b".", _MNT_DETACH)
    os.chdir(start)


def _drop_capabilities() -> None:
    """For the command. With them it could make a read-only mount writable, or set the clock."""
    last = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    for capability in range(last + 1):
        if not _KEPT_CAPABILITIES >> capability & 1:
            _call("prctl", "prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
    _call("prctl", "prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    sets = struct.pack("2I16x", _KEPT_CAPABILITIES, _KEPT_CAPABILITIES)  # effective, permitted
    _call("capset", "capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), sets)


def _listen_on_loopback() -> socket.socket:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    socket.sethostname("localhost")  # torchrun and Gloo connect to the host's name
    return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)


def main() -> None:
    """Requests and answers are lines of JSON on standard input, which is a socket."""
    parent = socket.socket(fileno=0)
    requests = parent.makefile("rb")
    try:
        _enter(**json.loads(requests.readline()))
        with _listen_on_loopback() as listener:
            _drop_capabilities()
            socket.send_fds(parent, [b"\n"], [listener.fileno()])
    except OSError as error:
        raise SystemExit(f"{error.filename or 'setting up'}: {error.strerror}") from None

    def run(request: dict[str, Any]) -> None:
        try:
            process = subprocess.Popen(**request, stdin=subprocess.DEVNULL)
        except OSError as error:
            answer: dict[str, Any] = {"error": error.strerror}
        else:
            while (ended := os.wait())[0] != process.pid:  # orphans come to this process too
                pass
            answer = {"status": os.waitstatus_to_exitcode(ended[1])}
        parent.sendall(json.dumps(answer).encode() + b"\n")

    threading.Thread(target=run, args=(json.loads(requests.readline()),), daemon=True).start()
    requests.read()
    os._exit(0)  # the parent has finished or died, and the kernel now kills all others


if __name__ == "__main__":
    main()
