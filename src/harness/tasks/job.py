"""What every task that measures is given, and the indexing that comes before its trials."""

import os
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config.schema import Config
from harness.loading.config import LoaderConfig
from harness.loading.data.config import FileDataConfig
from harness.loading.workload import Workload
from harness.results.result import Result
from harness.storage.cache import cache_folder
from harness.system.errors import InputError
from harness.system.notes import Notes
from harness.system.progress import Progress
from harness.trials.protocol import TrialSpec
from harness.trials.script_job import ScriptJob, script_job
from harness.trials.supervisor import RankResult, run_trial
from harness.trials.supervisor_group import SupervisorGroup


@dataclass(frozen=True)
class Job:
    """One run of a task: its settings, its output folder and its result."""

    config: Config
    folder: Path
    supervisors: SupervisorGroup
    progress: Progress
    result: Result  # filled in as the task goes, so that a failure keeps what came before it

    def run_trial(
        self,
        function: str,
        *arguments: Any,
        title: str,
        number: int = 0,
        timeout_s: float | None = None,
        memory_mb: float | None = None,
        budget_key: str | None = None,
    ) -> list[RankResult]:
        """Call `function(rank_context, *arguments)` on every rank: a script's, or new ones."""
        timeout_s = timeout_s or self.config.measure.timeout_s
        # A user's loader must run with the threads that it has in their checked job.
        single_threaded = not self.config.runs_user_code
        spec = TrialSpec(
            function, arguments, title, number, timeout_s, memory_mb, single_threaded, budget_key
        )
        return run_trial(spec, self.supervisors, self.folder / "logs", self.progress, self.script())

    def script(self) -> ScriptJob | None:
        """Return the user's command, which the first call starts, or None if there is none."""
        config = self.config
        if not config.runs_script:
            return None
        pick, timeout_s = getattr(config.data, "pick", None), config.measure.timeout_s
        script = script_job(self.supervisors, pick, self.folder, timeout_s, self.progress)
        self.result.env["world_size"] = script.world_size
        return script


def prepare(
    job: Job, config: LoaderConfig | None = None, scanning: bool = False
) -> Workload | None:
    """Check the settings and index the data, outside any trial and its deadline.

    This returns the workload on one supervisor of each node, and None on the others. It also
    returns None for a user's loader, whose code runs only in trials, after it has started
    any script and waited for that to reach its loader.
    """
    config, supervisors = config or job.config, job.supervisors
    supervisors.run_together(config.check)
    data = config.data
    job.result.add(Notes({"sample_data": False, "limit": data.limit}))
    if config.runs_user_code:
        if data.limit is not None:
            job.result.warnings.append(f"This is a subset: data.limit={data.limit}.")
        job.script()
        return None
    # The leader checks the index against the files. Nodes that share its cache take its word.
    checked = supervisors.run_together(
        lambda: _index(job, config, True, scanning) if supervisors.is_leader else None
    )
    has_own_cache = not _shares_leaders_cache(supervisors, cache_folder(config.cache_dir))

    def open_here() -> Workload | None:
        if not checked and not supervisors.is_node_leader:
            return None
        workload = checked or _index(job, config, has_own_cache, False)
        workload.open_copy(cache_folder(config.cache_dir), job.progress)
        job.result.add(workload.notes)
        return workload

    workload = supervisors.run_together(open_here)
    # A scan's leader also lists the bad files, so its index differs.
    if getattr(data, "path", None) is not None and not scanning:
        _require_same_data(supervisors, workload)
    return workload


def _shares_leaders_cache(supervisors: SupervisorGroup, cache: Path) -> bool:
    """Say whether this supervisor sees a file that the leader puts in its cache.

    The path can't tell, since the same one may be on each node's own disk.
    """
    if len(supervisors.ranks) == supervisors.world_size:
        return True
    marker = cache / supervisors.all_gather(f".shared-{uuid.uuid4().hex}")[0]
    try:
        if supervisors.is_leader:
            with suppress(OSError):  # with a read-only cache, each node checks for itself
                marker.touch()
        supervisors.all_gather(None)
        is_seen = os.path.exists(marker)
        supervisors.all_gather(None)
        return is_seen
    finally:
        if supervisors.is_leader:
            with suppress(OSError):
                marker.unlink()


def _require_same_data(supervisors: SupervisorGroup, workload: Workload | None) -> None:
    """Refuse nodes whose indexes differ. Their ranks would not split one dataset between them."""
    fingerprints = supervisors.all_gather(workload.catalog.fingerprint if workload else None)
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint not in (None, fingerprints[0]):
            raise InputError(
                f"Ranks 0 and {rank} find different files under data.path. Give every node the "
                "same copy of the data, and don't change it while a job starts."
            )


def _index(job: Job, config: LoaderConfig, refresh: bool, scanning: bool) -> Workload:
    data, began = config.data, time.perf_counter()
    workload = config.index_workload(job.progress, refresh, scanning)
    assert isinstance(data, FileDataConfig)
    notes = Notes(
        {
            "index_s": time.perf_counter() - began,
            "samples": None if workload.catalog.stream else workload.catalog.size,
            "data_fingerprint": workload.catalog.fingerprint,
            "content_fingerprint": workload.content_fingerprint(),
            "sample_data": data.path is None,
            "skipped_files": workload.skipped,
        }
    )
    if data.path is None:
        notes.warnings.append("This is generated sample data. Measure yours with data.path=PATH.")
    job.result.add(notes | workload.notes)
    if (details := job.result.details).is_subset:
        warning = f"This is a subset: data.limit={data.limit} of {details.available}."
        job.result.add(Notes(warnings=[warning]))
    return workload
