"""What the stage timers cost, and the memory that an audit holds of its own."""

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


def timers_share(*overrides):
    """The CPU time inside the timers, over all. A difference of two rates would be all noise."""
    os.environ[trace.FOLDER_VARIABLE] = tempfile.mkdtemp()
    calls, clock = [], time.thread_time_ns

    usage._STALE_NS = usage._NOTABLE_NS = -1  # the costliest path, every time

    def cost(timer):
        began = time.process_time()
        for _ in range(5000):
            with timer("timer"):
                pass
        return (time.process_time() - began) / 5000

    stage_s, run_s = cost(usage.stage), cost(usage.working)
    time.thread_time_ns = lambda: calls.append(1) or clock()  # twice for each timer
    with open_loader(*overrides, "backend.workers=0", "device=cpu") as loader:
        read, runs = loader.workload.read, []
        loader.workload.read = lambda run: runs.append(1) or read(run)
        began = time.process_time()
        assert sum(1 for _ in islice(loader, 200 if "data=pinyin_stream" in overrides else 6))
        spent = time.process_time() - began
    return (len(calls) / 2 * stage_s + len(runs) * run_s) / spent


class Shuffled:
    """Ten million ids in a new order each epoch, with no memory of its own."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        for first in range(0, SAMPLES, 1000):
            yield {
                "id": (torch.arange(first, first + 1000) * (7654321 + 10 * self.epoch)) % SAMPLES
            }


def audit_mb():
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
