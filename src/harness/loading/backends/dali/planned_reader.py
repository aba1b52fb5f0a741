"""DALI's own reader following a sampler's plan, and `open_dali`, which prefers it to the others.

A reader's list of samples is fixed when its pipeline is built, and building opens every listed
file. So the plan is cut into segments, and each gets short-lived pipelines that are built while the
segment before it is read.

A video reader decodes on one thread, or one NVDEC engine. So a segment has several pipelines, its
lanes, which take the chunks in turn.

DALI reads a video whole to index it, the first time that it meets its path. It keeps that index
until the process ends, so all of a backend's pipelines name a file by the same path.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.external_source import ExternalSource, StagedSource
from harness.loading.backends.dali.pipeline import (
    cause_of,
    check_count,
    define_pipeline,
    scratch_folder,
    tensors_of,
    time_graphs,
)
from harness.loading.backends.interface import Backend, Resources
from harness.loading.plan import Chunk, Ids
from harness.loading.workload import Block, DaliGraph, DaliGraphs, Reader, Workload
from harness.system import usage
from harness.system.errors import UnsupportedError
from harness.system.notes import Notes


class Lane:
    """A pipeline that starts to read as soon as it is built, and stops at its last sample.

    `Pipeline.build` and `reader_meta` hold the GIL, so they must not be the ones to open the files.
    The graph's reader has `lazy_init`, which leaves that to DALI's threads, and it is asked for its
    count only once it has given an output.
    """

    def __init__(
        self, graph: DaliGraph, gpu: int | None, output_size: int, threads: int, ahead: int
    ) -> None:
        self._graph = graph
        outputs = -(-graph.samples // output_size)
        depth = min(ahead, outputs)
        self._unscheduled = outputs - depth
        self._is_counted = False
        self._pipeline = define_pipeline(
            graph.define,
            device_id=gpu,
            batch_size=output_size,
            num_threads=threads,
            prefetch_queue_depth=depth,
        )
        self._pipeline.schedule_run()  # the first call builds it, and fills its queue

    def next_tensors(self, device: torch.device, ragged: bool) -> list[Any]:
        """Wait for the next output, and return a copy of it on the device."""
        outputs = self._pipeline.outputs()
        if not self._is_counted:
            check_count(self._pipeline, self._graph)
            self._is_counted = True
        if self._unscheduled:  # past the end, the reader would start on its list again
            self._unscheduled -= 1
            self._pipeline.schedule_run()
        return tensors_of(outputs, device, ragged)


# Unless backend.workers says otherwise. An H100 has 7 decoders, and each lane takes GPU memory.
_GPU_LANES = 7
# The chunks for one pipeline. They are few at first, so that the first batch comes soon.
_FIRST_CHUNKS = 16
_MOST_CHUNKS = 128
_SAMPLES_PER_OUTPUT = 4


class _Segment(NamedTuple):
    chunks: int
    lanes: list[Iterator[Block]]


class PlannedReader(Backend):
    """A backend in which DALI's own reader reads the plan's chunks."""

    def __init__(
        self, config: DaliConfig, graphs: DaliGraphs, reader: Reader, resources: Resources
    ) -> None:
        self._reader = reader
        self._graphs = graphs
        self._resources = resources
        self._gpu = resources.device.index if config.needs_gpu else None
        workers = resources.workers
        if graphs.least_threads:  # the reader can use threads, so one pipeline is enough
            self._lanes = 1
            self._threads = max(workers, graphs.least_threads)
            self._output_size = resources.chunk_samples
        else:
            is_capped = config.needs_gpu and config.workers is None
            self._lanes = min(workers, _GPU_LANES) if is_capped else workers
            self._threads = 1
            self._output_size = min(_SAMPLES_PER_OUTPUT, resources.chunk_samples)
        self._scratch = scratch_folder()  # outlives the pipelines, which read ahead to their end
        self._epoch = 0  # of the chunks that are being read
        self._builder = ThreadPoolExecutor(1, "harness-dali-build")  # it also destroys them
        self._finished: list[Future[Lane]] = []  # lanes that have given their last sample
        self.reads_with_dali, self.uses_nvdec = True, graphs.uses_nvdec
        self.notes = graphs.notes | Notes({"dali_pipelines": self._lanes})

    def blocks(self, chunks: Iterator[Chunk]) -> Generator[Block, None, None]:
        lane_chunks = _FIRST_CHUNKS
        upcoming = self._start_segment(chunks, lane_chunks)
        while upcoming.chunks:
            segment = upcoming
            lane_chunks = min(2 * lane_chunks, _MOST_CHUNKS)
            for number in range(segment.chunks):
                yield next(segment.lanes[number % len(segment.lanes)])
                if number == segment.chunks // 4:
                    self._destroy_finished()
                    upcoming = self._start_segment(chunks, lane_chunks)

    def _destroy_finished(self) -> None:
        """Destroy the lanes of the segment before this one.

        A destructor holds the GIL while it waits for what its reader has read ahead. By now those
        readers are idle, so it does not wait.
        """
        finished, self._finished = self._finished, []
        self._builder.submit(finished.clear)

    def _start_segment(self, chunks: Iterator[Chunk], lane_chunks: int) -> _Segment:
        """Take up to so many chunks for each lane, and start to build their pipelines."""
        segment = list(islice(chunks, lane_chunks * self._lanes))
        taken = [chunk.ids for chunk in segment]
        self._epoch = segment[0].epoch if segment else self._epoch
        by_lane = [taken[lane :: self._lanes] for lane in range(min(self._lanes, len(taken)))]
        return _Segment(len(taken), [self._read(ids, self._start_build(ids)) for ids in by_lane])

    def _start_build(self, chunks: list[Ids]) -> Future[Lane]:
        return self._builder.submit(self._build, chunks, self._epoch)

    def _build(self, chunks: list[Ids], epoch: int) -> Lane:
        graph = self._graphs.planned(chunks, Path(self._scratch.name), epoch=epoch)
        ahead = self._resources.prefetch * self._resources.chunk_samples // self._output_size
        return Lane(graph, self._gpu, self._output_size, self._threads, ahead)

    def _read(self, chunks: list[Ids], building: Future[Lane]) -> Iterator[Block]:
        """Yield a block for each chunk of one lane, even if some of them can't be read.

        DALI neither names a bad file nor survives it. After an error, the workload reads the next
        chunk in Python, and a new pipeline takes the rest. If the workload can't do that, each
        remaining chunk gets a pipeline to itself, which shows the one at fault.
        """
        while True:
            try:
                for block in self._regroup(chunks, building.result()):
                    chunks = chunks[1:]
                    if not chunks:
                        self._finished.append(building)
                    yield block
                return
            except RuntimeError as error:
                cause = cause_of(error)
            reread = self._graphs.reread(chunks[0], self._resources.device, self._epoch)
            if reread is None:
                break
            usage.count("reread_after_dali", len(chunks[0]))
            yield reread
            chunks = chunks[1:]
            if not chunks:
                return
            building = self._start_build(chunks)
        if len(chunks) == 1:
            yield self._failure(chunks[0], cause)
            return
        for ids in chunks:
            yield from self._read([ids], self._start_build([ids]))

    def _failure(self, ids: Ids, cause: str) -> Block:
        """Return the block of a chunk that DALI can't read, or raise if its file is sound.

        GPUs differ in the codecs and sizes that they decode, and DALI's errors seldom say so.
        """
        if self._gpu is not None and not self._reader.read(Chunk(ids, None, self._epoch)).failures:
            raise UnsupportedError(
                f"This GPU can't decode {self._reader.source(int(ids[0]))}, though the CPU can. "
                "Its decoder may not support that codec, profile or frame size. Use "
                f"backend=torch_loader, or list such files in data.exclude. DALI's error: {cause}"
            )
        return Block.failed(ids, f"DALI can't read it: {cause}")

    def _regroup(self, chunks: list[Ids], lane: Lane) -> Iterator[Block]:
        """Cut a pipeline's outputs, which all have the same size, into a block for each chunk."""
        pending: list[list[Any]] = []  # outputs whose samples are in no block yet
        for ids in chunks:
            size = len(ids)
            while sum(len(outputs[0]) for outputs in pending) < size:
                pending.append(lane.next_tensors(self._resources.device, self._graphs.ragged))
            joined = [_concatenate(parts) for parts in zip(*pending, strict=True)]
            pending = [[output[size:] for output in joined]] if len(joined[0]) > size else []
            block = self._graphs.block([output[:size] for output in joined], self._epoch)
            if not np.array_equal(block.ids, ids):
                raise RuntimeError("its reader gave other samples than it was asked for")
            yield block

    def stage_ms(self, chunks: Iterator[Chunk]) -> dict[str, float]:
        return time_graphs(self._graphs, chunks, self._gpu)

    def close(self) -> None:
        self._builder.shutdown(cancel_futures=True)
        self._finished.clear()


def _concatenate(parts: Sequence[Any]) -> Any:
    """Join tensors, or the lists of tensors that a ragged output gives."""
    if len(parts) == 1:
        return parts[0]
    return list(chain(*parts)) if isinstance(parts[0], list) else torch.cat(list(parts))


def open_dali(config: DaliConfig, workload: Workload, resources: Resources) -> Backend:
    """Return the backend that leaves the most of this workload's work to DALI."""
    graphs_or_reason = workload.dali_graphs(config.device, sharded=False)
    if not isinstance(graphs_or_reason, str):
        return PlannedReader(config, graphs_or_reason, workload, resources)
    if stage := workload.dali_stage(config.device):
        return StagedSource(config, stage, resources, reason=graphs_or_reason)
    return ExternalSource(config, workload, resources, reason=graphs_or_reason)
