"""Connects to Google Cloud Storage, and says what to do when it refuses."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from podling_host.base.environment import variable
from podling_host.cluster import tpu

PRODUCT_NAME = Path("/sys/class/dmi/id/product_name")
SILENCE_SECONDS = 60.0  # a reply that pauses for this long has timed out

_BUCKET_NAME = re.compile(r"[a-z0-9][-\w.]*[a-z0-9]", re.ASCII)
_LOG_IN = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a "
    "service account's key file."
)

# A forked process keeps its parent's: closing them there would break the parent's connections.
_connections: dict[tuple[Any, ...], Any] = {}


class MissingBucketError(OSError):
    """No FileNotFoundError, so that it never passes for a folder that is still empty."""


def on_google_vm() -> bool:
    try:
        named = PRODUCT_NAME.read_text().strip() == "Google Compute Engine"
    except OSError:
        named = False
    return named or bool(tpu.chips())


def _has_credentials_file() -> bool:
    gcloud = Path(variable("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud"))
    saved = gcloud / "application_default_credentials.json"
    return bool(variable("GOOGLE_APPLICATION_CREDENTIALS")) or saved.is_file()


def token() -> str:
    """google-auth asks the metadata server only when it finds no file, so not off Google's VMs."""
    if variable("STORAGE_EMULATOR_HOST") not in (None, "default"):
        return "anon"
    return "google_default" if _has_credentials_file() or on_google_vm() else "anon"


def connect(url: str) -> Any:
    key = (os.getpid(), variable("STORAGE_EMULATOR_HOST"), SILENCE_SECONDS)
    if key in _connections:
        return _connections[key]
    try:
        import aiohttp
        from gcsfs.core import GCSFileSystem  # its subclass uses gRPC, which breaks in a fork
        from google.auth.exceptions import DefaultCredentialsError
    except ImportError as error:
        raise OSError(f"{url}: gs:// needs gcsfs ({error}). Run `pip install gcsfs`.") from None
    # It logs a traceback for each error that it also raises.
    logging.getLogger("gcsfs").addHandler(logging.NullHandler())
    timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    try:
        connection = GCSFileSystem(
            token=token(),
            access="read_write",
            requests_timeout=timeout,
            use_listings_cache=False,  # other hosts write too
            skip_instance_cache=True,
        )
    except DefaultCredentialsError as error:
        raise PermissionError(f"{url}: found no usable credentials ({error}). {_LOG_IN}") from None
    return _connections.setdefault(key, connection)


def authorize(path: str, headers: dict[str, str]) -> str:
    """The URL of a request that is passed on for another process. `headers` gain credentials."""
    connection = connect("gs://")
    connection.credentials.apply(headers)
    return f"{connection._location}{path}"


def bucket_of(url: str) -> str:
    bucket = url.partition("://")[2].partition("/")[0]
    if not _BUCKET_NAME.fullmatch(bucket):
        raise MissingBucketError(
            f"{url}: expected gs://BUCKET/PATH, but {bucket!r} cannot be the name of a bucket."
        )
    return bucket


def require_bucket(url: str) -> None:
    """Cloud Storage answers 404 alike for a missing object and a missing bucket."""
    bucket = bucket_of(url)
    try:
        connect(url).call("GET", "b/{}/o", bucket, maxResults=1)
    except FileNotFoundError:
        raise MissingBucketError(
            f"{url}: the bucket {bucket} does not exist. Check its name, or create it in the "
            f"TPU's region: gcloud storage buckets create gs://{bucket} --location REGION"
        ) from None
    except OSError as error:
        if not _is_forbidden(error):  # one may be allowed to read, yet not to list
            raise


def _is_forbidden(error: BaseException) -> bool:
    return isinstance(error, OSError) and str(error).startswith("Forbidden")


def refusal(url: str, error: BaseException) -> PermissionError | None:
    """What to tell the user, if `error` is about credentials or permissions."""
    unknown = getattr(error, "code", None) == 401 or type(error).__name__ == "NonRetryableError"
    if not unknown and not _is_forbidden(error):
        return None
    reply = " ".join(str(error).splitlines()[-1:]).strip()
    if token() == "anon":
        return PermissionError(f"{url}: this needs credentials, and there are none. {_LOG_IN}")
    if unknown:
        return PermissionError(f"{url}: the credentials were refused ({reply}). {_LOG_IN}")
    return PermissionError(
        f"{url}: permission denied ({reply}). Give the account access: gcloud storage buckets "
        f"add-iam-policy-binding gs://{bucket_of(url)} --role roles/storage.objectUser "
        "--member serviceAccount:EMAIL (or user:EMAIL). A VM also needs a scope that lets it "
        "write, such as cloud-platform."
    )
