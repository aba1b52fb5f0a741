"""Runs one trial in fresh processes and watches it from outside, where no hang can reach."""

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from harness.results.record import Trial
from harness.system import trace
from harness.system.cores import SINGLE_THREADED
from harness.system.errors import HarnessError
from harness.system.gpus import gpu_memory_bytes
from harness.system.notes import Notes
from harness.system.processes import ProcessGroup, memory_bytes, process_tree
from harness.system.progress import Progress
from harness.trials.blame import STALL_S, Outcome, blame
from harness.trials.protocol import (
    EXITS_FILE,
    REPORT_FILE,
    SPEC_FILE,
    STAGES,
    Heartbeat,
    Report,
    TrialSpec,
    receive,
    send,
)
from harness.trials.supervisor_group import SupervisorGroup

_POLL_S = 0.25
_SAMPLING_SHARE = 0.005  # of one core, at most, goes to sampling memory


def run_ranks(
    spec: TrialSpec, supervisors: SupervisorGroup, logs: Path, progress: Progress, title: str
) -> list[Outcome]:
    """What came of every rank, or a HarnessError that names the one at fault."""
    logs.mkdir(exist_ok=True)
    whose = (
        "" if len(supervisors.ranks) == supervisors.world_size else f"-rank-{supervisors.ranks[0]}"
    )
    log = logs / f"trial-{spec.repeat}{whose}.log"
    spec = replace(spec, store=supervisors.next_store())
    with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as scratch:
        own = _supervise(spec, supervisors, Path(scratch), log, _Titled(progress, title))
    outcomes = [outcome for supervised in supervisors.all_gather(own) for outcome in supervised]
    if error := blame(outcomes, spec.measure.timeout_s):
        raise error
    return outcomes


def run_trial(
    spec: TrialSpec, supervisors: SupervisorGroup, logs: Path, progress: Progress, title: str
) -> tuple[Trial, Notes]:
    outcomes = run_ranks(spec, supervisors, logs, progress, title)
    report = outcomes[0].report
    assert report and report.trial
    for figures, outcome in zip(report.trial.ranks, outcomes, strict=True):
        figures.peak_pss_mb = outcome.memory_bytes / 1e6 or None
        figures.peak_gpu_mb = outcome.gpu_bytes / 1e6 or None
    return report.trial, report.notes


class _Titled(Progress):
    def __init__(self, progress: Progress, title: str) -> None:
        self._progress, self._title = progress, title

    def update(self, activity: str, done: float, total: float | None) -> None:
        self._progress.update(f"{self._title}: {activity}", done, total)


def _supervise(
    spec: TrialSpec, supervisors: SupervisorGroup, folder: Path, log: Path, progress: Progress
) -> list[Outcome]:
    send(folder / SPEC_FILE, spec)
    outcomes = {folder / str(rank): Outcome(rank, log) for rank in supervisors.ranks}
    for rank_folder in outcomes:
        rank_folder.mkdir()
    # A user's loader must run with the threads that it has in their own job.
    env = ({} if spec.loader.data.name == "custom" else SINGLE_THREADED) | os.environ
    if len(outcomes) == 1:
        group = ProcessGroup("harness.trials.rank", [str(folder)], log, env)
    else:
        group = ProcessGroup("harness.trials.elastic", [str(folder), str(len(outcomes))], log, env)
    try:
        exit_code, late = _watch(spec, supervisors, group, outcomes, progress)
        if exit_code != 0:
            supervisors.abort_trial()
        if exit_code is None:
            for rank_folder, outcome in outcomes.items():
                trace.request_stacks(rank_folder, process_tree(outcome.beat.pid))
            time.sleep(_POLL_S)
        exits = receive(folder / EXITS_FILE)
        for rank_folder, outcome in outcomes.items():
            outcome.late = late
            outcome.exit_code = exits.get(outcome.rank) if exits else exit_code
            outcome.exit_order = [*(exits or ()), outcome.rank].index(outcome.rank)
            outcome.files = trace.files_being_read(rank_folder)
            outcome.stacks = trace.dumped_stacks(rank_folder)
            outcome.report = receive(rank_folder / REPORT_FILE)
            if _is_over_memory(spec, outcomes):
                limit = f"The trial took more than its limit of {spec.memory_mb:,.0f} MB."
                outcome.report = Report(error=HarnessError(limit))
            if outcome.report:
                outcome.memory_bytes = max(outcome.memory_bytes, outcome.report.memory_bytes or 0)
    finally:
        group.end(Heartbeat.read(rank_folder).pid for rank_folder in outcomes)
    return list(outcomes.values())


def _watch(
    spec: TrialSpec,
    supervisors: SupervisorGroup,
    group: ProcessGroup,
    outcomes: dict[Path, Outcome],
    progress: Progress,
) -> tuple[int | None, bool]:
    """The processes' exit code, or None if they must be ended; and whether time ran out."""
    began = moved = sample_at = time.monotonic()
    while True:
        exit_code = group.wait(_POLL_S)
        now = time.monotonic()
        for folder, outcome in outcomes.items():
            beat = Heartbeat.read(folder)
            moved = moved if beat == outcome.beat else now
            outcome.beat = beat
        if exit_code is not None or supervisors.trial_aborted():
            return exit_code, False
        timeout_s = spec.measure.timeout_s
        if now > (began + timeout_s if timeout_s else moved + STALL_S):
            return None, True
        beat = min((outcome.beat for outcome in outcomes.values()), key=lambda beat: beat.stage)
        progress.update(STAGES[beat.stage], min(beat.done, 0.99), 1)
        if now >= sample_at and beat.stage:
            for outcome in outcomes.values():
                _sample_memory(outcome)
            sample_at = now + (time.monotonic() - now) / _SAMPLING_SHARE
            if _is_over_memory(spec, outcomes):
                return None, False


def _is_over_memory(spec: TrialSpec, outcomes: dict[Path, Outcome]) -> bool:
    held = sum(outcome.memory_bytes for outcome in outcomes.values())
    return spec.memory_mb is not None and held > 1e6 * spec.memory_mb


def _sample_memory(outcome: Outcome) -> None:
    pids = [process.pid for process in process_tree(outcome.beat.pid)]
    outcome.memory_bytes = max(outcome.memory_bytes, memory_bytes(pids) or 0)
    outcome.gpu_bytes = max(outcome.gpu_bytes, gpu_memory_bytes(pids) or 0)
