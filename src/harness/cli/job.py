"""The life of one job: run its task, then write, show and publish the result.

A task that measures leaves a result whatever happens, even an error, Ctrl-C, SIGTERM or SIGHUP.
"""

import io
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import fields
from pathlib import Path
from types import FrameType
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from harness.cli.config_files import arguments_to_repeat
from harness.cli.slurm import TIME_LIMIT_MESSAGE
from harness.config.compose import drop_unknown_keys, resolved, to_settings
from harness.config.schema import Config
from harness.config.secrets import redact, secret_values, typed_command, without_secrets
from harness.config.settings import SHOWING_TASKS, WandbConfig
from harness.report.job_page import page_path, write_job_page
from harness.report.summary import print_summary, print_wandb, print_warnings
from harness.report.terminal import TerminalProgress, print_error
from harness.report.wandb.publish import publish_result
from harness.results.details import SweepJob
from harness.results.result import RESULT_FILE, Result
from harness.results.settings import (
    REBUILT_SETTINGS,
    describe_environment,
    is_loader_setting,
    keys_of,
)
from harness.storage.outputs import is_replaceable, remove_if_ours
from harness.system.errors import DeadlineError, InputError
from harness.system.placement import is_local_size_unknown, launcher_placement
from harness.tasks.job import Job
from harness.trials.supervisor_group import SupervisorGroup

_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def run_job(composed: DictConfig, sweep: SweepJob | None = None) -> int:
    """Run one job for Hydra, and return its exit status. `sweep` is its place in our sweep."""
    if composed.task.name in SHOWING_TASKS:
        config = to_settings(composed)
        config.task.build(config, Path(HydraConfig.get().runtime.output_dir))
        return 0
    run = JobRun(composed, sweep)
    output = _beside_a_script() if composed.task.name == "watch" else nullcontext()
    with output, interruptible(), _noting_suspension(run.result):
        run.attempt(lambda job: job.config.task.build(job))
        exit_code = run.finish()
    if run.may_be_requeued:
        # Slurm may be about to requeue the job. If we returned, submitit would call it finished.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    return exit_code


class JobRun:
    """A job that measures: work is attempted on it, and then it is finished, once.

    Create it while Hydra is running the job. `keeps_logs` is for one that is resumed.
    """

    def __init__(
        self, composed: DictConfig, sweep: SweepJob | None = None, keeps_logs: bool = False
    ) -> None:
        hydra = HydraConfig.get()
        self.result = Result(overrides=arguments_to_repeat(hydra), cwd=hydra.runtime.cwd)
        self.may_be_requeued = False
        self._composed, self._keeps_logs = composed, keeps_logs
        self._folder = Path(hydra.runtime.output_dir).absolute()
        self._is_leader = launcher_placement().rank == 0
        self._progress = TerminalProgress(quiet=not self._is_leader)
        self._supervisors = SupervisorGroup(1)  # stands in if the job fails before it has a group
        self._job: Job | None = None
        # A mistyped command is no W&B run, but a sweep has a run for each job.
        self._is_logged = hydra.mode == RunMode.MULTIRUN
        if sweep:
            self.result.details.sweep = sweep.model_copy()
        elif self._is_logged:  # under one of Hydra's other sweepers
            name = sweep_name(Path(hydra.sweep.dir))
            self.result.details.sweep = SweepJob(name=name, label=hydra.job.name)

    def attempt(self, work: Callable[[Job], None]) -> bool:
        """Do some work, and say whether it succeeded. If not, the result records why."""
        try:
            self._job = self._job or self._set_up()
            with closing(self._progress):
                work(self._job)
            details = self.result.details
            if details.as_is and details.sweep:  # only its trial shows what a target gives
                require_swept_keys_apply(self._composed, details.sweep.label)
            return True
        except KeyboardInterrupt as interruption:
            under_submitit = "SUBMITIT_EXECUTOR" in os.environ
            self.may_be_requeued = under_submitit and isinstance(interruption, Terminated)
            self.result.fail(self._supervisors.explain_interruption() or interruption)
        except Exception as error:
            # submitit raises this from a signal handler, shortly before the time limit.
            out_of_time = type(error).__name__ == "UncompletedJobError"
            self.result.fail(DeadlineError(TIME_LIMIT_MESSAGE) if out_of_time else error)
        return False

    def finish(self) -> int:
        """Write, show and publish the result, and return the job's exit status."""
        try:
            if self._is_leader:
                self._publish()
        except (Exception, KeyboardInterrupt) as error:
            if self._composed.task.name != "watch":  # whose exit status is the script's
                raise
            print_error(f"The result could not be saved. {error}")
        return self._supervisors.leave(self.result)

    def _publish(self) -> None:
        self._avoid_users_result()
        self.result = save_and_show(self.result, self._folder)
        if self._is_logged and not self.may_be_requeued:
            send_to_wandb(self.result, self._folder)

    def _avoid_users_result(self) -> None:
        """Move to a subfolder if the user's code has written its own result.json meanwhile."""
        if not is_replaceable(theirs := self._folder / RESULT_FILE):
            remove_if_ours(page_path(self.result, self._folder))  # it says that the job is running
            self._folder = Path(tempfile.mkdtemp(prefix="harness-", dir=self._folder))
            self._folder.chmod(theirs.parent.stat().st_mode)
            self.result.warnings.append(
                f"Another program wrote {theirs}, so this result is in {self._folder}."
            )

    def _set_up(self) -> Job:
        result = self.result
        result.config = resolved(self._composed)
        config = to_settings(self._composed)
        self._is_logged = True
        for key in drop_unknown_keys(config):
            result.warnings.append(f"{key} is not a setting of the harness, which ignores it.")
        if self._is_leader and not self._keeps_logs:
            _clear_earlier_attempt(self._folder)
        self._supervisors = _supervisor_group(config)
        result.env = describe_environment(self._supervisors.world_size)
        return Job(config, self._folder, self._supervisors, self._progress, result)


