"""Finding out whether the user wants W&B online, and whether it can be used so."""

import os
import socket
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies

from harness.report.wandb.child import run_in_child
from harness.system.errors import HarnessError

# W&B's modes that upload nothing, each with our name for it.
_LOCAL_MODES = {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}


class ClientSettings(NamedTuple):
    """How the user has set up W&B's client."""

    mode: str
    base_url: str
    has_key: bool  # for that server


def client_settings() -> ClientSettings:
    """Ask W&B's client for its settings. This contacts no server."""
    try:
        return ClientSettings(**run_in_child("client_settings", {}, {}))
    except (HarnessError, OSError) as error:
        raise HarnessError(
            f"its settings can't be read ({error}; check the WANDB_ variables and `wandb status`)"
        ) from None


def choose_mode(wanted: str) -> tuple[str, str | None]:
    """Return the mode to log in for this `wandb.mode`, and what rules out online if that is why."""
    if wanted == "auto":  # the variable outranks W&B's files, so this saves starting its client
        wanted = _LOCAL_MODES.get(os.environ.get("WANDB_MODE", ""), wanted)
    if wanted in _LOCAL_MODES:
        return wanted, None
    try:
        settings = client_settings()
    except HarnessError as error:
        return "offline", str(error)
    if wanted == "auto" and (settings.mode in _LOCAL_MODES or not settings.has_key):
        return _LOCAL_MODES.get(settings.mode, "offline"), None
    obstacle = why_offline(settings)
    return "offline" if obstacle else "online", obstacle


def why_offline(settings: ClientSettings) -> str | None:
    """Return what rules out going online, or None if nothing does.

    This takes seconds, where W&B's client would retry for minutes.
    """
    if not settings.has_key:
        return "no key is configured (run `wandb login`, or set WANDB_API_KEY)"
    try:
        url = urlsplit(settings.base_url)
        if url.scheme not in getproxies():  # behind a proxy, a direct connection proves nothing
            port = url.port or (80 if url.scheme == "http" else 443)
            socket.create_connection((url.hostname or "", port), timeout=3).close()
    except (OSError, ValueError) as error:
        return f"its server can't be reached ({error})"
    return None
