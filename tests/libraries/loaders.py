"""Two-rank loaders as each library's users write them. `fault=True` plants a mistake in one."""

import io
import tarfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

SIZE = 256
BATCH = 16


class Rows(Dataset):
    def __init__(self, size=SIZE):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": torch.full((3,), float(index)), "labels": index % 10}


class Stream(IterableDataset):
    def __iter__(self):
        return map(Rows().__getitem__, range(SIZE))


class Swapping(Rows):
    def __getitem__(self, index):
        try:
            if index % 50 == 7:
                raise OSError("a bad file")
            return super().__getitem__(index)
        except OSError:
            return self[index + 1]


def trainer(folder, fault=False):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": super().forward(x).sum()}

    arguments = TrainingArguments(
        folder, per_device_train_batch_size=BATCH, dataloader_num_workers=1, report_to=[]
    )
    return Trainer(Model(3, 1), arguments, train_dataset=Swapping() if fault else Rows())


def trainers_loader(folder, fault=False):
    return trainer(folder, fault).get_train_dataloader()


def accelerated(rank, world_size, folder, fault=False, size=SIZE, stateful=False):
    """The fault splits the data twice: by a DistributedSampler, and again by accelerate."""
    from accelerate import Accelerator, DataLoaderConfiguration

    options = DataLoaderConfiguration(use_stateful_dataloader=stateful, use_seedable_sampler=True)
    rows = Rows(size)
    sampler = DistributedSampler(rows, world_size, rank) if fault else None
    loader = DataLoader(rows, BATCH, shuffle=not fault, sampler=sampler, num_workers=1)
    torch.manual_seed(0)
    return Accelerator(dataloader_config=options).prepare(loader)


def dispatched(folder, fault=False):
    """accelerate reads a stream on rank 0, and sends each rank its part of each batch."""
    from accelerate import Accelerator

    return Accelerator().prepare(DataLoader(Stream(), BATCH, num_workers=2 if fault else 1))


def write_shards(folder):
    for shard in range(4):
        with tarfile.open(Path(folder, f"{shard}.tar"), "w") as archive:
            for number in range(shard * SIZE // 4, (shard + 1) * SIZE // 4):
                member = tarfile.TarInfo(f"{number:04}.cls")
                member.size = len(content := str(number).encode())
                archive.addfile(member, io.BytesIO(content))


def batched_shards(folder, fault=False):
    """The fault leaves out the split by rank."""
    import webdataset as wds

    splitter = None if fault else wds.split_by_node
    shards = wds.WebDataset(f"{folder}/{{0..3}}.tar", shardshuffle=False, nodesplitter=splitter)
    return shards.shuffle(200).decode().to_tuple("cls", "__key__").batched(BATCH)


def web_loader(folder, fault=False):
    import webdataset as wds

    return wds.WebLoader(batched_shards(folder, fault), batch_size=None, num_workers=2)


def rebatched(folder, fault=False):
    return web_loader(folder, fault).unbatched().shuffle(200).batched(2 * BATCH)


def write_chunks(folder):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=32)
    for number in range(SIZE):
        cache[number] = {"id": number, "x": np.full(3, number, np.float32)}
    cache.done()
    cache.merge()


def streaming_dataset(rank, folder, fault=False):
    """The fault gives each rank another seed, so that they divide the chunks differently."""
    from litdata import StreamingDataset

    return StreamingDataset(folder, shuffle=True, seed=rank if fault else 0)


def streaming_loader(rank, folder, fault=False):
    from litdata import StreamingDataLoader

    dataset = streaming_dataset(rank, folder, fault)
    return StreamingDataLoader(dataset, batch_size=BATCH, num_workers=2)


class Source:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"id": index, "x": np.full(3, index, np.float32)}

    def __repr__(self):
        return "Source()"


def grain_loader(rank, world_size, folder, fault=False, workers=0):
    """The fault gives every rank the first shard."""
    import grain

    shard = grain.sharding.ShardOptions(0 if fault else rank, world_size)
    sampler = grain.samplers.IndexSampler(SIZE, shard, num_epochs=1)
    operations = [grain.transforms.Batch(BATCH)]
    return grain.DataLoader(
        data_source=Source(), sampler=sampler, operations=operations, worker_count=workers
    )


def grain_dataset(rank, world_size, folder, fault=False):
    """The fault shuffles with another seed on each rank, before the split."""
    import grain

    shuffled = grain.MapDataset.source(Source()).shuffle(seed=rank if fault else 0)
    return shuffled[rank::world_size].batch(BATCH)


def graphs(rank, world_size, folder, fault=False):
    """The fault leaves out the DistributedSampler."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    data = [
        Data(torch.full((3 + n % 5, 2), float(n)), torch.tensor([[0, 1], [1, 2]]), y=n % 3)
        for n in range(SIZE)
    ]
    sampler = None if fault else DistributedSampler(data, world_size, rank, shuffle=False)
    return DataLoader(data, BATCH, sampler=sampler, num_workers=1)
