"""The entry point of `task=watch`, which runs the command and makes a result of what it did.

The command runs as if the harness were not there: on our terminal, and with our signals. This
process stays beside the job for its whole life, so it never imports torch.
"""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from harness.adapters.config import CustomConfig
from harness.config.schema import Config
from harness.config.secrets import without_secrets
from harness.loading.backends.config import TorchConfig
from harness.loading.component import ComponentConfig
from harness.report.comparison import compare
from harness.report.page import write_page
from harness.results.result import RESULT_FILE, Result
from harness.storage.outputs import free_path
from harness.system.errors import EXIT_FAILED, InputError, UnsupportedError
from harness.system.placement import Placement, launcher_placement
from harness.system.processes import kill, process_tree
from harness.system.script import Command, attaching_environment, require_command, start_command
from harness.tasks.job import Job
from harness.tasks.report import PAGE_FILE
from harness.tasks.watch.figures import TRACE_FILE, add_figures, write_trace
from harness.tasks.watch.files import STOP_FILE, Instructions, read_figures
from harness.tasks.watch.named_function import absolute_reference, explain_unseen

_WORKING_FOLDER = ".harness-watch"  # it is deleted whole, so its name must be no user's
_POLL_S = 0.2
_FIRST_SAVE_S = 2
_SAVING_SHARE = 0.005  # of one core, at most, goes to saving the result while the job runs
_STOPPING_S = 60  # that a job has to end by itself, once its ranks have been told to
_STARTING_S = 600  # that a job has to reach its first batch, under watch.seconds
_OTHER_TASKS_S = 30  # that rank 0 waits for the other tasks of an srun step
_CLOCK_SKEW_S = 60
_WATCHER = "harness.tasks.watch.attaching"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")
_TERMINATE_S = 10


def watch(task: ComponentConfig, job: Job) -> None:
    """Run the command to its end. Its exit status becomes the job's."""
    command, placement = require_command(), launcher_placement()
    folder = job.folder / _WORKING_FOLDER
    instructions = _instructions(job.config, placement, folder)
    if placement.world_size == 1:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    since = time.time() - _CLOCK_SKEW_S

    with _running(command, instructions) as process:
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
    )


@contextmanager
def _running(command: Command, instructions: Instructions) -> Iterator[subprocess.Popen[bytes]]:
    """Start the command on our terminal and files, and pass signals on to it within the block."""
    env = attaching_environment(_WATCHER, asdict(instructions), is_required=False)
    process = start_command(command, env=env, close_fds=False)

    def pass_on(number: int, frame: object) -> None:
        # The terminal sends Ctrl-C to the script too, and a second would cut its clean-up short.
        if not (signal.Signals(number).name in _FROM_KEYBOARD and _is_in_foreground()):
            process.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield process
    finally:
        process.wait()  # even a fault of ours must not leave the job without its signals
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    with suppress(OSError, AttributeError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _end_by_force(process: subprocess.Popen[bytes]) -> None:
    """Send the command SIGTERM, and kill whatever is left of it a little later."""
    tree: list[psutil.Process] = process_tree(process.pid)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TERMINATE_S)
    kill(tree)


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
            _end_by_force(process)


def _save_so_far(job: Job, folder: Path, since: float) -> None:
    """Write the result that stands if the harness is killed together with the job."""
    result = job.result.model_copy(deep=True)
    add_figures(result, read_figures(folder, since), folder)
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
    add_figures(result, processes, folder)
    if function := job.config.watch.function:
        result.warnings += explain_unseen(function, folder)
    if details := result.details.watch:
        trace, page = free_path(job.folder / TRACE_FILE), free_path(job.folder / PAGE_FILE)
        write_trace(processes, folder, trace)
        details.was_stopped = was_stopped
        details.trace, details.report = str(trace), str(page)
        results = {job.folder / RESULT_FILE: without_secrets(result)}
        write_page(compare(results), page)
    else:
        result.warnings.append(
            "No loader was seen to give a batch. Name the function that gives them with "
            "watch.function=file.py:name, or measure it with data=custom. A job can't be watched "
            "in a container of its own, under python -I, or if it sets PYTHONPATH anew."
        )
    shutil.rmtree(folder, ignore_errors=True)
