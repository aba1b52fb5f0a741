"""Requests to S3 through boto3: a client for each process, bounded retries, and plain errors."""

import errno
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from harness.system import usage
from harness.system.errors import EXIT_BAD_INPUT, StorageError

T = TypeVar("T")

_CONNECT_TIMEOUT_S = 4
_READ_TIMEOUT_S = 6
_ATTEMPTS = 10
_RETRY_FOR_S = 10  # no attempt starts later than this after the first
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_VARIABLES = ("ENDPOINT_URL", "ENDPOINT_URL_S3", "PROFILE", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
_KEY_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_KEYS_REMEDY = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class Access(NamedTuple):
    """How to read S3: `data.anonymous` and `data.concurrency`.

    The endpoint, region, profile and keys come from AWS's own variables and files.
    """

    anonymous: bool = False
    concurrency: int = 32


_clients: dict[tuple[Any, ...], Any] = {}
_lock = threading.Lock()


def client_for(access: Access) -> Any:
    """Return this process's boto3 client for these settings and the current AWS variables."""
    settings = (access, *(os.environ.get(f"AWS_{name}") for name in _VARIABLES))
    with _lock:
        if settings not in _clients:
            _clients[settings] = _new_client(access)
        return _clients[settings]


def _new_client(access: Access) -> Any:
    import boto3  # slow to import
    from botocore import UNSIGNED
    from botocore.config import Config

    config = Config(
        connect_timeout=_CONNECT_TIMEOUT_S,
        read_timeout=_READ_TIMEOUT_S,
        retries={"total_max_attempts": 1},  # its own retries don't cover a body that is cut off
        max_pool_connections=access.concurrency + 1,
        signature_version=UNSIGNED if access.anonymous else None,
    )
    # boto3 alone among AWS's libraries ignores AWS_REGION.
    return boto3.Session(region_name=os.environ.get("AWS_REGION")).client("s3", config=config)


def request(url: str, access: Access, call: Callable[[Any], T]) -> T:
    """Return `call(client)`, retrying for a while if it fails in a way that may pass.

    A missing or forbidden object raises the OSError that a file would, and a range past the end
    raises EOFError. Any other failure is a StorageError.
    """
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    began = time.monotonic()
    attempt = 0
    while True:
        attempt += 1
        usage.count("requests")
        try:
            return call(client_for(access))
        except (BotoCoreError, ClientError, HTTPError, ValueError) as error:
            cause, is_transient = _cause(error, url)
        if not is_transient:
            refusal = StorageError(f"Can't read {url}: {cause}")
            refusal.exit_code = EXIT_BAD_INPUT
            raise refusal
        pause_s = random.SystemRandom().uniform(0.5, 1) * min(0.05 * 2**attempt, 2)
        if attempt == _ATTEMPTS or time.monotonic() + pause_s > began + _RETRY_FOR_S:
            endpoint = client_for(access).meta.endpoint_url
            raise StorageError(
                f"Can't read {url}: {endpoint} {cause}, in {attempt} attempts. Check that the "
                "server is up, and AWS_ENDPOINT_URL."
            )
        usage.count("retries")
        time.sleep(pause_s)


def _cause(error: Exception, url: str) -> tuple[str, bool]:
    """Return what went wrong, and whether a retry may help.

    The server's message is never quoted, because it may repeat a key.
    """
    from botocore import exceptions as boto
    from urllib3.exceptions import HTTPError

    if isinstance(error, boto.ClientError):
        return _server_cause(error.response, url)
    if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        return f"no AWS keys were found. {_KEYS_REMEDY}, or pass data.anonymous=true.", False
    if isinstance(error, boto.SSLError):
        return "the server's TLS certificate was not accepted. Check AWS_CA_BUNDLE.", False
    if isinstance(error, boto.ReadTimeoutError | boto.ConnectTimeoutError):
        return "timed out with no answer", True
    if isinstance(error, boto.EndpointConnectionError):
        refused = "refused" in str(error.kwargs.get("error"))
        return "refused the connection" if refused else "can't be reached", True
    dropped = boto.HTTPClientError, boto.IncompleteReadError, boto.FlexibleChecksumError, HTTPError
    if isinstance(error, dropped):
        return "dropped the connection", True
    return f"{' '.join(str(error).split())[:200]}. Check the path and the AWS settings.", False


def _server_cause(response: dict[str, Any], url: str) -> tuple[str, bool]:
    """Do the work of `_cause` for an error that the server answered with."""
    code = response.get("Error", {}).get("Code", "")
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if code == "NoSuchBucket":
        return "the bucket does not exist. Check its name, and AWS_ENDPOINT_URL.", False
    if code in _KEY_CODES:
        return f"the server rejects the credentials ({code}). {_KEYS_REMEDY}.", False
    if status == 404:
        raise FileNotFoundError(errno.ENOENT, "No such object", url)
    if status == 403:
        raise PermissionError(errno.EACCES, "Access denied to these credentials", url)
    if status == 416:
        raise EOFError
    if status in _TRANSIENT_STATUSES or code == "RequestTimeout":
        return f"answered {status} {code}", True
    return f"the server answered {status} {code}. Check AWS_REGION and AWS_ENDPOINT_URL.", False


def _reset_after_fork() -> None:
    """Drop the clients in a forked child, which must not share their connections."""
    global _lock
    _lock = threading.Lock()
    _clients.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
