"""Finding which rank a failed trial's trouble began with. The others only fail after it."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.system.errors import DeadlineError, HarnessError
from harness.trials.protocol import STAGES, Beat, Report

STALL_S = 300
_NAMED = 8


@dataclass
class Outcome:
    """What a supervisor knows of one of its ranks."""

    rank: int
    log: Path
    beat: Beat = field(default_factory=Beat)
    report: Report | None = None
    exit_code: int | None = None  # None if we had to end it
    exit_order: int = 0  # torch's launcher ends the other ranks after the first
    late: bool = False
    files: list[str] = field(default_factory=list)
    stacks: str = ""
    memory_bytes: int = 0
    gpu_bytes: int = 0


def blame(outcomes: Sequence[Outcome], timeout_s: float | None) -> HarnessError | None:
    if all(outcome.report and not outcome.report.error for outcome in outcomes):
        return None
    several = len(outcomes) > 1
    errors = [
        (o, o.report.error, o.report.lost_peer) for o in outcomes if o.report and o.report.error
    ]

    for outcome, error, lost_peer in errors:
        if not lost_peer:
            return _charge(outcome, error, str(error), several)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.exit_order):
        if outcome.report is None and outcome.exit_code is not None:
            message = f"{_ending(outcome.exit_code)} while {STAGES[outcome.beat.stage]}."
            if outcome.exit_code == -getattr(signal, "SIGKILL", 9):
                message += " If memory ran out, lower backend.workers or backend.memory_mb."
            return _charge(outcome, HarnessError(), f"{message} See {outcome.log}.", several)
    if any(outcome.late for outcome in outcomes):
        return _overdue(outcomes, timeout_s)
    outcome, error, _ = errors[0]
    return _charge(outcome, error, str(error), several)


def _ending(exit_code: int) -> str:
    if exit_code < 0:
        name = next((s.name for s in signal.Signals if s == -exit_code), f"signal {-exit_code}")
        return f"The trial's process was killed by {name}"
    return f"The trial's process exited with status {exit_code}"


def _overdue(outcomes: Sequence[Outcome], timeout_s: float | None) -> HarnessError:
    unfinished = [o for o in outcomes if o.report is None] or list(outcomes)
    # Ranks that wait at a meeting are not the cause, unless one of them is frozen there: then it
    # has not answered our request for its stacks.
    frozen = [o for o in unfinished if o.beat.pid and not o.stacks]
    absent = [o for o in unfinished if not o.beat.meeting]
    culprits = frozen or absent or unfinished
    first = min(culprits, key=lambda outcome: outcome.beat.stage)
    limit = (
        f"The trial passed its deadline, measure.timeout_s={timeout_s:g},"
        if timeout_s
        else f"The trial made no progress for {STALL_S} s"
    )
    message = f"{limit} while {STAGES[first.beat.stage]}."
    if len(culprits) > 1:
        message += f" Ranks {', '.join(str(o.rank) for o in culprits[:_NAMED])} were behind."
    message += " If it is only slow, raise measure.timeout_s."
    error = DeadlineError()
    if first.stacks:
        error.details = {"stacks": first.stacks}
        message += " If it hung, see details.stacks in result.json."
    return _charge(first, error, message, several=len(outcomes) > 1)


def _charge(outcome: Outcome, cause: HarnessError, message: str, several: bool) -> HarnessError:
    """An error like `cause`, with the rank and the files that it was reading."""
    if outcome.files and cause.exit_code == HarnessError.exit_code:
        message += f"\nBeing read: {', '.join(outcome.files[:_NAMED])}"
    error = HarnessError(f"Rank {outcome.rank}: {message}" if several else message)
    error.status, error.exit_code = cause.status, cause.exit_code
    error.details = {**cause.details, "failed_rank": outcome.rank}
    return error
