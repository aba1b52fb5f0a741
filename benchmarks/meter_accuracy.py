"""Whether the reported rate is the true one."""

import time
import warnings

import numpy as np
from torch.utils.data import DataLoader, Dataset

from benchmarks.rig import Claim, alternate, command_rate, drives, in_fresh_process, ratio
from harness import open_loader
from harness.config.settings import MeasureConfig
from harness.tasks.bench.meter import Meter

BATCH = 8
BATCH_S = 0.4
WORKERS = 8


class KnownSpeed(Dataset):
    """Batches that take BATCH_S each. The very first is slow, so that the queue fills up."""

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(BATCH_S if index else 8)
        return {"sample_id": np.arange(BATCH) + index * BATCH}


def reported_over_true(prefetch, step_ms):
    """Return the rate that the meter gives for KnownSpeed, over the one that it must have."""
    warnings.simplefilter("ignore")  # of more workers than cores; these only sleep
    loader = DataLoader(
        KnownSpeed(),
        None,
        collate_fn=dict,
        num_workers=WORKERS,
        prefetch_factor=prefetch,
        multiprocessing_context="fork",
    )
    config = MeasureConfig(
        seconds=5, epochs=None, repeats=1, timeout_s=None, step_ms=step_ms, cache="warm"
    )
    measurement = Meter(
        ((BATCH, {}) for _ in loader), config, lambda: WORKERS * prefetch, len(loader)
    ).run()
    true_rate = BATCH / max(BATCH_S / WORKERS, step_ms / 1000)
    return measurement.tally.samples / measurement.tally.seconds / true_rate


def bare_loop(folder):
    """Return the rate of one epoch in a plain `for` loop, with nothing watching it."""
    with open_loader(f"data.path={folder}") as loader:
        began = time.perf_counter()
        for _ in loader:
            pass
        return loader.workload.catalog.size / (time.perf_counter() - began)


def claims():
    for prefetch, step_ms in ((2, 0), (16, 0), (16, 30), (16, 80)):
        what = f"reported / true rate, {WORKERS * prefetch} batches queued, step {step_ms} ms"
        yield Claim(what, in_fresh_process(reported_over_true, prefetch, step_ms), 0.97, 1.03)
    folder = drives()
    rates = alternate(
        {
            "bare loop": (bare_loop, folder),
            "the command": (command_rate, f"data.path={folder}", "measure.epochs=1"),
        },
        "clips/s",
        rounds=5,
    )
    yield Claim("the command / a bare loop", ratio(rates, "the command", "bare loop"), 0.98)
