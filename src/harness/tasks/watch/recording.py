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
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from harness.loading.record import BatchRecord
from harness.system.errors import HarnessError
from harness.system.placement import node_name, script_placement
from harness.system.processes import CpuCounters, memory_bytes, process_tree
from harness.system.signal_handlers import is_from_signal_handler
from harness.system.threads import StoppableThread
from harness.tasks.watch import files
from harness.tasks.watch.cycles import find_cycle, may_use_cycle
from harness.tasks.watch.device_clock import DeviceClock, Mark, unseen_accelerator
from harness.tasks.watch.files import Instructions, ProcessFigures
from harness.tasks.watch.loader_log import PEEK_STEPS, Appends, LoaderDescription, LoaderLog
from harness.tasks.watch.loop_timer import Call, LoopTimer
from harness.tasks.watch.splits import KeyWriter
from harness.tasks.watch.stalls import StallReporter
from harness.tasks.watch.stopping import Stopping, exit_script

T = TypeVar("T")

_WRITE_EVERY_S = 0.5
_WRITING_SHARE = 0.001  # of the time, at most, in which writing holds up the script
_AGE_SHARE = 0.05  # of a job's age may pass between two writes, to spare a shared file system
_MOST_WRITE_GAP_S = 10
_MEMORY_SHARE = 0.002  # of one core, at most, goes to reading the memory use
_MOST_TRACED = 2000  # batches of each loader
_MOST_WARNINGS = 10
# Batches of a first evaluation that no limit counts, if the script may yet train. They are limited,
# since a training script that is told only to evaluate shows the same signs.
_FIRST_EVALUATION = 2000


