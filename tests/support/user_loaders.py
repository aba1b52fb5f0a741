"""Loaders as users write them. Each has a known fault, unless it is `fixed`."""

import math
import random
import weakref

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)


class Rows(Dataset):
    def __init__(self, size=64):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"id": index, "x": torch.full((3,), index / 7)}


class Stream(IterableDataset):
    """Yields a row for each number that `numbers(worker, workers)` gives."""

    def __init__(self, numbers, row=None):
        self.numbers, self.row = numbers, row or Rows().__getitem__

    def __iter__(self):
        info = get_worker_info()
        return map(self.row, self.numbers(*((info.id, info.num_workers) if info else (0, 1))))


def replayed(fixed=False):
    """Every worker yields the whole stream."""
    stream = Stream(lambda worker, workers: range(worker, 10, workers) if fixed else range(10))
    return DataLoader(stream, num_workers=4)


def seeded_by_rank(rank, world_size, fixed=False):
    """Each rank shuffles the shards with another seed before it takes its part."""
    epochs = iter(range(99))

    def numbers(*_):
        shards = random.Random(next(epochs) + (0 if fixed else rank * 3)).sample(range(4), 4)
        return [5 * shard + n for shard in shards[rank::world_size] for n in range(5)]

    return DataLoader(Stream(numbers), batch_size=5)


def spilling(rank, world_size, fixed=False):
    """Each rank fills its last batch with the next rank's first samples."""
    first = 10 * rank // world_size
    end = 10 * (rank + 1) // world_size
    if not fixed:
        end = first + 3 * math.ceil((end - first) / 3)
    return [{"id": torch.arange(at, min(at + 3, end)) % 10} for at in range(first, end, 3)]


def uneven(rank, world_size, fixed=False):
    """Rank 0 takes one step more than rank 1."""
    return DataLoader(
        Rows(22),
        batch_size=2,
        sampler=range(22)[rank::world_size] if fixed else range(22)[12 * rank : 12 * rank + 12],
    )


def remainder_dropped(rank, world_size, fixed=False):
    """Nine files are divided among the ranks, and no rank gets the remainder."""
    each = 9 // world_size
    files = range(9)[rank::world_size] if fixed else range(rank * each, (rank + 1) * each)
    return DataLoader(
        Stream(lambda *_: [3 * f + n for f in files for n in range(3)]), batch_size=16
    )


def distributed(size=64, drop_last=False):
    rows = Rows(size)
    return DataLoader(rows, 4, sampler=DistributedSampler(rows), drop_last=drop_last)


def weighted():
    return DataLoader(Rows(), 4, sampler=WeightedRandomSampler([1] * 64, 64))


class Reshuffling(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        order = random.Random(self.epoch).sample(range(64), 64)
        return map(Rows().__getitem__, order[info.id :: info.num_workers])


def persistent(fixed=False):
    """set_epoch never reaches the dataset's copies in persistent workers."""
    return DataLoader(Reshuffling(), 4, num_workers=2, persistent_workers=not fixed)


class Augmented(Rows):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return {"id": index, "x": self.rng.normal(size=3)}


def reseed(_):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)


def copied_generator(fixed=False):
    """Each worker gets a copy of one NumPy generator."""
    return DataLoader(Augmented(), 4, True, num_workers=2, worker_init_fn=reseed if fixed else None)


def few_shards(fixed=False):
    """Four workers share one shard."""
    shards = np.split(np.arange(40), 4 if fixed else 1)
    stream = Stream(lambda worker, workers: [n for shard in shards[worker::workers] for n in shard])
    return DataLoader(stream, 2, num_workers=4)


