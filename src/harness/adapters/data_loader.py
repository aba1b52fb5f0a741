"""The adapter of a torch DataLoader that nothing wraps."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from harness.adapters.base import LoaderAdapter
from harness.adapters.epochs import EpochSetting
from harness.adapters.inner_loaders import Arrival, InnerLoaders
from harness.adapters.iterable import END, InnerDataset, IterableAdapter
from harness.adapters.target import Target
from harness.loading.plan import Ids
from harness.loading.record import BatchRecord
from harness.system.torch_internals import index_sampler, iterates_as_usual
from harness.system.user_code import user_code


def adapt(target: Target) -> LoaderAdapter | None:
    if not isinstance(target.value, DataLoader):
        return None
    # A subclass with an `__iter__` of its own is a wrapper around torch's iterator.
    return DataLoaderAdapter(target) if iterates_as_usual(target.value) else IterableAdapter(target)


class DataLoaderAdapter(IterableAdapter):
    """Runs a DataLoader whose batches come straight from torch, so all is known before it runs."""

    _may_be_spent = False

    def __init__(self, target: Target, as_is: bool = True) -> None:
        super().__init__(target, as_is)
        self._inner.provenance = None
        with user_code():
            for prepare in self._inner.before_iterating:
                prepare(self.loader)
            self._describe([self.loader], passes_batches_on=True)
            self.traits.has_set_epoch = self.epoch_setting.may_shuffle
            if not self.traits.is_stream:
                with suppress(TypeError):  # its sampler has no length
                    self.steps = len(self.loader)
        if self.steps is not None:
            self.dataset = _SampledDataset(self._inner, self._data_loaders, self.epoch_setting)

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        return next(batches, END)

    def _origins(self, batch: Any, arrivals: list[Arrival]) -> list[Arrival]:
        return arrivals[-1:]  # any before it were skipped, to resume

    def _record_of(self, origins: list[Arrival]) -> BatchRecord:
        return origins[0].record if origins else BatchRecord(None)


class _SampledDataset(InnerDataset):
    """The dataset of a bare DataLoader, whose sampler can be asked without reading a sample."""

    def __init__(self, inner: InnerLoaders, data_loaders: list[Any], epochs: EpochSetting) -> None:
        super().__init__(inner, data_loaders)
        self._epochs = epochs

    def sampler_indices(self, epoch: int) -> Iterator[Ids]:
        with user_code():
            self._epochs.begin(epoch)
            steps = index_sampler(self._data_loaders[0])
            return iter([np.array(step, np.int64, ndmin=1) for step in steps])
