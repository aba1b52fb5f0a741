"""DataLoaders that hide in wrappers, and targets that could mean several things."""

import argparse
import itertools
import queue
import threading
import time
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

TOKENS = np.random.default_rng(0).integers(50_000, size=500_000)


class Pictures(Dataset):
    def __init__(self, size=250, first=0, noisy=False, label_shift=0):
        self.size, self.first, self.noisy, self.label_shift = size, first, noisy, label_shift

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        picture = torch.full((3, 4, 4), float(self.first + index))
        if self.noisy:
            picture += torch.rand(3, 4, 4) + np.random.rand()
        return picture, (index + self.label_shift) % 10


def sharded(workers=1, drop_last=False, batch_size=16, **options):
    pictures = Pictures(**options)
    sampler = DistributedSampler(pictures)
    return DataLoader(
        pictures, batch_size, sampler=sampler, num_workers=workers, drop_last=drop_last
    )


class Prefetcher:
    """Reads one batch ahead and normalises it, as timm's does. `copies` is as a GPU would."""

    def __init__(self, copies=False, loses_last=False, **options):
        self.loader, self.copies, self.loses_last = sharded(**options), copies, loses_last

    def __iter__(self):
        ready = None
        for pictures, labels in self.loader:
            following = pictures / 255, labels.clone() if self.copies else labels
            if ready:
                yield ready
            ready = following
        if not self.loses_last:
            yield ready


class Subclass(DataLoader):
    def __iter__(self):
        for pictures, labels in super().__iter__():
            yield {"pictures": pictures.transpose(0, 1), "labels": labels}


def subclass():
    return Subclass(Pictures(), 16, sampler=DistributedSampler(Pictures()), num_workers=1)


class Threaded:
    """Fills a queue from a thread, with a DataLoader that it builds only when it is iterated."""

    def __iter__(self):
        batches = queue.Queue(8)

        def fill():
            for batch in itertools.chain(sharded(), [None]):
                batches.put(batch)

        threading.Thread(target=fill, daemon=True).start()
        return iter(batches.get, None)


def every_other(rank, world_size):
    """Each rank reads all batches, and keeps copies of its share."""
    loader = DataLoader(Pictures(256), 16)
    return ((x.clone(), y.clone()) for x, y in itertools.islice(loader, rank, None, world_size))


def halved():
    """Cuts each batch in two."""
    return (half for x, y in sharded(size=256) for half in zip(x.chunk(2), y.chunk(2), strict=True))


def chained():
    """Goes on to a second dataset, whose indices start at 0 again."""
    return itertools.chain(sharded(size=128), sharded(size=128, first=128))


def twice():
    """Passes its third batch on twice."""
    for step, batch in enumerate(sharded(size=256)):
        yield from [batch] * (2 if step == 2 else 1)


def for_ever():
    loader = sharded(size=64, workers=0)
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def train_and_val(kind="tuple"):
    train, val = DataLoader(Pictures(64), 16), DataLoader(Pictures(24), 8)
    return {
        "tuple": (train, val),
        "dict": {"train": train, "val": val},
        "object": SimpleNamespace(train=train, val=val),
        "nested": ({"train": train, "val": val}, 10),
        "datasets": [train.dataset, val.dataset],
        "lists": (list(train), list(val)),
    }[kind]


def get_batch():
    offsets = torch.randint(len(TOKENS) - 9, (12,)).numpy()
    rows = torch.from_numpy(np.stack([TOKENS[at : at + 9] for at in offsets]))
    return rows[:, :-1], rows[:, 1:]


def seeded_get_batch(rank, fixed=False):
    torch.manual_seed(1337 + rank * fixed)
    return get_batch


def get_dict():
    return dict(zip("xy", get_batch(), strict=True))


class Batches(IterableDataset):
    def __iter__(self):
        return iter([(x, y) for x, y in DataLoader(Pictures(), 16)])


