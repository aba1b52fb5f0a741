"""What passes between the harness and the processes of a watched job.

The harness gives them its `Instructions` in an environment variable. Each process that iterates a
loader keeps a few files of bounded size in one folder, which must be visible on every node.
"""

import json
import os
import time
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from harness.evidence.timing import StepTally, packed
from harness.loading.plan import Ids
from harness.storage.atomic import replacing
from harness.system.placement import launcher_placement

STOP_FILE = "stop"  # holds the step at which all ranks end, under watch.steps or watch.seconds
AUDITED_EPOCHS = 2
# Of a process's DataLoaders, which are numbered from 0. Other sources are numbered from this on.
MOST_LOADERS = 16
MAKING_COUNTERS = ("transform_ns", "collate_ns")  # the CPU time of making a batch
SLOW_SAMPLES = 10  # that are listed
_MOST_KEPT_STEPS = 2048  # each rank writes them often, and one process reads those of all ranks
# A row of the trace: the loader, its worker, when the batch was asked for and when it arrived, and
# when the worker began and finished it. Times are nanoseconds on the wall clock.
TRACE_COLUMNS = 6


@dataclass(frozen=True)
class Instructions:
    folder: str
    steps: int | None
    seconds: float | None
    pick: str | None
    rebuild: dict[str, Any] | None  # the backend's settings, for the picked loader
    function: str | None = None  # `watch.function`, with an absolute path
    stall_s: float | None = None
    task: int = 0  # the supervisor's rank, where srun runs the harness in several tasks


@dataclass
class EpochFigures:
    """One of a loader's first epochs on one rank. Its indices are in a file of their own."""

    steps: int = 0
    samples: int = 0
    ended: bool = False
    logged_steps: int = 0  # that are in that file
    # JSON turns the keys of these into text.
    batches_by_worker: dict[str, int] = field(default_factory=dict)
    random_streams: dict[str, dict[str, int]] = field(default_factory=dict)  # by worker
    stream_starts: dict[str, list[int]] = field(default_factory=dict)  # hashes, by worker
    hashes_by_index: dict[str, list[int]] = field(default_factory=dict)  # of content and labels
    copied_bytes: dict[str, int] = field(default_factory=dict)  # of the parent's memory, by worker


@dataclass
class LoaderFigures:
    """What one loader did on one rank."""

    number: int
    kind: str
    dataset: str
    place: str
    is_evaluation: bool
    settings: dict[str, Any]  # as in a result's details
    traits: dict[str, Any]  # the fields of its `LoaderTraits`, without the indices
    is_subset: bool = False
    keys: dict[str, Any] | None = None  # the fields of its `KeyFacts`
    is_named_validation: bool = False  # by the line that iterates it
    was_passed_over: bool = False  # by `data.rebuild`
    loader: str = "DataLoader"  # the name of its class or function
    # The number of the loader that takes its batches and hands them on. That one's waits count.
    inside: int | None = None
    is_wrapper: bool = False  # accelerate's, which every task measures in place of its DataLoader
    batches_per_step: int = 1  # that such a loader takes from this one at a time

    batches: int = 0
    epochs: int = 0
    restarts: int = 0  # iterators that took the place of one that had just given its first batch
    # Those that began with the same samples as the one before, and those that began with others.
    same_restarts: int = 0
    changed_restarts: int = 0
    restarted_batches: int = 0  # that the replaced iterators gave
    first_indices: list[int] = field(default_factory=list)  # a few, of the latest iterator
    # The part of the tally's waits that was for other loaders of the same loop, by their number.
    shared_waits_s: dict[str, float] = field(default_factory=dict)
    is_count_guessed: bool = False
    is_on_thread: bool = False  # a thread other than the main one took its batches
    audited: list[EpochFigures] = field(default_factory=list)
    slow_samples: dict[str, float] = field(default_factory=dict)  # milliseconds, by index
    # It leaves out the very first batch and its step. A step ends when the next batch is asked for.
    tally: StepTally = field(default_factory=lambda: StepTally(_MOST_KEPT_STEPS, warmup_steps=1))


class Launch(NamedTuple):
    """How a process was started, which tells the ranks of one job from those of another."""

    run: str  # the launcher's run id and port, which all ranks of a job share
    restarts: int  # by the elastic agent on its host
    parent: int  # the process id
    began: float  # seconds on the wall clock


def this_launch() -> Launch:
    env, began = os.environ, time.time()
    with suppress(psutil.Error, OSError):
        began = min(began, psutil.Process().create_time())
    run = f"{env.get('TORCHELASTIC_RUN_ID', '')}:{env.get('MASTER_PORT', '')}"
    return Launch(run, int(env.get("TORCHELASTIC_RESTART_COUNT") or 0), os.getppid(), began)


