"""A subject as the meter sees it, and the user's training step on its batches."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from harness.contracts.errors import InputError
from harness.contracts.workload import Tally
from harness.subjects.subject import Arrival, Subject
from harness.system.user_code import find, user_code


def find_step(reference: str | None) -> Callable[[Any], Any] | None:
    step = find("measure.step", reference) if reference else None
    if reference and not callable(step):
        raise InputError(f"measure.step={reference} is not callable. Name a function of a batch.")
    return step


class Tallied:
    """Each batch's samples, epoch after epoch, with a note of what else it held."""

    def __init__(
        self, subject: Subject, first_epoch: int, step: Callable[[Any], Any] | None
    ) -> None:
        self._subject, self._first, self._next = subject, first_epoch, first_epoch
        self._step, self._batch = step, None
        self.tallies: list[Tally] = []
        self.first_epoch: list[Arrival] = []
        self.batch_bytes = 0
        self._arrivals: Generator[Arrival, None, None] | None = None

    def __iter__(self) -> Iterator[int]:
        epoch, self._next = self._next, self._next + 1
        self._arrivals = self._subject.epoch(epoch)
        for arrival in self._arrivals:
            if not self.tallies:
                self.batch_bytes = sum(
                    getattr(own, "nbytes", 0) for own in tree_leaves(arrival.batch)
                )
            self._batch = arrival.batch if self._step else None
            arrival = arrival._replace(batch=None)  # kept ones use up file descriptors
            self.tallies.append(arrival.tally)
            if epoch == self._first:
                self.first_epoch.append(arrival)
            yield arrival.samples
            self._batch = None

    def close(self) -> None:
        """Left to the garbage collector, a DataLoader waits 5 s for each of its workers."""
        if self._arrivals:
            self._arrivals.close()

    def train(self) -> None:
        assert self._step
        began = time.thread_time_ns()
        with user_code():
            self._step(self._batch)
            if torch.cuda.is_initialized():  # or the step would seem to end when it is launched
                torch.cuda.synchronize()
        self.tallies[-1]["step_ns"] = time.thread_time_ns() - began
