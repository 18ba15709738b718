"""New virtual environments. They borrow large packages from this one, and pip installs the rest."""

import os
import subprocess
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def _with_requirements(names):
    found, waiting = {}, [(name, "") for name in names]
    while waiting:
        name, extra = key = waiting.pop()
        if key not in found:
            found[key] = metadata.distribution(name)
            for wanted in map(Requirement, found[key].requires or ()):
                if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
                    waiting += [(wanted.name, it) for it in ("", *wanted.extras)]
    return found.values()


class Environment:
    def __init__(self, folder, *borrowed, compiler=True):
        self.folder, self.python = folder, folder / "venv/bin/python"
        venv.create(folder / "venv", symlinks=True)
        (self.packages,) = folder.glob("venv/lib/*/site-packages")
        # Outside the environment, where pip sees them but never removes them.
        (links := folder / "borrowed").mkdir()
        (self.packages / "borrowed.pth").write_text(str(links))
        for package in _with_requirements(["pip", *borrowed]):
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (links / top).is_symlink():
                    (links / top).symlink_to(package.locate_file(top))
        pip = self.python.with_name("pip")
        pip.write_text('#!/bin/sh\nexec python -m pip "$@"\n')
        pip.chmod(0o755)

        dropped = "PYTHONPATH", "CPU_NUM_DEVICES", "PYTEST_CURRENT_TEST"
        self.variables = {k: v for k, v in os.environ.items() if k not in dropped} | {
            "PATH": os.pathsep.join([str(pip.parent), *[os.environ["PATH"]] * compiler]),
            "PJRT_DEVICE": "CPU",
            "PIP_COMPILE": "0",
            # As deep as the folder of `make build`, so that ccache finds its objects.
            "SKBUILD_BUILD_DIR": f"build/{folder.name}",
        }

    def attempt(self, commands, cwd=None, **variables):
        return subprocess.run(
            ["/bin/sh", "-ec", commands],
            cwd=cwd or self.folder,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=7200,
        )

    def run(self, commands, cwd=None, **variables):
        run = self.attempt(commands, cwd, **variables)
        assert run.returncode == 0, run.stdout
        return run.stdout

    def add_stand_in(self, name, version, files):
        """A distribution that pip can uninstall. Files named `info/X` go into its metadata."""
        info = f"{name}-{version}.dist-info"
        files = files | {
            "info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        }
        files = {path.replace("info/", f"{info}/"): text for path, text in files.items()}
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        for path, text in files.items():
            (self.packages / path).parent.mkdir(parents=True, exist_ok=True)
            (self.packages / path).write_text(text)

    def add_original_torch_xla(self):
        files = "torch_xla/__init__.py", "torch_xla/core/xla_model.py", "torch_xla/version.py"
        self.add_stand_in(
            "torch_xla", "2.8.0", dict.fromkeys(files, "raise SystemExit('original')")
        )
