"""A rank of the user's command, which runs trials once it has reached the chosen loader.

script_job.py is the supervisor's side, and describes the files through which the two talk.
"""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch.distributed as dist

from harness.adapters.numbering import NumberedLoader
from harness.adapters.script import take_over_at
from harness.system import trace
from harness.system.placement import script_placement
from harness.system.processes import is_alive, kill, process_tree
from harness.trials.protocol import (
    ABORT_FILE,
    ALIVE_FILE,
    IDLE_FILE,
    REPORT_FILE,
    SPEC_FILE,
    AwakeClock,
    Heartbeat,
    RankContext,
    ReadyRank,
    ScriptInstructions,
    has_file,
    receive,
    send,
)
from harness.trials.rank import run_function
from harness.trials.rank_group import ScriptRankGroup

_POLL_S = 0.05
_MONITOR_S = 0.25
_SILENT_S = 300  # after which a supervisor on another machine is taken for lost
_main_is_held = threading.Event()


class _Aborted(BaseException):
    """The supervisor has given up on the running trial."""


def attach(fields: dict[str, Any]) -> None:
    """Arrange for this process to be taken over, if it iterates the chosen loader."""
    instructions = ScriptInstructions(**fields)

    def note_loaders(loaders: list[NumberedLoader]) -> None:
        choices = [f"data.pick={each.number} ({each})" for each in loaders]
        with suppress(OSError):
            send(Path(instructions.folder, f"passed-{script_placement().rank}"), choices)

    with suppress(ValueError):  # torch was imported on another thread
        signal.signal(signal.SIGURG, _sleep_if_held)
    take_over_at(instructions.pick, note_loaders, _hold_main_thread, partial(_serve, instructions))


def _hold_main_thread() -> None:
    """Stop the main thread if another one iterates the loader, or it would go on without data."""
    main = threading.main_thread()
    if threading.current_thread() is not main:
        _main_is_held.set()
        signal.pthread_kill(main.ident or 0, signal.SIGURG)


def _sleep_if_held(number: int, frame: object) -> None:
    while _main_is_held.is_set():
        with suppress(Exception):  # torch raises here, from a signal handler, if a worker dies
            time.sleep(3600)


def _serve(instructions: ScriptInstructions) -> NoReturn:
    try:
        _ScriptRank(instructions).serve()
    except BaseException:
        traceback.print_exc()
    _exit(1)


def _exit(status: int) -> NoReturn:
    """End this process and its workers, without running any more of the script."""
    with suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
        kill(process_tree(os.getpid())[1:])
    os._exit(status)


class _ScriptRank:
    """Runs the supervisor's trials one after another, on the thread that iterated the loader."""

    def __init__(self, instructions: ScriptInstructions) -> None:
        self._instructions, self._folder = instructions, Path(instructions.folder)
        self._placement = script_placement()
        self._is_remote = instructions.supervisor_host != socket.gethostname()
        self._running: tuple[Path, Heartbeat] | None = None  # the trial's folder
        # Freeing a process group would wait for any collective that an aborted trial left open.
        self._failed_contexts: list[RankContext] = []
        self._can_interrupt = threading.current_thread() is threading.main_thread()

    def serve(self) -> NoReturn:
        if self._can_interrupt:
            signal.signal(signal.SIGURG, self._abort)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the script's may save a checkpoint
        rank, world_size = self._placement.rank, self._placement.world_size
        store = None
        if rank == 0 and world_size > 1:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ready = ReadyRank(rank, world_size, socket.gethostname(), store.port if store else None)
        sys.stdout.flush()
        if not (self._folder / ALIVE_FILE).exists():  # the script may have cleared the folder
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / ALIVE_FILE).touch()
        send(self._folder / f"ready-{ready.host}-{os.getpid()}", ready)
        threading.Thread(target=self._monitor, name="harness-monitor", daemon=True).start()
        for number in count():
            trial = self._folder / f"trial-{number}"
            while not (has_file(trial) and has_file(trial / SPEC_FILE)):
                time.sleep(_POLL_S)
            self._run_trial(trial)
        raise AssertionError

    def _run_trial(self, trial: Path) -> None:
        spec, folder = receive(trial / SPEC_FILE), trial / str(self._placement.rank)
        context = RankContext(self._placement, Heartbeat(folder, self._is_remote), spec.store)
        os.environ[trace.FOLDER_VARIABLE] = str(folder)
        trace.trace_reading("")
        report = None
        with suppress(_Aborted):
            self._running = trial, context.heartbeat
            context.ranks = ScriptRankGroup(context)
            report = run_function(spec, context)
            self._running = None
            send(folder / REPORT_FILE, report)
        if report is None or report.error:
            self._failed_contexts.append(context)
        sys.stdout.flush()
        (folder / IDLE_FILE).touch()

    def _abort(self, number: int, frame: object) -> None:
        if self._running and has_file(self._running[0] / ABORT_FILE):
            self._running = None
            raise _Aborted

    def _monitor(self) -> None:
        """Pass on the heartbeat and any abort, and end the rank when its supervisor has gone."""
        clock, last_sign, heard = AwakeClock(), None, None
        with suppress(OSError, psutil.Error):  # the folder, or the supervisor's process, is gone
            local = None if self._is_remote else psutil.Process(self._instructions.supervisor_pid)
            while is_alive(local) if local else heard is None or clock.now() < heard + _SILENT_S:
                if (sign := (self._folder / ALIVE_FILE).read_bytes()) != last_sign:
                    last_sign, heard = sign, clock.now()
                if running := self._running:
                    if self._is_remote:
                        running[1].publish()
                    if self._can_interrupt and has_file(running[0] / ABORT_FILE):
                        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
                time.sleep(_MONITOR_S)
        if not self._is_remote:  # or a shell script would go on to its next stage
            with suppress(OSError, IndexError):
                os.killpg(int((self._folder / ALIVE_FILE).read_text().split()[0]), signal.SIGTERM)
        _exit(0)
