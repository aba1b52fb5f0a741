"""Datasets whose state is a fault, and correct ones that resemble them."""

import multiprocessing
import os
import random
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

ROWS = 64


class Records:
    """Reads the number at each index of a file, in the way that `how` names."""

    def __init__(self, path, how, noisy=False):
        self.path, self.how, self.noisy = path, how, noisy
        self.file = None if how == "lazy" else self.open()
        self.lock = multiprocessing.Lock() if how == "locked" else None
        self.scratch = torch.zeros(1).share_memory_()

    def open(self):
        return open(self.path, "rb", buffering=0)

    def __len__(self):
        return ROWS

    def read(self, index):
        if self.how == "scratch":
            self.scratch[0] = index
            time.sleep(0.002)
            return int(self.scratch[0])
        if self.how == "shifted":
            return (index + get_worker_info().num_workers) % ROWS if get_worker_info() else index
        if self.how == "pread":
            self.file.seek(index)  # needless, and harmless
            return os.pread(self.file.fileno(), 1, index)[0]
        self.file = self.file or self.open()
        self.file.seek(index)
        time.sleep(0.002)
        return self.file.read(1)[0]

    def __getitem__(self, index):
        if self.lock:
            with self.lock:
                value = self.read(index)
        else:
            value = self.read(index)
        sample = {"value": value}
        if self.noisy:
            sample |= {"id": index, "noise": random.random(), "time": time.time()}
        if self.how == "seeded":
            seed = getattr(get_worker_info(), "seed", 0)
            sample["crop"] = np.random.default_rng([seed, index]).random()
        return sample


def reopen(_):
    dataset = get_worker_info().dataset
    dataset.file = dataset.open()


def records(path, how, noisy=False):
    with open(path, "wb") as file:
        file.write(bytes(range(256)))
    return DataLoader(
        Records(path, how, noisy),
        4,
        shuffle=True,
        num_workers=2,
        worker_init_fn=reopen if how in ("reopened", "seeded") else None,
        multiprocessing_context="fork",
    )


class Stored:
    def __init__(self, how):
        self.how = how
        self.pixels = torch.arange(1.0, 1 + 4 * ROWS).reshape(ROWS, 4)
        self.rows = [{"boxes": np.full(4, index + 1.0), "reads": 0} for index in range(ROWS)]
        self.decoded = np.zeros((ROWS, 4))

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.rows[index]["reads"] += 1
        self.decoded[index] = index + 1
        if self.how == "scaled":
            return self.pixels[index].div_(2)
        if self.how == "boxes":
            self.rows[index]["boxes"] *= 2
        if self.how == "clamped":
            self.pixels[index].clamp_(max=4 * index + 2)
        return self.pixels[index] + torch.rand(4)


def stored(how):
    return DataLoader(Stored(how), 8, shuffle=True)


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return 16 * self.epoch + index


def by_epoch(persistent):
    return DataLoader(ByEpoch(), 4, num_workers=1, persistent_workers=persistent)
