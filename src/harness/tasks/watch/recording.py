"""The figures of one process of a watched job.

Files are written from a thread, so that a slow disk never delays a step, and a job that hangs has
left its last figures.
"""

import multiprocessing.util
import os
import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.adapters.batch_contents import count_samples
from harness.adapters.loader_settings import WorkerSettings, apply_settings
from harness.adapters.observing import LoaderNumbers
from harness.adapters.probe import Probe
from harness.loading.record import BatchRecord
from harness.system.placement import node_name, script_placement
from harness.system.processes import CpuCounters
from harness.system.threads import StoppableThread
from harness.tasks.watch import files
from harness.tasks.watch.files import Instructions, ProcessFigures
from harness.tasks.watch.loader_log import Appends, LoaderLog
from harness.tasks.watch.probe import WatchProbe
from harness.tasks.watch.stopping import Stopping

# When a batch was asked for and when it arrived, the process's CPU time by then, the CPU time that
# receiving it from a worker took, and the thread that asked.
_Readings = tuple[int, int, int, int, int]

_WRITE_EVERY_S = 0.5
_WRITING_SHARE = 0.001  # of the time, at most, in which writing holds up the script
_MOST_LOADERS = 16
_MOST_TRACED = 2000  # batches of each loader
_MOST_WARNINGS = 10


