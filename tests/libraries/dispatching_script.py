"""Resumes a stream that only rank 0 reads, through accelerate."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset


class Numbers(IterableDataset):
    def __iter__(self):
        return (torch.tensor([number]) for number in range(100_000))


accelerator, steps = Accelerator(cpu=True), 0
loader = DataLoader(Numbers(), batch_size=4)
try:
    for _ in accelerator.skip_first_batches(accelerator.prepare(loader), 50):
        steps += 1
finally:
    print(f"took {steps} steps", flush=True)
