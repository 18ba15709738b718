"""Profiles a job while it runs, at the request of another process."""

import contextlib
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch.distributed as dist

from podling import _engine
from podling.diagnostics import captures, scopes
from podling.job import job, shutdown
from podling_host.storage import urls

_LONGEST_MS = 600_000
_REQUESTS = "profile/requests"
_POLL_SECONDS = 0.25

_starting = threading.Lock()
_servers: dict[int, "Server"] = {}
_capturing = threading.Lock()


def _capture(name: str, milliseconds: int, gathers: bool) -> list[captures.Part]:
    with _capturing:
        capture = captures.Capture(name)
        time.sleep(milliseconds / 1000)
        return capture.finish(gathers)


def _lead(milliseconds: int) -> list[captures.Part]:
    """Have the job's other processes capture too."""
    number = 0
    if captures.is_in_job():
        number = job.store().add(f"{_REQUESTS}/count", 1)
        job.store().set(f"{_REQUESTS}/{number}", f"{job.process().rank} {milliseconds}")
        milliseconds = max(milliseconds, int(2000 * _POLL_SECONDS))  # so that all have heard
    return _capture(f"served/{number}", milliseconds, True)


def _follow(stopped: threading.Event) -> None:
    number = 1
    with contextlib.suppress(dist.DistError):
        while not stopped.wait(_POLL_SECONDS):
            if _engine.started() and job.store().check([f"{_REQUESTS}/{number}"]):
                leader, milliseconds = map(int, job.store().get(f"{_REQUESTS}/{number}").split())
                if leader != job.process().rank:
                    _capture(f"served/{number}", milliseconds, False)
                number += 1


def _listen(address: str, port: int) -> Any:
    from http.server import BaseHTTPRequestHandler, HTTPServer

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_POST(self) -> None:
            asked = re.fullmatch(r"/trace/([0-9]{1,6})", self.path)
            # A browser names the page that sends a request, and none has any business here.
            if not asked or int(asked[1]) > _LONGEST_MS or "Origin" in self.headers:
                return self.send_error(400)
            reply = json.dumps(_lead(int(asked[1]))).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_: Any) -> None:
            pass

    try:
        return HTTPServer((address, port), Handler)
    except OSError as error:
        raise RuntimeError(
            f"start_server: cannot listen on {address}:{port}: {error.strerror}. "
            "Choose another port."
        ) from None


class Server:
    """It serves until `close` is called or the process ends."""

    def __init__(self, address: str, port: int, listens: bool) -> None:
        self._stopped, self._asked_port = threading.Event(), port
        self._http = _listen(address, port) if listens else None
        self.port: int = self._http.server_address[1] if self._http else port
        # Programs keep the names that they were compiled with, and that is before any request.
        scopes.name_modules(self)
        if self._http:
            threading.Thread(target=self._http.serve_forever, daemon=True).start()
        if job.process().count > 1:
            threading.Thread(target=_follow, args=(self._stopped,), daemon=True).start()
            shutdown.before_leaving_job(self._stopped.set, first=True)

    def close(self) -> None:
        self._stopped.set()
        scopes.stop_naming_modules(self)
        _servers.pop(self._asked_port, None)
        if self._http:
            self._http.shutdown()
            self._http.server_close()


def start_server(port: int, only_on_master: bool = True, *, address: str = "127.0.0.1") -> Server:
    """Let `trace` profile every process of the job that has called this. Anyone who reaches the
    address can, so it is loopback unless you name another."""
    with _starting:
        if port not in _servers:  # replicas that are threads share one
            _servers[port] = Server(address, port, not only_on_master or job.process().rank == 0)
        return _servers[port]


def _request_trace(
    service: str, milliseconds: int, attempts: int, timeout: float
) -> list[captures.Part]:
    from http.client import HTTPConnection, HTTPException

    for attempt in range(1, attempts + 1):
        try:
            connection = HTTPConnection(service, timeout=timeout + milliseconds / 1000)
            with contextlib.closing(connection):
                connection.request("POST", f"/trace/{milliseconds}")
                parts = list(json.load(connection.getresponse()))
        except (OSError, HTTPException, ValueError) as error:
            problem = f"cannot get one from {service}: {error}. Call start_server in the job"
            time.sleep(0 if attempt == attempts else 1)
            continue
        if any("ts" in row for part in parts for row in part["rows"]):
            return parts
        problem = f"the job at {service} did nothing on its devices. Trace it for longer"
    raise RuntimeError(f"trace: {problem}.")


def trace(
    service_addr: str,
    logdir: urls.Url,
    duration_ms: int = 1000,
    num_tracing_attempts: int = 3,
    host_tracer_level: int = 2,
    device_tracer_level: int = 1,
    delay_ms: int = 0,
    timeout_s: int = 120,
    interval_s: int = 5,
) -> None:
    """Profile the jobs that serve at HOST:PORT, with commas between several."""
    services = [it.strip().removeprefix("grpc://") for it in service_addr.split(",") if it.strip()]
    if not services or not 0 < duration_ms <= _LONGEST_MS or num_tracing_attempts < 1:
        raise ValueError(
            f"trace: expected an address such as localhost:9012, 1 to {_LONGEST_MS} ms and at "
            f"least one attempt, but got {service_addr!r}, {duration_ms} and "
            f"{num_tracing_attempts}."
        )
    time.sleep(delay_ms / 1000)
    with ThreadPoolExecutor(len(services)) as pool:
        arguments = int(duration_ms), num_tracing_attempts, timeout_s
        replies = pool.map(lambda service: _request_trace(service, *arguments), services)
        parts = {part["name"]: part for reply in replies for part in reply}
    keeps = {} if device_tracer_level else {"device": ""}
    captures.save([part | keeps for part in parts.values()], logdir)


def trace_detached(*args: Any, **kwargs: Any) -> threading.Thread:
    """`trace` on a thread of its own, so that a job can profile itself."""
    thread = threading.Thread(target=trace, args=args, kwargs=kwargs, name="podling-trace")
    thread.start()
    return thread
