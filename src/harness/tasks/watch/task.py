"""The entry point of `task=watch`, which runs the command and makes a result of what it did."""

import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from harness.adapters.config import CustomConfig
from harness.adapters.loader_settings import worker_settings
from harness.config.schema import Config
from harness.config.secrets import without_secrets
from harness.loading.component import ComponentConfig
from harness.report.comparison import compare
from harness.report.page import write_page
from harness.results.details import WatchDetails
from harness.results.result import RESULT_FILE, Result
from harness.storage.outputs import free_path
from harness.system.errors import EXIT_FAILED, InputError
from harness.system.notes import Notes
from harness.system.placement import Placement, launcher_placement
from harness.system.script import require_command
from harness.tasks.bench.caveats import shared_machine
from harness.tasks.job import Job
from harness.tasks.report import PAGE_FILE
from harness.tasks.watch.checks import audit_loader
from harness.tasks.watch.command import end_by_force, running
from harness.tasks.watch.figures import loader_result, summary_of
from harness.tasks.watch.files import STOP_FILE, Instructions, ProcessFigures, read_figures
from harness.tasks.watch.loaders import loaders_of_job
from harness.tasks.watch.trace import TRACE_FILE, write_trace

_WORKING_FOLDER = ".harness-watch"  # it is deleted whole, so its name must be no user's
_POLL_S = 0.2
_FIRST_SAVE_S = 2
_SAVING_SHARE = 0.005  # of one core, at most, goes to saving the result while the job runs
_STOPPING_S = 60  # that a job has to end by itself, once its ranks have been told to
_STARTING_S = 600  # that a job has to reach its first batch, under watch.seconds
_OTHER_TASKS_S = 30  # that rank 0 waits for the other tasks of an srun step
_CLOCK_SKEW_S = 60


def watch(task: ComponentConfig, job: Job) -> None:
    """Run the command to its end. Its exit status becomes the job's."""
    command, placement = require_command(), launcher_placement()
    folder = job.folder / _WORKING_FOLDER
    instructions = _instructions(job.config, placement, folder)
    if placement.world_size == 1:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    since = time.time() - _CLOCK_SKEW_S

    with running(command, instructions) as process:
        _wait_for_job(process, job, instructions, since, is_leader=placement.rank == 0)
    result, was_stopped = job.result, (folder / STOP_FILE).exists()
    _record_ending(result, process.returncode, was_stopped)
    try:
        (folder / f"ended-{placement.rank}").touch()
        if placement.rank == 0:
            _wait_for_other_tasks(folder, placement.world_size)
            _conclude(job, folder, since, was_stopped)
    except Exception as error:  # the script's exit status must stand
        result.warnings.append(f"The figures could not be put together: {error!r}.")


def _instructions(config: Config, placement: Placement, folder: Path) -> Instructions:
    data = config.data
    assert isinstance(data, CustomConfig)
    if placement.world_size == 1 and config.ranks * config.nodes > 1:
        raise InputError(
            "task=watch runs the command as it is. Leave ranks and nodes out, and start the ranks "
            "in it, as in: -- torchrun --nproc-per-node 8 train.py"
        )
    if config.baseline:
        raise InputError("task=watch takes no baseline. Compare its runs with task=report.")
    if not data.rebuild and config.backend.workers is not None:
        raise InputError("backend.workers changes the script's loader only with data.rebuild=true.")
    config.check_inputs()
    rebuild = worker_settings(config)._asdict() if data.rebuild else None
    return Instructions(str(folder), config.watch.steps, config.watch.seconds, data.pick, rebuild)


def _wait_for_job(
    process: subprocess.Popen[bytes],
    job: Job,
    instructions: Instructions,
    since: float,
    is_leader: bool,
) -> None:
    """Wait for the command, save a result now and then, and end a job that won't stop when told."""
    folder, began = Path(instructions.folder), time.monotonic()
    save_at, end_at, has_begun = began + _FIRST_SAVE_S, None, False
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_S)
            return
        now = time.monotonic()
        if is_leader and now >= save_at:
            with suppress(Exception):  # whatever is wrong shows again at the end
                _save_so_far(job, folder, since)
            took = time.monotonic() - now
            save_at = now + max(took / _SAVING_SHARE, min(60, (now - began) / 4), _FIRST_SAVE_S)
        if seconds := instructions.seconds:
            if not has_begun and any(folder.glob("*.json")):
                has_begun, end_at = True, now + seconds + _STOPPING_S
            end_at = end_at or began + seconds + _STARTING_S
        if (instructions.steps or seconds) and (folder / STOP_FILE).exists():
            end_at = min(end_at or now + _STOPPING_S, now + _STOPPING_S)
        if end_at and now > end_at:
            with suppress(OSError):
                (folder / STOP_FILE).touch()
            end_by_force(process)


