"""The probe of a watched job, which also times single samples and hashes a few.

It never draws a random number or touches a GPU, and a fault in it is noted, never raised.
"""

import heapq
import time
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from torch.utils.data import Subset

from harness.adapters.batch_contents import arrays_in, content_hash, label_hash
from harness.adapters.probe import Probe, Probing
from harness.adapters.random_states import GeneratorState
from harness.loading.record import BatchRecord
from harness.system.signal_handlers import is_from_signal_handler
from harness.tasks.watch.files import SLOW_SAMPLES
from harness.tasks.watch.loader_log import HASHED_SAMPLES, Extras


class WatchProbe(Probe):
    """`is_audited` is for the first epochs. Samples at multiples of `hash_every` are hashed."""

    def __init__(
        self, collate: Callable[[Any], Any], is_audited: bool, is_stream: bool, hash_every: int
    ) -> None:
        super().__init__(collate, Probing(inspects_samples=is_audited, has_ids=True))
        self._hash_every = hash_every if is_audited else 0
        self._left_to_hash = HASHED_SAMPLES if is_audited and is_stream else 0
        self._slowest = [0] * SLOW_SAMPLES  # a heap of the longest times so far
        self._extras = Extras([], {}, [], [])
        self._dataset: Any = None

    def __call__(self, given: Any) -> Any:
        if self._left_to_hash:
            items = given if self._is_batched else [given]
            hashes = [self._hashes_of(item) for item in items[: self._left_to_hash]]
            self._extras.stream_start.extend(pair[0] for pair in hashes if pair)
            self._left_to_hash -= len(hashes)
        return super().__call__(given)

    def watch_and_time(
        self, dataset: Any, index: Any, is_batched: bool, make_batch: Callable[[], Any]
    ) -> BatchRecord:
        began = time.perf_counter_ns()
        record = super().watch_and_time(dataset, index, is_batched, make_batch)
        extras = None
        if any(self._extras):
            extras, self._extras = self._extras, Extras([], {}, [], [])
        record.watched = began, extras
        return record

    def to_read(self, dataset: Any) -> Any:
        """Stand in for the dataset, unless it reads a batch's samples together."""
        innermost = dataset
        while type(innermost) is Subset:  # it only passes the indices on
            innermost = innermost.dataset
        if getattr(innermost, "__getitems__", None):
            return dataset
        self._dataset = dataset
        return self

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        dataset, slowest, clock, samples = self._dataset, self._slowest, time.perf_counter_ns, []
        hash_every = self._hash_every
        for index in indices:
            began = clock()
            samples.append(dataset[index])
            took = clock() - began
            if took > slowest[0] and isinstance(index, Integral):
                heapq.heapreplace(slowest, took)
                self._extras.slow_samples.append((took, int(index)))
            is_chosen = hash_every and isinstance(index, Integral) and not int(index) % hash_every
            if is_chosen and (hashes := self._hashes_of(samples[-1])):
                self._extras.hashes_by_index[int(index)] = hashes
        return samples

    def _hashes_of(self, sample: Any) -> list[int] | None:
        try:
            # Reading a tensor on a GPU would wait for that GPU.
            if all(getattr(array, "is_cpu", True) for array in arrays_in(sample)):
                return [content_hash(sample), label_hash(sample)]
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._extras.faults.append(f"hashing a sample raised {error!r}")
        return None

    def _generator_states(self, dataset: Any) -> dict[str, GeneratorState]:
        try:
            return super()._generator_states(dataset)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self._extras.faults.append(f"looking for random generators raised {error!r}")
            return {}

    def _check_memory(self) -> None:
        """Do nothing: the script's garbage collector copies pages too, which would look alike."""
