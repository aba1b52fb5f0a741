"""The function that Hydra calls for each job. Whatever happens, the job leaves a result."""

import os
import re
import signal
from contextlib import closing
from pathlib import Path

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from harness.cli.ending import record, send_to_wandb, sweep_details
from harness.cli.signals import Terminated, interruptible
from harness.cli.slurm import TIME_LIMIT
from harness.config.compose import drop_unknown_keys, resolved, to_settings
from harness.config.schema import Config
from harness.contracts.errors import DeadlineError, InputError
from harness.report.terminal import TerminalProgress
from harness.results.environment import describe_environment
from harness.results.record import RESULT_FILE, Result
from harness.runner.crew import Crew
from harness.system.placement import Placement, launcher_placement
from harness.tasks.job import Job

SHOWING_TASKS = ("report", "workspace", "preview")  # they measure nothing, so they leave no result


def run_job(composed: DictConfig) -> int:
    """Run the task, record and show its result, and return the exit status."""
    hydra, leads = HydraConfig.get(), launcher_placement().rank == 0
    folder = Path(hydra.runtime.output_dir)
    if composed.task.name in SHOWING_TASKS:
        config = to_settings(composed)
        config.task.build(config, folder)
        return 0

    result = Result(overrides=_arguments(hydra))
    sweeping = hydra.mode == RunMode.MULTIRUN
    if sweeping:
        result.details["sweep"] = sweep_details(Path(hydra.sweep.dir), hydra.job.name)
    crew, requeueable, valid = Crew(1), False, False
    with interruptible():
        try:
            result.config = resolved(composed)
            config = to_settings(composed)
            valid = True
            for key in drop_unknown_keys(config):
                result.warnings.append(f"{key} is not a setting of the harness, which ignores it.")
            if leads:
                _clear(folder)
            crew = _crew(config, launcher_placement())
            result.env = describe_environment(crew.world_size)
            with closing(TerminalProgress(quiet=not leads)) as progress:
                config.task.build(Job(config, folder, crew, progress, result))
        except KeyboardInterrupt as interruption:
            requeueable = isinstance(interruption, Terminated) and "SUBMITIT_EXECUTOR" in os.environ
            result.fail(crew.explain_interruption() or interruption)
        except Exception as error:
            # submitit raises this from a signal handler, shortly before the time limit.
            out_of_time = type(error).__name__ == "UncompletedJobError"
            result.fail(DeadlineError(TIME_LIMIT) if out_of_time else error)
        if leads:
            result = record(result, folder)
            # A mistyped command is no run, but a sweep has a run for each job.
            if (valid or sweeping) and not requeueable:
                send_to_wandb(result, folder)
        exit_code = crew.part(result)
    if requeueable:
        # Slurm may be about to requeue the job. If we returned, submitit would call it finished.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    return exit_code


def _arguments(hydra: HydraConf) -> list[str]:
    """What it takes to run this job again, elsewhere."""
    sources = hydra.runtime.config_sources
    folders = [f"--config-dir={s.path}" for s in sources if s.provider == "command-line"]
    launcher = [o for o in hydra.overrides.hydra if re.match(r"\+*hydra[./]launcher", o)]
    return [*folders, *hydra.overrides.task, *launcher]


def _clear(folder: Path) -> None:
    """A job that is requeued or run again comes back to the same folder."""
    for log in folder.glob("logs/trial-*.log"):
        log.unlink()
    for earlier in folder.glob(f"trials/*/{RESULT_FILE}"):
        earlier.unlink()
    if "SLURM_RESTART_COUNT" in os.environ:
        (folder / RESULT_FILE).unlink(missing_ok=True)


def _crew(config: Config, placement: Placement) -> Crew:
    if placement.world_size == 1:
        if config.nodes > 1:
            raise InputError(
                f"nodes={config.nodes} needs a cluster. Add launcher=slurm_cpu or "
                "launcher=slurm_gpu, or start the command with srun or torchrun."
            )
        return Crew(config.ranks)
    if config.ranks not in (1, placement.local_size):
        raise InputError(
            f"ranks={config.ranks}, but the launcher started {placement.local_size} on this node. "
            "Make them agree, or leave ranks out."
        )
    from harness.runner.joined import JoinedCrew  # brings in torch

    return JoinedCrew(placement)
