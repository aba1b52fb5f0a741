"""The entry point of `task=watch`, which runs the command and makes a result of what it did.

The command runs as if the harness were not there: on our terminal, and with our signals. This
process stays beside the job for its whole life, so it never imports torch.
"""

import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from harness.adapters.config import CustomConfig
from harness.config.schema import Config
from harness.config.secrets import without_secrets
from harness.loading.backends.config import TorchConfig
from harness.loading.component import ComponentConfig
from harness.report.changes_page import CHANGES_FILE, write_changes_page
from harness.results.baseline import Baseline, load_baseline
from harness.results.result import Result
from harness.storage.outputs import free_path
from harness.system.errors import (
    EXIT_AUDIT_FAILED,
    EXIT_SLOWER,
    DeadlineError,
    InputError,
    UnsupportedError,
)
from harness.system.placement import Placement, launcher_placement
from harness.system.script import attaching_environment, require_command
from harness.tasks.job import Job
from harness.tasks.speedscope import write_speedscope
from harness.tasks.watch.ending import (
    GRACE_S,
    STOP_NOW,
    Departure,
    EndingFolder,
    TimeLimit,
    end_command,
    hung_ranks,
    open_wait_s,
)
from harness.tasks.watch.figures import TRACE_FILE, add_figures, write_trace
from harness.tasks.watch.files import Instructions, ProcessFigures, read_figures
from harness.tasks.watch.live import NO_LOADER_REMEDY, LiveReport
from harness.tasks.watch.named_function import absolute_reference, explain_unseen
from harness.tasks.watch.signals import running_with_our_signals
from harness.verdicts.gate import apply_gate, fails_gate

_WORKING_FOLDER = ".harness-watch"  # it is deleted whole, so its name must be no user's
_POLL_S = 0.2
_OTHER_TASKS_S = 30  # that rank 0 waits for the other tasks of an srun step
_CLOCK_SKEW_S = 60
_WATCHER = "harness.tasks.watch.attaching"


class Ending(NamedTuple):
    """How the command ended."""

    status: int  # negative if a signal killed it, and 0 if that signal was ours
    was_stopped: bool = False  # by watch.steps or watch.seconds
    # The figures at the moment when we gave up on a job that did not stop by itself. Its ranks'
    # last figures would lack the waits that we cut short.
    when_forced: list[ProcessFigures] | None = None


def watch(task: ComponentConfig, job: Job) -> None:
    """Run the command to its end. Its exit status becomes the job's."""
    command, placement = require_command(), launcher_placement()
    folder = job.folder / _WORKING_FOLDER
    instructions = _instructions(job.config, placement, folder)
    location = job.config.baseline
    baseline = load_baseline(location, for_watch=True) if location else None
    if placement.world_size == 1:
        shutil.rmtree(folder, ignore_errors=True)
    EndingFolder(folder).create()
    since = time.time() - _CLOCK_SKEW_S

    env = attaching_environment(_WATCHER, asdict(instructions), is_required=False)
    with running_with_our_signals(command, env) as process:
        ending = _supervise(process, job, instructions, since)
        record_ending(job.result, ending)
        try:
            folder.mkdir(parents=True, exist_ok=True)  # the script may have deleted it
            with suppress(OSError):
                (folder / f"ended-{placement.rank}").touch()
            if placement.rank == 0:
                _wait_for_other_tasks(folder, placement.world_size)
                _conclude(job, folder, since, ending)
                if baseline:
                    _compare_with_baseline(job, baseline)
        except Exception as error:  # the script's exit status must stand
            job.result.warnings.append(f"The figures could not be put together: {error!r}.")


def _instructions(config: Config, placement: Placement, folder: Path) -> Instructions:
    data = config.data
    assert isinstance(data, CustomConfig)
    if placement.world_size == 1 and config.ranks * config.nodes > 1:
        raise InputError(
            "task=watch runs the command as it is. Leave ranks and nodes out, and start the ranks "
            "in it, as in: -- torchrun --nproc-per-node 8 train.py"
        )
    if not data.rebuild and config.backend.workers is not None:
        raise InputError("backend.workers changes the script's loader only with data.rebuild=true.")
    config.check_inputs()
    if data.rebuild and not isinstance(config.backend, TorchConfig):
        raise UnsupportedError(
            f"backend={config.backend.name} can't rebuild a script's DataLoader. Use "
            "backend=torch_loader."
        )
    rebuild = asdict(config.backend) if data.rebuild else None
    limits, function = config.watch, config.watch.function
    return Instructions(
        str(folder),
        limits.steps,
        limits.seconds,
        data.pick,
        rebuild,
        function=absolute_reference(function) if function else None,
        stall_s=limits.stall_s,
        task=placement.rank,
    )


