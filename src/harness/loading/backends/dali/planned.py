"""DALI's own reader, following our plan.

A reader's list of samples is fixed when its pipeline is built, and building opens every listed
file. So the plan goes through short-lived pipelines, each built while the one before is read.
A video reader decodes on one thread, or one NVDEC engine, so several pipelines take runs in turn.
"""

import tempfile
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.pipeline import (
    build_reader,
    cause_of,
    next_tensors,
    scratch_folder,
)
from harness.loading.backends.dali.stage_times import time_graphs
from harness.loading.backends.interface import Backend, Resources
from harness.loading.plan import Chunk, Ids
from harness.loading.workload import Block, DaliGraphs
from harness.system import usage
from harness.system.notes import Notes

_GPU_LANES = 4  # each holds a decoder's surfaces in GPU memory
_FIRST_RUNS, _MOST_RUNS = 16, 128  # for one pipeline: few at first, for a prompt first batch
_SAMPLES_PER_OUTPUT = 4


class _Started(NamedTuple):
    pipeline: Any
    scratch: "tempfile.TemporaryDirectory[str]"


class PlannedReader(Backend):
    def __init__(self, config: DaliConfig, graphs: DaliGraphs, resources: Resources) -> None:
        self._graphs, self._resources = graphs, resources
        self._gpu = resources.device.index if config.needs_gpu else None
        self._lanes = min(resources.workers, _GPU_LANES) if config.needs_gpu else resources.workers
        self._threads, self._samples = 1, min(_SAMPLES_PER_OUTPUT, resources.chunk_samples)
        if graphs.least_threads:
            self._lanes, self._samples = 1, resources.chunk_samples
            self._threads = max(resources.workers, graphs.least_threads)
        self._builder = ThreadPoolExecutor(self._lanes, "harness-dali-build")
        self.notes = graphs.notes | Notes({"dali_pipelines": self._lanes})

    def blocks(self, runs: Iterator[Chunk]) -> Generator[Block, None, None]:
        length = _FIRST_RUNS
        count, lanes = self._segment(runs, length)
        while count:
            length = min(2 * length, _MOST_RUNS)
            upcoming = count, lanes
            for number in range(count):
                yield next(lanes[number % len(lanes)])
                if number == count // 2:
                    upcoming = self._segment(runs, length)
            count, lanes = upcoming

    def _segment(self, runs: Iterator[Chunk], length: int) -> tuple[int, list[Iterator[Block]]]:
        """Take the next runs and start to build their pipelines."""
        taken = [run.ids for run in islice(runs, length * self._lanes)]
        shares = [taken[lane :: self._lanes] for lane in range(min(self._lanes, len(taken)))]
        return len(taken), [self._read(s, self._builder.submit(self._start, s)) for s in shares]

    def _start(self, runs: list[Ids]) -> _Started:
        scratch = scratch_folder()
        pipeline = build_reader(
            self._graphs.planned(runs, Path(scratch.name)),
            self._gpu,
            batch_size=self._samples,
            num_threads=self._threads,
            prefetch_queue_depth=self._resources.prefetch
            * self._resources.chunk_samples
            // self._samples,
        )
        return _Started(pipeline, scratch)

    def _read(self, runs: list[Ids], starting: "Future[_Started]") -> Iterator[Block]:
        """DALI neither names a bad file nor survives it."""
        while True:
            try:
                for block in self._regroup(runs, starting.result().pipeline):
                    yield block
                    runs = runs[1:]
                return
            except RuntimeError as error:
                cause = cause_of(error)
            if (reread := self._graphs.reread(runs[0], self._resources.device)) is None:
                break
            usage.count("reread_after_dali", len(runs[0]))
            yield reread
            if not (runs := runs[1:]):
                return
            starting = self._builder.submit(self._start, runs)
        if len(runs) == 1:
            yield Block.failed(runs[0], f"DALI can't read it: {cause}")
            return
        for run in runs:  # to find the one at fault
            yield from self._read([run], self._builder.submit(self._start, [run]))

    def _regroup(self, runs: list[Ids], pipeline: Any) -> Iterator[Block]:
        held: list[list[Any]] = []
        for run in runs:
            while sum(len(outputs[0]) for outputs in held) < len(run):
                held.append(next_tensors(pipeline, self._resources.device, self._graphs.ragged))
            joined = [_joined(parts) for parts in zip(*held, strict=True)]
            held = [[output[len(run) :] for output in joined]] if len(joined[0]) > len(run) else []
            block = self._graphs.block([output[: len(run)] for output in joined])
            if not np.array_equal(block.ids, run):
                raise RuntimeError("its reader gave other samples than it was asked for")
            yield block

    def stage_ms(self, runs: Iterator[Chunk]) -> dict[str, float]:
        return time_graphs(self._graphs, (run.ids for run in runs), self._gpu)

    def close(self) -> None:
        self._builder.shutdown(cancel_futures=True)


def _joined(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return list(chain(*parts)) if isinstance(parts[0], list) else torch.cat(list(parts))