def buffered(fixed=False):
    """Data that is sorted by label goes through a small shuffle buffer."""

    def numbers(*_):
        buffer = []
        for number in range(20_000):
            buffer.append(number)
            if len(buffer) >= (20_000 if fixed else 1024):
                yield buffer.pop(random.randrange(len(buffer)))
        yield from random.sample(buffer, len(buffer))

    return DataLoader(Stream(numbers, lambda n: {"id": n, "label": n // 2000}), batch_size=100)


class Resumable:
    """A loader with a state. `fault` is what that gets wrong: "epoch", "boundary" or "twice"."""

    def __init__(self, fault=None, fixed=False):
        self.fault = None if fixed else fault
        self.epoch = self.position = self.resumed_at = 0

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(40), 40)
        while self.position < 40:
            self.position += 4
            yield {"id": torch.tensor(order[self.position - 4 : self.position])}
        self.epoch, self.position, self.resumed_at = self.epoch + 1, 0, 0

    def state_dict(self):
        if self.fault == "boundary" and self.epoch and not self.position:
            return {"epoch": self.epoch - 1, "position": 40}
        position = self.position
        if self.fault == "twice":  # it counts only what came since it was resumed
            position -= self.resumed_at
        return {"epoch": 0 if self.fault == "epoch" else self.epoch, "position": position}

    def load_state_dict(self, state):
        self.epoch, self.position = state["epoch"], state["position"]
        self.resumed_at = self.position


class Records(Dataset):
    def __init__(self, fixed):
        self.records = np.arange(10**6) if fixed else [{"n": n} for n in range(10**6)]

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        record = self.records[index * 50]
        return record["n"] if isinstance(record, dict) else record


def million_dicts(fixed=False):
    """Workers touch a list of Python objects, and so copy it."""
    return DataLoader(Records(fixed), 200, shuffle=True, num_workers=2)


class Swapping(Rows):
    def __init__(self, fixed=False, noisy=False):
        super().__init__()
        self.bad, self.noisy = () if fixed else (7, 30), noisy

    def __getitem__(self, index):
        try:
            if index in self.bad:
                raise OSError("a bad file")
            return super().__getitem__(index) | ({"x": torch.rand(3)} if self.noisy else {})
        except OSError:
            return self[index + 1]


def swapping(fixed=False, noisy=False):
    """A bad sample is answered with the next one. `noisy` adds random augmentation."""
    return DataLoader(Swapping(fixed, noisy), 4, shuffle=True, num_workers=2)


def twins():
    """The data really holds two equal samples."""
    return DataLoader(torch.arange(64.0).clip(max=62), 4, shuffle=True)


def noisy_stream():
    return DataLoader(Stream(lambda *_: range(20), lambda n: torch.rand(3)), 4, num_workers=2)


def endless(fixed=False):
    """Every worker yields the whole stream, again and again."""

    def numbers(worker, workers):
        while True:
            yield from range(worker, 200, workers) if fixed else range(200)

    return DataLoader(Stream(numbers), 4, num_workers=2)


def stateful(workers=2):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Rows(), 4, shuffle=True, num_workers=workers)


def nodes():
    from torchdata import nodes

    order = nodes.SamplerWrapper(DistributedSampler(Rows()))
    return nodes.Batcher(nodes.Mapper(order, Rows().__getitem__), 4, drop_last=False)


def hub_rows(streaming=False):
    import datasets

    rows = datasets.Dataset.from_dict({"id": [f"row {n}" for n in range(64)], "n": range(64)})
    return rows.to_iterable_dataset(num_shards=4) if streaming else rows


def data_module():
    import lightning

    class Module(lightning.LightningDataModule):
        def setup(self, stage):
            self.rows = Rows(64 * self.trainer.accumulate_grad_batches)

        def train_dataloader(self):
            return DataLoader(self.rows, batch_size=4)

    return Module()


def ragged():
    """Yield batches of clips of unequal length, and fail if one is alive two batches later."""
    alive = []
    for first in range(0, 20, 5):
        assert not any(clip() is not None for clip in alive[:-1])
        batch = {"a": {"clips": [torch.full((n + 1, 2), n) for n in range(first, first + 5)]}}
        alive.append(weakref.ref(batch["a"]["clips"][0]))
        yield batch


def as_lists(samples):
    return [sample["id"] for sample in samples]


class Raising(Rows):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"ratio": 1 / (index - 9)}


def raising():
    return DataLoader(Raising(), 4, num_workers=1)


def shard_per_rank(rank, world_size, fixed=False):
    """Each rank has a separate dataset, and together they lack two samples."""
    each = (42 if fixed or world_size == 1 else 40) // world_size
    return DataLoader(Subset(Rows(42), range(rank * each, (rank + 1) * each)), 7)


def listed_indices(rank, world_size, fixed=False):
    """The ranks' lists of indices cover only half of the dataset."""
    indices = range(40)[rank :: world_size * (1 if fixed or world_size == 1 else 2)]
    return DataLoader(Rows(40), 5, sampler=indices)


class SometimesNone(Rows):
    def __getitem__(self, index):
        return None if index == 5 else super().__getitem__(index)


def dropped_by_collate(fixed=False):
    """The collate function silently leaves out a sample that is None."""

    def collate(samples):
        return default_collate([sample for sample in samples if sample is not None])

    return DataLoader(Rows() if fixed else SometimesNone(), 4, collate_fn=collate)


class WordDropout(Rows):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.chance = fixed, random.Random(0)

    def __getitem__(self, index):
        if self.fixed:
            self.chance.seed(index)
        return {"id": index, "kept": sum(self.chance.random() for _ in range(90 * index + 9))}


def word_dropout(fixed=False):
    """Workers copy one generator, but draw different amounts from it."""
    return DataLoader(WordDropout(fixed), 4, num_workers=2)


class Prefetcher:
    """A wrapper that hides its DataLoader."""

    def __init__(self):
        self.loader = distributed(size=21)

    def __iter__(self):
        yield from self.loader


def spent():
    """An iterator, which can be read only once."""
    return iter(DataLoader(Rows(), 4))
