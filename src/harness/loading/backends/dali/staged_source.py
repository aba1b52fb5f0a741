"""The workload's Python reader, followed by DALI's operators for the work that it leaves undone."""

from collections.abc import Generator, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.external_source import ExternalSource
from harness.loading.backends.dali.pipeline import cause_of, define_pipeline, wait_for_copies
from harness.loading.backends.dali.stage_times import time_stage
from harness.loading.backends.interface import Backend, Resources
from harness.loading.plan import Chunk
from harness.loading.workload import Block, DaliStage
from harness.system import usage
from harness.system.trace import in_trial

_MOST_ITEMS = 64  # in one batch of the second pipeline
_TIMED_ITEMS = 8

_Item = dict[str, Any]


class StagedSource(Backend):
    """A backend of two pipelines: one runs the Python reader, and one the workload's `DaliStage`.

    The second works on a flat batch of items, such as all the images of several samples. They are
    apart because all outputs of a DALI pipeline have the same number of samples.
    """

    def __init__(
        self, config: DaliConfig, stage: DaliStage, resources: Resources, reason: str
    ) -> None:
        self._stage = stage
        self._resources = resources
        self._gpu = resources.device.index if config.needs_gpu else None
        self._source = ExternalSource(config, stage.reader, resources, reason)
        self._pipeline = self._build()
        self._items_to_time: list[_Item] = []
        self._samples_seen = 0
        self._items_seen = 0
        self.notes = self._source.notes | stage.notes

    def _build(self) -> Any:
        pipeline = define_pipeline(
            self._stage.define,
            batch_size=_MOST_ITEMS,
            num_threads=self._resources.workers,
            device_id=self._gpu,
            prefetch_queue_depth=1,
        )
        pipeline.build()
        return pipeline

    def blocks(self, chunks: Iterator[Chunk]) -> Generator[Block, None, None]:
        unfinished = self._source.blocks(chunks)
        # Take several blocks at once, so that each of DALI's threads has an item.
        while blocks := list(islice(unfinished, self._resources.workers)):
            block_samples = [dict(block.samples()) for block in blocks]
            block_items = [
                {id_: self._stage.items(sample) for id_, sample in samples.items()}
                for samples in block_samples
            ]
            items = [item for by_id in block_items for item in chain(*by_id.values())]
            results = self._process(items)
            self._record_for_timing(sum(map(len, block_items)), items, results)

            unclaimed = iter(results)
            for block, samples, items_by_id in zip(blocks, block_samples, block_items, strict=True):
                finished = {}
                failures = dict(block.failures)
                for id_, sample in samples.items():
                    sample_results = list(islice(unclaimed, len(items_by_id[id_])))
                    errors = [result for result in sample_results if isinstance(result, str)]
                    if errors:
                        failures[id_] = errors[0]
                    else:
                        with usage.stage("main_collate"):
                            finished[id_] = self._stage.finish(sample, sample_results)
                wait_for_copies(self._resources.device)
                yield block.holding(finished, failures)

    def _process(self, items: Sequence[_Item]) -> list[Any]:
        """Return, for each item, the graph's outputs or a string that says why there are none."""
        if len(items) > _MOST_ITEMS:
            return self._process(items[:_MOST_ITEMS]) + self._process(items[_MOST_ITEMS:])
        if not items:
            return []
        inputs = {name: [item[name] for item in items] for name in items[0]}
        try:
            outputs = self._pipeline.run(**inputs)
        except RuntimeError as error:
            cause = cause_of(error)
            # DALI neither names a bad item nor survives it, so try the items one at a time.
            self._pipeline = self._build()
            if len(items) == 1:
                return [f"DALI can't decode one of its images: {cause}"]
            return [result for item in items for result in self._process([item])]
        # These are views of DALI's buffers: `finish` copies what it keeps.
        return [[torch.from_dlpack(output[n]) for output in outputs] for n in range(len(items))]

    def _record_for_timing(self, samples: int, items: list[_Item], results: list[Any]) -> None:
        """Keep what `stage_ms` needs: the first good items, and how many items a sample has."""
        self._samples_seen += samples
        self._items_seen += len(items)
        if in_trial() and len(self._items_to_time) < _TIMED_ITEMS:
            pairs = zip(items, results, strict=True)
            self._items_to_time += [item for item, result in pairs if not isinstance(result, str)]

    def stage_ms(self, chunks: Iterator[Chunk]) -> dict[str, float]:
        items = self._items_to_time[:_TIMED_ITEMS]
        if not items:
            return {}
        samples = len(items) * self._samples_seen / self._items_seen
        return time_stage(self._stage, items, samples, self._gpu)

    def check_workers(self) -> None:
        self._source.check_workers()

    def close(self) -> None:
        self._source.close()
