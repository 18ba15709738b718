"""Stand-ins for a TPU host's PCI bus and, on loopback, for its metadata server."""

import contextlib
import http.server
import os
import threading
from unittest import mock

from podling_host.cluster import tpu_host

MODELS = {generation: model for model, generation in tpu_host.GENERATIONS.items()}
_PREFIXES = ("TPU_", "CLOUD_TPU", "LIBTPU", "MEGASCALE", "SLURM_", "PODLING_", "MASTER_", "PJRT_")


def cloud_tpu(kind, hosts, worker, host_grid=None, chip_grid="2,2,1"):
    """The instance attributes of a worker of a Cloud TPU slice."""
    described = {"ACCELERATOR_TYPE": kind, "AGENT_IMAGE": "gcr.io/a/b:c", "WORKER_ID": worker}
    if host_grid:
        described |= {"TPU_PROCESS_BOUNDS": host_grid, "TPU_CHIPS_PER_PROCESS_BOUNDS": chip_grid}
    return {
        "tpu-env": "".join(f"{key}: '{value}'\n" for key, value in described.items()),
        "worker-network-endpoints": ",".join(f"w-{n}:unknown:10.0.0.{n}" for n in range(hosts)),
    }


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server.host
        host.requests.append(self.path)
        fault = host.faults.pop(0) if host.faults else None
        if fault == "silence":
            self.rfile.read()
            return
        text = host.attributes.get(
            self.path.removeprefix("/computeMetadata/v1/instance/attributes/")
        )
        allowed = self.headers["Metadata-Flavor"] == "Google"
        self.send_response(fault or (403 if not allowed else 404 if text is None else 200))
        self.end_headers()
        self.wfile.write((text or "").encode())

    def log_message(self, *arguments):
        pass


class TpuHost:
    def __init__(self, bus):
        self.bus, self.attributes, self.requests, self.faults = bus, {}, [], []
        self.plug("0x0042", "0x020000")  # Google's network card

    def plug(self, model, kind):
        (device := self.bus / f"0000:00:{len([*self.bus.glob('*')]):02}.0").mkdir(parents=True)
        for name, value in {"vendor": "0x1ae0", "device": model, "class": kind}.items():
            (device / name).write_text(f"{value}\n")

    def has(self, generation, chips, attributes=None, **variables):
        for _ in range(chips):
            self.plug(MODELS[generation], "0xff0000")
        self.attributes = attributes or {}
        os.environ.update({name: str(value) for name, value in variables.items()})
        return self


@contextlib.contextmanager
def fake_tpu_host(folder):
    """A host with no chips yet. The environment is restored afterwards."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.host = TpuHost(folder / "pci")
        address = f"127.0.0.1:{server.server_port}"
        kept = {name: text for name, text in os.environ.items() if not name.startswith(_PREFIXES)}
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        with (
            mock.patch.multiple(tpu_host, PCI_DEVICES=server.host.bus, METADATA_SERVER=address),
            mock.patch.dict(os.environ, kept | {"GCE_METADATA_HOST": address}, clear=True),
        ):
            try:
                yield server.host
            finally:
                server.shutdown()
