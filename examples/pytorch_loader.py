"""An ordinary PyTorch loader. Nothing in it knows of the harness.

python -m harness data=custom data.target=examples/pytorch_loader.py:loader task=audit ranks=2
"""

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Noise(Dataset):
    def __init__(self, size=2048):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        image = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(index))
        return {"id": index, "image": image, "label": index % 10}


def loader(rank, world_size, size=2048, workers=2):
    dataset = Noise(size)
    sampler = DistributedSampler(dataset, world_size, rank)
    return DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=workers)


def rewritten(rank, world_size, size=2048, workers=2):
    """For `audit.against`: the same samples, in larger batches from workers that live on."""
    dataset = Noise(size)
    sampler = DistributedSampler(dataset, world_size, rank)
    return DataLoader(
        dataset, batch_size=64, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )


def step(batch):
    """For `measure.step`: a stand-in for a forward and a backward pass."""
    weights = torch.zeros(10, 3 * 64 * 64, device=batch["image"].device, requires_grad=True)
    scores = batch["image"].flatten(1) @ weights.T
    torch.nn.functional.cross_entropy(scores, batch["label"]).backward()
