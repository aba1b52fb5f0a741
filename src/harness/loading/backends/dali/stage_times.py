"""Measures the time that a sample spends in each stage of a DALI graph.

DALI has no timers for its stages. So the graph is cut short after each stage and timed, and the
differences between those times are the stages'.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from harness.loading.backends.dali.pipeline import build_reader, define_pipeline, scratch_folder
from harness.loading.plan import Chunk
from harness.loading.workload import DaliGraphs, DaliStage

_MOST_SECONDS = 1.0  # for each stage
_MOST_BATCHES = 10_000
_MOST_CHUNKS = 8
_BATCH_SIZE = 4
_ONE_THREAD = {"num_threads": 1, "prefetch_queue_depth": 1}

_RunBatch = Callable[[], Any]


def time_graphs(graphs: DaliGraphs, chunks: Iterable[Chunk], gpu: int | None) -> dict[str, float]:
    """Return one thread's milliseconds for a sample in each stage, on the first few chunks."""
    ids = [chunk.ids for chunk in islice(chunks, _MOST_CHUNKS)]

    def build_upto(last_stage: str) -> _RunBatch:
        graph = graphs.planned(ids, Path(scratch), last_stage)
        run_batch: _RunBatch = build_reader(graph, gpu, batch_size=_BATCH_SIZE, **_ONE_THREAD).run
        return run_batch

    with scratch_folder() as scratch:
        return _time_each_stage(graphs.stages, build_upto, _BATCH_SIZE, gpu)


def time_stage(
    stage: DaliStage, items: Sequence[dict[str, Any]], samples: float, gpu: int | None
) -> dict[str, float]:
    """Return one thread's milliseconds to decode a sample, and to transform it.

    `samples` is the number of samples that have as many items as `items`, on average.
    """
    inputs = {name: [item[name] for item in items] for name in items[0]}

    def build_upto(last_stage: str) -> _RunBatch:
        pipeline = define_pipeline(
            lambda: stage.define(last_stage), device_id=gpu, batch_size=len(items), **_ONE_THREAD
        )
        pipeline.build()
        return lambda: pipeline.run(**inputs)

    return _time_each_stage(("decode", "transform"), build_upto, samples, gpu)


def _time_each_stage(
    stages: Sequence[str],
    build_upto: Callable[[str], _RunBatch],
    batch_samples: float,
    gpu: int | None,
) -> dict[str, float]:
    """Time the graph up to each stage, and return the milliseconds that each adds to a sample."""
    # The longest graph goes first, and sets how many batches the others read.
    batch_limit = _MOST_BATCHES
    ms_upto = {}
    for stage in reversed(stages):
        run_batch = build_upto(stage)
        run_batch()  # to warm up
        began = time.perf_counter()
        done = 0
        while done < batch_limit and (done < 2 or time.perf_counter() < began + _MOST_SECONDS):
            run_batch()
            done += 1
        if gpu is not None:
            torch.cuda.synchronize(gpu)
        ms_upto[stage] = 1000 * (time.perf_counter() - began) / (done * batch_samples)
        batch_limit = done

    # Noise can make a longer graph seem faster than a shorter one. Its last stage then gets 0.
    stage_ms = {}
    earlier_ms = 0.0
    for stage in stages:
        stage_ms[stage] = max(0.0, ms_upto[stage] - earlier_ms)
        earlier_ms = max(earlier_ms, ms_upto[stage])
    return stage_ms
