"""A project in Google Cloud for a test, behind the stand-in for gcloud."""

import os
import shlex
import sys
import time
from pathlib import Path

from launcher import gcloud_stand_in as stand_in

PROJECT, ZONE = "lab-42", "europe-west4-b"
WHERE = f"--zone={ZONE} --project={PROJECT}"

# As gcloud has printed them.
NO_CAPACITY = (
    '{\n  "code": 8,\n  "message": "There is no more capacity in the zone \\"europe-west4-b\\"; '
    'you can try in another zone where Cloud TPU Nodes are offered"\n}'
)
NO_QUOTA = (
    "Quota limit 'TPUV6EPreemptiblePerProjectPerRegionForTPUAPI' has been exceeded. "
    "Limit: 0 in region europe-west4."
)
NO_LOGIN = "You do not currently have an active account selected.\nPlease run:\n$ gcloud auth login"
NO_API = "PERMISSION_DENIED: Cloud TPU API has not been used in project 42 before or it is disabled"
NO_SERVICE = "UNAVAILABLE: The service is currently unavailable."


class Cloud:
    def __init__(self, folder: Path, monkeypatch):
        self.folder = folder
        (folder / "bin").mkdir(parents=True)
        for name in ("gcloud", "ssh"):
            start = shlex.join([sys.executable, "-IS", stand_in.__file__, str(folder), name])
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {start} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        (systemctl := folder / "host-bin" / "systemctl").parent.mkdir()
        systemctl.write_text(
            '#!/bin/sh\n[ -e "$HOME/stopping" ] && echo stopping || echo running\n'
        )
        systemctl.chmod(0o755)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{path}")
        monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
        (folder / "state.json").write_text("{}")
        self.set(
            project=PROJECT,
            zone=ZONE,
            config={"core": {"project": PROJECT}, "compute": {"zone": ZONE}},
            serial=1,
            key_stored=False,
            metadata_checks=[],
            host_variables={"PATH": f"{systemctl.parent}{os.pathsep}{path}"},
            **{name: {} for name in ("nodes", "instances", "groups", "known_hosts", "host_keys")},
            **{name: [] for name in ("calls", "failures", "next_states", "unreachable")},
        )

    def edit(self):
        return stand_in.opened(self.folder)

    def set(self, **fields):
        with self.edit() as state:
            state.update(fields)

    def __getitem__(self, key):
        with self.edit() as state:
            return state[key]

    def add_tpu(self, name, kind, **fields):
        with self.edit() as state:
            stand_in.add_node(state, name, kind, **fields)

    def add_instance(self, name, **fields):
        with self.edit() as state:
            stand_in.add_instance(state, name, **fields)

    def set_state(self, name, value):
        with self.edit() as state:
            state["nodes"][name]["state"] = value

    def fail(self, command, message, times=-1):
        with self.edit() as state:
            state["failures"].append({"command": command, "message": message, "times": times})

    def calls(self, verb):
        return [call for call in self["calls"] if verb in call]

    def changes(self):
        return [word for call in self["calls"] for word in call if word in ("create", "delete")]

    def home(self, address):
        return self.folder / "hosts" / address


class Clock:
    """Stands in for the `time` module, so that waiting takes none."""

    def __init__(self):
        self.slept = 0.0

    def time(self):
        return time.time() + self.slept

    def sleep(self, seconds):
        self.slept += seconds
