"""Runs one trial on every rank, and watches it from outside, where no hang can reach."""

import os
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from harness.storage.outputs import LOG_HEADER, free_path
from harness.system import trace
from harness.system.errors import HarnessError
from harness.system.gpus import gpu_memory_bytes
from harness.system.processes import ProcessGroup, memory_bytes, process_tree
from harness.system.progress import Progress
from harness.system.resources import SINGLE_THREADED
from harness.trials.blame import STALL_S, LongReads, RankOutcome, blame
from harness.trials.protocol import (
    EXITS_FILE,
    REPORT_FILE,
    SPEC_FILE,
    AwakeClock,
    Heartbeat,
    RankReport,
    TrialSpec,
    receive,
    send,
)
from harness.trials.script_job import ScriptJob
from harness.trials.supervisor_group import SupervisorGroup

_POLL_S = 0.25
_STILL_S = 2  # the other supervisors are not looked at until the ranks have stood still this long
_GRACE_S = 10  # for a step that is in progress when its budget ends, beyond the usual pauses
_SAMPLING_SHARE = 0.005  # of one core, at most, goes to sampling memory


class RankResult(NamedTuple):
    """What the function returned on one rank, and the most memory that the rank held."""

    value: Any
    memory_bytes: int  # 0 where the system doesn't say
    gpu_bytes: int


def run_trial(
    spec: TrialSpec,
    supervisors: SupervisorGroup,
    logs: Path,
    progress: Progress,
    script: ScriptJob | None = None,
) -> list[RankResult]:
    """Run the function on every rank, and return what each gave, in order of rank.

    The ranks are the `script`'s, or else fresh processes.
    If any rank fails, this raises a HarnessError that names the one at fault.
    """
    spec = replace(spec, store=supervisors.next_store())
    if script:
        folder, store = script.new_trial()
        spec = replace(spec, store=spec.store or store)
        by_folder = _announce(spec, folder, script.ranks, script.log)
        local_outcomes = _supervise(spec, supervisors, folder, script, by_folder, progress)
    else:
        local_outcomes = _run_in_fresh_processes(spec, supervisors, logs, progress)
    outcomes = list(chain(*supervisors.all_gather(local_outcomes)))
    if error := blame(outcomes, spec):
        raise error
    return [
        RankResult(outcome.report.value, outcome.memory_bytes, outcome.gpu_bytes)
        for outcome in outcomes
        if outcome.report
    ]


def _run_in_fresh_processes(
    spec: TrialSpec, supervisors: SupervisorGroup, logs: Path, progress: Progress
) -> list[RankOutcome]:
    logs.mkdir(exist_ok=True)
    has_all_ranks = len(supervisors.ranks) == supervisors.world_size
    suffix = "" if has_all_ranks else f"-rank-{supervisors.ranks[0]}"
    log = free_path(logs / f"trial-{spec.number}{suffix}.log")
    log.write_text(LOG_HEADER)
    env = (SINGLE_THREADED if spec.single_threaded else {}) | os.environ
    with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as scratch:
        outcomes = _announce(spec, Path(scratch), supervisors.ranks, log)
        if len(outcomes) == 1:
            group = ProcessGroup("harness.trials.rank", [scratch], log, env)
        else:
            group = ProcessGroup("harness.trials.elastic", [scratch, str(len(outcomes))], log, env)
        return _supervise(spec, supervisors, Path(scratch), group, outcomes, progress)


def _announce(
    spec: TrialSpec, folder: Path, ranks: Iterable[int], log: Path
) -> dict[Path, RankOutcome]:
    """Lay out the trial's folder, and return a blank outcome for each rank by its subfolder."""
    outcomes = {folder / str(rank): RankOutcome(rank, log) for rank in ranks}
    for rank_folder in outcomes:
        rank_folder.mkdir()
    send(folder / SPEC_FILE, spec)
    return outcomes


