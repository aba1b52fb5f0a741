"""The shell command that repeats a run."""

import re
import shlex

from harness.results.record import Result
from harness.results.settings import launched_ranks

_NEEDLESS_QUOTES = re.compile(r"^([\w.]+=)'(/[^',\\]*)'$")


def command_of(result: Result) -> str:
    words = [
        _NEEDLESS_QUOTES.sub(r"\1\2", override)
        for override in result.overrides
        if not override.startswith(("resume=", "parallel="))
    ]
    ranks = launched_ranks(result)
    start = ["torchrun", f"--nproc-per-node={ranks}"] if ranks else ["python"]
    return shlex.join([*start, "-m", "harness", *words])
