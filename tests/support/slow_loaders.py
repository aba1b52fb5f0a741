"""Loaders with a delay of known length planted in one place."""

import os
import time

import torch
from torch.utils.data import DataLoader, default_collate
from user_loaders import Rows, Stream  # a neighbour, as users import theirs


def spin(seconds):
    """Use this much CPU time, however long that takes on a busy machine."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Slow(Rows):
    """Waits and computes for each row. Any worker beyond `most_workers` crashes."""

    def __init__(self, wait_s=0.0, spin_s=0.0, size=10**5, most_workers=999):
        super().__init__(size)
        self.wait_s, self.spin_s, self.most_workers = wait_s, spin_s, most_workers

    def __getitem__(self, index):
        worker = torch.utils.data.get_worker_info()
        if worker and worker.id >= self.most_workers:
            os.abort()
        time.sleep(self.wait_s)
        spin(self.spin_s)
        return super().__getitem__(index)


def loader(wait_s=0.0, spin_s=0.0, collate_s=0.0, start_s=0.0, workers=2, prefetch=2, **rows):
    """Return a DataLoader of `Slow` rows, whose collating and whose workers' start can wait too."""

    def collate(samples):
        time.sleep(collate_s)
        return default_collate(samples)

    pool = {"prefetch_factor": prefetch, "worker_init_fn": lambda _: time.sleep(start_s)}
    dataset = Slow(wait_s, spin_s, **rows)
    return DataLoader(
        dataset, 4, num_workers=workers, collate_fn=collate, **(pool if workers else {})
    )


def stalling():
    """Return a stream that waits for a shard of 8 rows, and then serves it from memory."""

    def numbers(*_):
        for number in range(16):
            if number % 8 == 0:
                time.sleep(0.4)
            yield number

    return DataLoader(Stream(numbers), 4, num_workers=1)


def one_slow_rank(rank):
    return loader(wait_s=0.05 if rank == 1 else 0.001, workers=1, size=8)


def opaque(wait_s=0.0):
    for _ in range(8):
        time.sleep(wait_s)
        yield torch.zeros(4)


def repeating(workers=1):
    """Return a loader in which each worker yields the whole stream."""
    return DataLoader(Stream(lambda *_: range(48), Slow(0.005).__getitem__), 4, num_workers=workers)


def step(batch):
    assert batch["x"].shape == (4, 3)
    time.sleep(0.4)


_seen_ids = set()


def _is_new(batch):
    first = int(batch["id"][0])
    is_new = first not in _seen_ids
    _seen_ids.add(first)
    return is_new


def collective_step(batch):
    """Use up the batch, note the call, and then take a time that differs between the ranks."""
    torch.distributed.all_reduce(batch.pop("x"))
    with open(f"{os.environ['STEP_CALLS']}/{torch.distributed.get_rank()}", "a") as calls:
        calls.write(".")
    time.sleep(0.02 * torch.distributed.get_rank())


def step_for_one_epoch(batch):
    assert _is_new(batch)