def require_swept_keys_apply(composed: DictConfig, label: str) -> None:
    """Refuse a sweep's job whose ready loader ignores a swept key. `label` holds those keys.

    The jobs would all measure the same thing, and noise would pick the winner.
    """
    data = OmegaConf.to_yaml(composed.data)
    rebuilds = composed.data.get("rebuild")
    for key in sorted(keys_of(label.split())):
        is_applied = key == "backend" or key in REBUILT_SETTINGS
        is_passed_on = f"${{{key}}}" in data  # as in +data.args.workers=${backend.workers}
        if is_loader_setting(key) and not is_passed_on and not (is_applied and rebuilds):
            raise InputError(
                f"Your loader keeps its own settings, so every value of {key} would measure the "
                "same thing. "
                + (
                    "Add data.rebuild=true to give a DataLoader each value."
                    if key in REBUILT_SETTINGS
                    else "Sweep an argument of your own, as in +data.args.batch_size=16,32."
                )
            )


def _clear_earlier_attempt(folder: Path) -> None:
    """Remove stale files. A job that is requeued or run again comes back to the same folder."""
    for log in folder.glob("logs/trial-*.log"):
        remove_if_ours(log)
    for earlier in folder.glob(f"trials/[0-9]*/{RESULT_FILE}"):
        if not (earlier.parent / ".hydra").exists():  # or it is a whole run that was put there
            remove_if_ours(earlier)
    if "SLURM_RESTART_COUNT" in os.environ:
        remove_if_ours(folder / RESULT_FILE)


def _supervisor_group(config: Config) -> SupervisorGroup:
    """Return a group that starts the ranks here, or one that joins those of srun or torchrun."""
    if config.task.name == "watch":  # its ranks are the script's, and must not depend on ours
        return SupervisorGroup(1)
    if is_local_size_unknown():
        from harness.trials.distributed_group import count_ranks_on_this_node  # brings in torch

        count_ranks_on_this_node()
    placement = launcher_placement()
    if placement.world_size == 1:
        if config.nodes > 1:
            raise InputError(
                f"nodes={config.nodes} needs a cluster. Add launcher=slurm_cpu or "
                "launcher=slurm_gpu, or start the command with srun or torchrun."
            )
        return SupervisorGroup(config.ranks)
    if config.ranks not in (1, placement.local_size):
        raise InputError(
            f"ranks={config.ranks}, but the launcher started {placement.local_size} on this node. "
            "Make them agree, or leave ranks out."
        )
    from harness.trials.distributed_group import DistributedSupervisorGroup  # brings in torch

    return DistributedSupervisorGroup(placement)


