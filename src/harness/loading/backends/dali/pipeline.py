"""Building DALI pipelines, copying their outputs into torch tensors, and timing their stages.

DALI has no timers for its stages. So the graph is cut short after each stage and timed, and the
differences between those times are the stages'.
"""

import re
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from nvidia.dali import Pipeline

from harness.loading.plan import Chunk
from harness.loading.workload import READER, DaliGraph, DaliGraphs, DaliStage
from harness.system import usage
from harness.system.gpus import raise_if_gpu_fault


class MiscountError(RuntimeError):
    """DALI's reader found another number of samples than the workload has.

    It is a RuntimeError, like DALI's own errors, so that the same code handles both.
    """


def define_pipeline(define: Callable[[], tuple[Any, ...]], **options: Any) -> Any:
    """Return a pipeline, not yet built, whose outputs are what `define` returns."""
    # With no device id a CPU graph needs no driver, and a GPU graph takes the current device.
    pipeline = Pipeline(**{"device_id": None, "exec_dynamic": True} | options)
    with pipeline:
        pipeline.set_outputs(*define())
    return pipeline


def build_reader(graph: DaliGraph, gpu: int | None, **options: Any) -> Any:
    """Build a graph's pipeline, and check that its reader has passed over no samples."""
    pipeline = define_pipeline(graph.define, device_id=gpu, **options)
    pipeline.build()
    check_count(pipeline, graph)
    return pipeline


def check_count(pipeline: Any, graph: DaliGraph) -> None:
    """Raise if a pipeline's reader has passed over some of its graph's samples."""
    count = pipeline.reader_meta(READER)["epoch_size"]
    if count != graph.samples:
        raise MiscountError(f"its reader finds {count:,} samples where there are {graph.samples:,}")


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """Return a temporary folder with no space in its path: DALI splits its lists at spaces."""
    parent = "/tmp" if " " in tempfile.gettempdir() else None
    return tempfile.TemporaryDirectory(prefix="harness-dali-", dir=parent)


def tensors_of(outputs: Sequence[Any], device: torch.device, ragged: bool) -> list[Any]:
    """Return a copy of each of a pipeline's outputs, as a tensor.

    The first goes to the device. The others identify its samples, and go to the host.
    With `ragged`, the first output's samples differ in shape, and it is a list of tensors.
    """

    def copied(output: Any) -> torch.Tensor:
        return torch.from_dlpack(output).to(device, copy=True)

    first, *others = outputs
    with usage.stage("main_transfer"):
        tensors = [list(map(copied, first)) if ragged else copied(first.as_tensor())]
        tensors += [torch.from_dlpack(output.as_tensor()).to("cpu", copy=True) for output in others]
        wait_for_copies(device)
    return tensors


def wait_for_copies(device: torch.device) -> None:
    """Wait until torch has finished copying DALI's outputs.

    Call it before letting go of them: DALI reuses its buffers, unaware of torch's streams.
    """
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def cause_of(error: Exception) -> str:
    """Return DALI's message without its stack traces, or raise if the GPU is to blame."""
    raise_if_gpu_fault(error)
    message = str(error).rpartition("encountered:")[2]
    message = re.split(r"Stacktrace|C\+\+ context|Current pipeline", message)[0]
    return " ".join(message.split())[:300]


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
        if gpu is not None:  # the whole device, since the work is on DALI's own streams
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
