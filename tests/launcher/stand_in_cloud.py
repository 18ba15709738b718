"""A project in Google Cloud for a test, behind the stand-in for gcloud."""

import http.server
import json
import os
import shlex
import shutil
import sys
import threading
import time
from pathlib import Path

from launcher import gcloud_stand_in
from launcher import google_stand_in as stand_in
from podling_host.storage import gcs

PROJECT, ZONE = "lab-42", "europe-west4-b"
WHERE = f"--zone={ZONE} --project={PROJECT}"
RESOURCES = ("nodes", "queuedResources", "instances", "groups", "templates", "policies")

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

HOST_COMMANDS = {
    "systemctl": '[ -e "$HOME/stopping" ] && echo stopping || echo running',
    "sudo": """[ -e "$HOME/no-sudo" ] && echo "sudo: a password is required" >&2 && exit 1
[ "$1 $2" = "-n -H" ] && shift 2 && HOME=$HOME/root exec "$@\"""",
    # All hosts share this machine's processes.
    "pgrep": f"""printf . >> "$HOME/looks"
for pid in $({shutil.which("pgrep")} "$@"); do
  grep -sqzxF "HOME=${{HOME%/root}}" /proc/$pid/environ && exit 0
done; exit 1""",
}


class _Api(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with stand_in.opened(self.server.folder) as state:
            status, body = stand_in.serve(state, self.command, self.path, self.headers)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    do_DELETE = do_GET

    def log_message(self, *_):
        pass


class Cloud:
    def __init__(self, folder: Path, monkeypatch):
        self.folder = folder
        monkeypatch.setattr(gcs, "PRODUCT_NAME", folder / "product_name")  # not a Google VM
        (folder / "bin").mkdir(parents=True)
        for name in ("gcloud", "ssh"):
            start = shlex.join([sys.executable, "-IS", gcloud_stand_in.__file__, str(folder), name])
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {start} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        (host_bin := folder / "host-bin").mkdir()
        for name, script in HOST_COMMANDS.items():
            (host_bin / name).write_text(f"#!/bin/sh\n{script}\n")
            (host_bin / name).chmod(0o755)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Api)
        self._server.folder = folder
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        server = f"127.0.0.1:{self._server.server_port}"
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
            host_variables={
                "PATH": f"{host_bin}{os.pathsep}{path}",
                "GCE_METADATA_HOST": server,
                "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": f"http://{server}/tpu/",
                "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"http://{server}/compute/v1/",
            },
            components=["core", "alpha"],
            address_quota=8,
            subnet={"network": "default", "privateIpGoogleAccess": True},
            routers=[{"network": "default", "nats": [{}]}],
            is_inside=False,
            iap_is_allowed=True,
            has_service_account=True,
            scopes=stand_in.ALL_APIS,
            runs_startup_scripts=False,
            looks_until_granted=0,
            **{name: {} for name in (*RESOURCES, "known_hosts", "host_keys", "startup_scripts")},
            **{name: [] for name in ("calls", "failures", "next_states", "unreachable", "denied")},
            **{name: [] for name in ("booting", "operations", "failed_requests")},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for home in self.folder.glob("hosts/*/root"):
            shutil.rmtree(home)  # which ends the host's deletion timer
        self._server.shutdown()
        self._server.server_close()

    def resources(self):
        """How many there are of each kind."""
        with self.edit() as state:
            return {kind: len(state[kind]) for kind in RESOURCES if state[kind]}

    def preempt(self, name):
        with self.edit() as state:
            stand_in.preempt(state, name)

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

    def _plan(self, address):
        return self.home(address) / "root/.local/state/podling/deletion/plan.json"

    def plan(self, address):
        """Of that host's deletion timer."""
        return json.loads(self._plan(address).read_text())

    def change_plan(self, address, **fields):
        new = self.folder / "plan.json"
        new.write_text(json.dumps(self.plan(address) | fields))
        new.replace(self._plan(address))

    def boot(self, address):
        self.set(booting=[address], runs_startup_scripts=True)
        stand_in.boot_new_hosts(self.folder)

    def home(self, address):
        return self.folder / "hosts" / address


def job(pod):
    try:
        return pod.hosts()
    finally:
        pod.release()


class Clock:
    """Stands in for the `time` module, so that waiting takes none."""

    def __init__(self):
        self.slept = 0.0

    def time(self):
        return time.time() + self.slept

    def sleep(self, seconds):
        self.slept += seconds
