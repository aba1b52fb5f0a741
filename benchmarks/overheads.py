"""What the stage timers and the probe cost, and how much memory an audit adds."""

import operator
import os
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.rig import Claim, alternate, in_fresh_process, peak_bytes
from harness import open_loader
from harness.adapters.opening import open_adapter
from harness.config.compose import compose
from harness.system import trace, usage
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.tasks.audit.rank import audit_rank
from harness.trials.protocol import Heartbeat, RankContext

SAMPLES = 10**7
PROBED_BATCHES = 10_000


class CountedCalls:
    """Wraps a function, and counts its calls."""

    def __init__(self, function):
        self.function = function
        self.calls = 0

    def __call__(self, *args):
        self.calls += 1
        return self.function(*args)


def timers_share(*overrides):
    """Return the share of a loader's CPU time that goes to its stage timers.

    This multiplies one timer's cost by the number of uses, since the difference between two rates
    would be all noise.
    """
    usage.start_timing()
    usage._STALE_NS = usage._NOTABLE_NS = -1  # the costliest path, every time

    def seconds_per_use(timer):
        began = time.process_time()
        for _ in range(5000):
            with timer("timer"):
                pass
        return (time.process_time() - began) / 5000

    stage_s = seconds_per_use(usage.stage)
    chunk_s = seconds_per_use(usage.working)
    clock = time.thread_time_ns = CountedCalls(time.thread_time_ns)
    batches = 200 if "data=pinyin_stream" in overrides else 6
    in_process = "data.generated=true", "backend.workers=0", "device=cpu"
    with open_loader(*overrides, *in_process) as loader:
        read_chunk = loader.workload.read = CountedCalls(loader.workload.read)
        began = time.process_time()
        assert sum(1 for _ in islice(loader, batches))
        total_s = time.process_time() - began
    stages = clock.calls / 2  # a timer reads the clock twice
    return (stages * stage_s + read_chunk.calls * chunk_s) / total_s


class Numbers(torch.utils.data.Dataset):
    """A dataset that costs next to nothing, so that the probe's time stands out."""

    def __len__(self):
        return 8 * PROBED_BATCHES

    def __getitem__(self, index):
        return index


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def as_arrays(numbers):
    """Collate into NumPy arrays. A worker's tensors would each cost far more than the probe."""
    return {"id": np.array(numbers), "x": np.zeros((len(numbers), 4))}


def trivial_loader(workers, wrapped):
    loader = torch.utils.data.DataLoader(Numbers(), 8, num_workers=workers, collate_fn=as_arrays)
    return Prefetcher(loader) if wrapped else loader


def batch_ms(workers, wrapped, probed):
    """Return the time for a batch of the trivial loader, by itself or through its adapter."""
    if probed:
        os.environ[trace.FOLDER_VARIABLE] = tempfile.mkdtemp()
        usage.start_timing()
        target = "data=custom", "data.target=benchmarks.overheads:trivial_loader", "device=cpu"
        config = compose([*target, f"+data.args={{workers:{workers},wrapped:{wrapped}}}"])
        batches = open_adapter(config, Placement(0, 1, 0, 1, 1), Progress()).epoch(0)
    else:
        batches = iter(trivial_loader(workers, wrapped))
    next(batches)
    began = time.perf_counter()
    steps = sum(1 for _ in batches)
    return 1000 * (time.perf_counter() - began) / steps


def probe_claims():
    for workers, wrapped in ((0, False), (1, False), (1, True)):
        contenders = {
            "plain": (batch_ms, workers, wrapped, False),
            "probed": (batch_ms, workers, wrapped, True),
        }
        figures = alternate(contenders, "ms a batch", rounds=7)
        added = statistics.median(map(operator.sub, figures["probed"], figures["plain"]))
        kind = f"{workers} workers{', in a wrapper' if wrapped else ''}"
        yield Claim(f"ms that the probe adds to a batch ({kind})", added, at_most=0.1)


class Shuffled:
    """A loader that yields ten million ids in a new order each epoch, and stores none."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        for first in range(0, SAMPLES, 1000):
            yield {
                "id": (torch.arange(first, first + 1000) * (7654321 + 10 * self.epoch)) % SAMPLES
            }


def audit_mb():
    """Return how far an audit of `Shuffled` raises this process's peak memory."""
    config = compose(
        ["data=custom", "data.target=benchmarks.overheads:Shuffled", "data.id_key=id", "device=cpu"]
    )
    context = RankContext(Placement(0, 1, 0, 1, 1), Heartbeat(Path(tempfile.mkdtemp())))
    before = peak_bytes()
    audit = audit_rank(context, config, config.audit, None).audit
    assert (audit.verdict, audit.delivered) == ("pass", SAMPLES)
    return (peak_bytes() - before) / 1e6


PARTS = {"probe": probe_claims}


def claims():
    yield from probe_claims()
    for data in ("bdd_video", "image_folder", "zoe_mix", "motion", "pinyin_stream"):
        yield Claim(
            f"timers' share of {data}", in_fresh_process(timers_share, f"data={data}"), at_most=0.02
        )
    yield Claim(
        "MB that an audit of 10 million samples adds", in_fresh_process(audit_mb), at_most=500
    )
