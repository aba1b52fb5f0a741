"""The observer in each process of a watched job.

A fault of ours ends the watching with a warning, and the job goes on.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset

from harness.adapters.loader_settings import (
    WorkerSettings,
    apply_settings,
    epoch_setters,
    samplers_of,
    settings_of,
    shuffles_by_epoch,
    traits_of,
)
from harness.adapters.observing import LoaderNumbers, LoaderObserver, TakeBatch, observe_new_loaders
from harness.adapters.probe import Probe
from harness.system import profile, usage
from harness.tasks.watch.files import Instructions, mark_present
from harness.tasks.watch.loader_log import LoaderDescription, LoaderLog
from harness.tasks.watch.probe import WatchProbe
from harness.tasks.watch.recording import Recording
from harness.tasks.watch.stopping import prepare_exit

_MOST_LOADERS = 16
_TRUSTED_SAMPLERS = ("torch.", "torchdata.", "accelerate.", "lightning", "builtins")
_PROFILE_EVERY_S = 0.037  # seldom in step with a loop of round milliseconds


def attach(fields: dict[str, Any]) -> None:
    """Watch every DataLoader of this process, and of those that it forks."""
    usage.start_timing()
    profile.start_profiling(_PROFILE_EVERY_S)
    instructions = Instructions(**fields)
    mark_present(Path(instructions.folder))
    if instructions.steps or instructions.seconds:
        prepare_exit()
    observe_new_loaders(Watcher(instructions))


class Watcher(LoaderObserver):
    """Forwards the hooks' callbacks to this process's `Recording`, and catches our own faults."""

    def __init__(self, instructions: Instructions) -> None:
        self._instructions = instructions
        self._recording: Recording | None = None  # made when the first loader is iterated
        self._numbers = LoaderNumbers(instructions.pick)
        self._printed: set[str] = set()

    @property
    def recording(self) -> Recording:
        if self._recording is None or self._recording.pid != os.getpid():
            self._recording = Recording(self._instructions)
            self._numbers = LoaderNumbers(self._instructions.pick)
        return self._recording

    def start(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        return self.recording.start(self.recording.safely(self._log_of, loader), make_iterator)

    def probe_for(self, loader: Any, iterator: Any) -> Probe | None:
        return self.recording.safely(self._probe_for, loader)

    def new_epoch(self, loader: Any) -> TakeBatch:
        return partial(self.recording.take, self.recording.safely(self._begin_epoch, loader))

    def _log_of(self, loader: Any) -> LoaderLog | None:
        """Return the log of a loader that is about to be iterated, and rebuild it if asked to."""
        recording, numbered = self.recording, self._numbers.find(loader)
        if numbered.number >= _MOST_LOADERS:
            self._numbers.loaders.pop()
            recording.warn(f"Only the first {_MOST_LOADERS} loaders of a process are watched.")
            return None
        backend = self._instructions.rebuild
        if backend and self._numbers.is_picked(numbered):
            self._rebuild(loader, WorkerSettings._make(map(backend.get, WorkerSettings._fields)))
        elif backend and not numbered.is_evaluation:
            recording.warn(
                f"Loader {numbered.number} ({numbered}) kept its settings. To rebuild it instead, "
                f"pass data.pick={numbered.number}."
            )
        if log := recording.find_log(numbered.number):
            return log
        has_set_epoch = any(map(shuffles_by_epoch, epoch_setters(loader)))
        description = LoaderDescription(
            numbered.number,
            numbered.kind,
            numbered.dataset,
            numbered.place,
            numbered.is_evaluation,
            settings_of(loader),
            replace(traits_of(loader), has_set_epoch=has_set_epoch, shows_workers=True),
            is_subset=isinstance(loader.dataset, Subset),
        )
        return recording.add_log(description)

    def _rebuild(self, loader: Any, settings: WorkerSettings) -> None:
        for message in apply_settings(loader, settings, torch.cuda.is_available()):
            if message not in self._printed:
                self._printed.add(message)
                print(f"harness: {message}", file=sys.stderr)  # at once, since the job may be long
                self.recording.warn(message)

    def _probe_for(self, loader: Any) -> Probe | None:
        if (log := self._log_of(loader)) is None:
            return None
        is_audited = log.next_epoch_is_audited
        return WatchProbe(loader.collate_fn, is_audited, log.is_stream, log.hash_every)

    def _begin_epoch(self, loader: Any) -> LoaderLog | None:
        if log := self._log_of(loader):
            samplers = samplers_of(loader)
            length = None if log.is_stream else _length_if_harmless(samplers)
            skips_batches = any(getattr(each, "skip_batches", 0) for each in samplers)
            log.begin_epoch(time.perf_counter_ns(), settings_of(loader), length, skips_batches)
        return log


def _length_if_harmless(samplers: list[Any]) -> int | None:
    """Return the steps in an epoch, unless a user's sampler might shuffle in order to tell."""
    if all(type(each).__module__.startswith(_TRUSTED_SAMPLERS) for each in samplers):
        with suppress(TypeError, ValueError):
            return len(samplers[0])
    return None
