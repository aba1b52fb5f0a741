"""The supervisor's side of `watch.steps` and `watch.seconds`: when and how the command ends.

The ranks stop by themselves (stopping.py). They talk to the supervisor through empty files in the
subfolder `ending`:

    STAGE.PID.RANKS.HOST  A process of a job of so many ranks has reached this `Stage`.
    now                   The job takes no more batches, so its ranks must exit where they are.
    released-TASK         That srun task's supervisor has ended the launchers and shells, so its
                          ranks may exit.
"""

import os
import re
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.system.processes import is_alive, kill, process_tree
from harness.tasks.watch.files import ProcessFigures

GRACE_S = 60  # that a job has to take another batch once its time is up, or to exit once told to
STOP_NOW = "now"
_BLOCKED_S = 5  # that interrupted ranks get, before we suppose that they wait for another's exit
_TERMINATE_S = 10
_HUNG_S = GRACE_S / 2
_FIRST_STEP_BATCHES = 10  # that a prefetcher may take before the first step has ended
_INTERPRETER = re.compile(r"(ba|da|a|fi|k|z|c|tc)?sh|(python|pypy).*", re.IGNORECASE)


class Stage(Enum):
    INTERRUPTED = "interrupted"  # it was told to exit, wherever it was
    LEAVING = "leaving"  # it has taken its last step
    LEFT = "left"  # its script has ended, and it waits to be released


class Leaver(NamedTuple):
    pid: int
    world_size: int
    host: str


class EndingFolder:
    """The files above. Once it is created, a folder that is full or gone raises no error."""

    def __init__(self, working_folder: Path) -> None:
        self._path = working_folder / "ending"

    def create(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)

    def add(self, name: str) -> bool:
        with suppress(OSError):
            self.create()
            (self._path / name).touch()
            return True
        return False

    def has(self, name: str) -> bool:
        return name in self._names()

    def mark(self, stage: Stage, world_size: int) -> bool:
        return self.add(f"{stage.value}.{os.getpid()}.{world_size}.{socket.gethostname()}")

    def stages(self) -> dict[Leaver, Stage]:
        """Return the latest stage of each process that is on its way out."""
        marks = [name.split(".", 3) for name in self._names() if name.count(".") >= 3]
        return {
            Leaver(int(pid), int(world_size), host): stage
            for stage in Stage
            for name, pid, world_size, host in marks
            if name == stage.value
        }

    def release(self, task: int) -> None:
        self.add(f"released-{task}")

    def is_released(self, task: int) -> bool:
        names = self._names()
        return not names or f"released-{task}" in names

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._path)  # NFS would remember that a single file was missing
        except OSError:
            return []


class Departure:
    """Follows the ranks on their way out. Times are `time.monotonic` readings."""

    def __init__(self) -> None:
        self.began: float | None = None
        self.is_overdue = False
        self._blocked_since: float | None = None

    def is_over(self, stages: dict[Leaver, Stage], is_forced: bool, now: float) -> bool:
        """Say whether the command can be ended, since its ranks have left or never will."""
        if not (stages or is_forced):
            return False
        self.began = now if self.began is None else self.began
        reached = set(stages.values())
        has_all = bool(stages) and len(stages) >= max(each.world_size for each in stages)
        if has_all and reached == {Stage.LEFT}:
            return True
        # A rank that is blocked in a collective may wake only when its peer's process has ended.
        if has_all and reached == {Stage.LEFT, Stage.INTERRUPTED}:
            self._blocked_since = now if self._blocked_since is None else self._blocked_since
            if now > self._blocked_since + _BLOCKED_S:
                return True
        self.is_overdue = now > self.began + GRACE_S
        return self.is_overdue


class TimeLimit:
    """Tells when a job is past `watch.seconds`, and takes no batch at which it could stop."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._batches = seconds, 0
        self._up_at: float | None = None
        self._moved_at, self._has_trained = 0.0, False

    def is_stuck(self, processes: Sequence[ProcessFigures], now: float) -> bool:
        """Take the job's latest figures. A first batch or step may last any time."""
        loaders = [loader for each in processes for loader in each.loaders]
        batches = sum(loader.batches for loader in loaders)
        if not self._has_trained and any(e.batches > 1 and not e.is_evaluation for e in loaders):
            self._has_trained, self._up_at = True, now + self._seconds  # after any first evaluation
        if batches != self._batches:
            self._batches, self._moved_at = batches, now
            self._up_at = now + self._seconds if self._up_at is None else self._up_at
        if self._up_at is None or now < max(self._up_at, self._moved_at) + GRACE_S:
            return False
        running = [each for each in processes if each.cpu_rates is None]
        if waiting := hung_ranks(running):
            # One batch may have been a look at the data, after which the loader starts afresh.
            return any(
                loader.number == each.waiting_for and loader.batches > 1
                for each in waiting
                for loader in each.loaders
            )
        return any(
            loader.batches > _FIRST_STEP_BATCHES and not loader.is_evaluation
            for each in running
            for loader in each.loaders
        )


def open_wait_s(process: ProcessFigures) -> float:
    """Return how long a process had been waiting for a batch, when it last wrote its figures."""
    return 0 if process.waiting_since is None else process.written_at - process.waiting_since


def hung_ranks(processes: Iterable[ProcessFigures]) -> list[ProcessFigures]:
    """Return the processes that have long been inside `next()`, the longest first."""
    hung = [each for each in processes if open_wait_s(each) > _HUNG_S]
    return sorted(hung, key=open_wait_s, reverse=True)


def end_command(pid: int | None, folder: EndingFolder, task: int, is_overdue: bool) -> None:
    """End what started the ranks, then let the ranks exit, and then end whatever is left.

    `pid` is the command's, unless that has ended already.
    """
    tree = process_tree(pid or 0)
    leavers = {each.pid for each in folder.stages() if each.host == socket.gethostname()}
    ranks = [process for process in tree if process.pid in leavers]
    spared = {process for rank in ranks for process in process_tree(rank.pid)}
    for process in _parents_among(tree):
        if process not in spared:
            with suppress(psutil.Error):
                # A script that handles SIGTERM may go on, and torchrun would print a traceback.
                # srun and mpirun need it, to end their remote tasks and give the allocation back.
                if _INTERPRETER.fullmatch(Path(process.exe()).name):
                    process.kill()
                else:
                    process.terminate()
    folder.release(task)
    _wait_for_exit(ranks, 0 if is_overdue else GRACE_S)
    _wait_for_exit(tree, 1)  # a program such as tee ends when its input does
    for process in filter(is_alive, tree):
        with suppress(psutil.Error):
            process.terminate()
    _wait_for_exit(tree, _TERMINATE_S)
    kill(tree)


def _parents_among(tree: Sequence[psutil.Process]) -> list[psutil.Process]:
    """Return the tree's root and each process that has children, every parent before its child."""
    parents = {root.pid for root in tree[:1]}
    for process in tree:
        with suppress(psutil.Error):
            parents.add(process.ppid())
    return [process for process in tree if process.pid in parents]


def _wait_for_exit(processes: Sequence[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
