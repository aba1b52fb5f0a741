"""Running one of this package's modules, and so W&B's client, under a deadline."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from harness.system.errors import HarnessError
from harness.system.processes import ProcessGroup

_DEADLINE_S = 60


def call(module: str, request: dict[str, Any], env: dict[str, str]) -> Any:
    """The module is given the request and the path at which to leave its answer, both as JSON."""
    # An inherited id or service would merge every job into one run.
    inherited = ("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SERVICE", "WANDB_SWEEP_ID")
    env = {name: value for name, value in os.environ.items() if name not in inherited} | env
    env.setdefault("WANDB_ERROR_REPORTING", "false")
    with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as scratch:
        answer, log = Path(scratch, "answer"), Path(scratch, "log")
        arguments = [json.dumps(request), str(answer)]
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
