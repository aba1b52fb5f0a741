"""What passes between a supervisor and the rank processes of one trial.

They share a private folder. The supervisor leaves a `TrialSpec` there. Each rank has a subfolder
with its `Heartbeat`, the traces of its processes and, at the end, its `RankReport`.
"""

import math
import mmap
import os
import pickle
import struct
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from harness.storage.atomic import replacing
from harness.system.errors import HarnessError
from harness.system.placement import Placement
from harness.system.processes import memory_bytes, process_tree

SPEC_FILE = "spec"
REPORT_FILE = "report"
EXITS_FILE = "exits"
_HEARTBEAT_FILE = "heartbeat"
# Only for trials inside a script. See script_job.py.
ALIVE_FILE = "alive"
ABORT_FILE = "abort"
IDLE_FILE = "idle"
_LONGEST_GAP_S = 5


class StoreAddress(NamedTuple):
    """Where ranks find each other: a torch TCPStore, and the prefix of their keys in it."""

    host: str
    port: int
    prefix: str


@dataclass(frozen=True)
class TrialSpec:
    """A function to run on every rank, and the limits that it runs under."""

    # "module:name". It is named, so that the supervisor need not import it, and torch with it.
    function: str
    arguments: tuple[Any, ...]  # those after the first, which is a RankContext
    title: str  # for the progress bar
    number: int = 0  # names the log
    timeout_s: float | None = None  # None ends the trial only if it stalls
    memory_mb: float | None = None  # the trial is ended if its processes on one node hold more
    single_threaded: bool = True  # limit the thread pools of OpenMP and BLAS
    # The setting behind `Heartbeat.due`, with its value. If it is given, a rank that blocks past
    # that time ends the trial.
    budget_key: str | None = None
    store: StoreAddress | None = None  # set if torchrun or srun started the job
    supervisor_pid: int = field(default_factory=os.getpid)


@dataclass
class RankReport:
    """How the function ended on one rank."""

    value: Any = None
    error: HarnessError | None = None
    lost_peer: bool = False  # the error only follows from another rank's
    memory_bytes: int = 0


class ScriptInstructions(NamedTuple):
    """What each Python process of the user's command is told, for a task that takes it over."""

    folder: str
    pick: str | None
    supervisor_host: str
    supervisor_pid: int


class ReadyRank(NamedTuple):
    """A rank of the user's command that has reached the chosen loader, and waits for trials."""

    rank: int
    world_size: int
    host: str
    store_port: int | None  # of the TCPStore that rank 0 of several serves


def has_file(path: Path) -> bool:
    """Say whether a file exists. NFS remembers that a name was missing, so list its folder."""
    try:
        return path.name in os.listdir(path.parent)
    except FileNotFoundError:
        return False


def send(path: Path, message: object) -> None:
    with replacing(path) as draft:
        draft.write_bytes(pickle.dumps(message))


def receive(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if has_file(path) else None


class RankStatus(NamedTuple):
    """What a rank's heartbeat last said."""

    pid: int = 0
    beats: int = 0
    stage_number: int = 0  # of the stages that it has entered; the lowest rank is furthest behind
    done: float = 0.0  # the share of its stage
    is_waiting: bool = False  # for other ranks
    due: float = math.inf  # when it means to have finished, as `time.time()` gives it
    stage: str = "starting"


class Heartbeat:
    """Shows a rank's progress to its supervisor, through a mapped file and so at no system call."""

    _LAYOUT = struct.Struct("qqqd?d40s")

    def __init__(self, folder: Path, is_remote: bool = False) -> None:
        """`is_remote` is for a supervisor on another machine, which sees only `publish`."""
        self._path = folder / _HEARTBEAT_FILE
        with self._path.open("wb+") as file:
            file.truncate(self._LAYOUT.size)
            self._memory = mmap.mmap(-1 if is_remote else file.fileno(), self._LAYOUT.size)
        self._pid, self._beats, self._done = 0 if is_remote else os.getpid(), 0, 0.0
        self.stage, self._stage_number = RankStatus().stage, 0
        self.due = math.inf
        self.beat()

    def enter(self, stage: str, done: float = 0.0) -> None:
        """Say what the rank is doing, in words that follow "while", and how much of it is done."""
        if stage != self.stage:
            self.stage, self._stage_number = stage, self._stage_number + 1
        self._done = done
        self.beat()

    def beat(self, is_waiting: bool = False) -> None:
        self._beats += 1
        numbers = self._pid, self._beats, self._stage_number, self._done, is_waiting, self.due
        self._LAYOUT.pack_into(self._memory, 0, *numbers, self.stage.encode())

    def publish(self) -> None:
        with self._path.open("rb+") as file:
            file.write(self._memory[:])

    @classmethod
    def read(cls, folder: Path) -> RankStatus:
        try:
            *numbers, stage = cls._LAYOUT.unpack((folder / _HEARTBEAT_FILE).read_bytes())
        except (OSError, struct.error):
            return RankStatus()
        return RankStatus._make([*numbers, stage.rstrip(b"\0").decode() or RankStatus().stage])


@dataclass
class RankContext:
    """What a trial's function is given on each rank."""

    placement: Placement
    heartbeat: Heartbeat
    store: StoreAddress | None = None
    memory_bytes: int = 0
    ranks: Any = None  # in a script's process, the `RankGroup` that the trial is to use

    def sample_memory(self) -> None:
        """Measure this rank and its workers now. A short trial may end before it is sampled."""
        pids = (process.pid for process in process_tree(os.getpid()))
        self.memory_bytes = max(self.memory_bytes, memory_bytes(pids) or 0)


class AwakeClock:
    """Seconds for a loop that reads them at least every second or so.

    A much longer gap means that this process was stopped, as when Slurm suspends a job. What it
    waits for was then stopped too, so only the first seconds of the gap count.
    """

    def __init__(self) -> None:
        self._last_read = self._seconds = time.monotonic()

    def now(self) -> float:
        reading = time.monotonic()
        self._seconds += min(reading - self._last_read, _LONGEST_GAP_S)
        self._last_read = reading
        return self._seconds
