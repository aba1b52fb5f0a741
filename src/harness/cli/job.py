"""The function that Hydra calls for each job. Whatever happens, the job leaves a result."""

import os
import signal
from contextlib import closing
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from harness.cli.signals import Terminated, interruptible
from harness.cli.slurm import TIME_LIMIT
from harness.config.compose import recorded, to_settings
from harness.config.schema import Config
from harness.contracts.errors import DeadlineError, InputError
from harness.report.summary import print_summary
from harness.report.terminal import TerminalProgress
from harness.results.environment import describe_environment
from harness.results.record import RESULT_FILE, Result
from harness.runner.crew import Crew
from harness.system.placement import Placement, launcher_placement
from harness.tasks.job import Job


def run_job(composed: DictConfig) -> int:
    """Run the task, record and show its result, and return the exit status."""
    hydra, placement = HydraConfig.get(), launcher_placement()
    folder = Path(hydra.runtime.output_dir)
    result = Result(overrides=list(hydra.overrides.task))
    crew, terminated = Crew(1), False
    with interruptible():
        try:
            result.config = recorded(composed)
            config = to_settings(composed)
            if placement.rank == 0:  # a requeued job comes back to the same folder
                (folder / RESULT_FILE).unlink(missing_ok=True)
                for log in folder.glob("logs/trial-*.log"):
                    log.unlink()
            crew = _crew(config, placement)
            result.env = describe_environment(crew.world_size)
            with closing(TerminalProgress(quiet=not crew.leads)) as progress:
                config.task.build(Job(config, folder, crew, progress, result))
        except KeyboardInterrupt as interruption:
            terminated = isinstance(interruption, Terminated)
            result.fail(crew.explain_interruption() or interruption)
        except Exception as error:
            # submitit raises this from a signal handler, shortly before the time limit.
            out_of_time = type(error).__name__ == "UncompletedJobError"
            result.fail(DeadlineError(TIME_LIMIT) if out_of_time else error)
        if placement.rank == 0:
            conclude(result, folder)
        exit_code = crew.part(result)
    if terminated and "SUBMITIT_EXECUTOR" in os.environ:
        # Slurm may be about to requeue the job. If we returned, submitit would call it finished.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    return exit_code


def conclude(result: Result, folder: Path) -> None:
    result.write(folder)
    print_summary(result, folder)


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
