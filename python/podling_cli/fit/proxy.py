"""A sandbox's only way out: a proxy for HTTP, HTTPS and Cloud Storage that passes only reads."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import ssl
import threading
import urllib.request
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from podling_host.storage import gcs

_SILENCE_SECONDS = 60
_HOP_HEADERS = {"connection", "host", "keep-alive", "proxy-connection", "transfer-encoding"}
# Hugging Face's Hub tells the sizes of files in answer to a POST.
_QUERY = re.compile(r"/api/(models|datasets)/([^/]+/){1,2}paths-info/[^/]+")
_MOST_QUERY_BYTES = 1 << 20
_CA_VARIABLES = ("AWS_CA_BUNDLE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")


def _fetch(request: urllib.request.Request) -> http.client.HTTPResponse:
    opener = urllib.request.OpenerDirector()  # redirects and errors are left to the client
    for kind in ("ProxyHandler", "HTTPHandler", "HTTPSHandler", "UnknownHandler"):
        opener.add_handler(getattr(urllib.request, kind)())
    return opener.open(request, timeout=_SILENCE_SECONDS)


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"

    def log_message(self, *_: object, **__: object) -> None:
        pass

    def _refuse(self, reason: str, status: int = 405) -> None:
        """Clients retry no 405 or 424, and take neither for missing credentials."""
        message = " ".join(f"podling fit: {reason}".encode("ascii", "replace").decode().split())
        body = json.dumps({"error": {"code": status, "message": message}}).encode()
        self.send_response_only(status, message)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _request(self, body: bytes | None) -> urllib.request.Request:
        headers = {k: v for k, v in self.headers.items() if k.lower() not in _HOP_HEADERS}
        if isinstance(self.connection, ssl.SSLSocket):
            url = f"https://{self.headers['Host']}{self.path}"
        elif self.path.startswith(("/", f"{self.server.url}/")):
            url = gcs.authorize(self.path.removeprefix(self.server.url), headers)
        else:
            url = self.path
        return urllib.request.Request(url, body, headers, method=self.command)

    def _read(self, body: bytes | None = None) -> None:
        if not self.server.is_open:
            return self._refuse("a dry run has no network. To let it read, pass --network")
        try:
            reply = _fetch(self._request(body))
        except Exception as error:  # with no answer, the client would keep trying
            return self._refuse(str(error), 424)
        with reply:
            self.send_response_only(reply.status, reply.reason)
            for name, value in reply.headers.items():
                if name.lower() not in _HOP_HEADERS:
                    self.send_header(name, value)
            self.end_headers()
            shutil.copyfileobj(reply, self.wfile)

    def _write(self) -> None:
        left = int(self.headers.get("Content-Length") or 0)
        is_query = self.command == "POST" and _QUERY.fullmatch(urlsplit(self.path).path)
        if is_query and left <= _MOST_QUERY_BYTES:
            return self._read(self.rfile.read(left))
        # A client that is cut off while it sends would try again.
        while left and (data := self.rfile.read(min(left, 1 << 20))):
            left -= len(data)
        self._refuse("a dry run changes no bucket or server. Skip that when PODLING_DRY_RUN is set")

    def _tunnel(self) -> None:
        """It ends here, since in an encrypted stream a write would look like a read."""
        if not self.server.is_open:
            return self._read()
        context = self.server.context_for(urlsplit(f"//{self.path}").hostname or "")
        self.send_response_only(200)
        self.end_headers()
        with context.wrap_socket(self.connection, server_side=True) as inner:
            _Handler(inner, self.client_address, self.server)
            inner.unwrap()

    do_GET = do_HEAD = _read
    do_POST = do_PUT = do_PATCH = do_DELETE = _write
    do_CONNECT = _tunnel


class _Server(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, is_open: bool) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.is_open = listener, is_open
        self.url = "http://{}:{}".format(*listener.getsockname())

    def start_authority(self, certificate: Path) -> None:
        import trustme

        self._authority = trustme.CA()
        certificate.write_bytes(self._authority.cert_pem.bytes())

    def context_for(self, host: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert(host).configure_cert(context)
        return context

    def handle_error(self, *_: object, **__: object) -> None:
        pass  # the client sees its connection end, and may itself have been killed


@contextlib.contextmanager
def serving(listener: socket.socket, shared: Path, is_open: bool) -> Iterator[dict[str, str]]:
    """Yields the variables that send a script's requests to `listener`."""
    server = _Server(listener, is_open)
    proxies = dict.fromkeys(("http_proxy", "https_proxy"), server.url)
    proxies["no_proxy"] = "" if is_open else "localhost,127.0.0.1"
    variables = {
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        "FSSPEC_HTTP": json.dumps({"client_kwargs": {"trust_env": True}}),
        "STORAGE_EMULATOR_HOST": server.url,
        "FSSPEC_GS_TOKEN": "anon",  # the credentials are added out here
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it would wait for gRPC
    }
    if is_open:
        server.start_authority(certificate := shared / "proxy.pem")
        variables |= dict.fromkeys(_CA_VARIABLES, str(certificate))
        variables["HF_HUB_DISABLE_XET"] = "1"  # so that downloads are plain HTTPS
    else:
        variables["HF_HUB_OFFLINE"] = "1"  # or it would retry before it used its cache
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield variables
    finally:
        server.shutdown()
