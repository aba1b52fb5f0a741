"""What a task that measures is given."""

import time
from dataclasses import dataclass
from pathlib import Path

from harness.adapters.config import CustomConfig
from harness.config.schema import Config
from harness.loading.config import LoaderConfig
from harness.loading.workload import Workload
from harness.results.record import Result
from harness.system.notes import Notes
from harness.system.progress import Progress
from harness.trials.supervisor_group import SupervisorGroup


@dataclass(frozen=True)
class Job:
    config: Config
    folder: Path
    supervisors: SupervisorGroup
    progress: Progress
    result: Result  # filled in as the task goes, so that a failure keeps what came before it

    @property
    def logs(self) -> Path:
        return self.folder / "logs"


def prepare(
    job: Job, config: LoaderConfig | None = None, scanning: bool = False
) -> Workload | None:
    """The workload, on one supervisor of each node. A user's code runs only in trials."""
    config, supervisors = config or job.config, job.supervisors
    supervisors.run_together(config.check)
    data = config.data
    job.result.add(Notes({"sample_data": False, "limit": data.limit}))
    if isinstance(data, CustomConfig):
        if data.limit is not None:
            job.result.warnings.append(f"This is a subset: data.limit={data.limit}.")
        return None
    # One supervisor checks the index against the files. Other nodes then take its word.
    own = supervisors.run_together(
        lambda: _index(job, config, True, scanning) if supervisors.is_leader else None
    )
    return supervisors.run_together(
        lambda: own or (_index(job, config, False, False) if supervisors.is_node_leader else None)
    )


def _index(job: Job, config: LoaderConfig, refresh: bool, scanning: bool) -> Workload:
    data, began = config.data, time.perf_counter()
    workload = config.open_workload(job.progress, refresh, scanning)
    notes = Notes(
        {
            "index_s": time.perf_counter() - began,
            "samples": None if workload.catalog.stream else workload.catalog.size,
            "data_fingerprint": workload.catalog.fingerprint,
            "sample_data": data.path is None,
            "skipped_files": workload.skipped,
        }
    )
    if data.path is None:
        notes.warnings.append("This is generated sample data. Measure yours with data.path=PATH.")
    if data.limit is not None:
        available = workload.notes.details["available"]
        notes.warnings.append(f"This is a subset: data.limit={data.limit} of {available}.")
    job.result.add(notes | workload.notes)
    return workload
