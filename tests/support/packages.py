"""Small wheels, and a package index that serves them."""

import functools
import http.server
import sys
import sysconfig
import threading
import zipfile
from contextlib import contextmanager
from importlib import metadata

from packaging.utils import parse_wheel_filename

PYTHON = f"3.{sys.version_info.minor}"
MACHINE = sysconfig.get_platform().partition("-")[2]


def make_wheel(folder, name, version="1.0", *fields, tag="py3-none-any", files=None):
    """`fields` are further lines of its metadata."""
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-{tag}.whl", f"{name}-{version}.dist-info"
    head = "Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"
    contents = {f"{name}.py": f"NAME = 'small {name}'"} if files is None else files
    contents |= {
        f"{info}/METADATA": "\n".join([*head, *fields, ""]),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for member, data in contents.items():
            entry = zipfile.ZipInfo(member)
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, data)
    return path


def make_dist(folder, python=PYTHON, platform=f"manylinux_2_17_{MACHINE}", torch="2.16.0"):
    """Small wheels with the names, tags and pins of `make wheel`'s. Returns Podling's."""
    make_wheel(folder, "torch_xla", "2.9.0+podling", "Requires-Dist: podling", files={})
    fields = [f"Requires-Dist: torch=={torch}", 'Requires-Dist: libtpu; extra == "tpu"']
    fields += [f"Provides-Extra: {it}" for it in ("tpu", "cuda", "simulate")]
    abi = f"cp{python.replace('.', '')}"
    tag = f"{abi.rstrip('t')}-{abi}-{platform}"
    return make_wheel(folder, "podling", f"0.1.0+torch{torch}", *fields, tag=tag)


def repack(folder, name):
    """A wheel of a distribution that is installed here."""
    found, files = metadata.distribution(name), {}
    for file in found.files:
        if file.parts[0] == name and file.suffix != ".pyc":
            files[str(file)] = file.read_binary()
        elif file.parts[0] == ".." and file.name == "uv":
            files[f"{name}-{found.version}.data/scripts/uv"] = file.read_binary()
    return make_wheel(folder, name, found.version, files=files)


def index_wheels(folder):
    """Lays its wheels out so that a listing of each folder is a page of a simple index."""
    for wheel in list(folder.glob("*.whl")):
        (page := folder / parse_wheel_filename(wheel.name)[0]).mkdir(exist_ok=True)
        wheel.rename(page / wheel.name)


@contextmanager
def served(folder, status=None):
    """The URL of the folder on loopback. With a status, that is the only answer."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(status) if status else super().send_head()

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
