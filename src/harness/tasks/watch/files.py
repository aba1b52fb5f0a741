"""What passes between the harness and the processes of a watched job.

The harness gives them its `Instructions` in an environment variable. Each process that iterates a
loader keeps a few files of bounded size in one folder, which must be visible on every node.
"""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.evidence.timing import StepTally
from harness.loading.plan import Ids
from harness.storage.atomic import replacing

STOP_FILE = "stop"  # holds the step at which all ranks end, under watch.steps or watch.seconds
AUDITED_EPOCHS = 2
MAKING_COUNTERS = ("transform_ns", "collate_ns")  # the CPU time of making a batch
SLOW_SAMPLES = 10  # that are listed
_MOST_KEPT_STEPS = 128  # each rank writes them often, and one process reads those of all ranks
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
    """What one loader did on one rank."""

    number: int
    kind: str
    dataset: str
    place: str
    is_evaluation: bool
    settings: dict[str, Any]  # as in a result's details
    traits: dict[str, Any]  # the fields of its `LoaderTraits`, without the indices
    is_subset: bool = False
    loader: str = "DataLoader"  # the name of its class or function
    # The number of the loader that takes its batches and hands them on. That one's waits count.
    inside: int | None = None

    batches: int = 0
    epochs: int = 0
    is_count_guessed: bool = False
    is_on_thread: bool = False  # a thread other than the main one took its batches
    audited: list[EpochFigures] = field(default_factory=list)
    slow_samples: dict[str, float] = field(default_factory=dict)  # milliseconds, by index
    # It leaves out the very first batch and its step. A step ends when the next batch is asked for.
    tally: StepTally = field(default_factory=lambda: StepTally(_MOST_KEPT_STEPS, warmup_steps=1))


@dataclass
class ProcessFigures:
    name: str  # begins the names of its files
    rank: int
    world_size: int
    host: str
    cores: int
    has_gpu: bool = False
    written_at: float = 0  # by `time.time`, as is the next field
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
    audited = [EpochFigures(**epoch) for epoch in fields["audited"]]
    tally = StepTally.from_json(fields["tally"])
    return LoaderFigures(**fields | {"audited": audited, "tally": tally})


class RankLoader(NamedTuple):
    process: ProcessFigures
    loader: LoaderFigures


JobLoader = list[RankLoader]  # in order of rank; a loader may run on only some of the ranks


def loaders_of_job(processes: Sequence[ProcessFigures]) -> list[JobLoader]:
    """Group the loaders by their kind, since a rank may have some that the others lack.

    If a rank was several processes, as after a restart, the one that took most batches counts.
    """
    grouped: dict[tuple[str, int], dict[int, RankLoader]] = {}
    for process in processes:
        seen: Counter[str] = Counter()
        for loader in process.loaders:
            seen[loader.kind] += 1
            by_rank = grouped.setdefault((loader.kind, seen[loader.kind]), {})
            known = by_rank.get(process.rank)
            if loader.batches > (known.loader.batches if known else 0):
                by_rank[process.rank] = RankLoader(process, loader)
    loaders = [[by_rank[rank] for rank in sorted(by_rank)] for by_rank in grouped.values()]
    return sorted(filter(None, loaders), key=lambda ranks: ranks[0].loader.number)
