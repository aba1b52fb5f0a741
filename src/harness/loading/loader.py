"""The loader that users iterate."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsInt

import torch

from harness.loading.background import BackgroundThread
from harness.loading.batchers.base import Batcher
from harness.loading.batchers.stream import StreamBatcher
from harness.loading.record import BatchRecord
from harness.loading.state import Position, from_state, to_state
from harness.loading.workload import Tensors, Workload
from harness.system.errors import InputError, require_at_least
from harness.system.notes import Notes

_CLOSE_S = 5


class Loader:
    """Yields one epoch each time it is iterated, then moves on to the next epoch.

    One iteration is live at a time. A new one starts the current epoch again, unless a state was
    just loaded. `any_rank` is where the ranks of a stream tell each other whether they have more.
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
        self._ids_epoch = (
            0  # a stream's ids hold for one epoch: this is the one that `describe` uses
        )
        self._fingerprint = fingerprint
        self._position = self._start = Position()
        self._background: BackgroundThread | None = None
        self._closed = False

    @property
    def warnings(self) -> list[str]:
        return list(self.notes.warnings)

    @property
    def skipped(self) -> dict[str, str]:
        return self.workload.skipped | self.batcher.skipped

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
        if epoch != self._start.epoch:
            self.seek(Position(int(epoch)))
        self._ids_epoch = int(epoch)

    def seek(self, position: Position) -> None:
        self._stop()
        self._position = self._start = position

    def state_dict(self) -> dict[str, Any]:
        return to_state(self._fingerprint, self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seek(from_state(state, self._fingerprint, self.batcher.steps))
        self._ids_epoch = self._start.epoch

    def describe(self, sample_id: SupportsInt) -> dict[str, Any]:
        """Return where a sample came from, such as its file and frames."""
        number, size = int(sample_id), self.workload.catalog.size
        if isinstance(self.batcher, StreamBatcher):
            return self.batcher.workload.describe(number, self._ids_epoch)
        if not 0 <= number < size:
            raise InputError(f"{number} is no sample: ids are 0 to {size - 1}, and -1 is padding.")
        return self.workload.describe(number)

    def __iter__(self) -> Iterator[Tensors]:
        return _batches(self.records())

    def records(self) -> Iterator[BatchRecord]:
        """Start an epoch as iterating does, and give each batch with the facts about it."""
        if self._closed:
            raise InputError("This loader is closed. Open a new one.")
        self.seek(self._start)
        if self._start.step:
            self._start = Position(self._start.epoch)
        self._background = BackgroundThread(self.batcher.records(*self._position), self.device)
        return self._take_records(self._background)

    def _take_records(self, background: BackgroundThread) -> Iterator[BatchRecord]:
        has_run_out = False
        while background is self._background:
            record = None if has_run_out else background.take()
            has_run_out = record is None
            record = self._keep_in_step(record)
            epoch, step, bookmark = self._position
            if record is None:
                self.seek(Position(epoch + 1, 0, bookmark))
                return
            self._position = Position(epoch, step + 1, record.bookmark)
            self._ids_epoch = epoch
            yield record
            del record  # or its batch would live on while the next one is made
        raise InputError("This iteration is over: the loader was since restarted, moved or closed.")

    def _keep_in_step(self, record: BatchRecord | None) -> BatchRecord | None:
        """Give padding on a rank whose part of a stream has ended, until all ranks have ended.

        This runs on the caller's thread, where the training job's collectives are.
        """
        if not isinstance(self.batcher, StreamBatcher) or self.batcher.steps is not None:
            return record
        if self._any_rank(record is not None) and record is None:
            return self.batcher.padding(self._position.bookmark if self._position.step else None)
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


def _batches(records: Iterator[BatchRecord]) -> Iterator[Tensors]:
    for record in records:
        yield record.batch
        del record
