"""Telling a stalled rank from a busy one, and finding the rank that made a trial fail."""

import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from harness.system.errors import DeadlineError, HarnessError
from harness.system.trace import files_being_read
from harness.trials.protocol import RankReport, RankStatus, TrialSpec

STALL_S = 300
_MOST_NAMED = 8
_PROGRESS_BYTES = 10**6  # more than an idle rank reads from /proc before the stall limit


@dataclass
class RankOutcome:
    """What a supervisor knows of one of its ranks."""

    rank: int
    log: Path
    status: RankStatus = field(default_factory=RankStatus)
    report: RankReport | None = None
    exit_code: int | None = None  # None if we had to end it
    exit_order: int = 0  # torch's launcher ends the other ranks after the first
    moved: float = 0  # when its status last changed, by the supervisor's clock
    is_late: bool = False
    is_blocked: bool = False  # silent past its budget, which is why the trial was ended
    files: list[str] = field(default_factory=list)
    stacks: str = ""
    memory_bytes: int = 0
    gpu_bytes: int = 0


def blame(outcomes: Sequence[RankOutcome], spec: TrialSpec) -> HarnessError | None:
    """Return the error of the rank that failed first, or None if all succeeded."""
    if all(outcome.report and not outcome.report.error for outcome in outcomes):
        return None
    several = len(outcomes) > 1
    errors = [
        (outcome, outcome.report.error, outcome.report.lost_peer)
        for outcome in outcomes
        if outcome.report and outcome.report.error
    ]

    for outcome, error, lost_peer in errors:
        if not lost_peer:
            return _error_of_rank(outcome, error, str(error), several)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.exit_order):
        if outcome.report is None and outcome.exit_code is not None:
            message = f"{_ending(outcome.exit_code)} while {outcome.status.stage}."
            if outcome.exit_code == -getattr(signal, "SIGKILL", 9):
                message += " If memory ran out, lower backend.workers or backend.memory_mb."
            return _error_of_rank(outcome, HarnessError(), f"{message} See {outcome.log}.", several)
    if any(outcome.is_late for outcome in outcomes):
        return _overdue(outcomes, spec)
    outcome, error, _ = errors[0]
    return _error_of_rank(outcome, error, str(error), several)


def _ending(exit_code: int) -> str:
    if exit_code < 0:
        name = next((s.name for s in signal.Signals if s == -exit_code), f"signal {-exit_code}")
        return f"The trial's process was killed by {name}"
    return f"The trial's process exited with status {exit_code}"


def _overdue(outcomes: Sequence[RankOutcome], spec: TrialSpec) -> HarnessError:
    """Return the error for a trial that ran out of time, charged to the rank furthest behind."""
    unfinished = [outcome for outcome in outcomes if outcome.report is None] or list(outcomes)
    # Ranks that wait at a meeting are not the cause, unless one of them is frozen there: then it
    # has not answered our request for its stacks.
    frozen = [outcome for outcome in unfinished if outcome.status.pid and not outcome.stacks]
    absent = [outcome for outcome in unfinished if not outcome.status.is_waiting]
    blocked = [outcome for outcome in unfinished if outcome.is_blocked]
    culprits = blocked or frozen or absent or unfinished
    first = min(culprits, key=lambda outcome: outcome.status.stage_number)
    key = "measure.timeout_s"
    if blocked and spec.budget_key:
        key = spec.budget_key.partition("=")[0]
        limit = f"The loader still gave no answer when {spec.budget_key} had run out,"
    elif spec.timeout_s:
        limit = f"The trial passed its deadline, measure.timeout_s={spec.timeout_s:g},"
    else:
        limit = f"The trial made no progress for {STALL_S} s"
    message = f"{limit} while {first.status.stage}."
    if len(culprits) > 1:
        behind = ", ".join(str(outcome.rank) for outcome in culprits[:_MOST_NAMED])
        message += f" Ranks {behind} were behind."
    message += f" If it is only slow, raise {key}."
    error = DeadlineError()
    if first.stacks:
        error.details = {"stacks": first.stacks}
        message += " If it hung, see details.stacks in result.json."
    return _error_of_rank(first, error, message, several=len(outcomes) > 1)


def _error_of_rank(
    outcome: RankOutcome, cause: HarnessError, message: str, several: bool
) -> HarnessError:
    """Return an error like `cause` that names the rank and the files that it was reading."""
    if outcome.files and cause.exit_code == HarnessError.exit_code:
        message += f"\nBeing read: {', '.join(outcome.files[:_MOST_NAMED])}"
    error = HarnessError(f"Rank {outcome.rank}: {message}" if several else message)
    error.status, error.exit_code = cause.status, cause.exit_code
    error.details = {**cause.details, "failed_rank": outcome.rank}
    return error


class LongReads:
    """Watches, from outside, the bytes read by ranks that have said that they are reading.

    DALI opens every video of a folder in one call that holds the GIL, and that may take an hour.
    """

    def __init__(self) -> None:
        self._bytes: dict[int, int] = {}  # by process, when it last made progress

    def have_progressed(self, outcomes: Mapping[Path, RankOutcome]) -> bool:
        """Say whether any such rank has read more since this last said so."""
        for folder, outcome in outcomes.items():
            pid = outcome.status.pid
            if not pid or not files_being_read(folder):
                continue
            with suppress(psutil.Error, AttributeError):  # only Linux counts `read_chars`
                read = psutil.Process(pid).io_counters().read_chars
                if read >= self._bytes.setdefault(pid, read) + _PROGRESS_BYTES:
                    self._bytes[pid] = read
                    return True
        return False
