"""What a task that measures is given."""

from dataclasses import dataclass
from pathlib import Path

from harness.config.schema import Config
from harness.contracts.progress import Progress
from harness.results.record import Result
from harness.runner.crew import Crew


@dataclass(frozen=True)
class Job:
    config: Config
    folder: Path
    crew: Crew
    progress: Progress
    result: Result  # filled in as the task goes, so that a failure keeps what came before it

    @property
    def logs(self) -> Path:
        return self.folder / "logs"
