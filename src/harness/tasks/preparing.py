"""Indexing the data, outside any trial and its deadline, and saying in the result what it is."""

import time

from harness.contracts.workload import Notes, Workload
from harness.data.custom.config import CustomConfig
from harness.loader.config import LoaderConfig
from harness.tasks.job import Job


def prepare(
    job: Job, config: LoaderConfig | None = None, scanning: bool = False
) -> Workload | None:
    """The workload, on one supervisor of each node. A user's code runs only in trials."""
    config, crew = config or job.config, job.crew
    crew.together(config.check)
    data = config.data
    job.result.add(Notes({"sample_data": False, "limit": data.limit}))
    if isinstance(data, CustomConfig):
        if data.limit is not None:
            job.result.warnings.append(f"This is a subset: data.limit={data.limit}.")
        return None
    # One supervisor checks the index against the files. Other nodes then take its word.
    own = crew.together(lambda: _index(job, config, True, scanning) if crew.leads else None)
    return crew.together(
        lambda: own or (_index(job, config, False, False) if crew.leads_node else None)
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
