"""Each process's boto3 client and credentials, and requests with bounded retries and plain errors.

botocore's retries are not used. They don't cover a body that is cut off, and its standard mode has
one small budget for all threads, which a throttled prefix uses up in seconds.
"""

import errno
import os
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, TypeVar

from harness.system import usage
from harness.system.errors import EXIT_BAD_INPUT, StorageError

_CONNECT_TIMEOUT_S = 4
_READ_TIMEOUT_S = 6
_VARIABLES = (
    *("ENDPOINT_URL", "ENDPOINT_URL_S3", "PROFILE", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"),
    *("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "MAX_ATTEMPTS"),
)


class Access(NamedTuple):
    """How to read S3: `data.anonymous`, `data.concurrency` and `data.requester_pays`.

    The endpoint, region, profile and keys come from AWS's own variables and files.
    """

    anonymous: bool = False
    concurrency: int = 32
    requester_pays: bool = False


class Connection(NamedTuple):
    """A boto3 client, with what botocore found while making it."""

    client: Any
    credentials: Any  # None if there are none; botocore refreshes those of a role by itself
    max_attempts: int | None  # from AWS_MAX_ATTEMPTS or the profile


# Both are keyed by `_settings`.
_connections: dict[tuple[Any, ...], Connection] = {}
_keys_for_workers: dict[tuple[Any, ...], Any] = {}
_lock = threading.Lock()


def connection_for(access: Access) -> Connection:
    """Return this process's connection for these settings and the current AWS variables."""
    settings = _settings(access)
    with _lock:
        if settings not in _connections:
            _connections[settings] = _connect(access, _keys_for_workers.get(settings))
        return _connections[settings]


def client_for(access: Access) -> Any:
    return connection_for(access).client


def forget_keys(access: Access, rejected: Connection | None) -> None:
    """Make the next request look up its keys again, unless another thread has just done so."""
    settings = _settings(access)
    with _lock:
        if rejected and _connections.get(settings) is rejected:
            del _connections[settings]
            _keys_for_workers.pop(settings, None)


def request_pool(access: Access) -> ThreadPoolExecutor:
    """Return this process's `data.concurrency` threads. Work on them must not wait for them."""
    return _pool(os.getpid(), access.concurrency)


@cache
def _pool(pid: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "harness-fetch")  # by `pid`, since a fork loses the threads


def _settings(access: Access) -> tuple[Any, ...]:
    return (access, *(os.environ.get(f"AWS_{name}") for name in _VARIABLES))


def _connect(access: Access, inherited_keys: Any) -> Connection:
    import boto3  # slow to import
    import botocore.session
    from botocore.config import Config

    config = Config(
        connect_timeout=_CONNECT_TIMEOUT_S,
        read_timeout=_READ_TIMEOUT_S,
        retries={"total_max_attempts": 1},  # see the top of this module
        max_pool_connections=access.concurrency + 1,
        signature_version=botocore.UNSIGNED if access.anonymous else None,
    )
    core = botocore.session.get_session()
    if inherited_keys:
        core.set_credentials(
            inherited_keys.access_key, inherited_keys.secret_key, inherited_keys.token
        )
    # boto3 alone among AWS's libraries ignores AWS_REGION.
    session = boto3.Session(botocore_session=core, region_name=os.environ.get("AWS_REGION"))
    client = session.client("s3", config=config)
    credentials = None if access.anonymous else session.get_credentials()
    return Connection(client, credentials, core.get_config_variable("max_attempts"))


def _keep_keys_before_fork() -> None:
    """Leave the current keys where forked workers find them.

    Otherwise every worker of every epoch would ask the metadata service, STS or a credential
    process, which limit their rates.
    """
    for settings, connection in list(_connections.items()):
        _keys_for_workers.pop(settings, None)
        if connection.credentials:
            with suppress(Exception):  # the worker then looks them up, and reports what is wrong
                _keys_for_workers[settings] = connection.credentials.get_frozen_credentials()


def _reset_after_fork() -> None:
    """Drop the clients in a forked child, which must not share their connections."""
    global _lock
    _lock = threading.Lock()
    _connections.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_keep_keys_before_fork, after_in_child=_reset_after_fork)


T = TypeVar("T")

# Unless AWS_MAX_ATTEMPTS is set, no attempt starts later than this after the first.
_RETRY_FOR_S = 10
_RETRY_THROTTLED_FOR_S = 180  # S3 takes minutes to add capacity, and a rank may stall for five
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 20

_THROTTLED_STATUSES = (429, 503)
_TRANSIENT_STATUSES = (408, 500, 502, 504)
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")
_KEY_CODES = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId")
_KEYS_REMEDY = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class _Failure(Enum):
    FINAL = auto()
    KEYS = auto()  # fresh keys may help
    TRANSIENT = auto()
    THROTTLED = auto()


def request(url: str, access: Access, call: Callable[[Any], T]) -> T:
    """Return `call(client)`, retrying for a while if it fails in a way that may pass.

    A missing or forbidden object raises the OSError that a file would, and a range past the end
    raises EOFError. Any other failure is a StorageError.
    """
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

    began = time.monotonic()
    patience_s: float = _RETRY_FOR_S
    longest_pause_s = _FIRST_PAUSE_S
    has_renewed_keys = False
    attempt = 0
    while True:
        attempt += 1
        usage.count("requests")
        connection = None
        try:
            connection = connection_for(access)
            return call(connection.client)
        # botocore raises RuntimeError for keys that are still expired after it has refreshed them.
        except (BotoCoreError, ClientError, HTTPError, ValueError, RuntimeError) as error:
            cause, failure = _cause(error, url)
        if failure is _Failure.KEYS and not has_renewed_keys:
            forget_keys(access, connection)
            has_renewed_keys = True
            usage.count("retries")
            continue
        if failure in (_Failure.FINAL, _Failure.KEYS):
            raise refusal(url, cause)

        if failure is _Failure.THROTTLED:
            patience_s = _RETRY_THROTTLED_FOR_S
        pause_s = random.SystemRandom().uniform(0.5, 1) * longest_pause_s
        longest_pause_s = min(2 * longest_pause_s, _LONGEST_PAUSE_S)
        if connection and connection.max_attempts:
            is_last = attempt >= connection.max_attempts
        else:
            is_last = time.monotonic() + pause_s > began + patience_s
        if is_last:
            server = connection.client.meta.endpoint_url if connection else "the source of the keys"
            raise _gave_up(url, f"{server} {cause}, in {attempt} attempts", failure)
        usage.count("retries")
        time.sleep(pause_s)


def refusal(url: str, cause: str) -> StorageError:
    """Return the error for a failure that the user's settings or permissions cause."""
    error = StorageError(f"Can't read {url}: {cause}")
    error.exit_code = EXIT_BAD_INPUT
    return error


def _gave_up(url: str, cause: str, failure: _Failure) -> StorageError:
    remedy = "Check that the server is up, and AWS_ENDPOINT_URL"
    if failure is _Failure.THROTTLED:
        remedy = "The server is overloaded, so lower data.concurrency or backend.workers"
    return StorageError(
        f"Can't read {url}: {cause}. {remedy}. To keep trying for longer, raise AWS_MAX_ATTEMPTS."
    )


def _cause(error: Exception, url: str) -> tuple[str, _Failure]:
    """Return what went wrong, and which kind of failure that is.

    The server's message is never quoted, because it may repeat a key.
    """
    from botocore import exceptions as boto
    from urllib3.exceptions import HTTPError

    if isinstance(error, boto.ClientError):
        return _server_cause(error.response, url)
    if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError):
        cause = f"no AWS keys were found. {_KEYS_REMEDY}, or pass data.anonymous=true."
        return cause, _Failure.FINAL
    if isinstance(error, boto.CredentialRetrievalError):  # it quotes what the source printed
        source = error.kwargs.get("provider")
        return f"the keys could not be fetched from {source}. {_KEYS_REMEDY}.", _Failure.KEYS
    if isinstance(error, boto.SSLError):
        return _tls_cause(str(error.kwargs.get("error")))
    if isinstance(error, boto.ReadTimeoutError | boto.ConnectTimeoutError):
        return "timed out with no answer", _Failure.TRANSIENT
    if isinstance(error, boto.ConnectionError):
        refused = "refused" in str(error.kwargs.get("error"))
        return "refused the connection" if refused else "can't be reached", _Failure.TRANSIENT
    dropped = boto.HTTPClientError, boto.IncompleteReadError, boto.FlexibleChecksumError, HTTPError
    if isinstance(error, dropped):
        return "dropped the connection", _Failure.TRANSIENT
    cause = " ".join(str(error).split())[:200].rstrip(".")
    return f"{cause}. Check the path and the AWS settings.", _Failure.FINAL


