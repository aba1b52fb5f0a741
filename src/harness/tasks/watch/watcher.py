"""The hooks of a watched job's loaders that are built on torch.

These are DataLoaders, accelerate's wrappers of them, and the loaders of `open_loader`.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import Subset

from harness.adapters.base import LoaderTraits
from harness.adapters.dataset_state import WorkersCopy
from harness.adapters.loader_keys import keys_of, signature_of
from harness.adapters.loader_settings import (
    WorkerSettings,
    apply_settings,
    epoch_numbers,
    epoch_setters,
    is_known_sampler,
    needs_cuda,
    samplers_of,
    settings_of,
    shuffles_by_epoch,
    traits_of,
)
from harness.adapters.numbering import LoaderNumbers, says_validation
from harness.adapters.observing import LoaderObserver, TakeBatch, observe_new_loaders
from harness.adapters.probe import Probe
from harness.adapters.reports import UNSEEN_CHANGES
from harness.loading.config import LoaderConfig
from harness.loading.loader import Loader
from harness.loading.plan import PADDING
from harness.loading.record import BatchRecord
from harness.system.import_hooks import when_imported
from harness.system.signal_handlers import suppress_ours
from harness.system.torch_internals import wrap_dropping
from harness.system.user_code import place_of, user_lines, user_statement
from harness.tasks.watch.files import MOST_LOADERS
from harness.tasks.watch.loader_log import LoaderDescription, LoaderLog
from harness.tasks.watch.probe import WatchProbe
from harness.tasks.watch.recording import Recording
from harness.tasks.watch.sources import Source, Sources, is_inside_loader

_MOST_REBUILDS = 100  # of one loader, that are compared with its first object


def watch_torch(sources: Sources) -> "Watcher":
    """Watch every DataLoader, and every loader of `open_loader`."""
    watcher = Watcher(sources)
    observe_new_loaders(watcher)
    if sources.instructions.steps or sources.instructions.seconds:
        _hook_optimizers(sources)
    when_imported("harness.adapters.builtin", partial(_hook_builtin, sources))
    return watcher


def _hook_optimizers(sources: Sources) -> None:
    init = torch.optim.Optimizer.__init__

    @wraps(init)
    def hooked_init(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        sources.has_optimizer = True
        init(optimizer, *args, **kwargs)

    torch.optim.Optimizer.__init__ = hooked_init  # type: ignore[method-assign, assignment]


class Watcher(LoaderObserver):
    """Forwards the DataLoaders' callbacks to this process's `Recording`."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self._instructions = sources, sources.instructions
        self._printed: set[str] = set()
        sources.has_unused_loader = lambda: self._numbers.has_unused_loader()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._numbers = LoaderNumbers(self._instructions.pick)
        self._copies: WeakKeyDictionary[Any, WorkersCopy | None] = WeakKeyDictionary()  # by loader
        self._epoch_numbers: dict[int, list[int]] = {}  # at each loader's first epoch
        self._rebuilds: Counter[int] = Counter()  # by the number of each loader
        self._needs_cuda: dict[int, bool] = {}  # by the number of each loader to be rebuilt

    @property
    def recording(self) -> Recording:
        return self._sources.recording

    def start(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        log = self.recording.safely(self._log_of, loader)
        self._sources.note_thread(log)
        iterator = self.recording.start(log, make_iterator)
        if log and log.is_restart:
            wrap_dropping(iterator, partial(self.recording.drop, log))
        return iterator

    def probe_for(self, loader: Any, iterator: Any) -> Probe | None:
        return self.recording.safely(self._probe_for, loader)

    def new_epoch(self, loader: Any) -> TakeBatch:
        return partial(self.recording.take, self.recording.safely(self._begin_epoch, loader))

    def hook_accelerate(self, module: Any) -> None:
        """Time accelerate's wrappers, which read ahead, skip batches, or read on only one rank."""

        def timed(iterate: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
            @wraps(iterate)
            def hooked(wrapper: Any) -> Iterator[Any]:
                batches, log = iterate(wrapper), None
                if not (self._sources.has_named_function or is_inside_loader()):
                    log = self.recording.safely(self._begin_wrappers_epoch, wrapper)
                yield from _taking(self._sources, log, batches.__next__) if log else batches

            return hooked

        for cls in (module.DataLoaderShard, module.DataLoaderDispatcher, module.SkipDataLoader):
            cls.__iter__ = timed(cls.__iter__)

    def _begin_wrappers_epoch(self, wrapper: Any) -> LoaderLog | None:
        # Before accelerate 0.34, a wrapper was itself the DataLoader.
        if (inner := self._log_of(getattr(wrapper, "base_dataloader", wrapper))) is None:
            return None
        figures = inner.figures
        number = 2 * MOST_LOADERS + figures.number
        log = self.recording.find_log(number) or self._sources.add_log(
            LoaderDescription(
                number,
                f"accelerate/{figures.kind}",
                figures.dataset,
                figures.place,
                figures.is_evaluation,
                {},
                LoaderTraits(is_opaque=True),
            )
        )
        figures.inside = number  # also on a rank that reads nothing itself
        log.figures.is_wrapper = True
        inner.left_to_skip = wrapper.skip_batches * _batches_per_step(wrapper)
        self._sources.note_thread(log)
        log.begin_epoch(time.perf_counter_ns())
        return log

    def _log_of(self, loader: Any) -> LoaderLog | None:
        """Return the log of a loader that is about to be iterated, and rebuild it if asked to."""
        if is_inside_loader(("harness.loading.",)):  # in a dataset that was given to open_loader
            return None
        is_new = not any(each.latest.loader() is loader for each in self._numbers.loaders)
        recording, numbered = self.recording, self._numbers.find(loader)
        if numbered.number >= MOST_LOADERS:
            self._numbers.loaders.pop()
            recording.warn(f"Only the first {MOST_LOADERS} loaders of a process are watched.")
            return None
        backend = self._instructions.rebuild
        if backend and self._numbers.is_picked(numbered):
            settings = WorkerSettings._make(map(backend.get, WorkerSettings._fields))
            self._rebuild(loader, numbered.number, settings)
        elif backend and not numbered.is_evaluation:
            recording.warn(
                f"Loader {numbered.number} ({numbered}) kept its settings. To rebuild it instead, "
                f"pass data.pick={numbered.number}."
            )
        if log := recording.find_log(numbered.number):
            if is_new:
                self._note_rebuilding(log, loader)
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
            was_passed_over=bool(backend) and not self._numbers.is_picked(numbered),
        )
        log, process = self._sources.add_log(description), recording.keys.process
        log.figures.is_named_validation = says_validation(user_statement())
        if keys := keys_of(loader, description.traits.indices, process.rank, process.world_size):
            log.figures.keys = asdict(keys.facts)
            recording.keys.add(numbered.number, keys)
        return log

    def _note_rebuilding(self, log: LoaderLog, loader: Any) -> None:
        """Note when a loader is first built anew over other samples, as for the next fold."""
        if (facts := log.figures.keys) and facts["replaced_at"] is None:
            facts["is_rebuilt"] = True
            self._rebuilds[log.figures.number] += 1
            is_too_often = self._rebuilds[log.figures.number] > _MOST_REBUILDS
            if is_too_often or signature_of(loader) != facts["signature"]:
                facts["replaced_at"] = time.time()

    def _rebuild(self, loader: Any, number: int, settings: WorkerSettings) -> None:
        has_gpu = torch.cuda.is_available()
        if number not in self._needs_cuda:
            self._needs_cuda[number] = has_gpu and needs_cuda(loader)
        if self._needs_cuda[number]:
            messages = [
                f"Loader {number} kept its settings: it makes its batches with CUDA, so it can be "
                "neither forked nor pinned. Move the batches to the GPU in the training loop."
            ]
        else:
            messages = apply_settings(loader, settings, has_gpu)
        for message in messages:
            if message not in self._printed:
                self._printed.add(message)
                print(f"harness: {message}", file=sys.stderr)  # at once, since the job may be long
                self.recording.warn(message)

    def _probe_for(self, loader: Any) -> Probe | None:
        if (log := self._log_of(loader)) is None:
            return None
        self._copies[loader] = None
        with suppress_ours(Exception):  # a dataset may hold anything, and the watch must go on
            self._copies[loader] = WorkersCopy.of(loader)
        is_audited = log.next_epoch_is_audited
        return WatchProbe(loader.collate_fn, is_audited, log.is_stream, log.hash_every)

    def _begin_epoch(self, loader: Any) -> LoaderLog | None:
        if log := self._log_of(loader):
            samplers = samplers_of(loader)
            length = None if log.is_stream else _length_if_harmless(samplers)
            skips_batches = any(getattr(each, "skip_batches", 0) for each in samplers)
            log.begin_epoch(time.perf_counter_ns(), settings_of(loader), length, skips_batches)
            with suppress_ours(Exception):
                if (copy := self._copies.get(loader)) and (changes := copy.begin_epoch(loader)):
                    log.add_report(UNSEEN_CHANGES, 0, changes)
            if log.is_audited:
                numbers = epoch_numbers(loader)
                first = self._epoch_numbers.setdefault(log.figures.number, numbers)
                log.figures.traits["sets_epoch"] |= numbers != first
        return log


def _batches_per_step(wrapper: Any) -> int:
    """Return how many batches accelerate's wrapper reads for one that it gives."""
    is_dispatcher = type(wrapper).__name__ == "DataLoaderDispatcher"
    if not is_dispatcher or wrapper.split_batches or getattr(wrapper, "submesh_tp", None):
        return 1
    return int(wrapper.state.num_processes)


def _taking(
    sources: Sources, log: LoaderLog | None, next_batch: Callable[[], Any]
) -> Iterator[Any]:
    """Yield an epoch's batches through the recording, without keeping any of them alive."""
    with suppress(StopIteration):
        while True:
            yield sources.recording.take(log, next_batch)


def _hook_builtin(sources: Sources, module: Any) -> None:
    """Watch the loaders of `open_loader`, whose records have their ids and their stages' times."""
    described: WeakKeyDictionary[Loader, Source] = WeakKeyDictionary()
    init, iterate = module.BuiltinAdapter.__init__, Loader.__iter__

    @wraps(init)
    def hooked_init(adapter: Any, loader: Loader, config: LoaderConfig, *args: Any) -> None:
        init(adapter, loader, config, *args)
        sharding = getattr(loader.batcher, "sharding", None) or loader.batcher.plan.sharding  # type: ignore[attr-defined]
        replica = (sharding.rank, sharding.world_size) if sharding.world_size > 1 else None
        settings = {name: loader.notes.details.get(name) for name in ("prefetch", "persistent")}
        described[loader] = Source(
            config.data.name,
            "open_loader",
            place_of(user_lines()),
            settings | {"workers": loader.workers, "batch_size": config.batch_size},
            replace(adapter.traits, replica=replica),
        )

    def begin_epoch(loader: Loader) -> LoaderLog | None:
        if log := sources.log_of(loader, lambda: described[loader]):
            position, steps = loader.next_start, loader.batcher.steps
            log.begin_epoch(time.perf_counter_ns(), None, steps, skips_batches=position.step > 0)
        return log

    @wraps(iterate)
    def hooked_iter(loader: Loader) -> Iterator[Any]:
        if loader not in described or is_inside_loader():
            return iterate(loader)
        log = sources.recording.safely(begin_epoch, loader)
        records = sources.recording.start(log, loader.records)

        def next_record() -> BatchRecord:
            record = next(records)
            indices = None
            if log and log.is_audited and record.ids is not None:
                indices = record.ids[record.ids != PADDING].tolist()
                # The loader warns of a bad sample itself, and skipping it is no fault.
                droppable = described[loader].traits.droppable + len(loader.batcher.failed)
                log.figures.traits["droppable"] = droppable
            counters, samples = record.counters, record.samples
            return BatchRecord(record.batch, samples, counters, collated=samples, indices=indices)

        return _taking(sources, log, next_record)

    module.BuiltinAdapter.__init__ = hooked_init
    Loader.__iter__ = hooked_iter  # type: ignore[method-assign]


def _length_if_harmless(samplers: list[Any]) -> int | None:
    """Return the steps in an epoch, unless a user's sampler might shuffle in order to tell."""
    if all(map(is_known_sampler, samplers)):
        with suppress_ours(TypeError, ValueError):
            return len(samplers[0])
    return None
