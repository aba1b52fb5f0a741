"""DALI's operators on a flat batch of items, such as all the images of several samples."""

from collections.abc import Generator, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.external import ExternalSource
from harness.loading.backends.dali.pipeline import cause_of, define_pipeline, wait_for_copies
from harness.loading.backends.dali.stage_times import time_stage
from harness.loading.backends.interface import Backend, Resources
from harness.loading.plan import Chunk
from harness.loading.workload import Block, DaliStage
from harness.system import usage
from harness.system.trace import in_trial

_MOST_ITEMS = 64
_TIMED_ITEMS = 8


class StagedSource(Backend):
    """One pipeline runs the Python read path in parallel, and feeds a second that does the rest.

    They are apart because all outputs of a DALI pipeline have the same number of samples.
    """

    def __init__(
        self, config: DaliConfig, stage: DaliStage, resources: Resources, reason: str
    ) -> None:
        self._stage, self._resources = stage, resources
        self._gpu = resources.device.index if config.needs_gpu else None
        self._source = ExternalSource(config, stage.reader, resources, reason)
        self._pipeline = self._build()
        self._first_items: list[dict[str, Any]] = []  # to time the stages on
        self._samples = self._items = 0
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

    def blocks(self, runs: Iterator[Chunk]) -> Generator[Block, None, None]:
        unfinished = self._source.blocks(runs)
        # Several runs at once, so that each of DALI's threads has an item.
        while blocks := list(islice(unfinished, self._resources.workers)):
            samples = [dict(block.samples()) for block in blocks]
            items = {id_: self._stage.items(s) for own in samples for id_, s in own.items()}
            processed = self._process([item for own in items.values() for item in own])
            self._note(items, processed)
            outputs = iter(processed)
            for block, own in zip(blocks, samples, strict=True):
                finished, failures = {}, dict(block.failures)
                for id_, sample in own.items():
                    results = list(islice(outputs, len(items[id_])))
                    if errors := [result for result in results if isinstance(result, str)]:
                        failures[id_] = errors[0]
                    else:
                        with usage.stage("main_collate"):
                            finished[id_] = self._stage.finish(sample, results)
                wait_for_copies(self._resources.device)
                yield block.holding(finished, failures)

    def _note(self, items: dict[int, list[dict[str, Any]]], processed: list[Any]) -> None:
        self._samples, self._items = self._samples + len(items), self._items + len(processed)
        if in_trial() and len(self._first_items) < _TIMED_ITEMS:
            pairs = zip(chain(*items.values()), processed, strict=True)
            self._first_items += [item for item, result in pairs if not isinstance(result, str)]

    def stage_ms(self, runs: Iterator[Chunk]) -> dict[str, float]:
        if not (items := self._first_items[:_TIMED_ITEMS]):
            return {}
        return time_stage(self._stage, items, len(items) * self._samples / self._items, self._gpu)

    def _process(self, items: Sequence[dict[str, Any]]) -> list[Any]:
        """For each item, the graph's outputs or why there are none."""
        if len(items) > _MOST_ITEMS:
            return self._process(items[:_MOST_ITEMS]) + self._process(items[_MOST_ITEMS:])
        if not items:
            return []
        try:
            outputs = self._pipeline.run(
                **{name: [item[name] for item in items] for name in items[0]}
            )
        except RuntimeError as error:
            # DALI neither names a bad item nor survives it: find it by trying one at a time.
            self._pipeline = self._build()
            if len(items) == 1:
                return [f"DALI can't decode one of its images: {cause_of(error)}"]
            return [result for item in items for result in self._process([item])]
        # Views, not copies: `finish` copies what it keeps.
        views = ([torch.from_dlpack(output[n]) for output in outputs] for n in range(len(items)))
        return list(views)

    def close(self) -> None:
        self._source.close()