def sweep_name(folder: Path) -> str:
    """Return the name of the sweep that writes to this folder."""
    return f"{folder.parent.name}/{folder.name}"


def save_and_show(result: Result, folder: Path) -> Result:
    """Write the result without its secrets, write its page, print it, and return that copy."""
    result = without_secrets(result)
    try:
        folder.mkdir(parents=True, exist_ok=True)  # the user's code may have deleted it
        page = page_path(result, folder)
        _name_page(result, str(page))
        result.write(folder)  # first, since the job may be about to be killed
        try:
            write_job_page(result, folder, page)
        except Exception as error:  # the result and the exit status must stand
            _name_page(result, None)
            result.warnings.append(f"The page could not be written: {error!r}.")
            result.write(folder)
    finally:  # the figures of a long job must not be lost to a full disk
        print_summary(result, folder, typed_command(result))
    return result


def _name_page(result: Result, path: str | None) -> None:
    result.details.page = path
    if watch := result.details.watch:
        watch.report = path


def wandb_settings(result: Result) -> WandbConfig:
    """Return a result's W&B settings. This raises KeyError or InputError if it failed on them."""
    return WandbConfig(*(result.config["wandb"][key.name] for key in fields(WandbConfig)))


def send_to_wandb(result: Result, folder: Path) -> None:
    """Log a saved result to W&B, and save it again with what came of that."""
    try:
        notes = publish_result(wandb_settings(result), folder)
    except (KeyError, InputError, KeyboardInterrupt):
        return  # the job failed on W&B's settings, or the user won't wait
    notes.warnings = redact(notes.warnings, secret_values({}))
    result.add(notes)
    result.write(folder)
    print_warnings(notes.warnings)
    print_wandb(result.details.wandb)


class _LossyStandardError(io.RawIOBase):
    """Standard error, which drops what a broken pipe or a full disk refuses."""

    def write(self, data: Any) -> int:
        try:
            return os.write(2, data)
        except OSError:
            return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def isatty(self) -> bool:
        return os.isatty(2)


@contextmanager
def _beside_a_script() -> Iterator[None]:
    """Print only to standard error, and never fail to.

    A watched script's standard output stays its own, so that it can be piped.
    """
    stream = io.TextIOWrapper(
        io.BufferedWriter(_LossyStandardError()),
        getattr(sys.stderr, "encoding", None),
        errors="backslashreplace",
        line_buffering=True,
    )
    with redirect_stdout(stream), redirect_stderr(stream):
        yield


@contextmanager
def _noting_suspension(result: Result) -> Iterator[None]:
    """Add a warning to the result if Slurm suspends the job and then resumes it."""
    # Slurm announces a suspension with SIGTSTP. On a terminal it is Ctrl-Z, which must work.
    if "SLURM_JOB_ID" not in os.environ or "SLURM_PTY_PORT" in os.environ or os.isatty(0):
        yield
        return
    warning = (
        "The job was suspended while it ran, and its timings may include that pause. Run it again."
    )

    def note(number: int, frame: FrameType | None) -> None:
        if warning not in result.warnings:
            result.warnings.append(warning)

    previous = signal.signal(signal.SIGTSTP, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, previous)


class Terminated(KeyboardInterrupt):
    """The exception for SIGTERM, which is handled like Ctrl-C."""

    def __str__(self) -> str:
        return "Stopped by SIGTERM."


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise on the first signal to stop. Ignore later ones, so that clean-up can finish."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        for ignored in _STOP_SIGNALS:
            signal.signal(ignored, signal.SIG_IGN)
        if number == signal.SIGTERM:
            raise Terminated
        raise KeyboardInterrupt("" if number == signal.SIGINT else "Stopped by SIGHUP.")

    previous = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, handler in previous.items():
        if number.name != "SIGHUP" or handler != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
