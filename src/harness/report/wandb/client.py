"""Reaching W&B's client: whether it can go online, the process that it runs in, and `wandb agent`.

An agent starts the command once for each point of a W&B sweep.
"""

import json
import os
import re
import socket
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies

from harness.system.errors import HarnessError
from harness.system.processes import ProcessGroup

# W&B's modes that upload nothing, each with our name for it.
_LOCAL_MODES = {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}

_DEADLINE_S = 60
# The client reads any of its settings from a WANDB_ variable. Most of those describe the user's own
# run: with them, we would resume or rewind it, or upload its notes and config.
_INHERITED = {
    # The server, and how to reach it
    "WANDB_BASE_URL",
    "WANDB_APP_URL",
    "WANDB_HTTP_PROXY",
    "WANDB_HTTPS_PROXY",
    "WANDB_HTTP_TIMEOUT",
    "WANDB_INSECURE_DISABLE_SSL",
    "WANDB_X_EXTRA_HTTP_HEADERS",
    "WANDB__EXTRA_HTTP_HEADERS",
    # The account
    "WANDB_API_KEY",
    "WANDB_IDENTITY_TOKEN_FILE",
    "WANDB_CREDENTIALS_FILE",
    "WANDB_USERNAME",
    "WANDB_USER_EMAIL",
    # The project and the mode
    "WANDB_ORGANIZATION",
    "WANDB_ENTITY",
    "WANDB_PROJECT",
    "WANDB_MODE",
    # Where the client finds the files that set the above, and where it may write
    "WANDB_CONFIG_DIR",
    "WANDB_DIR",
    "WANDB_CACHE_DIR",
}

# Through these, the agent tells W&B's client which run to log, and with which parameters.
AGENT_VARIABLES = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")
# Hydra's other flags that take a value have a hyphen in their names, which no key has.
_PARAMETER = re.compile(r"--(?!(?:cfg|package|info)=)(\+*[\w./@]+)=(.*)", re.DOTALL)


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


def run_in_child(module: str, request: dict[str, Any], env: dict[str, str]) -> Any:
    """Run a module of this package as a script, and return its answer.

    The script's arguments are two JSON files: the request, and where to leave its answer. If it
    leaves none, the last line of its output becomes the error.
    """
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED or not name.startswith("WANDB_")
    }
    env = inherited | {"WANDB_ERROR_REPORTING": "false"} | env
    with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as scratch:
        answer, log = Path(scratch, "answer"), Path(scratch, "log")
        Path(scratch, "request").write_text(json.dumps(request))
        arguments = [str(Path(scratch, "request")), str(answer)]
        group = ProcessGroup(f"harness.report.wandb.{module}", arguments, log, env)
        try:
            exit_code = group.wait(_DEADLINE_S)
        finally:
            group.end(())
        if answer.exists():
            return json.loads(answer.read_text())
        if exit_code is None:
            raise HarnessError(f"its client did not finish in {_DEADLINE_S} s")
        lines = log.read_text(errors="replace").strip().splitlines() or ["its client crashed"]
        raise HarnessError(lines[-1][:300].rstrip("."))


def agent_variables() -> dict[str, str]:
    """Return the variables that name the agent's run, or none if no agent started this process."""
    if not os.environ.get("WANDB_SWEEP_ID"):
        return {}
    return {name: os.environ[name] for name in AGENT_VARIABLES if name in os.environ}


def with_agent_overrides(arguments: list[str]) -> list[str]:
    """Turn an agent's `--key=value` arguments into overrides. Without an agent, change nothing."""
    return list(map(_as_override, arguments)) if agent_variables() else arguments


def _as_override(argument: str) -> str:
    match = _PARAMETER.fullmatch(argument)
    if not match:
        return argument
    key, value = match.groups()
    return f"{key}={'null' if value == 'None' else value}"  # the agent writes null as Python does