@dataclass
class ProcessFigures:
    name: str  # begins the names of its files
    rank: int
    world_size: int
    host: str
    cores: int
    launch: Launch = field(default_factory=this_launch)
    has_gpu: bool = False
    unseen_accelerator: str | None = None  # such as JAX, whose queue of work can't be timed
    attached_at: float = 0  # when watching began, by `time.time`, as are the next two fields
    written_at: float = 0
    waiting_since: float | None = None  # if it was inside `next()` or `iter()` then
    waiting_for: int | None = None  # the number of that loader
    memory_bytes: int | None = None  # PSS with its workers, at the latest reading
    peak_memory_bytes: int | None = None
    has_lost_indices: bool = False  # a write failed, so its files of indices have gaps
    # Its CpuUse, for each second from its first loader to its end. None until it has ended.
    cpu_rates: list[Any] | None = None
    loaders: list[LoaderFigures] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def indices_path(folder: Path, process: str, loader: int, epoch: int) -> Path:
    """Return the file that holds, for each step, its worker, its size and its indices."""
    return folder / f"{process}.{loader}.{epoch}.indices"


def reports_path(folder: Path, process: str, loader: int, epoch: int) -> Path:
    """Return the file with a line of JSON for each report: its kind, step, worker and content."""
    return folder / f"{process}.{loader}.{epoch}.reports"


def fields_path(folder: Path, process: str, loader: int, epoch: int) -> Path:
    """Return the file with lines of JSON: a worker, and the field hashes of its next samples."""
    return folder / f"{process}.{loader}.{epoch}.fields"


def sampled_path(folder: Path, process: str, loader: int) -> Path:
    """Return the file of the indices that a loader's sampler draws from, if not all."""
    return folder / f"{process}.{loader}.sampled"


def keys_path(folder: Path, process: str, loader: int) -> Path:
    """Return the file of the keys of the samples that a loader draws from."""
    return folder / f"{process}.{loader}.keys"


def contents_path(folder: Path, process: str, loader: int) -> Path:
    """Return the file of the keys of the bytes of a loader's first files."""
    return folder / f"{process}.{loader}.contents"


def trace_path(folder: Path, process: str) -> Path:
    return folder / f"{process}.trace"


def mark_present(folder: Path) -> None:
    """Show that this rank sees the folder, even if it never iterates a loader."""
    with suppress(OSError, ValueError):
        if (place := launcher_placement()).world_size > 1:
            (folder / f"{place.rank}-of-{place.world_size}.present").touch()


def present_ranks(folder: Path, world_size: int) -> set[int]:
    return {int(path.name.split("-")[0]) for path in folder.glob(f"*-of-{world_size}.present")}


def read_integers(path: Path) -> Ids:
    """Return the int64 values in a file. Its process may have been killed before it wrote any."""
    with suppress(FileNotFoundError):
        return np.fromfile(path, np.int64, path.stat().st_size // 8)
    return np.empty(0, np.int64)


def read_json_lines(path: Path) -> list[Any]:
    """Return the values in a JSON Lines file, without a last line that is only half written."""
    values = []
    with suppress(FileNotFoundError, ValueError):
        for line in path.read_bytes().splitlines():
            values.append(json.loads(line))
    return values


def as_json(figures: ProcessFigures) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, array):
            return packed(value)
        return getattr(value, "__dict__", None) or str(value)

    return json.dumps(figures, default=plain)


def write_figures(folder: Path, process: str, text: str) -> None:
    with replacing(folder / f"{process}.json") as draft:
        draft.write_text(text)


def read_figures(folder: Path, since: float) -> list[ProcessFigures]:
    """Return the figures of each process that has written them since that time."""
    processes = []
    for path in sorted(folder.glob("[!.]*.json")):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime >= since:
                process = ProcessFigures(**json.loads(path.read_text()))
                process.launch = Launch._make(process.launch)
                process.loaders = list(map(_loader_from_json, process.loaders))
                processes.append(process)
    return processes


def _loader_from_json(fields: Any) -> LoaderFigures:
    audited = [EpochFigures(**epoch) for epoch in fields["audited"]]
    tally = StepTally.from_json(fields["tally"])
    return LoaderFigures(**fields | {"audited": audited, "tally": tally})


class RankLoader(NamedTuple):
    process: ProcessFigures
    loader: LoaderFigures


JobLoader = list[RankLoader]  # in order of rank; a loader may run on only some of the ranks
