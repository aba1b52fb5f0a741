"""The sources of batches in one process, and the hooks of those that don't need torch.

These are DALI's pipelines and iterators, and the function that `watch.function` names. `watcher`
adds the sources that are built on torch. This does not import torch, since the job may not.
"""

import ast
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from types import FrameType
from typing import Any

from harness.adapters.base import LoaderTraits
from harness.adapters.batch_size import count_samples
from harness.loading.record import BatchRecord
from harness.system import profile, usage
from harness.system.signal_handlers import is_from_signal_handler, suppress_ours
from harness.system.user_code import is_library, place_of, user_lines
from harness.tasks.watch.files import MOST_LOADERS, Instructions, mark_present
from harness.tasks.watch.loader_log import LoaderDescription, LoaderLog
from harness.tasks.watch.recording import Recording
from harness.tasks.watch.stopping import prepare_exit

_LOADER_MODULES = ("harness.loading.", "torch.utils.data._utils.", "nvidia.dali.")


def start_watching(fields: dict[str, Any]) -> "Sources":
    """Prepare this process for being watched."""
    usage.start_timing()
    profile.start_profiling()
    instructions = Instructions(**fields)
    mark_present(Path(instructions.folder))
    if instructions.steps or instructions.seconds:
        prepare_exit(instructions)
    return Sources(instructions)


def is_inside_loader(modules: tuple[str, ...] = _LOADER_MODULES) -> bool:
    """Say whether a loader's own code made the present call, which is then part of its work."""
    frame: FrameType | None = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(modules):
        frame = frame.f_back
    return frame is not None


@dataclass(frozen=True)
class Source:
    """What is known of a source of batches that is no DataLoader."""

    name: str
    loader: str  # for `details.loader`
    place: str  # the script's line that built it, or else first used it
    settings: dict[str, Any]
    traits: LoaderTraits


@dataclass
class _Known:
    source: Source
    log: LoaderLog
    owner: Callable[[], Any]  # a weak reference to the latest object that was this source


class _Thread(threading.local):
    is_in_named_function = False


class _NoRecording(Recording):
    """Stands in for a recording that could not start, and only passes the batches on."""

    def __init__(self) -> None:
        self.is_broken = True


def _start_recording(
    instructions: Instructions, attached_at: float, may_train: Callable[[], bool]
) -> Recording:
    try:
        return Recording(instructions, attached_at, may_train)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        print(f"harness: this process is not watched: {error}.", file=sys.stderr)
        return _NoRecording()


def _timed(next_batch: Callable[[], Any]) -> BatchRecord:
    """Make a named function's batch under the stage timers and the profile."""
    with usage.working("transform"):
        batch = next_batch()
    return BatchRecord(batch, counters=usage.drain(), finished_ns=time.perf_counter_ns())


def _has_gradients() -> bool:
    return bool(getattr(sys.modules.get("torch"), "is_grad_enabled", lambda: True)())


def _count_calls(name: str) -> int:
    """Count the places that call a function of this name, in the user's files on the stack."""
    paths = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
    count = 0
    for path in (path for path in paths if not is_library(path)):
        with suppress_ours(OSError, SyntaxError, ValueError):
            nodes = ast.walk(ast.parse(Path(path).read_bytes()))
            called = (node.func for node in nodes if isinstance(node, ast.Call))
            count += sum(getattr(f, "id", getattr(f, "attr", None)) == name for f in called)
    return count


