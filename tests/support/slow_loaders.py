"""Loaders with one bottleneck each, planted so heavily that no machine's noise can hide it."""

import os
import time

import torch
from torch.utils.data import DataLoader, default_collate
from user_loaders import Rows, Stream  # a neighbour, as users import theirs


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Slow(Rows):
    def __init__(self, wait_s=0.0, spin_s=0.0, size=10**5, most_workers=999):
        super().__init__(size)
        self.wait_s, self.spin_s, self.most_workers = wait_s, spin_s, most_workers

    def __getitem__(self, index):
        if (worker := torch.utils.data.get_worker_info()) and worker.id >= self.most_workers:
            os.abort()
        time.sleep(self.wait_s)
        spin(self.spin_s)
        return super().__getitem__(index)


def loader(wait_s=0.0, spin_s=0.0, collate_s=0.0, start_s=0.0, workers=2, prefetch=2, **rows):
    def collate(samples):
        time.sleep(collate_s)
        return default_collate(samples)

    pool = {"prefetch_factor": prefetch, "worker_init_fn": lambda _: time.sleep(start_s)}
    dataset = Slow(wait_s, spin_s, **rows)
    return DataLoader(
        dataset, 4, num_workers=workers, collate_fn=collate, **(pool if workers else {})
    )


def stalling():
    """Fetches a shard, and then serves it from memory."""

    def numbers(*_):
        for number in range(10**6):
            if number % 16 == 0:
                time.sleep(0.1)
            yield number

    return DataLoader(Stream(numbers), 4, num_workers=1)


def one_slow_rank(rank):
    return loader(wait_s=0.02 if rank == 1 else 0.001, workers=1)


def opaque(wait_s=0.0):
    while True:
        time.sleep(wait_s)
        yield torch.zeros(4)


def repeating(workers=1):
    """Each worker gives the whole stream."""
    return DataLoader(Stream(lambda *_: range(48), Slow(0.005).__getitem__), 4, num_workers=workers)


def step(batch):
    assert batch["x"].shape == (4, 3)
    time.sleep(0.4)
