"""The loader that users iterate."""

from collections.abc import Iterator, Mapping
from typing import Any, SupportsInt

import torch

from harness.contracts.errors import InputError, require_at_least
from harness.contracts.workload import Notes, Tally, Tensors, Workload, source_of
from harness.loader.background import Background
from harness.loader.feeds import Feed
from harness.loader.state import Position, from_state, to_state

_CLOSE_S = 5


class Loader:
    """Yields one epoch each time it is iterated, then moves on to the next epoch.

    One iteration is live at a time. A new one starts the current epoch again, unless a state was
    just loaded.
    """

    def __init__(
        self,
        workload: Workload,
        feed: Feed,
        device: torch.device,
        fingerprint: dict[str, Any],
        notes: Notes,
        queue_depth: int,
    ) -> None:
        self.workload, self.feed, self.device, self.notes = workload, feed, device, notes
        self.queue_depth = queue_depth  # batches that may be read ahead of the caller
        self.skipped = dict(workload.skipped)
        self.skipped_ids: set[int] = set()
        self.tally: Tally = {}  # of the last batch
        self._fingerprint = fingerprint
        self._position = self._start = Position()
        self._background: Background | None = None
        self._closed = False

    @property
    def warnings(self) -> list[str]:
        return list(self.notes.warnings)

    def __len__(self) -> int:
        return self.feed.steps

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Naming a loaded state's epoch keeps its position."""
        require_at_least("epoch", epoch, 0)
        if epoch != self._start.epoch:
            self.seek(Position(int(epoch)))

    def seek(self, position: Position) -> None:
        self._stop()
        self._position = self._start = position

    def state_dict(self) -> dict[str, Any]:
        return to_state(self._fingerprint, self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seek(from_state(state, self._fingerprint, len(self)))

    def describe(self, sample_id: SupportsInt) -> dict[str, Any]:
        number, size = int(sample_id), self.workload.catalog.size
        if not 0 <= number < size:
            raise InputError(f"{number} is no sample: ids are 0 to {size - 1}, and -1 is padding.")
        return self.workload.describe(number)

    def __iter__(self) -> Iterator[Tensors]:
        if self._closed:
            raise InputError("This loader is closed. Open a new one.")
        self.seek(self._start)
        if self._start.step:
            self._start = Position(self._start.epoch)
        self._background = Background(self.feed.deliveries(*self._position), self.device)
        return self._batches(self._background)

    def _batches(self, background: Background) -> Iterator[Tensors]:
        while background is self._background:
            delivery = background.take()
            epoch, step, bookmark = self._position
            if delivery is None:
                self.seek(Position(epoch + 1, 0, bookmark))
                return
            for sample_id, why in delivery.skipped.items():
                self.skipped_ids.add(sample_id)
                self.skipped.setdefault(source_of(self.workload, sample_id), why)
            self._position = Position(epoch, step + 1, delivery.bookmark)
            self.tally = delivery.tally
            yield delivery.batch
            del delivery
        raise InputError("This iteration is over: the loader was since restarted, moved or closed.")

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
                self.feed.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        # The thread holds the workers, so without this a forgotten loader would keep them.
        if self._background is not None:
            self._background.stop(0)
