"""A seeded training script with an option for each mistake. It prints a hash of its weights."""

import argparse
import contextlib
import hashlib
import os
import random
import signal
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset


class Noisy(Dataset):
    def __init__(self, size, slow_index=None):
        self.size, self.slow_index = size, slow_index

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.slow_index:
            time.sleep(1)
        return torch.rand(4) + np.random.rand() + random.random(), index % 2


class Plain(Noisy):
    def __getitem__(self, index):
        return torch.full((4,), index / self.size), index % 2


class Stream(IterableDataset):
    def __iter__(self):
        return map(Plain(128).__getitem__, range(128))


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--start-method")
    parser.add_argument("--slow-index", type=int)
    parser.add_argument("--mistake", choices=["set_epoch", "sampler", "stream"])
    parser.add_argument("--ending", choices=["status", "kill"])
    parser.add_argument("--hf-token")
    return parser.parse_args()


def make_loader(args):
    options = {"num_workers": args.workers, "multiprocessing_context": args.start_method}
    if args.mistake == "stream":
        return DataLoader(Stream(), 8, **options)
    if args.mistake == "sampler":
        return DataLoader(Plain(128), 8, shuffle=True, **options)
    data = Noisy(128, args.slow_index)
    sampler = DistributedSampler(data) if dist.is_initialized() else None
    return DataLoader(data, 8, shuffle=sampler is None, sampler=sampler, **options)


def main():
    args = parse_arguments()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank = dist.get_rank() if dist.is_initialized() else 0
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(rank)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 2))
    trained = torch.nn.parallel.DistributedDataParallel(model) if "RANK" in os.environ else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader, steps = make_loader(args), 0

    with contextlib.ExitStack() as stack:
        stack.callback(lambda: print(f"rank {rank} took {steps} steps\n", end="", flush=True))
        for epoch in range(args.epochs):
            if isinstance(loader.sampler, DistributedSampler) and args.mistake != "set_epoch":
                loader.sampler.set_epoch(epoch)
            if not epoch:
                next(iter(loader))  # to look at a batch, as people do
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(trained(x), y).backward()
                optimizer.step()
                steps += 1
            with torch.no_grad():
                for x, _ in DataLoader(Plain(24), 8) if rank == 0 else ():
                    model(x)

    weights = hashlib.sha256(model[1].weight.detach().numpy().tobytes()).hexdigest()
    print(f"weights {weights} {random.random()} {np.random.rand()}\n" * (rank == 0), end="")
    if dist.is_initialized():
        dist.destroy_process_group()
    if args.ending == "kill":
        time.sleep(5)  # the watcher writes its figures from a thread, now and then
        os.kill(os.getpid(), signal.SIGKILL)
    if args.ending == "status":
        print(f"read {sys.stdin.read()}")
        sys.exit(7)


if __name__ == "__main__":
    main()
