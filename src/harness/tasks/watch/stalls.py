"""Says where a rank and its workers are, once the rank has waited `watch.stall_s` for a batch.

Each process that makes batches keeps a note of the sample that it is reading, in a file in memory.
The rank reads its workers' notes through /proc, and asks each busy worker to add its stack. The
worker's handler is faulthandler's, which is in C and so answers even while a decoder holds the GIL.
It is on a real-time signal that the script has left alone. The rank writes its report to the
working folder, from which the supervisor prints it. Outside Linux, it has only the rank's stack.
"""

import faulthandler
import math
import mmap
import multiprocessing
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from harness.storage.atomic import replacing
from harness.system.errors import HarnessError
from harness.system.processes import process_tree
from harness.system.threads import frame_of
from harness.system.user_code import is_library
from harness.tasks.watch.files import ProcessFigures

STALLS_FOLDER = "stalls"
_NOTE_NAME = "harness-reading"
# The places of a note's integers. The first few indices of the batch follow them, and then a stack.
_PID, _PARENT, _WORKER, _OWN_SIGNAL, _ALL_SIGNAL, _IS_BUSY, _INDEX, _SIZE, _INDICES = range(9)
_NOTED_INDICES = 8
_NOTE_BYTES = 8 * (_INDICES + _NOTED_INDICES)
_UNKNOWN = -1
_INTEGERS = (int, np.int64, np.int32)  # reading a tensor's value might wait for a GPU
_ANSWER_S = 1
_MOST_FRAMES = 8
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class ReadingNote:
    """What this process is reading. Writing it takes no system call."""

    def __init__(self, worker: int | None) -> None:
        memory: Any = bytearray(_NOTE_BYTES)
        signals = [0, 0]
        with suppress(AttributeError, OSError):  # this is not Linux, or has no descriptor to spare
            file = os.memfd_create(_NOTE_NAME)
            os.write(file, memory)
            memory = mmap.mmap(file, _NOTE_BYTES)
            if worker is not None:
                for at, number in zip(range(2), _unused_signals(), strict=False):
                    faulthandler.register(number, file, all_threads=bool(at))
                    signals[at] = number
        note = self._note = memoryview(memory).cast("q")
        note[_PID], note[_WORKER] = os.getpid(), _UNKNOWN if worker is None else worker
        parent = multiprocessing.parent_process()  # under a fork server, not the system's parent
        note[_PARENT] = (parent.pid or 0) if parent and worker is not None else 0
        note[_OWN_SIGNAL], note[_ALL_SIGNAL] = signals

    def begin_batch(self, indices: Any) -> None:
        """Note a batch, given what the sampler gave for it, or None for a stream."""
        note = self._note
        note[_IS_BUSY], note[_INDEX], note[_SIZE] = 1, _UNKNOWN, 0
        if type(indices) is list and indices and type(indices[0]) in _INTEGERS:
            with suppress(TypeError, ValueError):
                for at, index in enumerate(indices[:_NOTED_INDICES], _INDICES):
                    note[at] = index
                note[_SIZE] = len(indices)

    def begin_sample(self, index: Any) -> None:
        """Note the sample that is about to be read, or None once all have been."""
        is_plain = type(index) in _INTEGERS and 0 <= index < 1 << 63
        self._note[_INDEX] = index if is_plain else _UNKNOWN

    def end_batch(self) -> None:
        self._note[_IS_BUSY] = 0


def reading_note() -> ReadingNote:
    return _note_of(os.getpid())


@cache
def _note_of(pid: int) -> ReadingNote:
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return ReadingNote(worker.id if worker else None)


def _unused_signals() -> Iterator[int]:
    """Yield real-time signals without a handler, from the middle, since libraries take the ends."""
    for number in range(signal.SIGRTMIN + 13, signal.SIGRTMAX - 8):
        if signal.getsignal(number) == signal.SIG_DFL:
            yield number


class StallReporter:
    """Reports each long wait of one rank, once."""

    def __init__(self, folder: Path, process: ProcessFigures, stall_s: float | None) -> None:
        self._folder, self._process = folder / STALLS_FOLDER, process
        self._stall_s = stall_s or math.inf
        self._reported: dict[int, int] = {}  # when each thread's last reported wait began

    def check(self, waits: Mapping[int, tuple[int, int]]) -> None:
        """Take the open waits, by thread: the loader's number, and `perf_counter_ns` at asking."""
        for thread, (loader, asked) in waits.items():
            waited_s = (time.perf_counter_ns() - asked) / 1e9
            if waited_s < self._stall_s or self._reported.get(thread) == asked:
                continue
            self._reported[thread], process = asked, self._process
            title = (
                f"Rank {process.rank} on {process.host} has waited {waited_s:,.0f} s for a batch "
                f"of loader {loader}. The job goes on."
            )
            with suppress(OSError, HarnessError):
                text = "\n".join([title, *_whereabouts(thread)])
                self._folder.mkdir(parents=True, exist_ok=True)
                with replacing(self._folder / f"{process.name}-{asked}.txt") as draft:
                    draft.write_text(text, "utf-8", errors="backslashreplace")


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