def _save_so_far(job: Job, folder: Path, since: float) -> None:
    """Write the result that stands if the harness is killed together with the job."""
    result = job.result.model_copy(deep=True)
    _add_figures(result, read_figures(folder, since), folder)
    result.status, result.exit_code = "failed", EXIT_FAILED
    result.error = "The job was still running when this was written, or was killed soon after."
    without_secrets(result).write(job.folder)


def _record_ending(result: Result, status: int, was_stopped: bool) -> None:
    """Record how the command ended. `status` is negative if a signal killed it."""
    if not status:
        return
    ending = f"exited with status {status}"
    if status < 0:
        name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
        ending = f"was killed by {name}"
    if was_stopped:
        result.warnings.append(f"After it was told to stop, the command {ending}.")
    else:
        result.status, result.error = "failed", f"The command {ending}."
        result.exit_code = status if status > 0 else 128 - status  # as a shell gives it


def _wait_for_other_tasks(folder: Path, tasks: int) -> None:
    deadline = time.monotonic() + _OTHER_TASKS_S
    while len(list(folder.glob("ended-*"))) < tasks and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _conclude(job: Job, folder: Path, since: float, was_stopped: bool) -> None:
    result, processes = job.result, read_figures(folder, since)
    _add_figures(result, processes, folder)
    if details := result.details.watch:
        trace, page = free_path(job.folder / TRACE_FILE), free_path(job.folder / PAGE_FILE)
        write_trace(processes, folder, trace)
        details.was_stopped = was_stopped
        details.trace, details.report = str(trace), str(page)
        results = {job.folder / RESULT_FILE: without_secrets(result)}
        write_page(compare(results), page)
    else:
        result.warnings.append(
            "No torch DataLoader was seen to give a batch. To measure another kind of loader, name "
            "it with data=custom data.target=file.py:name. A job can't be watched in a container "
            "of its own, under python -I, or if it sets PYTHONPATH anew."
        )
    shutil.rmtree(folder, ignore_errors=True)


def _add_figures(result: Result, processes: list[ProcessFigures], folder: Path) -> None:
    """Give the result the figures of the loader that gave most batches, and list all loaders."""
    result.add(Notes(warnings=[warning for each in processes for warning in each.warnings]))
    if not (loaders := loaders_of_job(processes)):
        return
    world_size = result.env["world_size"] = max(process.world_size for process in processes)
    seen = len({process.rank for process in processes})
    if seen < world_size:
        result.warnings.append(
            f"Only {seen} of {world_size} ranks were seen to iterate a loader. If the others did, "
            "set hydra.run.dir to a folder that all nodes share."
        )
    busiest = max(loaders, key=lambda ranks: max(loader.batches for _, loader in ranks))
    results = [
        loader_result(ranks, audit_loader(ranks, folder, seen == world_size, ranks is busiest))
        for ranks in loaders
    ]
    summaries = list(map(summary_of, loaders, results))
    main, main_summary = results[loaders.index(busiest)], summaries[loaders.index(busiest)]

    result.metrics, result.trials = main.metrics, main.trials
    result.audit = main.audit.model_copy(deep=True)
    result.add(Notes(main.details.model_dump(), [w for each in results for w in each.warnings]))
    result.add(Notes(warnings=list(shared_machine(main.trials)) if main.trials else []))
    for summary, other in zip(summaries, results, strict=True):
        for finding in other.audit.findings if other is not main else ():
            finding.message = f"In loader {summary.number}: {finding.message}"
            result.audit.findings.append(finding)
        if other.audit.verdict == "fail":
            result.audit.verdict = "fail"
    result.details.watch = WatchDetails(main=main_summary.number, loaders=summaries)
