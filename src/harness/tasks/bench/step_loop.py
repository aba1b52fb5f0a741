"""A subject as the meter sees it, and the user's training step on its batches."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from harness.adapters.base import LoaderAdapter
from harness.loading.record import BatchRecord
from harness.loading.workload import Counters
from harness.system.errors import InputError
from harness.system.torch_internals import tree_leaves
from harness.system.user_code import find, user_code


def find_step(reference: str | None) -> Callable[[Any], Any] | None:
    step = find("measure.step", reference) if reference else None
    if reference and not callable(step):
        raise InputError(f"measure.step={reference} is not callable. Name a function of a batch.")
    return step


class StepLoop:
    """Each batch's samples, epoch after epoch, with a note of what else it held."""

    def __init__(
        self, adapter: LoaderAdapter, first_epoch: int, step: Callable[[Any], Any] | None
    ) -> None:
        self._adapter, self._first, self._next = adapter, first_epoch, first_epoch
        self._step, self._batch = step, None
        self.counters_by_step: list[Counters] = []
        self.first_epoch: list[BatchRecord] = []
        self.batch_bytes = 0
        self._records: Generator[BatchRecord, None, None] | None = None

    def __iter__(self) -> Iterator[int]:
        epoch, self._next = self._next, self._next + 1
        self._records = self._adapter.epoch(epoch)
        for record in self._records:
            if not self.counters_by_step:
                self.batch_bytes = sum(
                    getattr(own, "nbytes", 0) for own in tree_leaves(record.batch)
                )
            self._batch = record.batch if self._step else None
            record = record.without_batch()
            self.counters_by_step.append(record.counters)
            if epoch == self._first:
                self.first_epoch.append(record)
            yield record.samples
            self._batch = None

    def close(self) -> None:
        """Left to the garbage collector, a DataLoader waits 5 s for each of its workers."""
        if self._records:
            self._records.close()

    def train(self) -> None:
        assert self._step
        began = time.thread_time_ns()
        with user_code():
            self._step(self._batch)
            if torch.cuda.is_initialized():  # or the step would seem to end when it is launched
                torch.cuda.synchronize()
        self.counters_by_step[-1]["step_ns"] = time.thread_time_ns() - began
