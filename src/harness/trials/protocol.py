"""What passes between a supervisor and the rank processes of one trial, through a private folder.

The supervisor leaves a TrialSpec there. Each rank has a subfolder, with a Pulse that it keeps
current, its processes' traces, and at the end a Report.
"""

import mmap
import os
import pickle
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from harness.config.settings import MeasureConfig
from harness.loading.config import LoaderConfig
from harness.results.record import Audit, Trial
from harness.storage.atomic import replacing
from harness.system.errors import HarnessError
from harness.system.notes import Notes

SPEC_FILE = "spec"
REPORT_FILE = "report"
EXITS_FILE = "exits"
STAGES = ("starting", "opening the loader", "warming up", "timing", "reading", "finishing")


class StoreAddress(NamedTuple):
    host: str
    port: int
    prefix: str


@dataclass(frozen=True)
class TrialSpec:
    loader: LoaderConfig
    measure: MeasureConfig
    repeat: int = 0
    start_share: float = 0  # of the way through the epoch
    store: StoreAddress | None = None  # where ranks meet if another launcher started the job
    times_stages: bool = False  # those of DALI, after the window
    profile: bool = False
    memory_mb: float | None = None  # the trial is ended if its processes on one node hold more
    task: str = "bench"  # a rank runs harness.runner.TASK_rank
    options: Any = None  # of that task
    supervisor: int = field(default_factory=os.getpid)


@dataclass
class Report:
    """Rank 0's holds the figures of all ranks."""

    notes: Notes = field(default_factory=Notes)
    trial: Trial | None = None
    audit: Audit | None = None
    files: dict[str, bytes] = field(default_factory=dict)  # for the output folder
    memory_bytes: int | None = None  # at the end, for a trial too short to be sampled
    error: HarnessError | None = None
    lost_peer: bool = False  # the error is only the echo of another rank's


def send(path: Path, message: object) -> None:
    with replacing(path) as draft:
        draft.write_bytes(pickle.dumps(message))


def receive(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


class Beat(NamedTuple):
    pid: int = 0
    beats: int = 0
    stage: int = 0
    done: float = 0.0
    meeting: bool = False  # waiting for other ranks


class Heartbeat:
    """A rank's state in a mapped file: a step's update costs no system call."""

    _LAYOUT = struct.Struct("qqqd?")

    def __init__(self, folder: Path) -> None:
        with (folder / "pulse").open("wb+") as file:
            file.truncate(self._LAYOUT.size)
            self._memory = mmap.mmap(file.fileno(), self._LAYOUT.size)
        self._pid, self._count, self._stage, self._done = os.getpid(), 0, 0, 0.0
        self.beat()

    def enter(self, stage: str, done: float = 0.0) -> None:
        self._stage, self._done = STAGES.index(stage), done
        self.beat()

    def beat(self, meeting: bool = False) -> None:
        self._count += 1
        self._LAYOUT.pack_into(
            self._memory, 0, self._pid, self._count, self._stage, self._done, meeting
        )

    @classmethod
    def read(cls, folder: Path) -> Beat:
        try:
            return Beat(*cls._LAYOUT.unpack((folder / "pulse").read_bytes()))
        except (OSError, struct.error):
            return Beat()
