"""`task=scan`: check the data before a job is queued, and leave all that the job needs cached."""

from dataclasses import replace
from pathlib import Path

from harness.config.compose import backend_named, compose
from harness.config.schema import Config
from harness.loading.component import ComponentConfig
from harness.storage.exclusions import write_exclusions
from harness.system.errors import InputError, UnsupportedError
from harness.system.notes import Notes
from harness.tasks.job import Job, prepare

_EXAMPLES = 100


def scan(task: ComponentConfig, job: Job) -> None:
    result, config = job.result, _reading_all(job.config)
    if config.runs_user_code:
        raise UnsupportedError(
            "task=scan knows only the built-in workloads' files. Use task=audit."
        )
    out = Path(config.scan.out or job.folder / "exclude.txt").expanduser().absolute()
    if not out.parent.is_dir():
        raise InputError(f"scan.out={out} is in no folder that exists. Make it first.")
    workload = prepare(job, config, scanning=True)
    bad = dict(workload.skipped | workload.suspects()) if workload else {}
    if config.scan.decode:
        for rank in job.run_trial("harness.tasks.scan.rank:scan_rank", config, title="Scan"):
            bad |= rank.value
    if workload is None or not job.supervisors.is_leader:
        return
    remarks = {
        kind: {
            "what": remark.what,
            "count": len(remark.places),
            "examples": remark.places[:_EXAMPLES],
        }
        for kind, remark in workload.remarks().items()
        if remark.places
    }
    write_exclusions(out, bad, config.data.excluded())
    scanned = {
        "decoded": config.scan.decode,
        "bad": len(bad),
        "exclude": str(out),
        "remarks": remarks,
    }
    result.add(Notes({"scan": scanned, "bad_files": bad, "skipped_files": {}}))


def _reading_all(config: Config) -> Config:
    """Return settings that read the same data once, by the path that can name every bad file."""
    return replace(
        config,
        data=config.data.for_scanning(),
        sampler=compose(["sampler=sequential"]).sampler,
        backend=backend_named("backend", "torch_loader", like=config.backend),
        drop_last=False,
        device="cpu",
    )