def _supervise(
    process: subprocess.Popen[bytes], job: Job, instructions: Instructions, since: float
) -> Ending:
    """Report on the command until it ends, or until watch.steps or watch.seconds ends it."""
    folder = Path(instructions.folder)
    # Of several srun tasks that each run the harness, only the first reads the figures.
    live = LiveReport(job, folder, since, time.monotonic()) if instructions.task == 0 else None
    limit = TimeLimit(instructions.seconds) if instructions.seconds else None
    marks, departure, when_forced = EndingFolder(folder), Departure(), None
    while not _has_ended(process):
        now = time.monotonic()
        if live and departure.began is None:
            with suppress(Exception):  # whatever is wrong shows again at the end
                live.update(now)
            if limit and limit.is_stuck(live.processes, now):
                when_forced = live.processes
                marks.add(STOP_NOW)
        is_forced = when_forced is not None or marks.has(STOP_NOW)
        if departure.is_over(marks.stages(), is_forced, now):
            break
    if departure.is_overdue and when_forced is None:
        with suppress(Exception):
            when_forced = read_figures(folder, since)
    if not (stages := marks.stages()) and departure.began is None:
        return Ending(process.returncode)
    is_running = process.poll() is None
    is_rank = any(each.pid == process.pid for each in stages)
    end_command(process.pid if is_running else None, marks, instructions.task, departure.is_overdue)
    is_ended_by_us = is_running and (departure.is_overdue or not is_rank)
    return Ending(0 if is_ended_by_us else process.wait(), True, when_forced)


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_POLL_S)
    return process.returncode is not None


def record_ending(result: Result, ending: Ending) -> None:
    """Give the result the status, error or warning that this ending stands for."""
    if hung := hung_ranks(ending.when_forced or []):
        first = hung[0]
        others = f", and so had {len(hung) - 1:,} more" if len(hung) > 1 else ""
        message = (
            f"The job hung, and was ended: rank {first.rank} had waited {open_wait_s(first):,.0f} "
            f"s in next() for a batch of loader {first.waiting_for}{others}. To see where its "
            f"workers are, and on which sample, run it with watch.stall_s={GRACE_S // 2}."
        )
        result.fail(DeadlineError(message))
        return
    if ending.when_forced is not None:
        result.warnings.append(
            f"The job did not stop within {GRACE_S} s of its limit, and was ended by force."
        )
    if not (status := ending.status):
        return
    how = f"exited with status {status}"
    if status < 0:
        name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
        how = f"was killed by {name}"
    if ending.was_stopped:
        result.warnings.append(f"After it was told to stop, the command {how}.")
    else:
        result.status, result.error = "failed", f"The command {how}."
        result.exit_code = status if status > 0 else 128 - status  # as a shell gives it


def _wait_for_other_tasks(folder: Path, tasks: int) -> None:
    deadline = time.monotonic() + _OTHER_TASKS_S
    while len(list(folder.glob("ended-*"))) < tasks and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _conclude(job: Job, folder: Path, since: float, ending: Ending) -> None:
    result, processes = job.result, ending.when_forced or read_figures(folder, since)
    profiles = add_figures(result, processes, folder, job.folder)
    apply_gate(result.audit, gate := job.config.audit)
    if gate.strict and not result.exit_code and fails_gate(result.audit, gate):
        result.exit_code = EXIT_AUDIT_FAILED
    if function := job.config.watch.function:
        result.warnings += explain_unseen(function, folder)
    if details := result.details.watch:
        if result.status == "timeout":  # the batch that never came is in no stage's time
            result.details.bottleneck = result.details.diagnosis = None
            result.details.causes = [c for c in result.details.causes or [] if c.cause == "stall"]
            for loader in details.loaders:
                loader.bottleneck = loader.diagnosis = None
        trace = free_path(job.folder / TRACE_FILE)
        write_trace(processes, folder, trace)
        result.details.speedscope = write_speedscope(profiles, job.folder)
        details.was_stopped = ending.was_stopped
        details.trace = str(trace)
    else:
        result.warnings.append(f"No loader was seen to give a batch. {NO_LOADER_REMEDY}")
    shutil.rmtree(folder, ignore_errors=True)


def _compare_with_baseline(job: Job, baseline: Baseline) -> None:
    result = job.result
    if not result.details.watch:
        result.warnings.append("So there is nothing to compare with the baseline.")
        return
    redacted = without_secrets(result)  # as the baseline is, so that their lines match
    result.add(baseline.judge_watch(redacted, job.config.baseline_tolerance))
    verdict, changes = result.details.baseline, result.details.changes
    if verdict and verdict.slower and not result.exit_code:
        result.exit_code = EXIT_SLOWER
    assert changes
    page = free_path(job.folder / CHANGES_FILE)
    write_changes_page(baseline.result, redacted, changes, page)
    changes.report = str(page)
