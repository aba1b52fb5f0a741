"""Running W&B's client in a child process that has a deadline."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from harness.system.errors import HarnessError
from harness.system.processes import ProcessGroup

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
