"""The boto3 client of each process, and the keys that it signs with."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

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
        retries={"total_max_attempts": 1},  # s3_request.py retries, and says why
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