def _tls_cause(reason: str) -> tuple[str, _Failure]:
    """Do the work of `_cause` for TLS, whose failures botocore all calls failed validations."""
    if "certificate" in reason.lower() or "hostname" in reason or "No such file" in reason:
        return "the server's TLS certificate was not accepted. Check AWS_CA_BUNDLE.", _Failure.FINAL
    if "WRONG_VERSION_NUMBER" in reason:
        return "the server does not speak TLS. Check AWS_ENDPOINT_URL.", _Failure.FINAL
    return "dropped the TLS connection", _Failure.TRANSIENT


def _server_cause(response: dict[str, Any], url: str) -> tuple[str, _Failure]:
    """Do the work of `_cause` for an error that the server answered with.

    The answer to a HEAD request has no body, so its code is only its status.
    """
    code = response.get("Error", {}).get("Code", "")
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if code == "NoSuchBucket":
        return "the bucket does not exist. Check its name, and AWS_ENDPOINT_URL.", _Failure.FINAL
    if code in _EXPIRED_CODES:
        cause = "the credentials have expired. Log in again, or use a profile that renews them."
        return cause, _Failure.KEYS
    if code in _KEY_CODES:
        return f"the server rejects the credentials ({code}). {_KEYS_REMEDY}.", _Failure.KEYS
    if code == "400":
        cause = "the server answered 400. Check AWS_REGION, and that the keys have not expired."
        return cause, _Failure.KEYS
    if code == "RequestTimeTooSkewed":
        return "this machine's clock is too far from the server's. Set the clock.", _Failure.FINAL
    if status == 404:
        raise FileNotFoundError(errno.ENOENT, "No such object", url)
    if code == "InvalidObjectState":
        raise PermissionError(errno.EACCES, "Archived, and not restored", url)
    if status == 403:
        why = "Access denied (check the credentials' permissions, and data.requester_pays)"
        raise PermissionError(errno.EACCES, why, url)
    if status == 416:
        raise EOFError
    if status in _THROTTLED_STATUSES:
        return f"answered {status} {code}", _Failure.THROTTLED
    if status in _TRANSIENT_STATUSES or code == "RequestTimeout":
        return f"answered {status} {code}", _Failure.TRANSIENT
    cause = f"the server answered {status} {code}. Check AWS_REGION and AWS_ENDPOINT_URL."
    return cause, _Failure.FINAL
