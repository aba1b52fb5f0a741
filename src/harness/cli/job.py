"""The function that Hydra calls for each job. Whatever happens, the job leaves a result."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from harness.config.compose import to_settings
from harness.config.mistakes import explained
from harness.report.summary import print_summary
from harness.report.terminal import TerminalProgress
from harness.results.environment import describe_environment
from harness.results.record import Result
from harness.runner.crew import Crew
from harness.tasks.job import Job


def run_job(composed: DictConfig) -> int:
    """Run the task, record and show its result, and return the exit status."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    result = Result(overrides=list(hydra.overrides.task))
    try:
        with _interruptible(), closing(TerminalProgress()) as progress:
            with explained():
                result.config = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
            config = to_settings(composed)
            with closing(Crew(config.ranks)) as crew:
                result.env = describe_environment(crew.world_size)
                config.task.build(Job(config, folder, crew, progress, result))
    except (Exception, KeyboardInterrupt) as error:
        result.fail(error)
    result.write(folder)
    print_summary(result, folder)
    return result.exit_code


@contextmanager
def _interruptible() -> Iterator[None]:
    """Being told to end is like Ctrl-C. A second signal does not cut the clean-up short."""
    numbers = [signal.SIGINT, signal.SIGTERM]

    def interrupt(number: int, frame: FrameType | None) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt("" if number == signal.SIGINT else "Stopped by SIGTERM.")

    before = [signal.signal(number, interrupt) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
