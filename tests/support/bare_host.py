"""An sshd host like a TPU's image: its only Python is an older one, with no pip and no ensurepip.

The launcher's namespace plays the package index, and the server from which uv downloads Pythons.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.launches import until
from support.namespaces import Network
from support.packages import MACHINE, PYTHON, index_wheels

HOST = "alpha"
_SERVER = "http://192.0.2.1:8000"
_LEFT_OUT = {
    "site-packages",
    "dist-packages",
    "__pycache__",
    "test",
    "idlelib",
    "EXTERNALLY-MANAGED",
}


def other_python():
    """Ubuntu 22.04's release if this machine has it."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    for version in (f"3.{minor}" for minor in (10, 9, 8, *range(11, 16)) if f"3.{minor}" != PYTHON):
        for path in (*pyenv.glob(f"{version}.*/bin/python3"), shutil.which(f"python{version}")):
            if path and subprocess.run([path, "-V"], capture_output=True).returncode == 0:
                return path
    pytest.skip("this machine has no second release of Python, in PATH or in pyenv")


def offer_python(folder):
    """This Python, packed and listed as python-build-standalone's are. uv checks the sum."""
    base, archive = Path(sys.base_prefix), folder / "python.tar.gz"
    parts = [base / f"bin/python{PYTHON}", base / f"lib/python{PYTHON}"]

    def keep(member):
        is_needless = Path(member.name).name in _LEFT_OUT or member.name.endswith(".a")
        return None if is_needless else member

    with tarfile.open(archive, "w:gz", compresslevel=0, dereference=True) as tar:
        for path in (*parts, *base.glob(f"lib/libpython{PYTHON}.so.*")):
            tar.add(path, "python" / path.relative_to(base), filter=keep)
    major, minor, patch = sys.version_info[:3]
    entry = {"name": "cpython", "os": "linux", "libc": "gnu", "prerelease": "", "variant": None}
    entry |= {"arch": {"family": MACHINE, "variant": None}, "url": f"{_SERVER}/{archive.name}"}
    entry |= {"major": major, "minor": minor, "patch": patch}
    entry["sha256"] = hashlib.sha256(archive.read_bytes()).hexdigest()
    key = f"cpython-{major}.{minor}.{patch}-linux-{MACHINE}-gnu"
    (folder / "pythons.json").write_text(json.dumps({key: entry}))


def _strip(home, python, index):
    system = home.with_name("system")
    subprocess.run([python, "-m", "venv", "--without-pip", system], check=True)
    (packages,) = system.glob("lib/*/site-packages")
    (packages / "ubuntu.pth").write_text("import sys; sys.modules['ensurepip'] = None\n")
    for name in ("sh", "bash", "uname", "ldd"):
        (system / "bin" / name).symlink_to(shutil.which(name))
    variables = {
        "PATH": system / "bin",
        "PIP_INDEX_URL": _SERVER,
        "PIP_TRUSTED_HOST": "192.0.2.1",
        "PIP_NO_CACHE_DIR": 1,
        "UV_PYTHON_DOWNLOADS_JSON_URL": index / "pythons.json",
    }
    exports = "".join(f"export {name}={value}\n" for name, value in variables.items())
    (home / ".bashrc").write_text(f"unset PYTHONPATH\n{exports}")  # sshd's bash reads it


@contextmanager
def bare_host(folder, index, python):
    """Its Network. `index` is a folder of wheels, which has been through `offer_python`."""
    index_wheels(index)
    with Network(folder, [HOST]) as network:
        _strip(network.home(HOST), python, index)
        hub = network.inside("hub")
        serve = [*hub, sys.executable, "-m", "http.server", "--bind", "192.0.2.1", "8000"]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(serve, cwd=index, stdout=quiet, stderr=quiet) as server:
            try:
                until(lambda: b":8000 " in subprocess.check_output([*hub, "ss", "-Hltn"]))
                yield network
            finally:
                server.kill()
