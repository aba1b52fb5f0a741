"""If one of these fails, torch has changed a private part: mend system/torch_internals.py."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from harness.adapters.inner_loaders import InnerLoaders
from harness.adapters.probe import Probing
from harness.loading.record import BatchRecord
from harness.system import torch_internals
from harness.system.torch_internals import fake_process_group


def test_persistent_workers_can_be_stopped():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    (worker,) = iterator._workers
    assert worker.is_alive()
    torch_internals.stop_workers(iterator)
    assert not worker.is_alive()


def test_a_loaders_indices_can_be_listed_and_its_settings_changed():
    loader = DataLoader(range(3), batch_size=2)
    assert list(torch_internals.index_sampler(loader)) == [[0, 1], [2]]
    torch_internals.set_loader_attributes(loader, drop_last=True)
    assert loader.drop_last


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([7, 8])


@pytest.mark.parametrize(("dataset", "indices"), [([7, 8], [0, 1]), (Stream(), None)])
@pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])
def test_every_batch_passes_the_hooks_and_comes_out_plain(loader_class, dataset, indices):
    inner, started = InnerLoaders(Probing()), []
    inner.before_iterating.append(started.append)
    loader = loader_class(dataset, 2, collate_fn=list)
    with inner:
        assert list(loader) == [[7, 8]]
    ((record, _, _),) = inner.take_arrivals()
    assert (record.collated, record.indices, started) == (2, indices, [loader])
    assert loader.collate_fn is list


def test_pinning_reaches_the_batch_inside_a_record():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    record = torch_internals.pin_memory(BatchRecord({"x": Pinnable()}))
    assert record.batch == {"x": "pinned"}


def test_collectives_in_a_fake_group_return_at_once():
    with fake_process_group(3, 8, cores=1):
        dist.all_reduce(torch.ones(1))
        assert (dist.get_rank(), dist.get_world_size()) == (3, 8)


def test_a_subclass_may_pass_arguments_to_its_own_get_iterator():
    class Resumable(DataLoader):
        def _get_iterator(self, skip=0):
            iterator = super()._get_iterator()
            for _ in range(skip):
                next(iterator)
            return iterator

        def __iter__(self):
            return self._get_iterator(skip=2)

    with InnerLoaders(Probing()):
        assert list(Resumable(range(6), 2, collate_fn=list)) == [[4, 5]]
