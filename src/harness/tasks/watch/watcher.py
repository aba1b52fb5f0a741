"""The observer in each process of a watched job.

A fault of ours ends the watching with a warning, and the job goes on.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from harness.adapters.observing import LoaderObserver, TakeBatch, observe_new_loaders
from harness.adapters.probe import Probe
from harness.loading.record import BatchRecord
from harness.system import profile, usage
from harness.tasks.watch.files import Instructions
from harness.tasks.watch.loader_log import LoaderLog
from harness.tasks.watch.recording import Recording
from harness.tasks.watch.stopping import exit_script, prepare_exit

T = TypeVar("T")

_PROFILE_EVERY_S = 0.037  # seldom in step with a loop of round milliseconds


def attach(fields: dict[str, Any]) -> None:
    """Watch every DataLoader of this process, and of those that it forks."""
    usage.start_timing()
    profile.start_profiling(_PROFILE_EVERY_S)
    instructions = Instructions(**fields)
    if instructions.steps or instructions.seconds:
        prepare_exit()
    observe_new_loaders(Watcher(instructions))


class Watcher(LoaderObserver):
    """Forwards the hooks' callbacks to this process's `Recording`, and catches our own faults."""

    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._recording: Recording | None = None  # made when the first loader is iterated
        self._is_broken = False

    def start(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        log = self._safely(Recording.log_of, loader)
        began = time.perf_counter_ns()
        iterator = make_iterator()
        if log:
            self._safely(Recording.add_starting, log, began)
        return iterator

    def probe_for(self, loader: Any, iterator: Any) -> Probe | None:
        return self._safely(Recording.probe_for, loader)

    def new_epoch(self, loader: Any) -> TakeBatch:
        return partial(self._take, self._safely(Recording.begin_epoch, loader), loader.num_workers)

    def _take(self, log: LoaderLog | None, workers: int, next_batch: Callable[[], Any]) -> Any:
        """Take a batch. This is on the script's path, so it only queues what it saw."""
        recording = None if self._is_broken or log is None else self._recording
        if recording and recording.stopping and self._safely(Recording.must_stop, log):
            exit_script()
        asked, cpu_before = time.perf_counter_ns(), time.thread_time_ns() if workers else 0
        try:
            batch = next_batch()
        except StopIteration:
            if recording:
                self._safely(Recording.end_epoch, log, asked, time.perf_counter_ns())
            raise
        receiving_ns = time.thread_time_ns() - cpu_before if workers else 0
        arrived, record, samples = time.perf_counter_ns(), None, None
        if type(batch) is BatchRecord:
            record, batch, samples = batch, batch.batch, batch.collated
            record.batch = None
        if recording and log:
            if samples is None:
                samples = self._safely(Recording.guess_samples, log, batch)
            taken = (asked, arrived, time.process_time_ns(), receiving_ns, threading.get_ident())
            recording.taken.append((log, samples or 0, record, taken))
        return batch

    def _safely(self, method: Callable[..., T], *arguments: Any) -> T | None:
        if self._is_broken:
            return None
        try:
            if self._recording is None or self._recording.pid != os.getpid():
                self._recording = Recording(self._instructions, self._give_up)
            with self._recording.lock:
                self._recording.catch_up()
                return method(self._recording, *arguments)
        except Exception as error:
            if str(error).startswith("DataLoader worker"):  # torch raises it from a signal handler
                raise
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        self._is_broken = True
        message = f"Watching ended early, after a fault in the harness: {error!r}."
        print(f"harness: {message} The job goes on.", file=sys.stderr)
        if self._recording:
            self._recording.taken.clear()
            self._recording.warn(message)