def _supervise(
    spec: TrialSpec,
    supervisors: SupervisorGroup,
    folder: Path,
    group: ProcessGroup | ScriptJob,
    outcomes: dict[Path, RankOutcome],
    progress: Progress,
) -> list[RankOutcome]:
    """Watch this supervisor's ranks to the trial's end, and leave none of them running it."""
    try:
        exit_code, late = _watch(spec, supervisors, group, outcomes, progress)
        if exit_code != 0:
            supervisors.abort_trial()
        if exit_code is None:
            for rank_folder, outcome in outcomes.items():
                trace.request_stacks(rank_folder, process_tree(outcome.status.pid))
            time.sleep(_POLL_S)
        exits = receive(folder / EXITS_FILE)
        for rank_folder, outcome in outcomes.items():
            outcome.is_late = late
            outcome.exit_code = exits.get(outcome.rank) if exits else exit_code
            outcome.exit_order = [*(exits or ()), outcome.rank].index(outcome.rank)
            outcome.files = trace.files_being_read(rank_folder)
            outcome.stacks = trace.dumped_stacks(rank_folder)
            outcome.report = receive(rank_folder / REPORT_FILE)
            if _is_over_memory(spec, outcomes):
                limit = f"The trial took more than its limit of {spec.memory_mb:,.0f} MB."
                outcome.report = RankReport(error=HarnessError(limit))
            if outcome.report:
                outcome.memory_bytes = max(outcome.memory_bytes, outcome.report.memory_bytes)
    finally:
        group.end(Heartbeat.read(rank_folder).pid for rank_folder in outcomes)
    return list(outcomes.values())


def _watch(
    spec: TrialSpec,
    supervisors: SupervisorGroup,
    group: ProcessGroup | ScriptJob,
    outcomes: dict[Path, RankOutcome],
    progress: Progress,
) -> tuple[int | None, bool]:
    """Wait for the ranks, while drawing their progress and sampling their memory.

    Return their exit code, or None if they must be ended, and whether time ran out.
    """
    clock = AwakeClock()
    began = moved = sample_at = clock.now()
    longest_pause_s = 0.0
    long_reads = LongReads()
    while True:
        exit_code = group.wait(min(_POLL_S, spec.timeout_s or _POLL_S))
        now = clock.now()
        for folder, outcome in outcomes.items():
            status = Heartbeat.read(folder)
            if status != outcome.status:
                if outcome.status.stage_number:
                    longest_pause_s = max(longest_pause_s, now - outcome.moved)
                moved = outcome.moved = now
            outcome.status = status
        if exit_code is not None or supervisors.trial_aborted():
            return exit_code, False
        # A lost node closes no connection, so the ranks here would wait for it until the deadline.
        if now > moved + _STILL_S and supervisors.has_lost_follower():
            return None, False
        if now > moved + STALL_S / 2 and long_reads.have_progressed(outcomes):
            moved = now
        timeout_s = spec.timeout_s
        if now > (began + timeout_s if timeout_s else moved + STALL_S):
            return None, True
        silent_since = now - _GRACE_S - 2 * longest_pause_s
        if spec.budget_key and _mark_blocked(outcomes.values(), silent_since):
            return None, True
        status = min(
            (outcome.status for outcome in outcomes.values()),
            key=lambda status: status.stage_number,
        )
        progress.update(f"{spec.title}: {status.stage}", min(status.done, 0.99), 1)
        if now >= sample_at and status.stage_number:
            for outcome in outcomes.values():
                _sample_memory(outcome)
            sample_at = now + (clock.now() - now) / _SAMPLING_SHARE
            if _is_over_memory(spec, outcomes):
                return None, False


def _mark_blocked(outcomes: Iterable[RankOutcome], silent_since: float) -> bool:
    """Mark the ranks that are overdue and have long been silent, and say whether there are any."""
    found = False
    for outcome in outcomes:
        is_silent = outcome.moved < silent_since and not outcome.status.is_waiting
        outcome.is_blocked = is_silent and time.time() > outcome.status.due
        found |= outcome.is_blocked
    return found


def _is_over_memory(spec: TrialSpec, outcomes: dict[Path, RankOutcome]) -> bool:
    held = sum(outcome.memory_bytes for outcome in outcomes.values())
    return spec.memory_mb is not None and held > 1e6 * spec.memory_mb


def _sample_memory(outcome: RankOutcome) -> None:
    pids = [process.pid for process in process_tree(outcome.status.pid)]
    outcome.memory_bytes = max(outcome.memory_bytes, memory_bytes(pids) or 0)
    outcome.gpu_bytes = max(outcome.gpu_bytes, gpu_memory_bytes(pids) or 0)
