"""`task=scan`: check the data before a job is queued, and leave all that the job needs cached."""

from dataclasses import replace
from pathlib import Path

from harness.config.compose import backend_named, compose
from harness.config.schema import Config
from harness.loading.component import ComponentConfig
from harness.loading.data.config import FileDataConfig
from harness.loading.workload import Workload
from harness.results.details import ScanDetails, ScanRemark
from harness.storage.exclusions import read_exclusions, write_exclusions
from harness.storage.outputs import EXCLUSIONS_HEADER, free_path
from harness.storage.text import open_text
from harness.system.errors import InputError, UnsupportedError
from harness.tasks.job import Job, prepare

_MOST_EXAMPLES = 100  # of each kind of remark
_NEVER_A_LIST = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".py", ".sh", ".md", ".html")


def scan(task: ComponentConfig, job: Job) -> None:
    """Index the data, read it all if `scan.decode` says so, and list what is bad in a file."""
    config = _scanning_config(job.config)
    if not isinstance(config.data, FileDataConfig):
        raise UnsupportedError(
            "task=scan knows only the built-in workloads' files. Use task=audit."
        )
    default_file = free_path(job.folder / "exclude.txt")
    exclude_file = _checked_list(config) if config.scan.out else default_file

    workload = prepare(job, config, scanning=True)
    bad_files = dict(workload.skipped | workload.suspects()) if workload else {}
    if config.scan.decode:
        for rank in job.run_trial("harness.tasks.scan.rank:scan_rank", config, title="Scan"):
            bad_files |= rank.value
    if workload is None or not job.supervisors.is_leader:
        return

    remarks = _remarks(workload)
    earlier = config.data.excluded().entries
    try:
        write_exclusions(exclude_file, bad_files, earlier)
    except InputError as error:  # a long scan's findings must not be lost
        write_exclusions(
            default_file, bad_files, [*read_exclusions(exclude_file).entries, *earlier]
        )
        job.result.warnings.append(f"{error} It was kept, and the whole list is {default_file}.")
        exclude_file = default_file
    details = job.result.details
    details.scan = ScanDetails(
        decoded=config.scan.decode, bad=len(bad_files), exclude=str(exclude_file), remarks=remarks
    )
    details.bad_files = bad_files
    details.skipped_files = {}  # what indexing skipped is now among the bad files


def _checked_list(config: Config) -> Path:
    """Return `scan.out`, or raise if there is a file that is not a list to add entries to."""
    path = Path(str(config.scan.out)).expanduser().absolute()
    if not path.parent.is_dir():
        raise InputError(f"scan.out={path} is in no folder that exists. Make it first.")
    if not path.exists():
        return path
    inputs = [getattr(config.data, key, None) for key in ("path", "labels", "classes")]
    is_input = any(Path(str(each)).expanduser().resolve() == path.resolve() for each in inputs)
    is_other_format = path.suffix.lower() in _NEVER_A_LIST and not _starts_as_a_list(path)
    if is_input or not path.is_file() or is_other_format:
        raise InputError(f"scan.out={path} exists, and is no list of exclusions. Name a new file.")
    read_exclusions(path)  # which refuses a binary file
    return path


def _starts_as_a_list(path: Path) -> bool:
    with open_text(path) as file:
        return file.read(len(EXCLUSIONS_HEADER)) == EXCLUSIONS_HEADER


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
