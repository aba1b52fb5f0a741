"""The adapter of a user's DALI pipeline or iterator."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness.adapters.base import LoaderAdapter
from harness.adapters.iterable import END, IterableAdapter
from harness.adapters.target import Target
from harness.loading.backends.dali.internals import needs_reset, pipeline_and_reader
from harness.system.trace import trace_reading
from harness.system.user_code import user_code


def adapt(target: Target) -> LoaderAdapter | None:
    with user_code():
        if target.package_of_base("Pipeline") == "nvidia":
            return DaliAdapter(replace(target, value=_default_iterator(target.value)))
        return DaliAdapter(target) if target.package_of_base("_DaliBaseIterator") else None


class DaliAdapter(IterableAdapter):
    """Runs one of DALI's iterators for torch, and resets it between epochs if it needs that."""

    _may_be_spent = False

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        pipeline, reader = pipeline_and_reader(self.loader)
        self.traits.size = pipeline.reader_meta(reader)["epoch_size"] if reader else None
        self.traits.inexact_by = "dali"
        self.queue_depth = pipeline.prefetch_queue_depth + 2
        self.notes.details |= {"batch_size": pipeline.max_batch_size, "samples": self.traits.size}

    def _iterator(self) -> Iterator[Any]:
        if self._has_run and needs_reset(self.loader):
            self.loader.reset()
        return super()._iterator()

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        """Join the outputs of the iterator's pipelines into one batch."""
        outputs = super()._next_batch(batches)
        if outputs is END or not isinstance(outputs, list) or not isinstance(outputs[0], dict):
            return outputs
        if len(outputs) == 1:
            return outputs[0]
        return {name: [row for output in outputs for row in output[name]] for name in outputs[0]}


def _default_iterator(pipeline: Any) -> Any:
    """Return an iterator that fills the last batch, and gives dicts keyed 0, 1 and so on."""
    from nvidia.dali.plugin.pytorch import DALIRaggedIterator

    trace_reading(
        "the files of your DALI pipeline"
    )  # so that a long build is not taken for a stall
    try:
        pipeline.build()
    finally:
        trace_reading("")
    names = [str(number) for number in range(pipeline.num_outputs)]
    kinds = [DALIRaggedIterator.SPARSE_LIST_TAG] * len(names)
    reader = next(iter(pipeline.reader_meta()), None)
    return DALIRaggedIterator([pipeline], names, reader_name=reader, output_types=kinds)
