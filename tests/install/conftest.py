import subprocess
import sys

import pytest

from support.environments import ROOT


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """What `make wheel` builds, for this Python and torch."""
    folder = tmp_path_factory.mktemp("wheels") / "dist"
    script = ROOT / "packaging/build_wheels.py"
    subprocess.run([sys.executable, script, "--output", folder], check=True)
    return folder
