"""What passes between the harness and the processes of a watched job.

The harness gives them its `Instructions` in an environment variable. Each process that iterates a
loader keeps a few files of bounded size in one folder, which must be visible on every node.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from harness.loading.plan import Ids
from harness.storage.atomic import replacing

STOP_FILE = "stop"  # holds the step at which all ranks end, under watch.steps or watch.seconds
AUDITED_EPOCHS = 2
# A row of the trace: the loader, its worker, when the batch was asked for and when it arrived, and
# when the worker began and finished it. Times are nanoseconds on the wall clock.
TRACE_COLUMNS = 6


@dataclass(frozen=True)
class Instructions:
    folder: str
    steps: int | None
    seconds: float | None
    pick: str | None
    rebuild: dict[str, Any] | None  # the fields of a `WorkerSettings`, for the picked loader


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


@dataclass
class LoaderFigures:
    """The totals of one loader on one rank. The timed ones leave out its very first step."""

    number: int
    kind: str
    dataset: str
    place: str
    is_evaluation: bool
    settings: dict[str, Any]  # as in a result's details
    traits: dict[str, Any]  # the fields of its `LoaderTraits`, without the indices
    is_subset: bool = False

    batches: int = 0
    epochs: int = 0
    first_batch_s: float = 0
    is_count_guessed: bool = False
    is_on_thread: bool = False  # a thread other than the main one took its batches
    audited: list[EpochFigures] = field(default_factory=list)
    slow_samples: dict[str, float] = field(default_factory=dict)  # milliseconds, by index

    timed_batches: int = 0
    samples: int = 0
    wait_s: float = 0
    starting_s: float = 0  # the part of that wait which was for the first batches of epochs
    step_s: float = 0  # between getting a batch and asking for the next
    counters: dict[str, int] = field(default_factory=dict)
    waits: dict[str, int] = field(default_factory=dict)  # how many fell in each `wait_bucket`
    progress: list[list[float]] = field(default_factory=list)  # seconds, samples, wait_s, batches

    @property
    def seconds(self) -> float:
        return self.wait_s + self.step_s


@dataclass
class ProcessFigures:
    name: str  # begins the names of its files
    rank: int
    world_size: int
    host: str
    cores: int
    has_gpu: bool = False
    has_lost_indices: bool = False  # a write failed, so its files of indices have gaps
    # Its CpuUse, for each second from its first loader to its end. None until it has ended.
    cpu_rates: list[Any] | None = None
    loaders: list[LoaderFigures] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def indices_path(folder: Path, process: str, loader: int, epoch: int) -> Path:
    """Return the file that holds, for each step, its worker, its size and its indices."""
    return folder / f"{process}.{loader}.{epoch}.indices"


def sampled_path(folder: Path, process: str, loader: int) -> Path:
    """Return the file of the indices that a loader's sampler draws from, if not all."""
    return folder / f"{process}.{loader}.sampled"


def trace_path(folder: Path, process: str) -> Path:
    return folder / f"{process}.trace"


def read_integers(path: Path) -> Ids:
    """Return the int64 values in a file. Its process may have been killed before it wrote any."""
    with suppress(FileNotFoundError):
        return np.fromfile(path, np.int64, path.stat().st_size // 8)
    return np.empty(0, np.int64)


def as_json(figures: ProcessFigures) -> str:
    return json.dumps(figures, default=lambda value: getattr(value, "__dict__", None) or str(value))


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
                process.loaders = list(map(_loader_from_json, process.loaders))
                processes.append(process)
    return processes


def _loader_from_json(fields: Any) -> LoaderFigures:
    return LoaderFigures(**fields | {"audited": [EpochFigures(**e) for e in fields["audited"]]})
