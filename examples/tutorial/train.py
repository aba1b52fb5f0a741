"""The tutorial's training script. It learns, and nothing in it raises an error."""

import os
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Pictures(Dataset):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        time.sleep(0.003)  # stands in for reading a file over the network
        label = index % 2
        picture = torch.rand(64, generator=torch.Generator().manual_seed(index)) + label
        brightness = self.random.uniform(0.8, 1.2)
        return picture * brightness, label


rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
dataset = Pictures()
sampler = DistributedSampler(dataset, world_size, rank)
loader = DataLoader(dataset, batch_size=32, sampler=sampler, num_workers=2)

if __name__ == "__main__":
    model = torch.nn.Linear(64, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(2):
        for pictures, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(pictures), labels)
            loss.backward()
            optimizer.step()
            time.sleep(0.02)  # stands in for a real model's step on a GPU
        print(f"epoch {epoch}: loss {loss.item():.2f}")