class Recording:
    """The figures of one process, and the thread that writes them."""

    def __init__(
        self, instructions: Instructions, attached_at: float, may_train: Callable[[], bool]
    ) -> None:
        self._may_train = may_train
        self.pid, self.lock = os.getpid(), threading.RLock()
        self.taken: deque[Call] = deque()  # batches that are not in the figures yet
        self._clock, self._timer = DeviceClock(), LoopTimer()
        self.is_broken = False  # a fault of ours has ended the watching
        self._main_thread = threading.main_thread().ident
        self._instructions, self._folder = instructions, Path(instructions.folder)
        self._process = _this_process()
        self._process.attached_at = attached_at
        # By thread: the log whose `next()` or `iter()` it is in, and since when.
        self._open: dict[int, tuple[LoaderLog, int]] = {}
        self._starting: set[LoaderLog] = set()  # whose iterators are being made
        self._logs: dict[int, LoaderLog] = {}  # by the loader's number
        self.keys = KeyWriter(self._folder, self._process)
        self._stalls = StallReporter(self._folder, self._process, instructions.stall_s)
        self.stopping: Stopping | None = None
        if instructions.steps or instructions.seconds:
            self.stopping = Stopping(instructions, self._process.world_size)
        self._began = time.monotonic()
        self._first_cpu: tuple[CpuCounters, float] | None = None  # with the time of the reading
        self._trace = array("q")
        self._has_news, self._writing = True, threading.Lock()
        self._has_written = False
        self._writer = StoppableThread("harness-watch", self._keep_writing)
        self._writer.start()
        # Unlike atexit's handlers, this also runs in a process that multiprocessing forked.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def warn(self, message: str) -> None:
        warnings = self._process.warnings
        if message not in warnings and len(warnings) < _MOST_WARNINGS:
            warnings.append(message)
            self._has_news = True

    def safely(self, method: Callable[..., T], *arguments: Any) -> T | None:
        """Call a function with the figures locked and up to date. Its faults end the watching."""
        if self.is_broken:
            return None
        try:
            with self.lock:
                self.catch_up()
                return method(*arguments)
        except Exception as error:
            self._raise_or_give_up(error)
            return None

    def _raise_or_give_up(self, error: Exception) -> None:
        """Pass a signal handler's exception on to the script. Any other ends the watching."""
        if is_from_signal_handler(error):  # the script's, or torch's for a dead worker
            raise error
        self.give_up(error)

    def give_up(self, error: Exception) -> None:
        self.is_broken = True
        message = f"Watching ended early, after a fault in the harness: {error!r}."
        with suppress(OSError, ValueError):  # standard error may be closed
            print(f"harness: {message} The job goes on.", file=sys.stderr)
        self.taken.clear()
        self.warn(message)

    def find_log(self, number: int) -> LoaderLog | None:
        self._follow_process_group()
        return self._logs.get(number)

    def add_log(self, description: LoaderDescription) -> LoaderLog:
        log = self._logs[description.number] = LoaderLog(description, self._process, self._folder)
        self._process.loaders.append(log.figures)
        log.may_be_cycled = may_use_cycle()
        if self._process.world_size > 1:
            self._timer.sampler.start()
        return log

    def _follow_process_group(self) -> None:
        """Take the rank from a process group that was made after the first loader ran."""
        process, dist = self._process, sys.modules.get("torch.distributed")
        if process.world_size == 1 and dist and dist.is_available() and dist.is_initialized():
            now = _this_process()
            process.rank, process.world_size = now.rank, now.world_size
            process.cores, process.launch = now.cores, now.launch

    def start(self, log: LoaderLog | None, make_iterator: Callable[[], T]) -> T:
        """Return `make_iterator()`, and count its time as a wait for the log's next batch."""
        if log is None or self.is_broken:
            return make_iterator()
        thread = threading.get_ident()
        outer = self._open.get(thread)
        sees_device = not outer and thread == self._main_thread
        began = self._mark(sees_device, may_read=True)
        self._open[thread] = outer or (log, began.ns)
        self._starting.add(log)
        try:
            iterator = make_iterator()
        finally:
            self._starting.discard(log)
            if not outer:
                self._open.pop(thread, None)
        ended = self._mark(sees_device)
        call = Call("start", log.figures, began, ended, is_restart=log.is_restart)
        self.safely(self._timer.add, call)
        return iterator

    def drop(self, log: LoaderLog, stop_workers: Callable[[], None]) -> None:
        """Time `stop_workers`. A destructor calls this, at any moment, so it takes no lock."""
        if self.is_broken or self.pid != os.getpid() or threading.get_ident() != self._main_thread:
            stop_workers()
            return
        began = self._mark(sees_device=True)
        stop_workers()
        self.taken.append(Call("drop", log.figures, began, self._mark(sees_device=True)))

    def take(
        self,
        log: LoaderLog | None,
        next_batch: Callable[[], Any],
        count: Callable[[Any], int] | None = None,
    ) -> Any:
        """Return `next_batch()`, without any `BatchRecord` around it, and time it for the log.

        `count` gives the samples in a batch, which are otherwise guessed. This is on the script's
        path, so it only queues what it saw.
        """
        if log is None or self.is_broken or log in self._starting or log.left_to_skip:
            if log and not self.is_broken:  # it fast-forwards, and no step is trained
                log.skip_batch()
            batch = next_batch()
            return batch.batch if type(batch) is BatchRecord else batch
        thread, workers = threading.get_ident(), log.figures.settings["workers"]
        outer = self._open.get(thread)
        if outer and outer[0] is not log:
            log.figures.inside = outer[0].figures.number
        if not outer and self.stopping and self.safely(self.must_stop, log):
            self._write()  # a `finally` block may skip the exit handlers, with `os._exit`
            exit_script()
        log.figures.is_on_thread |= thread != self._main_thread
        sees_device = not outer and thread == self._main_thread
        asked = self._mark(sees_device, may_read=True)
        self._open[thread] = outer or (log, asked.ns)
        cpu_before = time.thread_time_ns() if workers else 0
        try:
            batch = next_batch()
        except StopIteration:
            self.safely(self._end_epoch, log, asked, self._mark(sees_device))
            if log.may_be_cycled:
                self.safely(_look_for_cycle, log, next_batch)
            raise
        finally:
            if not outer:
                self._open.pop(thread, None)
        receiving_ns = time.thread_time_ns() - cpu_before if workers else 0
        arrived, record, samples = self._mark(sees_device), None, None
        if type(batch) is BatchRecord:
            record, batch, samples = batch, batch.batch, batch.collated
            record.batch = None
        if samples is None:
            log.figures.is_count_guessed |= count is None
            samples = self._count(count or log.guess_samples, batch)
        facts = (samples or 0, record, time.process_time_ns(), receiving_ns)
        self.taken.append(Call("batch", log.figures, asked, arrived, *facts))
        return batch

    def _count(self, count: Callable[[Any], int], batch: Any) -> int:
        """Count a batch's samples. Unlike `safely`, this leaves queued batches to the writer."""
        try:
            return count(batch)
        except Exception as error:
            self._raise_or_give_up(error)
            return 0

    def must_stop(self, log: LoaderLog) -> bool:
        is_prefetched = (
            log.figures.inside is not None and threading.get_ident() != self._main_thread
        )
        if self.stopping is None or is_prefetched or not self.stopping.is_due(self._steps(log)):
            return False
        if self._is_before_training(log):
            self.warn(
                "The limit ended the job before any training step, while it took batches without "
                "gradients. If it trains later, raise watch.steps or watch.seconds."
            )
        now = self._mark(threading.get_ident() == self._main_thread)
        self._timer.add(Call("stop", log.figures, now, now))
        log.leave_epoch()
        return True

    def catch_up(self) -> None:
        """Add the queued batches to the figures, which is far cheaper for many at once."""
        while self.taken:
            call = self.taken.popleft()
            (self._timer.add if call.kind == "drop" else self._add_batch)(call)
            self._has_news = True
        self._has_news |= self._timer.catch_up()

    def _mark(self, sees_device: bool, may_read: bool = False) -> Mark:
        try:
            return self._clock.mark(may_read) if sees_device else Mark()
        except Exception as error:
            self._raise_or_give_up(error)
            return Mark()

    def _end_epoch(self, log: LoaderLog, asked: Mark, now: Mark) -> None:
        self._timer.add(Call("end", log.figures, asked, now))
        log.end_epoch()
        self._has_news = True

    def _add_batch(self, call: Call) -> None:
        figures, record, asked, arrived = call.figures, call.record, call.began.ns, call.ended.ns
        log = self._logs[figures.number]
        if log.add_batch(call.samples, record, arrived):
            call = call._replace(kind="first batch", is_restart=log.is_restart)
        self._timer.add(call)
        began, extras = (record and record.watched) or (0, None)
        for fault in extras.faults if extras else ():
            self.warn(f"The audit saw less than usual, since {fault}.")
        if figures.batches <= _MOST_TRACED:
            worker = record.worker if record and figures.settings["workers"] else -1
            offset = self._timer.wall_offset_ns
            self._trace.extend((figures.number, worker, asked + offset, arrived + offset))
            self._trace.extend((began + offset, record.finished_ns + offset) if record else (0, 0))

    def _is_before_training(self, log: LoaderLog) -> bool:
        """Say whether this is an evaluation, and the script has at most looked at training data."""
        return log.figures.is_evaluation and all(
            each.is_evaluation or each.inside is not None or each.batches <= PEEK_STEPS
            for each in self._process.loaders
        )

    def _steps(self, log: LoaderLog) -> int:
        """Return the steps of training so far, or of evaluation in a job that has only that."""
        # The batches of a loader inside another are no steps: it may read ahead, or for all ranks.
        loaders = [log.figures, *(each for each in self._process.loaders if each.inside is None)]
        training = [each.batches for each in loaders if not each.is_evaluation]
        if not self._is_before_training(log):
            return max(training)
        spared = _FIRST_EVALUATION if training or self._may_train() else 0
        return max(0, max(each.batches for each in loaders) - spared)

    def _keep_writing(self) -> None:
        self._first_cpu = CpuCounters.read(), time.monotonic()  # too slow for the script's thread
        write_at, read_memory_at = 0.0, time.monotonic() + _WRITE_EVERY_S  # once workers run
        while True:
            self._catch_up_safely()
            if time.monotonic() >= read_memory_at:
                began = time.thread_time()
                self._read_memory()
                read_memory_at = time.monotonic() + (time.thread_time() - began) / _MEMORY_SHARE
            if time.monotonic() >= write_at:
                began = time.thread_time()
                self._write()
                now, took_s = time.monotonic(), time.thread_time() - began
                least_gap_s = min(_MOST_WRITE_GAP_S, _AGE_SHARE * (now - self._began))
                write_at = now + max(least_gap_s, took_s / _WRITING_SHARE)
            self.keys.write_some()
            if self._writer.stopping.wait(_WRITE_EVERY_S):
                return
            if self.stopping:
                self.stopping.listen()
            waits = self._open.copy().items()
            self._stalls.check({thread: (log.figures.number, at) for thread, (log, at) in waits})

    def _catch_up_safely(self) -> None:
        try:
            with self.lock:
                self.catch_up()
        except Exception as error:
            self.give_up(error)

    def _read_memory(self) -> None:
        process = self._process
        if used := memory_bytes(each.pid for each in process_tree(self.pid)):
            process.memory_bytes = used
            process.peak_memory_bytes = max(used, process.peak_memory_bytes or 0)

    def _note_open_wait(self) -> None:
        process, waits = self._process, self._open.copy()
        process.written_at, process.waiting_since, process.waiting_for = time.time(), None, None
        if waits:
            log, asked = waits.get(self._main_thread or 0) or next(iter(waits.values()))
            process.waiting_since = process.written_at - (time.perf_counter_ns() - asked) / 1e9
            process.waiting_for = log.figures.number

    def _close_figures(self) -> None:
        if threading.get_ident() == self._main_thread:
            with suppress(RuntimeError):  # CUDA has failed, and the script has heard of it
                self._clock.read()
        self._timer.finish()
        for log in self._logs.values():
            log.leave_epoch()

    def _finish(self) -> None:
        self.safely(self._close_figures)
        if self._process.memory_bytes is None:
            self._read_memory()
        with self.lock:
            if self._first_cpu:
                first, read_at = self._first_cpu
                cpu = CpuCounters.read().since(first)
                self._process.cpu_rates = list(cpu.scaled(1 / (time.monotonic() - read_at)))
            self._has_news = True
        self._write()
        self.keys.write_rest()

    def _write(self) -> None:
        with self._writing:
            with self.lock:
                if not (self._has_news or self._open or self._process.waiting_since):
                    return
                self._has_news = False
                self._note_open_wait()
                cuda = sys.modules.get("torch.cuda")  # the job may not use torch
                self._process.has_gpu = getattr(cuda, "is_initialized", bool)()
                with suppress(Exception):  # another thread may be in the middle of an import
                    self._process.unseen_accelerator = unseen_accelerator()
                text, name = files.as_json(self._process), self._process.name
                appends: Appends = [(files.trace_path(self._folder, name), self._trace.tobytes())]
                self._trace = array("q")
                for log in self._logs.values():
                    appends += log.take_appends()
            try:
                if not (self._folder / f"{name}.json").exists():  # the script may have deleted it
                    self._folder.mkdir(parents=True, exist_ok=True)
                    if self._has_written and not self._process.has_lost_indices:
                        with self.lock:
                            self._process.has_lost_indices = True
                            text = files.as_json(self._process)
                for path, content in appends:
                    if content != b"":
                        with path.open("wb" if content is None else "ab") as file:
                            file.write(content or b"")
                files.write_figures(self._folder, name, text)
                self._has_written = True
            except (OSError, HarnessError) as error:  # the latter names a full disk
                reason = getattr(error, "strerror", None) or "No space left"
                message = f"The watcher can't write to {self._folder}: {reason}."
                if message not in self._process.warnings:
                    # Text that sys.stderr fails to write changes Python's exit status.
                    with suppress(OSError):
                        os.write(2, os.fsencode(f"harness: {message} The job goes on.\n"))
                self._process.has_lost_indices = True
                self.warn(message)


def _look_for_cycle(log: LoaderLog, next_batch: Callable[[], Any]) -> None:
    """Note whether a cycle has run this loader out. The search is slow, so it is made once."""
    iterator = next(iter(getattr(next_batch, "args", ())), next_batch)  # in torch's `partial`
    way, log.may_be_cycled = find_cycle(iterator), False
    log.figures.traits["is_cycled"], log.is_cycle_certain = way is not None, way == "iterator"


def _this_process() -> ProcessFigures:
    place, host = script_placement(), node_name()
    return ProcessFigures(f"{host}-{os.getpid()}", place.rank, place.world_size, host, place.cores)
