"""Traces that a trial's processes leave, so that a hang can be explained from outside."""

import faulthandler
import os
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

FOLDER_VARIABLE = "HARNESS_TRACE_DIR"
_NOTE_BYTES = 4096


def in_trial() -> bool:
    return FOLDER_VARIABLE in os.environ


def trace_reading(source: str) -> None:
    """Record the file that this process is reading; "" for none. Outside a trial, do nothing.

    The first call also makes the process dump its stacks on SIGUSR1. That handler is in C, so it
    answers even while a decoder spins.
    """
    if in_trial():
        note = _open_traces(os.getpid(), Path(os.environ[FOLDER_VARIABLE]))
        os.lseek(note, 0, os.SEEK_SET)
        os.write(note, os.fsencode(source)[:_NOTE_BYTES] + b"\0")


@cache
def _open_traces(pid: int, folder: Path) -> int:
    flags = os.O_WRONLY | os.O_CREAT
    if hasattr(faulthandler, "register"):
        faulthandler.register(signal.SIGUSR1, os.open(folder / f"{pid}.stacks", flags))
    return os.open(folder / f"{pid}.reading", flags)


def files_being_read(folder: Path) -> list[str]:
    notes = (path.read_bytes().partition(b"\0")[0] for path in folder.glob("*.reading"))
    return sorted({os.fsdecode(note) for note in notes if note})


def request_stacks(folder: Path, processes: list[psutil.Process]) -> None:
    for process in processes:
        if (folder / f"{process.pid}.stacks").exists():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGUSR1)


def dumped_stacks(folder: Path) -> str:
    dumps = ((path.stem, path.read_text(errors="replace")) for path in folder.glob("*.stacks"))
    return "\n".join(f"Process {pid}\n{dump}" for pid, dump in sorted(dumps) if dump)
