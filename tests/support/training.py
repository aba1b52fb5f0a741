"""Samplers and transforms as users write them."""

import random

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, Sampler, WeightedRandomSampler


class Shuffled(Sampler):
    def __init__(self, data_source):
        self.size = len(data_source)

    def __iter__(self):
        return iter(torch.randperm(self.size).tolist())


class Split(DistributedSampler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


def batches(dataset, batch_size):
    return BatchSampler(Shuffled(dataset), batch_size, drop_last=False)


def balanced(labels):
    return WeightedRandomSampler(1 / np.bincount(labels)[labels], len(labels))


def skips_one(dataset):
    return range(1, len(dataset))


def overshoots(dataset):
    return range(len(dataset) + 1)


def jitter(sample):
    name = "image" if "image" in sample else "video"
    noise = torch.rand(()) + random.random() + np.random.rand()
    return sample | {name: sample[name].movedim(-1, 0) / 255 + noise, "weight": 0.5}


def forgets_to_return(sample):
    sample.clear()


def last_three(data):
    return data[-3:]