class IndexedBatches(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((16, 3), float(index)), torch.arange(16) + 16 * index


def hub_batches():
    import datasets

    return datasets.Dataset.from_dict({"id": range(250)}).to_iterable_dataset().batch(16)


def with_argparse(required=False):
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int, default=48, required=required)
    return DataLoader(Pictures(parser.parse_args().size), 16)


def from_args(args):
    return DataLoader(Pictures(args.data.size), args["batch_size"])


def sampler_if_distributed(world_size):
    return sharded(size=256) if world_size > 1 else DataLoader(Pictures(256), 16, shuffle=True)


def several(plain_module=False):
    import lightning

    class Module(lightning.LightningModule if plain_module else lightning.LightningDataModule):
        def train_dataloader(self):
            return {"big": DataLoader(Pictures(64), 8), "small": DataLoader(Pictures(16), 4)}

    return Module()


def seed_by_worker(worker):
    np.random.seed(worker)


def seeded_workers(fixed=False):
    loader = sharded(size=64, workers=2, noisy=True)
    loader.worker_init_fn = None if fixed else seed_by_worker
    return loader


class Retrying(Dataset):
    """Has random pictures, and no label to tell them apart. A tenth of its files are bad."""

    def __init__(self, how):
        self.how = how

    def __len__(self):
        return 200

    def load(self, index):
        if index % 10 == 3 and self.how != "sound":
            raise OSError("a bad file")
        return torch.rand(3) + index

    def __getitem__(self, index):
        while True:
            try:
                return self.load(index)
            except OSError:
                if self.how == "recursion":
                    return self[index + 1]
                if self.how == "helper":
                    return self.load(index + 1)
                index += 1


def retrying(how):
    return DataLoader(Retrying(how), 8, shuffle=True)


class BlocksWhenResumed:
    is_resumed = False

    def __iter__(self):
        time.sleep(3600 * self.is_resumed)
        return iter(torch.arange(40).split(4))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.is_resumed = True


class PassesStateOn(Prefetcher):
    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


# Versions of one loader.


def v1():
    return DataLoader(Pictures(64, noisy=True), 16, shuffle=True)


def faster():
    return DataLoader(Pictures(64, noisy=True), 8, num_workers=2)


def as_dataset():
    return Pictures(64, noisy=True)


def wrong_labels():
    return DataLoader(Pictures(64, noisy=True, label_shift=1), 16, shuffle=True)


def wrong_pictures():
    return DataLoader(Pictures(64, first=0.5, noisy=True), 16, shuffle=True)


def shorter():
    return DataLoader(Pictures(60, noisy=True), 16, shuffle=True)


def stream_v1(shift=0):
    return [{"name": [f"a{n}", f"b{n}"], "label": torch.tensor([n, n]) + shift} for n in range(9)]


def stream_v2():
    return stream_v1(shift=2)[::-1]


def unseeded():
    noise = np.random.default_rng()
    return [{"id": np.arange(n, n + 4), "x": noise.normal(size=(4, 2))} for n in range(0, 40, 4)]


def padded(batch_size=4):
    rows = [torch.arange(1, 2 + n % 7) + n for n in range(40)]
    return DataLoader(rows, batch_size, collate_fn=pad)


def pad(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def padded_in_eights():
    return padded(8)


def collated(how):
    """Its collate function drops a sample of each batch, or unpacks an item that is a batch."""
    if how == "drops":
        return DataLoader(range(64), 16, collate_fn=lambda given: torch.tensor(given[1:]))
    return DataLoader(torch.arange(60).view(4, 15), 1, collate_fn=lambda given: given[0])


class InPairs:
    """Groups the ready batches of a DataLoader in twos, as for gradient accumulation."""

    def __init__(self):
        batches = [{"x": torch.full((4, 3), float(number))} for number in range(16)]
        self.loader = DataLoader(batches, batch_size=None)

    def __iter__(self):
        batches = iter(self.loader)
        return (list(pair) for pair in zip(batches, batches, strict=True))
