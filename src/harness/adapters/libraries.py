"""Adapters for the loaders of Hugging Face, torchdata, litdata, WebDataset, Grain and DALI.

Each recognises its library's objects by their base classes, so no library is imported unless the
user's code has imported it. Lightning has a module of its own.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness.adapters.base import LoaderAdapter
from harness.adapters.data_loader import adapt_batches, holds_data_loader, in_data_loader
from harness.adapters.hugging_face_internals import stream_is_batched
from harness.adapters.iterable import END, IterableAdapter
from harness.adapters.target import Target, collate_function
from harness.loading.backends.dali.internals import needs_reset, pipeline_and_reader
from harness.system.trace import trace_reading
from harness.system.user_code import user_code

_DATASET_CLASSES = ("StreamingDataset", "CombinedStreamingDataset", "ParallelStreamingDataset")


def adapt_hugging_face(target: Target) -> LoaderAdapter | None:
    """Adapt transformers' Trainer, accelerate's loaders, and batched `datasets` streams."""
    if target.package_of_base("Trainer") == "transformers":
        with user_code():
            loader = target.value.get_train_dataloader()
        return target.adapt_loader(loader)
    if target.package_of_base("DataLoaderAdapter") == "accelerate":
        adapter = IterableAdapter(target)
        if not target.value.use_stateful_dataloader:  # it has a state_dict, which would raise
            adapter.stateful = None
        # Its other kind of loader pads through a sampler, which `traits_of` recognises.
        adapter.traits.pads_last_batch = target.package_of_base("DataLoaderDispatcher") is not None
        return adapter
    if target.data.per_batch is None and stream_is_batched(target.value):
        return adapt_batches(target)
    return None


def adapt_torchdata_node(target: Target) -> LoaderAdapter | None:
    """Run a node in torchdata's `Loader`, which gives it epochs and a state."""
    if target.package_of_base("BaseNode") != "torchdata":
        return None
    from torchdata.nodes import Loader

    with user_code():
        loader = Loader(target.value)
    return target.adapt_loader(loader)


def adapt_litdata(target: Target) -> LoaderAdapter | None:
    """Run litdata's datasets in its own loader, which splits and resumes them."""
    is_dataset = "litdata" in map(target.package_of_base, _DATASET_CLASSES)
    if not is_dataset or target.data.per_batch:
        return None
    from litdata import StreamingDataLoader

    with user_code():
        target = in_data_loader(
            target,
            StreamingDataLoader,
            batch_size=target.config.batch_size,
            drop_last=target.config.drop_last or None,  # None leaves the choice to the dataset
            collate_fn=collate_function(target.data) if target.data.collate else None,
        )
    data = replace(target.data, set_epoch=False)  # the loader counts the epochs itself
    return IterableAdapter(replace(target, data=data), as_is=False)


def adapt_webdataset(target: Target) -> LoaderAdapter | None:
    """Adapt a WebDataset pipeline that batches its samples itself."""
    if target.package_of_base("DataPipeline") != "webdataset" or holds_data_loader(target.value):
        return None
    is_batched = False
    for stage in target.value.pipeline:
        name = getattr(getattr(stage, "f", None), "__name__", None)
        if name in ("_batched", "_unbatched", "_unlisted"):
            is_batched = name == "_batched"
    return adapt_batches(target) if is_batched and target.data.per_batch is None else None


def adapt_grain(target: Target) -> LoaderAdapter | None:
    """Adapt Grain's DataLoader and datasets, whose state is kept by their iterators."""
    if target.package_of_base("DataLoader") == "grain":
        dataset = target.value._dataset  # the only place that shows its operations in order
    elif "grain" in map(target.package_of_base, ("IterDataset", "MapDataset")):
        dataset = target.value
    else:
        return None
    per_batch = target.data.per_batch
    is_batched = _has_batch_step(dataset) if per_batch is None else per_batch
    if not is_batched and target.package_of_base("MapDataset"):
        return None  # it is an ordinary map-style dataset
    return GrainAdapter(target, is_batched)


def _has_batch_step(dataset: Any) -> bool:
    # Interleaving, which is also how Grain runs workers, does not list its datasets as parents.
    interleaved: Any = getattr(dataset, "_datasets", ())
    sources = [*getattr(dataset, "parents", ()), *([interleaved[0]] if len(interleaved) else [])]
    return "Batch" in type(dataset).__name__ or any(map(_has_batch_step, sources))


class GrainAdapter(IterableAdapter):
    """Runs a Grain pipeline as it is. It is its own `stateful`."""

    _may_be_spent = False

    def __init__(self, target: Target, is_batched: bool) -> None:
        super().__init__(target)
        self.stateful = self
        self._is_batched = is_batched
        self._running: Any = None  # the iterator of the epoch in progress
        self._state_to_load: Any = None
        if not is_batched:
            self.notes.warnings.append(
                "The pipeline has no batch step, so each element counts as one sample. If its "
                "elements are batches, pass data.per_batch=true."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"iterator": None if self._running is None else self._running.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state_to_load = state["iterator"]

    def close(self) -> None:
        with user_code():
            self._end_iteration()
        super().close()

    def _iterator(self) -> Iterator[Any]:
        self._end_iteration()
        self._running = batches = super()._iterator()
        if self._state_to_load is not None:
            self._running.set_state(self._state_to_load)
            self._state_to_load = None
        return batches

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        batch = super()._next_batch(batches)
        if batch is END:
            self._end_iteration()
        return batch

    def _end_iteration(self) -> None:
        if hasattr(self._running, "close"):
            self._running.close()
        self._running = None

    def _guess_samples(self, batch: Any) -> int:
        return super()._guess_samples(batch) if self._is_batched else 1


def adapt_dali(target: Target) -> LoaderAdapter | None:
    """Adapt a DALI pipeline or iterator."""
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