class Sources:
    """This process's `Recording`, and the log of each source of batches in it."""

    def __init__(self, instructions: Instructions) -> None:
        self.instructions, self._attached_at = instructions, time.time()
        self._thread = _Thread()
        self._built_at: dict[int, str] = {}  # the place of each of DALI's iterators, by its id
        self.has_optimizer = False
        self.has_unused_loader: Callable[[], bool] = lambda: False
        self._call_sites: int | None = None  # of the named function
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._recording: Recording | None = None  # made when the first loader is iterated
        self._starting = threading.Lock()
        self._known: list[_Known] = []
        self._last_training: _Known | None = None  # of the named function's sources
        self._logs: list[LoaderLog] = []
        self._prefetched: list[tuple[LoaderLog, int]] = []  # with the thread that takes its batches
        self.has_named_function = False  # it has been called

    @property
    def recording(self) -> Recording:
        if self._recording is None:
            with self._starting:
                self._recording = self._recording or _start_recording(
                    self.instructions, self._attached_at, self._may_train
                )
        return self._recording

    def _may_train(self) -> bool:
        """Say whether the script shows a sign that it will train, after its present evaluation.

        No sign depends on timing, so ranks that run the same code agree.
        """
        if self.has_optimizer or self.has_unused_loader():
            return True
        if self._call_sites is None and self.has_named_function:
            name = (self.instructions.function or "").rpartition(":")[2]
            self._call_sites = _count_calls(name.rpartition(".")[2])
        return (self._call_sites or 0) > 1

    def add_log(self, description: LoaderDescription) -> LoaderLog:
        self._logs.append(self.recording.add_log(description))
        return self._logs[-1]

    def note_thread(self, log: LoaderLog | None) -> None:
        """Note that this thread iterates a loader, since it may prefetch for the named function."""
        is_main = threading.current_thread() is threading.main_thread()
        if log and self.instructions.function and not is_main and log.figures.inside is None:
            self._prefetched.append((log, threading.get_ident()))
            del self._prefetched[:-MOST_LOADERS]

    def log_of(
        self, owner: Any, describe: Callable[[], Source], by_gradients: bool = False
    ) -> LoaderLog | None:
        """Return the log of an object that gives batches. Call this through `Recording.safely`.

        With `by_gradients`, its use without gradients has a log of its own.
        """
        is_evaluation = not _has_gradients()
        alike = [each for each in self._known if each.log.figures.is_evaluation == is_evaluation]
        for known in alike if by_gradients else self._known:
            if known.owner() is owner:
                return known.log
        source = describe()
        for known in alike:
            if known.owner() is None and known.source == source:  # the script built it anew
                known.owner = weakref.ref(owner)
                return known.log
        if len(self._known) >= MOST_LOADERS:
            self.recording.warn(f"Only the first {MOST_LOADERS} loaders of a process are watched.")
            return None
        description = LoaderDescription(
            MOST_LOADERS + len(self._known),  # the lower numbers are those of `data.pick`
            f"{source.loader}/{source.name}/{source.settings.get('batch_size')}/{is_evaluation}",
            source.name,
            source.place,
            is_evaluation,
            source.settings,
            source.traits,
            loader=source.loader,
        )
        log = self.add_log(description)
        self._known.append(_Known(source, log, weakref.ref(owner)))
        self.note_thread(log)
        return log

    def _log_for_batch(
        self, owner: Any, describe: Callable[[], Source], by_gradients: bool = False
    ) -> LoaderLog | None:
        """Return the log of a source that does not say when its epochs begin.

        An evaluation begins at its first batch after training, so that it includes no training.
        """
        log = self.log_of(owner, describe, by_gradients)
        if log and log.figures.is_evaluation:
            outer = [each for each in self._logs if each.figures.inside is None]
            training = [each for each in outer if not each.figures.is_evaluation]
            if any(each.last_event > log.last_event for each in training):
                log.begin_epoch(time.perf_counter_ns())
        return log

    def take_named(
        self, name: str, instance: Any, next_batch: Callable[[], Any], on_call: Callable[[], None]
    ) -> Any:
        """Return `next_batch()`, which calls the named function. Each instance is a loader."""
        if self._thread.is_in_named_function or is_inside_loader():
            return next_batch()
        on_call()
        self.has_named_function = True
        owner = instance if hasattr(type(instance), "__weakref__") else self

        def describe() -> Source:
            return Source(name, name, place_of(user_lines()), {}, LoaderTraits(is_opaque=True))

        recording = self.recording
        # The lock and the search would take a large share of a short step, at every call.
        last = self._last_training
        if last and last.owner() is owner and _has_gradients():
            log: LoaderLog | None = last.log
        else:
            log = recording.safely(self._log_for_batch, owner, describe, True)
            if _has_gradients():
                self._last_training = next((k for k in self._known if k.log is log), None)
        try:
            self._thread.is_in_named_function = True
            batch = recording.take(log, partial(_timed, next_batch) if log else next_batch)
        finally:
            self._thread.is_in_named_function = False
        while log and self._prefetched:
            prefetched, thread = self._prefetched.pop()
            if thread != threading.get_ident():
                prefetched.figures.inside = log.figures.number
        return batch

    def hook_dali_pipelines(self, dali: Any) -> None:
        self._hook_dali(dali.Pipeline, ["run"], lambda outputs: len(outputs[0]))

    def hook_dali_iterators(self, plugin: Any) -> None:
        def count(outputs: list[Any]) -> int:  # there is one for each of its pipelines
            return sum(map(count_samples, outputs))

        for cls in (plugin.DALIGenericIterator, plugin.DALIRaggedIterator):
            self._hook_dali(cls, ["__next__", "next"], count)
            cls.__init__ = self._noting_place(cls.__init__)

    def _noting_place(self, init: Callable[..., None]) -> Callable[..., None]:
        @wraps(init)
        def note_place(owner: Any, /, *args: Any, **kwargs: Any) -> None:
            init(owner, *args, **kwargs)
            self._built_at[id(owner)] = place_of(user_lines())
            weakref.finalize(owner, self._built_at.pop, id(owner), None)

        return note_place

    def _hook_dali(self, cls: type, methods: list[str], count: Callable[[Any], int]) -> None:
        """Time these methods, except where DALI itself calls them, as it does in `__init__`."""

        def describe(owner: Any) -> Source:
            name = type(owner).__name__
            place = self._built_at.get(id(owner)) or place_of(user_lines())
            size = getattr(owner, "max_batch_size", None) or owner.batch_size
            return Source(name, name, place, {"batch_size": size}, LoaderTraits(is_opaque=True))

        def timed(method: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(method)
            def take(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
                if is_inside_loader():
                    return method(owner, *args, **kwargs)
                log = self.recording.safely(self._log_for_batch, owner, partial(describe, owner))
                return self.recording.take(log, partial(method, owner, *args, **kwargs), count)

            return take

        for name in methods:
            setattr(cls, name, timed(getattr(cls, name)))
