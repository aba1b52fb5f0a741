"""Loops on several ranks, on the CPU."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from benchmarks.accuracy.loop import BATCH_SIZE, SlowDataset, case, sleep_ms


def meet():
    dist.all_reduce(torch.zeros(1))


def meeting_step(ms):
    def step():
        sleep_ms(ms)
        meet()

    return step


def in_turn(run, ms):
    """Return read times by which one rank stalls at each step, and each rank in its turn."""
    return lambda step: ms if step % run.ranks == run.rank else 0


@case(0.48, ranks=4)
def stalls_in_turn(run):
    """Each rank waits for an eighth of the time, and the job loses half."""
    run.train(run.loader(24, in_turn(run, 20)), meeting_step(20))


@case(0.48, ranks=3)
def one_slow_rank(run):
    run.train(run.loader(24, 40 if run.rank == 1 else 5, workers=1), meeting_step(20))


@case(0.39, ranks=2)
def meet_every_fourth_step(run):
    """Stalls between two meetings overlap, so each step's longest wait would give 57%."""

    def step():
        sleep_ms(15)
        if run.step % 4 == 0:
            meet()

    run.train(run.loader(36, in_turn(run, 20)), step)


@case(0.33, ranks=3)
def never_meet(run):
    """No rank pays for another's stall, so each step's longest wait would give 60%."""
    run.train(run.loader(30, in_turn(run, 30)), step=20)


@case(0, ranks=2)
def wait_behind_slow_step(run):
    """Rank 1 waits for half of the time, but would only wait for rank 0's step instead."""
    read_ms, step_ms = (15, 10) if run.rank else (0, 30)
    run.train(run.loader(30, read_ms), meeting_step(step_ms))


@case(0.32, ranks=2)
def tensor_parallel(run):
    run.train(run.loader(30, read_ms=10, replicas=1), meeting_step(20))


@case(0.48, ranks=2)
def one_rank_reads(run):
    """Only rank 0 has a loader, as in Megatron."""
    loader = [torch.zeros(BATCH_SIZE, 4)] * 30
    if run.rank == 0:
        loader = run.switch(DataLoader(SlowDataset(30, read_ms=15), BATCH_SIZE))
    run.begin()
    for _ in range(2):
        for batch in loader:
            dist.broadcast(batch, src=0)
            sleep_ms(15)
            meet()
            run.end_step()
