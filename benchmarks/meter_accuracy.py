"""Whether the reported rate is the true one."""

import time
import warnings

import numpy as np
from torch.utils.data import DataLoader, Dataset

from benchmarks.rig import Claim, alternate, command_rate, drives, in_fresh_process, ratio
from harness import open_loader
from harness.config.settings import MeasureConfig
from harness.tasks.bench.meter import Meter

BATCH, BATCH_S, WORKERS = 8, 0.4, 8


class KnownSpeed(Dataset):
    """Each worker takes BATCH_S for a batch. The very first is slow, so the queue fills up."""

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(BATCH_S if index else 8)
        return {"sample_id": np.arange(BATCH) + index * BATCH}


def reported_over_true(prefetch, step_ms):
    warnings.simplefilter("ignore")  # of more workers than cores; these only sleep
    loader = DataLoader(
        KnownSpeed(),
        None,
        collate_fn=dict,
        num_workers=WORKERS,
        prefetch_factor=prefetch,
        multiprocessing_context="fork",
    )
    config = MeasureConfig(5, None, 1, None, step_ms, "warm")
    reading = Meter((BATCH for _ in loader), config, WORKERS * prefetch, len(loader)).run()
    true = BATCH / max(BATCH_S / WORKERS, step_ms / 1000)
    return reading.column("samples").sum() / reading.column("end")[-1] / true


def bare_loop(folder):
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
