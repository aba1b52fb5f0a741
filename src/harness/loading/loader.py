"""The loader that users iterate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any, SupportsInt
from warnings import warn

import torch

from harness.loading.background import BackgroundThread, InForeground
from harness.loading.batchers.base import Batcher
from harness.loading.batchers.stream import StreamBatcher
from harness.loading.record import BatchRecord
from harness.loading.state import (
    Position,
    SavedState,
    damaged_position,
    from_state,
    must_resize,
    to_state,
)
from harness.loading.workload import Tensors, Workload
from harness.system.errors import InputError, require_at_least
from harness.system.notes import Notes
from harness.system.usage import worded_warnings

_CLOSE_S = 5


class Loader:
    """Yields one epoch each time it is iterated, then moves on to the next epoch.

    One iteration is live at a time. Once it has given a batch, the next iteration begins the next
    epoch, unless `set_epoch` or `load_state_dict` says otherwise.

    `any_rank` is where the ranks of a stream tell each other whether they have more.
    """

    def __init__(
        self,
        workload: Workload,
        batcher: Batcher,
        device: torch.device,
        fingerprint: dict[str, Any],
        notes: Notes,
        queue_depth: int,
        workers: int,
        any_rank: Callable[[bool], bool] = bool,
    ) -> None:
        self.workload, self.batcher, self.device, self.notes = workload, batcher, device, notes
        self.queue_depth = queue_depth  # batches that may be read ahead of the caller
        self.workers = workers
        self._any_rank = any_rank
        self.before_epoch: list[Callable[[], None]] = []  # each may raise, to refuse the epoch
        self._warned: set[str] | None = None  # None until `start_warning` is called
        self._ids_epoch = 0  # that `describe` speaks of
        self._fingerprint = fingerprint
        # What a state would hold now, and where the next iteration begins.
        self._position = self._start = Position()
        # A state that was saved on an epoch's last batch stands at the start of the next epoch.
        self._follows_last_batch = False
        self._ended_epoch: int | None = None  # of such a state, once it is loaded
        self._is_epoch_spent = False  # `set_epoch` named that epoch, which has nothing left
        self._background: BackgroundThread | InForeground | None = None
        self._closed = False
        self.reassemble: Callable[[Workload], Loader] | None = None  # with the same settings
        # Of the latest batch's rows, with -1 for padding and fillers. It serves any kind of batch.
        self.sample_id: torch.Tensor | None = None

    @property
    def classes(self) -> Sequence[str]:
        """The name of each label, or an empty list if the data has no labels.

        Where most numbers have no name, it is a sequence that makes its items on demand.
        """
        return copy(self.workload.classes) or []

    @property
    def warnings(self) -> list[str]:
        return [*self.notes.warnings, *worded_warnings(self.batcher.warnings)]

    @property
    def skipped(self) -> dict[str, str]:
        return self.workload.skipped | self.batcher.skipped

    @property
    def next_start(self) -> Position:
        """Where the next iteration begins."""
        return self._start

    def start_warning(self) -> None:
        """Pass each of `warnings` to Python's `warnings.warn` once, now or when it arises."""
        self._warned = set()
        self._warn_of_news()

    def _warn_of_news(self) -> None:
        if self._warned is None:
            return
        for warning in self.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning, stacklevel=4)

    def __len__(self) -> int:
        if self.batcher.steps is None:
            raise TypeError("A stream has no length, unless data.max_samples gives it one.")
        return self.batcher.steps

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration.

        After `load_state_dict`, calling this with the same epoch keeps the saved position.
        """
        require_at_least("epoch", epoch, 0)
        self._is_epoch_spent = epoch == self._ended_epoch
        if not self._is_epoch_spent:
            start = self._start if epoch == self._start.epoch else Position(int(epoch))
            if epoch != self._position.epoch:
                self.seek(start)
            self._position = self._start = start
        self._ids_epoch = int(epoch)

    def seek(self, position: Position) -> None:
        self._stop()
        self._position = self._start = position
        self._follows_last_batch, self._ended_epoch, self._is_epoch_spent = False, None, False

    def state_dict(self) -> dict[str, Any]:
        return to_state(SavedState(self._fingerprint, self._position, self._follows_last_batch))

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], strict: bool = True
    ) -> None:
        """Go on from a state, or from a list of the states of all ranks.

        With `strict=False` they may be from another world size or batch size. The rest of the
        epoch is then exactly the samples that it still owed.
        """
        given: Any = state if isinstance(state, list | tuple) else [state]
        states = _read_states(given, self.workload)
        if not states:
            raise InputError("The list of states is empty. Pass what state_dict() returned.")
        if states[0].settings.get("data") != self._fingerprint["data"]:
            states = self._renumber_for(given, strict) or states
        rank = self._fingerprint.get("rank")
        saved = next((each for each in states if each.settings.get("rank") == rank), states[0])
        for other in states:
            must_resize(other.settings, self._fingerprint, strict=False)
        position = saved.position
        if must_resize(saved.settings, self._fingerprint, strict):
            position = self.batcher.resized(states)
        steps = self.batcher.steps_from(position)
        if steps is not None and position.step > steps:
            raise damaged_position(position)
        has_ended = saved.follows_last_batch
        if steps == 0:  # it stands after the epoch's last batch, and was resized
            position, has_ended = self.batcher.next_epoch(position), True
        self.seek(position)
        if has_ended:
            self._follows_last_batch, self._ended_epoch = True, position.epoch - 1
        self._ids_epoch = position.epoch

    def _renumber_for(self, given: Sequence[Any], strict: bool) -> list[SavedState] | None:
        """Switch to other sample ids for the same data if these states count in those."""
        for workload in self.workload.other_numberings():
            states, data = _read_states(given, workload), workload.catalog.fingerprint
            if states[0].settings.get("data") == data and self.reassemble:
                fingerprint = self._fingerprint | {"data": data}
                must_resize(states[0].settings, fingerprint, strict)  # refuse before any change
                batcher = self.reassemble(workload).batcher
                self._stop()
                self.batcher.backend.close()
                self.workload, self.batcher, self._fingerprint = workload, batcher, fingerprint
                return states
        return None

    def describe(self, sample_id: SupportsInt) -> dict[str, Any]:
        """Return where a sample came from, such as its file and this epoch's frames."""
        number, size = int(sample_id), self.workload.catalog.size
        if not self.workload.catalog.stream and not 0 <= number < size:
            raise InputError(f"{number} is no sample: ids are 0 to {size - 1}, and -1 is padding.")
        return self.workload.describe_in_epoch(number, self._ids_epoch)

    def __iter__(self) -> Iterator[Tensors]:
        return _batches(self.records())

    def records(self) -> Iterator[BatchRecord]:
        """Start an epoch as iterating does, and give each batch with the facts about it."""
        if self._closed:
            raise InputError("This loader is closed. Open a new one.")
        for check in self.before_epoch:
            check()
        self._stop()
        if self._is_epoch_spent:
            self._is_epoch_spent, self._ended_epoch = False, None
            return iter(())
        start = self._position = self._start
        steps = self.batcher.steps_from(start)
        self.batcher.backend.start_workers()
        records = self.batcher.records(start)
        if self.workload.seeds_global_generators and not self.workers:
            self._background = InForeground(records)
        else:
            check_workers = self.batcher.backend.check_workers
            self._background = BackgroundThread(records, self.device, check_workers)
        return self._take_records(self._background, start, steps)

    def _take_records(
        self, background: BackgroundThread | InForeground, position: Position, steps: int | None
    ) -> Iterator[BatchRecord]:
        has_run_out = False
        while background is self._background:
            record = None if has_run_out else background.take()
            has_run_out = record is None
            record = self._keep_in_step(record, position)
            if record is None:
                self.seek(self.batcher.next_epoch(position))
                return
            self.batcher.check_failures()
            self.batcher.fill_if_empty(record, position)
            self._start = Position(position.epoch + 1)
            position = self._position = Position(position.epoch, position.step + 1, record.bookmark)
            self._ids_epoch, self._ended_epoch = position.epoch, None
            self._follows_last_batch = position.step == steps
            if self._follows_last_batch:  # many training loops never ask for the batch after it
                self._position = self._start = self.batcher.next_epoch(position)
            self.sample_id = torch.from_numpy(record.row_ids)
            self._warn_of_news()
            yield record
            del record  # or its batch would live on while the next one is made
        if position.step != steps:
            raise InputError(
                "This iteration is over: the loader was since restarted, moved or closed."
            )

    def _keep_in_step(self, record: BatchRecord | None, position: Position) -> BatchRecord | None:
        """Give empty steps on a rank whose part of a stream has ended, until all ranks have ended.

        This runs on the caller's thread, where the training job's collectives are.
        """
        if not isinstance(self.batcher, StreamBatcher) or self.batcher.steps is not None:
            return record
        if self._any_rank(record is not None) and record is None:
            return self.batcher.empty_step(position)
        return record

    def _stop(self, timeout_s: float | None = None) -> None:
        if self._background is not None:
            self._background.stop(timeout_s)
            self._background = None

    def close(self) -> None:
        """Stop the workers. The state can still be read."""
        if not self._closed:
            self._closed = True
            try:
                self._stop(_CLOSE_S)
            finally:
                self.batcher.backend.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        # The thread holds the workers, so without this a forgotten loader would keep them.
        if self._background is not None:
            self._background.stop(0)


def _read_states(given: Sequence[Any], workload: Workload) -> list[SavedState]:
    v1_fingerprints = cache(workload.v1_fingerprints)
    return [from_state(each, workload.catalog.fingerprint, v1_fingerprints) for each in given]


def _batches(records: Iterator[BatchRecord]) -> Iterator[Tensors]:
    for record in records:
        yield record.batch
        del record
