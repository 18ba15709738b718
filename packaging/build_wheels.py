"""Builds Podling's wheel for this Python and one torch, and the wheel that is named torch_xla."""

import argparse
import os
import platform
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ["scikit-build-core", "cmake", "ninja", "xla-cpu-pjrt", "auditwheel", "patchelf", "wheel"]
# Importing torch has loaded these, whichever build of the release it is.
TORCH_LIBRARIES = ["libc10.so", "libtorch_cpu.so", "libtorch_python.so"]
OLDEST_TORCH = (2, 11)
# Ubuntu 22.04, on which TPU VMs run. Colab and Kaggle are newer.
PLATFORM = f"manylinux_2_35_{platform.machine()}"


def own_torch() -> str | None:
    try:
        return metadata.version("torch").partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def release(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+(\.\d+\.?[a-z]*\d*)?", text):
        raise argparse.ArgumentTypeError(f"expected a release such as 2.14.1, got {text!r}")
    if tuple(map(int, text.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise argparse.ArgumentTypeError(f"Podling needs torch {oldest} or later, not {text}")
    return text if text.count(".") > 1 else f"{text}.0"


class Tools:
    """An environment with the build tools and the wanted torch, kept for the next build."""

    def __init__(self, folder: Path, torch: str) -> None:
        self._bin = folder / "bin"
        ready, purpose = folder / "ready", repr((sys.prefix, own_torch(), TOOLS))
        if ready.exists() and ready.read_text() == purpose:
            return
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        if torch == own_torch():
            packages = only(folder, "lib/*/site-packages")
            beside_torch = str(metadata.distribution("torch").locate_file(""))
            paths = [it for it in sys.path if is_site(it) or it == beside_torch]
            (packages / "own.pth").write_text("\n".join(paths))
        else:  # the headers and libraries are enough, without gigabytes of CUDA
            self.run("pip", "install", "--quiet", "--no-deps", "--no-compile", f"torch=={torch}")
        self.run("pip", "install", "--quiet", *TOOLS)
        ready.write_text(purpose)

    def run(self, module: str, *arguments: str | Path, remedy: str = "") -> None:
        paths = [str(self._bin), sysconfig.get_path("scripts"), os.environ["PATH"]]
        environment = os.environ | {"PATH": os.pathsep.join(paths)}
        if subprocess.call([self._bin / "python", "-m", module, *arguments], env=environment):
            sys.exit(f"error: `{module} {arguments[0]}` failed, as it says above. {remedy}".strip())


def is_site(path: str) -> bool:
    return path in (*site.getsitepackages(), site.getusersitepackages())


def only(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


def pin(unpacked: Path, torch: str) -> None:
    """Require that torch, and name it in the version, so that wheels for several can coexist."""
    info = only(unpacked, "*.dist-info")
    text = (info / "METADATA").read_text(encoding="utf-8")
    for line, pinned in [
        (r"^Version: .*", rf"\g<0>+torch{torch}"),
        (r"^Requires-Dist: torch *[<>=].*", f"Requires-Dist: torch=={torch}"),
    ]:
        text, count = re.subn(line, pinned, text, count=1, flags=re.MULTILINE)
        if not count:
            sys.exit(f"error: the wheel's metadata has no line like {line!r}.")
    (info / "METADATA").write_text(text, encoding="utf-8")
    info.rename(info.with_name(f"{info.stem}+torch{torch}.dist-info"))


def build(torch: str, target: str, output: Path) -> None:
    folder = ROOT / "build" / f"wheel-{sys.implementation.cache_tag}-torch{torch}"
    tools = Tools(folder / "tools", torch)
    with tempfile.TemporaryDirectory() as scratch:
        plain, pinned, finished = (Path(scratch, name) for name in ("plain", "pinned", "finished"))
        pip_wheel = "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir"
        tools.run(*pip_wheel, plain, f"--config-settings=build-dir={folder}", ROOT)
        tools.run("wheel", "unpack", "--dest", pinned, only(plain, "*.whl"))
        pin(unpacked := only(pinned, "podling-*"), torch)
        tools.run("wheel", "pack", "--dest-dir", pinned, unpacked)
        tools.run(
            *("auditwheel", "repair", "--plat", target, "--only-plat", "--wheel-dir", finished),
            *(f"--exclude={library}" for library in TORCH_LIBRARIES),
            only(pinned, "*.whl"),
            remedy=f"If this machine's glibc or GCC is too new for {target}, build on Debian 12 or "
            "in a manylinux container, or name a newer system: "
            f"ARGS=--platform=manylinux_2_39_{platform.machine()} for Ubuntu 24.04 and Colab.",
        )
        tools.run(*pip_wheel, finished, ROOT / "packaging" / "torch_xla")
        output.mkdir(parents=True, exist_ok=True)
        for wheel in sorted(finished.iterdir()):
            print("built", shutil.copy(wheel, output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--torch", type=release, default=own_torch(), help="release; by default the installed one")
    add("--platform", default=PLATFORM, help=f"oldest system to run on; by default {PLATFORM}")
    add("--output", type=Path, default=ROOT / "dist", help="folder; by default dist")
    args = parser.parse_args()
    if args.torch is None:
        parser.error(f"{sys.executable} has no torch. Name a release: make wheel TORCH=2.14.1")
    build(args.torch, args.platform, args.output)


if __name__ == "__main__":
    main()
