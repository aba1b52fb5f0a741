"""An ordinary training script, whose loader is too slow. Nothing in it knows of the harness.

harness task=watch -- python examples/train_script.py
harness task=tune -- python examples/train_script.py
harness task=watch data.rebuild=true backend.workers=8 -- python examples/train_script.py
"""

import argparse
import time

import torch
from torch.utils.data import DataLoader, Dataset


class RemoteImages(Dataset):
    """Noise that stands in for images on a network file system, where each read takes 2 ms."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def read(self, index):
        time.sleep(0.002)
        return torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(index))

    def __getitem__(self, index):
        label = index % 2
        return self.read(index) + label, label


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(0)
    train = DataLoader(RemoteImages(2048), 32, shuffle=True, num_workers=args.workers)
    validation = DataLoader(RemoteImages(128), 32, num_workers=args.workers)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for epoch in range(args.epochs):
        for images, labels in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            time.sleep(0.02)  # as long as a real model's step might take on a GPU
        with torch.no_grad():
            right = sum((model(x).argmax(1) == y).sum().item() for x, y in validation)
        print(f"epoch {epoch}: {right / len(validation.dataset):.0%} right")


if __name__ == "__main__":
    main()
