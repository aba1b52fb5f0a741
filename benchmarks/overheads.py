"""What the stage timers cost, and how much memory an audit adds."""

import os
import resource
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch

from benchmarks.rig import Claim, in_fresh_process
from harness import open_loader
from harness.config.compose import compose
from harness.system import trace, usage
from harness.system.placement import Placement
from harness.tasks.audit.rank import audit_rank
from harness.trials.protocol import Heartbeat, RankContext

SAMPLES = 10**7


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
    os.environ[trace.FOLDER_VARIABLE] = tempfile.mkdtemp()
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
    with open_loader(*overrides, "backend.workers=0", "device=cpu") as loader:
        read_chunk = loader.workload.read = CountedCalls(loader.workload.read)
        began = time.process_time()
        assert sum(1 for _ in islice(loader, batches))
        total_s = time.process_time() - began
    stages = clock.calls / 2  # a timer reads the clock twice
    return (stages * stage_s + read_chunk.calls * chunk_s) / total_s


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
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    audit = audit_rank(context, config, config.audit, None).audit
    assert (audit.verdict, audit.delivered) == ("pass", SAMPLES)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def claims():
    for data in ("bdd_video", "image_folder", "zoe_mix", "motion", "pinyin_stream"):
        yield Claim(
            f"timers' share of {data}", in_fresh_process(timers_share, f"data={data}"), at_most=0.02
        )
    yield Claim(
        "MB that an audit of 10 million samples adds", in_fresh_process(audit_mb), at_most=500
    )