class Recording:
    """The figures of one process, and the thread that writes them."""

    def __init__(self, instructions: Instructions, give_up: Callable[[Exception], None]) -> None:
        self.pid, self.lock = os.getpid(), threading.RLock()
        # Batches that are not in the figures yet: the log, samples, record and readings of each.
        self.taken: deque[tuple[LoaderLog, int, BatchRecord | None, _Readings]] = deque()
        self._give_up, self._main_thread = give_up, threading.main_thread().ident
        self._instructions, self._folder = instructions, Path(instructions.folder)
        self._process = _this_process()
        self._numbers = LoaderNumbers(instructions.pick)
        self._logs: dict[int, LoaderLog] = {}  # by the loader's number
        self.stopping: Stopping | None = None
        if instructions.steps or instructions.seconds:
            self.stopping = Stopping(instructions, self._process.world_size)
        self._first_cpu, self._began = CpuCounters.read(), time.monotonic()
        self._trace = array("q")
        self._wall_offset_ns = time.time_ns() - time.perf_counter_ns()
        self._has_news, self._writing = True, threading.Lock()
        self._writer = StoppableThread("harness-watch", self._keep_writing)
        self._writer.start()
        # Unlike atexit's handlers, this also runs in a process that multiprocessing forked.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def warn(self, message: str) -> None:
        warnings = self._process.warnings
        if message not in warnings and len(warnings) < _MOST_WARNINGS:
            warnings.append(message)
            self._has_news = True

    def log_of(self, loader: Any) -> LoaderLog | None:
        """Return the log of a loader that is about to be iterated, and rebuild it if asked to."""
        numbered = self._numbers.find(loader)
        if numbered.number >= _MOST_LOADERS:
            self._numbers.loaders.pop()
            self.warn(f"Only the first {_MOST_LOADERS} loaders of a process are watched.")
            return None
        backend = self._instructions.rebuild
        if backend and self._numbers.is_picked(numbered):
            self._rebuild(loader, WorkerSettings._make(map(backend.get, WorkerSettings._fields)))
        elif backend and not numbered.is_evaluation:
            self.warn(
                f"Loader {numbered.number} ({numbered}) kept its settings. To rebuild it instead, "
                f"pass data.pick={numbered.number}."
            )
        if numbered.number not in self._logs:
            log = LoaderLog(numbered, loader, self._process, self._folder)
            self._logs[numbered.number] = log
            self._process.loaders.append(log.figures)
        return self._logs[numbered.number]

    def _rebuild(self, loader: Any, settings: WorkerSettings) -> None:
        for message in apply_settings(loader, settings, torch.cuda.is_available()):
            if message in self._process.warnings:
                continue
            print(f"harness: {message}", file=sys.stderr)  # at once, since the job may be long
            self.warn(message)

    def probe_for(self, loader: Any) -> Probe | None:
        if (log := self.log_of(loader)) is None:
            return None
        is_audited = log.next_epoch_is_audited
        return WatchProbe(loader.collate_fn, is_audited, log.is_stream, log.hash_every)

    def begin_epoch(self, loader: Any) -> LoaderLog | None:
        if log := self.log_of(loader):
            log.begin_epoch(loader, time.perf_counter_ns())
        return log

    def add_starting(self, log: LoaderLog, began: int) -> None:
        log.add_starting(began, time.perf_counter_ns())

    def must_stop(self, log: LoaderLog) -> bool:
        if self.stopping is None or not self.stopping.is_due(self._steps()):
            return False
        now = time.perf_counter_ns()
        self._add_step(log, now)
        log.leave_epoch(now)
        return True

    def guess_samples(self, log: LoaderLog, batch: Any) -> int:
        log.figures.is_count_guessed = True
        return count_samples(batch)

    def end_epoch(self, log: LoaderLog, asked: int, now: int) -> None:
        self._add_step(log, asked)
        log.end_epoch(asked, now)
        self._has_news = True

    def catch_up(self) -> None:
        """Add the queued batches to the figures, which is far cheaper for many at once."""
        while self.taken:
            self._add_batch(*self.taken.popleft())
            self._has_news = True

    def _add_step(self, log: LoaderLog, now: int) -> int:
        """Count the step that ends now, and return the time that other loaders took of it."""
        elsewhere_ns = 0
        for other in self._logs.values():
            if other.epoch_began > log.last_event:  # such as a validation in mid-epoch
                elsewhere_ns += other.last_event - other.epoch_began
        log.add_step(now, elsewhere_ns)
        return elsewhere_ns

    def _add_batch(
        self, log: LoaderLog, samples: int, record: BatchRecord | None, readings: _Readings
    ) -> None:
        asked, arrived, cpu_ns, receiving_ns, thread = readings
        log.add_cpu(cpu_ns, receiving_ns, record, is_its_own=not self._add_step(log, asked))
        log.add_batch(samples, record, asked, arrived)
        figures = log.figures
        figures.is_on_thread |= thread != self._main_thread
        began, extras = record.watched if record else (0, None)
        if record and figures.settings["workers"]:
            log.add_receiving(receiving_ns, record.handover_ns(asked, arrived))
        for fault in extras.faults if extras else ():
            self.warn(f"The audit saw less than usual, since {fault}.")
        if figures.batches <= _MOST_TRACED:
            worker = record.worker if record and figures.settings["workers"] else -1
            offset = self._wall_offset_ns
            self._trace.extend((figures.number, worker, asked + offset, arrived + offset))
            self._trace.extend((began + offset, record.finished_ns + offset) if record else (0, 0))

    def _steps(self) -> int:
        """Return the steps of training so far, or of evaluation in a job that has only that."""
        loaders = self._process.loaders
        training = [each.batches for each in loaders if not each.is_evaluation]
        return max(training or [each.batches for each in loaders])

    def _keep_writing(self) -> None:
        write_at = 0.0
        while True:
            self._catch_up_safely()
            if time.monotonic() >= write_at:
                began = time.thread_time()
                self._write()
                write_at = time.monotonic() + (time.thread_time() - began) / _WRITING_SHARE
            if self._writer.stopping.wait(_WRITE_EVERY_S):
                return
            if self.stopping:
                self.stopping.listen()

    def _catch_up_safely(self) -> None:
        try:
            with self.lock:
                self.catch_up()
        except Exception as error:
            self._give_up(error)

    def _finish(self) -> None:
        self._catch_up_safely()
        cpu, seconds = CpuCounters.read().since(self._first_cpu), time.monotonic() - self._began
        with self.lock:
            self._process.cpu_rates = list(cpu.scaled(1 / seconds))
            for log in self._logs.values():
                log.finish()
            self._has_news = True
        self._write()

    def _write(self) -> None:
        with self._writing:
            with self.lock:
                if not self._has_news:
                    return
                self._has_news = False
                self._process.has_gpu = torch.cuda.is_initialized()
                text, name = files.as_json(self._process), self._process.name
                appends: Appends = [(files.trace_path(self._folder, name), self._trace.tobytes())]
                self._trace = array("q")
                for log in self._logs.values():
                    appends += log.take_appends()
            try:
                for path, content in appends:
                    if content != b"":
                        with path.open("wb" if content is None else "ab") as file:
                            file.write(content or b"")
                files.write_figures(self._folder, name, text)
            except OSError as error:
                message = f"The watcher can't write to {self._folder}: {error.strerror}."
                if message not in self._process.warnings:
                    print(f"harness: {message} The job goes on.", file=sys.stderr)
                self._process.has_lost_indices = True
                self.warn(message)


def _this_process() -> ProcessFigures:
    place, host = script_placement(), node_name()
    return ProcessFigures(f"{host}-{os.getpid()}", place.rank, place.world_size, host, place.cores)
