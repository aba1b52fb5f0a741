"""DALI has no stage timers. So we time its graph cut short after each stage, and subtract."""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from harness.loading.backends.dali.pipeline import build_reader, define_pipeline, scratch_folder
from harness.loading.plan import Ids
from harness.loading.workload import DaliGraphs, DaliStage

_SECONDS = 1.0  # for each stage, at most
_MOST_RUNS, _BATCH = 8, 4


def time_graphs(graphs: DaliGraphs, runs: Iterable[Ids], gpu: int | None) -> dict[str, float]:
    """Milliseconds of one thread for a sample, by stage."""
    some = list(islice(runs, _MOST_RUNS))

    def runner(upto: str) -> Callable[[], Any]:
        graph = graphs.planned(some, Path(scratch), upto)
        options = {"batch_size": _BATCH, "num_threads": 1, "prefetch_queue_depth": 1}
        run: Callable[[], Any] = build_reader(graph, gpu, **options).run
        return run

    with scratch_folder() as scratch:
        return _by_stage(graphs.stages, runner, _BATCH, gpu)


def time_stage(
    stage: DaliStage, items: Sequence[dict[str, Any]], samples: float, gpu: int | None
) -> dict[str, float]:
    """`items` are those of so many samples."""
    inputs = {name: [item[name] for item in items] for name in items[0]}

    def runner(upto: str) -> Callable[[], Any]:
        options = {"batch_size": len(items), "num_threads": 1, "prefetch_queue_depth": 1}
        pipeline = define_pipeline(lambda: stage.define(upto), device_id=gpu, **options)
        pipeline.build()
        return lambda: pipeline.run(**inputs)

    return _by_stage(("decode", "transform"), runner, samples, gpu)


def _by_stage(
    stages: Sequence[str],
    runner: Callable[[str], Callable[[], Any]],
    samples: float,
    gpu: int | None,
) -> dict[str, float]:
    """The longest graph goes first, and sets how many batches all of them read."""
    batches, totals = 10**4, {}
    for stage in reversed(stages):
        run = runner(stage)
        run()
        began, done = time.perf_counter(), 0
        while done < batches and (done < 2 or time.perf_counter() < began + _SECONDS):
            run()
            done += 1
        if gpu is not None:
            torch.cuda.synchronize(gpu)
        batches, totals[stage] = done, 1000 * (time.perf_counter() - began) / (done * samples)
    before, own = 0.0, {}
    for stage in stages:
        own[stage], before = max(0.0, totals[stage] - before), max(before, totals[stage])
    return own