def _whereabouts(thread: int) -> list[str]:
    """Describe the rank's waiting thread, and each worker that is making a batch."""
    frames = [
        _Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(frame_of(thread))
    ]
    notes = {each.pid: found for each in process_tree(os.getpid()) if (found := _find_note(each))}
    _, own = notes.pop(os.getpid(), (None, None))
    doing = _activity(own) if own and own[_IS_BUSY] else "waits"
    lines = [f"  The rank (pid {os.getpid()}) {doing}:", *_stack_lines(frames)]
    # Lightning's first rank is the parent of the others, whose workers are not its own.
    notes = {pid: each for pid, each in notes.items() if each[1][_PARENT] == os.getpid()}
    busy = {pid: path for pid, (path, note) in notes.items() if note[_IS_BUSY]}
    stacks = _ask_for_stacks(busy)
    for pid, path in busy.items():
        note = _read_note(path) or notes[pid][1]
        lines.append(f"  Worker {note[_WORKER]} (pid {pid}) {_activity(note)}:")
        lines += _stack_lines(stacks.get(pid, [])) or ["    It gave no stack."]
    if idle := len(notes) - len(busy):
        lines.append(f"  Workers that are not making a batch: {idle}.")
    return lines


def _find_note(process: psutil.Process) -> tuple[Path, list[int]] | None:
    with suppress(OSError):
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(OSError):
                if os.readlink(path).startswith(f"/memfd:{_NOTE_NAME}"):
                    note = _read_note(path)
                    if note and note[_PID] == process.pid:  # it has inherited its parent's too
                        return path, note
    return None


def _read_note(path: Path) -> list[int] | None:
    with suppress(OSError), path.open("rb") as file:
        if len(content := file.read(_NOTE_BYTES)) == _NOTE_BYTES:
            return list(memoryview(content).cast("q"))
    return None


def _activity(note: Sequence[int]) -> str:
    if note[_INDEX] != _UNKNOWN:
        return f"is reading sample {note[_INDEX]}"
    if not (size := note[_SIZE]):
        return "is making a batch, whose samples have no index"
    listed = ", ".join(map(str, note[_INDICES : _INDICES + size]))
    more = f" and {size - _NOTED_INDICES} more" if size > _NOTED_INDICES else ""
    return f"is making the batch of samples {listed}{more}"


def _ask_for_stacks(notes: Mapping[int, Path]) -> dict[int, list[_Frame]]:
    """Return the stack of each worker's main thread, innermost frame first.

    A thread that is stuck in the kernel, as on a dead mount, handles no signal. So a worker that
    doesn't answer is asked again, through another of its threads.
    """
    stacks: dict[int, list[_Frame]] = {}
    for place in (_OWN_SIGNAL, _ALL_SIGNAL):
        offsets = {}
        for pid, path in notes.items():
            with suppress(OSError):
                note = _read_note(path)
                if pid not in stacks and note and note[place]:
                    threads = map(int, os.listdir(f"/proc/{pid}/task"))
                    other = next((each for each in threads if each != pid), pid)
                    offsets[pid] = path.stat().st_size
                    os.kill(pid if place == _OWN_SIGNAL else other, note[place])
        time.sleep(_ANSWER_S if offsets else 0)
        for pid, offset in offsets.items():
            with suppress(OSError):
                dump = notes[pid].read_bytes()[offset:].decode(errors="replace")
                main_thread = dump.strip().rpartition("\n\n")[2]  # it is dumped last
                # A forked worker's outer frames are those of the rank, at the time of the fork.
                if found := _FRAME.findall(main_thread.partition("multiprocessing/process.py")[0]):
                    stacks[pid] = [_Frame(file, int(line), name) for file, line, name in found]
    return stacks


def _stack_lines(frames: Sequence[_Frame]) -> list[str]:
    """List the innermost frame and the user's own, innermost first."""
    kept = [frame for at, frame in enumerate(frames) if not at or not is_library(frame.file)]
    shown = kept if len(kept) > 1 or not frames or not is_library(frames[0].file) else frames
    return [f"    {file}:{line} in {function}" for file, line, function in shown[:_MOST_FRAMES]]
