"""`task=scan`: check the data before a job is queued, and leave all that the job needs cached."""

from dataclasses import replace
from pathlib import Path

from harness.config.compose import backend_named, compose
from harness.config.schema import Config
from harness.loading.component import ComponentConfig
from harness.loading.workload import Workload
from harness.results.details import ScanDetails, ScanRemark
from harness.storage.exclusions import write_exclusions
from harness.system.errors import InputError, UnsupportedError
from harness.tasks.job import Job, prepare

_MOST_EXAMPLES = 100  # of each kind of remark


def scan(task: ComponentConfig, job: Job) -> None:
    """Index the data, read it all if `scan.decode` says so, and list what is bad in a file."""
    config = _scanning_config(job.config)
    if config.runs_user_code:
        raise UnsupportedError(
            "task=scan knows only the built-in workloads' files. Use task=audit."
        )
    exclude_file = Path(config.scan.out or job.folder / "exclude.txt").expanduser().absolute()
    if not exclude_file.parent.is_dir():
        raise InputError(f"scan.out={exclude_file} is in no folder that exists. Make it first.")

    workload = prepare(job, config, scanning=True)
    bad_files = dict(workload.skipped | workload.suspects()) if workload else {}
    if config.scan.decode:
        for rank in job.run_trial("harness.tasks.scan.rank:scan_rank", config, title="Scan"):
            bad_files |= rank.value
    if workload is None or not job.supervisors.is_leader:
        return

    remarks = _remarks(workload)
    write_exclusions(exclude_file, bad_files, config.data.excluded().entries)
    details = job.result.details
    details.scan = ScanDetails(
        decoded=config.scan.decode, bad=len(bad_files), exclude=str(exclude_file), remarks=remarks
    )
    details.bad_files = bad_files
    details.skipped_files = {}  # what indexing skipped is now among the bad files


def _scanning_config(config: Config) -> Config:
    """Return settings that read the same data once, by the path that can name every bad file."""
    return replace(
        config,
        data=config.data.for_scanning(),
        sampler=compose(["sampler=sequential"]).sampler,
        backend=backend_named("backend", "torch_loader", like=config.backend),
        drop_last=False,
        device="cpu",
    )


def _remarks(workload: Workload) -> dict[str, ScanRemark]:
    """Return the kinds of oddity that occur in the data."""
    return {
        kind: ScanRemark(
            what=remark.what, count=len(remark.places), examples=remark.places[:_MOST_EXAMPLES]
        )
        for kind, remark in workload.remarks().items()
        if remark.places
    }
