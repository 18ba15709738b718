"""A Cloud Storage emulator on loopback, behind a proxy that records requests and injects faults.

def test_something(bucket):  # the fixture is in conftest.py
    bucket.fail(503, times=2, match="shard-0")
    use(f"{bucket.url}/data")  # child processes inherit STORAGE_EMULATOR_HOST
"""

import asyncio
import contextlib
import dataclasses
import http.client
import json
import logging
import re
import sys
import threading
import time
import types
import urllib.parse
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOOPBACK = "127.0.0.1"


@dataclasses.dataclass
class Fault:
    kind: int | str
    times: float
    method: str | None
    match: str
    hits: int = 0


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        bucket, method = self.server.bucket, self.command
        length = int(self.headers.get("Content-Length") or 0)
        body = self.rfile.read(length)
        if len(body) < length:  # the client died, and the emulator would store half an object
            return
        line = bucket.record(method, self.path, body)
        kind = bucket.fault_for(method, line)
        if kind == "stall":
            self.rfile.read(1)  # until the client gives up
        elif isinstance(kind, int):
            error = {"code": kind, "message": http.HTTPStatus(kind).phrase}
            self.reply(kind, {}, json.dumps({"error": error}).encode())
        elif "upload_id=" in self.path and method == "DELETE":
            self.reply(499, {}, b"")  # as Cloud Storage cancels an upload; the emulator cannot
        elif kind != "reset":
            # gcsfs POSTs the pieces of an upload, which the emulator takes only by PUT.
            method = "PUT" if "upload_id=" in self.path else method
            status, headers, content = bucket.ask(method, self.path, body, dict(self.headers))
            bucket.note_upload(headers.get("Location", ""), line)
            if kind == "flip" and content:
                middle = len(content) // 2
                content = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
            self.reply(status, headers, content, len(content) // 2 if kind == "cut" else None)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def reply(self, status, headers, content, cut=None):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[:cut])


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        pass  # tests kill their clients


class Bucket:
    """An empty bucket at `url`. `requests` lists what was asked, as "GET /path?query"."""

    def __init__(self):
        from gcp_storage_emulator.server import create_server

        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.url = f"gs://{self.name}"
        self.requests, self._faults, self._uploads = [], [], {}
        self._lock, self._one_at_a_time = threading.Lock(), threading.Lock()
        self._emulator = create_server(LOOPBACK, 0, in_memory=True, default_bucket=self.name)
        self._emulator.start()
        self._proxy = _Proxy((LOOPBACK, 0), _Relay)
        self._proxy.bucket = self
        threading.Thread(target=self._proxy.serve_forever, args=(0.02,), daemon=True).start()
        self.address = f"http://{LOOPBACK}:{self._proxy.server_port}"
        self.variables = {"STORAGE_EMULATOR_HOST": self.address, "NO_GCE_CHECK": "true"}

    def close(self):
        if lease := sys.modules.get("podling.checkpoint.lease"):
            lease.release_all()  # or it would be renewed at Google, once the variables are gone
        for thread in threading.enumerate():
            if thread.name == "podling-prefetch":  # with the variables gone, it would ask Google
                thread.join()
        self._proxy.shutdown()
        self._proxy.server_close()
        threading.Thread(target=self._emulator.stop).start()  # it takes up to half a second

    def fail(self, kind, times=1, method=None, match=""):
        """The next requests in which the pattern `match` is found fail. `kind` is a status, "cut"
        (half the reply), "flip" (one wrong bit), "reset" (no reply) or "stall"."""
        fault = Fault(kind, times, method, match)
        self._faults.append(fault)
        return fault

    def heal(self):
        self._faults.clear()

    def downloads(self):
        """The names of the objects whose content was asked for, in order."""
        found = (re.match(r"GET /download/.*?/o/(.*)\?alt=media", it) for it in self.requests)
        return [it[1] for it in found if it]

    def record(self, method, path, body):
        line = f"{method} {urllib.parse.unquote(path)}"
        # An upload names its object in the body of its first request only.
        if upload := re.search(r"upload_id=([^&]*)", line):
            line += self._uploads.get(upload[1], "")
        elif path.startswith("/upload") and (name := re.search(rb'"name": *(".*?")', body[:2000])):
            line += f" {json.loads(name[1])}"
        self.requests.append(line)
        return line

    def note_upload(self, location, line):
        if upload := re.search(r"upload_id=([^&]*)", urllib.parse.unquote(location)):
            self._uploads[upload[1]] = f" {line.split(' ', 2)[-1]}"

    def fault_for(self, method, line):
        with self._lock:
            for fault in self._faults:
                due = fault.hits < fault.times and fault.method in (None, method)
                if due and re.search(fault.match, line):
                    fault.hits += 1
                    return fault.kind
        return None

    def ask(self, method, path, body, headers):
        port = self._emulator._api._httpd.server_port
        connection = http.client.HTTPConnection(LOOPBACK, port)
        with self._one_at_a_time, contextlib.closing(connection):  # its backlog is only five
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return reply.status, dict(reply.headers), reply.read()


def skip_pauses(monkeypatch):
    """Retries in this process wait no time. Returns the list of pauses that were asked for."""
    import gcsfs.retry

    from podling_host.storage import urls

    pauses = []

    async def pause(seconds):
        pauses.append(seconds)
        await asyncio.sleep(0)

    monkeypatch.setattr(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=pause))
    clock = types.SimpleNamespace(sleep=pauses.append, monotonic=time.monotonic)
    monkeypatch.setattr(urls, "time", clock)
    return pauses
