"""Running W&B's client in a child process that has a deadline."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from harness.report.wandb.agent import AGENT_VARIABLES
from harness.system.errors import HarnessError
from harness.system.processes import ProcessGroup

_DEADLINE_S = 60
# An inherited id or service would merge every job into one W&B run.
_NOT_INHERITED = (*AGENT_VARIABLES, "WANDB_RESUME", "WANDB_SERVICE")


def run_in_child(module: str, request: dict[str, Any], env: dict[str, str]) -> Any:
    """Run a module of this package as a script, and return its answer.

    The script's arguments are two JSON files: the request, and where to leave its answer. If it
    leaves none, the last line of its output becomes the error.
    """
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED} | env
    env.setdefault("WANDB_ERROR_REPORTING", "false")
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
