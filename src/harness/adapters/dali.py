"""A user's DALI pipeline or iterator."""

from collections.abc import Iterator
from typing import Any

import torch

from harness.adapters.config import CustomConfig
from harness.adapters.iterable import END, IterableAdapter
from harness.system.user_code import user_code


class DaliAdapter(IterableAdapter):
    """A bare pipeline gets what DALI's iterator does by default: it fills the last batch."""

    def __init__(self, found: Any, config: CustomConfig, device: torch.device, bare: bool) -> None:
        with user_code():
            super().__init__(_iterator_over(found) if bare else found, config, device)
            pipelines, reader = self.loader._pipes, self.loader._reader_name
            self.traits.size = pipelines[0].reader_meta(reader)["epoch_size"] if reader else None
        self._used, self.traits.leeway = False, "dali"
        self.queue_depth = pipelines[0].prefetch_queue_depth + 2
        self.notes.details |= {
            "batch_size": pipelines[0].max_batch_size,
            "samples": self.traits.size,
        }

    def _iterator(self) -> Iterator[Any]:
        if self._used and self.loader._auto_reset == "no":
            self.loader.reset()
        self._used = True
        return super()._iterator()

    def _take(self, batches: Iterator[Any]) -> Any:
        """It gives a batch for each of its pipelines."""
        outputs = super()._take(batches)
        if outputs is END or not isinstance(outputs, list) or not isinstance(outputs[0], dict):
            return outputs
        if len(outputs) == 1:
            return outputs[0]
        return {name: [row for own in outputs for row in own[name]] for name in outputs[0]}


def _iterator_over(pipeline: Any) -> Any:
    """Its batches are dicts, with the keys 0, 1 and so on."""
    from nvidia.dali.plugin.pytorch import DALIRaggedIterator

    pipeline.build()
    names = [str(number) for number in range(pipeline.num_outputs)]
    kinds = [DALIRaggedIterator.SPARSE_LIST_TAG] * len(names)
    reader = next(iter(pipeline.reader_meta()), None)
    return DALIRaggedIterator([pipeline], names, reader_name=reader, output_types=kinds)
