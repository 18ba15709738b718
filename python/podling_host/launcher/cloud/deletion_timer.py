"""Runs as root on the hosts of a TPU that Podling created, and deletes the TPU when it is due.

    python3 deletion_timer.py boot|set|check PLAN

It is sent as text, so it uses only the standard library of any image's Python.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

REFUSED = 3
_POLL_SECONDS = 5
_RETRY_SECONDS = 60
_ENDPOINTS = {
    "tpu": ("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", "https://tpu.googleapis.com/"),
    "compute": (
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE",
        "https://compute.googleapis.com/compute/v1/",
    ),
}


class RefusedError(Exception):
    pass


def _fetch(method: str, url: str, headers: dict[str, str], **proxies: Any) -> tuple[int, str]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(**proxies))
    try:
        with opener.open(urllib.request.Request(url, None, headers, method=method), None, 20) as it:
            return it.status, it.read().decode()
    except urllib.error.HTTPError as error:
        if error.code == 429 or error.code >= 500:
            raise
        return error.code, error.read().decode(errors="replace")


def _account(key: str) -> str:
    server = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
    url = f"http://{server}/computeMetadata/v1/instance/service-accounts/default/{key}"
    status, text = _fetch("GET", url, {"Metadata-Flavor": "Google"}, proxies={})
    if status != 200:
        raise RefusedError("it has no service account, or that is disabled")
    return text


def _call(plan: dict[str, Any], action: str, name: str) -> Any:
    """The API's answer, or None if nothing has that name."""
    url = os.environ.get(*_ENDPOINTS[plan["api"]]) + plan[action].replace("{}", name)
    headers = {"Authorization": f"Bearer {json.loads(_account('token'))['access_token']}"}
    status, text = _fetch("DELETE" if action == "delete" else "GET", url, headers)
    if status not in (200, 404):
        with contextlib.suppress(ValueError, KeyError):
            text = json.loads(text)["error"]["message"]
        if "scopes" in text:
            text += " It needs the scope https://www.googleapis.com/auth/cloud-platform."
        raise RefusedError(f"its service account {_account('email')} is refused: {text}")
    return json.loads(text) if status == 200 else None


def _is_owned(plan: dict[str, Any]) -> bool:
    found = _call(plan, "describe", plan["name"]) or {}
    labels = [f"{key}={value}" for key, value in found.get("labels", {}).items()]
    return plan["label"] in labels + found.get("description", "").split(",")


def check(plan: dict[str, Any]) -> None:
    if not shutil.which("pgrep"):
        raise RefusedError("it has no pgrep")
    # Google checks a permission before it looks for the resource, and nothing has this name.
    _call(plan, "delete", f"podling-check-{secrets.token_hex(16)}")
    if not _is_owned(plan):
        raise RefusedError("it does not see the TPU's owner label")


def _is_in_use(plan: dict[str, Any]) -> bool:
    found = subprocess.run(["pgrep", "-f", plan["agent"]], stdout=subprocess.DEVNULL)
    return found.returncode != 1


def watch(path: Path, has_booted: bool) -> None:
    """Until the plan's file is removed, or the host is."""
    text = path.read_text()
    used_at, retry_at = time.monotonic(), 0.0
    while True:
        earlier, text = text, path.read_text()
        plan, now = json.loads(text), time.monotonic()
        if text != earlier or (plan["idle"] and _is_in_use(plan)):
            used_at, has_booted = now, False
        is_idle = plan["idle"] and now - used_at > plan["first_idle" if has_booted else "idle"]
        if (is_idle or (plan["deadline"] and time.time() > plan["deadline"])) and now >= retry_at:
            # A deletion that was accepted can still fail, so only this host's end ends the tries.
            retry_at = now + _RETRY_SECONDS
            with contextlib.suppress(Exception):
                if _is_owned(plan):
                    _call(plan, "delete", plan["name"])
        time.sleep(_POLL_SECONDS)


def start(plan: dict[str, Any], has_booted: bool) -> None:
    folder = Path.home() / ".local/state/podling/deletion"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    path, new = folder / "plan.json", folder / f"plan.{os.getpid()}"
    # The time makes a plan that is set again count as use.
    new.write_text(json.dumps({**plan, "set_at": time.time()}))
    if has_booted:
        # The startup script has the plan of the run that created the TPU. A later run's prevails.
        with contextlib.suppress(FileExistsError):
            os.link(new, path)
        new.unlink()
    else:
        new.replace(path)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        if os.fork() == 0:
            os.setsid()
            for stream in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            watch(path, has_booted)


def main(action: str, plan: str) -> None:
    try:
        check(json.loads(plan)) if action == "check" else start(json.loads(plan), action == "boot")
    except RefusedError as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED)
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
