"""The adapter of a user's map-style dataset, which the built-in loader runs as a workload."""

import json
import multiprocessing
import os
import random
from collections.abc import Generator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from harness.adapters.base import LoaderAdapter, UserDataset, WorkerSetup
from harness.adapters.batch_contents import apparent_batch_size
from harness.adapters.builtin import BuiltinAdapter
from harness.adapters.config import CustomConfig
from harness.adapters.probe import Probe, Probing
from harness.adapters.target import Target, collate_function
from harness.loading.assembly import assemble
from harness.loading.backends.workers import start_method
from harness.loading.batch_tree import map_leaves
from harness.loading.plan import PADDING, Catalog, Chunk
from harness.loading.record import BatchRecord
from harness.loading.shuffle import subset, uniform
from harness.loading.workload import Block, Workload
from harness.storage.cache import digest
from harness.system.errors import InputError, UnsupportedError
from harness.system.gpus import raise_if_gpu_fault
from harness.system.notes import Notes
from harness.system.user_code import user_code

_STAND_IN_TRIES = 1000


def adapt_map_dataset(target: Target) -> LoaderAdapter | None:
    if target.gives_batches or not is_map_style(target.value):
        return None
    return MapDatasetAdapter(target)


def is_map_style(value: Any) -> bool:
    """Say whether this is a dataset with indices. A list is taken for a list of batches."""
    if isinstance(value, IterableDataset | list | tuple | str | bytes | Mapping):
        return False
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")


class MapDatasetAdapter(BuiltinAdapter):
    def __init__(self, target: Target) -> None:
        config, data = target.config, target.data
        if config.sampler.name == "native":
            raise UnsupportedError("A dataset has no order of its own. Use sampler=distributed.")
        self.dataset = workload = DatasetWorkload(data, target.value, config.seed, target.probing)
        workload.start_method = getattr(config.backend, "start_method", "auto")
        super().__init__(assemble(config, workload, target.placement), config, data.id_key)
        self.loader.before_epoch.append(workload.look_for_changes)
        self._may_hold_batches = data.per_batch is None and data.collate is None

    def epoch(self, number: int) -> Generator[BatchRecord, None, None]:
        for record in super().epoch(number):
            if self._may_hold_batches:
                self._may_hold_batches = False
                self._mark_if_items_are_batches(record.batch)
            yield record
            del record  # or its batch would live on while the next one is made

    def _mark_if_items_are_batches(self, batch: Any) -> None:
        """Unlike a stream, such a dataset is not refused: most hold sequences or point clouds."""
        item = map_leaves(torch.Tensor, lambda field: field[0] if field.ndim else field, batch)
        if size := apparent_batch_size(item):
            self.notes.details["counted_by"] = "the dataset's items"
            self.notes.warnings.append(
                f"Each item of the dataset counts as one sample, but looks like a batch of {size}. "
                "Say which it is with data.per_batch=true or data.per_batch=false."
            )


class DatasetWorkload(Workload, UserDataset):
    """A user's dataset as a workload. Each chunk is a whole batch, which its worker collates."""

    decoder = "your dataset"
    main_stage = "transform"
    runs_user_code = True
    fields: tuple[str, ...] = ()
    host_fields: tuple[str, ...] = ()
    growth = 1
    seeds_global_generators = True
    start_method = "auto"  # of the workers that read it

    def __init__(self, config: CustomConfig, dataset: Any, seed: int, probing: Probing) -> None:
        self.config, self.dataset, self.skipped = config, dataset, {}
        self._seed, self._main_pid, self._epoch = seed, os.getpid(), -1
        with user_code():
            length = len(dataset)
        if not length:
            raise InputError(f"data.target={config.target} is an empty dataset.")
        self._length, self._loop_sets_epoch = length, False
        self._subset = subset(length, config.limit, seed) if config.limit else None
        self._probe = Probe(collate_function(config), probing)
        size = min(length, config.limit or length)
        fingerprint = self._v1_fingerprint = digest(
            str(config.target).rpartition(":")[2], length, size
        )
        if isinstance(dataset, Subset):  # such as from a random_split with another seed
            fingerprint = digest(fingerprint, np.asarray(dataset.indices, np.int64).tobytes())
        # A sample's bytes are unknown: reading one here might open what the workers must open.
        self.catalog = Catalog(
            size,
            1,
            fingerprint,
            chunk_size=size,
            collated=True,
            dataset=None if config.limit else dataset,
            settings={"data.args": digest(json.dumps(config.args, sort_keys=True, default=str))},
        )
        self.notes = Notes(
            {"samples": size, "available": f"{length:,} samples", "available_count": length}
        )

    def v1_fingerprints(self) -> list[str]:
        return [self._v1_fingerprint]

    def look_for_changes(self) -> None:
        """Take note, before an epoch, of what the training loop has done to the dataset."""
        with user_code():
            length = len(self.dataset)
        if length != self._length:
            raise InputError(
                f"The dataset had {self._length:,} samples when the loader was opened, and now has "
                f"{length:,}. Open a new loader, and call its set_epoch."
            )
        for epoch in (getattr(self.dataset, name, None) for name in ("epoch", "_epoch")):
            self._loop_sets_epoch |= isinstance(epoch, int) and 0 < epoch != self._epoch

    def index_of(self, sample_id: int) -> int:
        """Return the dataset's index of a sample. Under `data.limit` it differs from the id."""
        return sample_id if self._subset is None else int(self._subset[sample_id])

    def read_sample(self, index: int) -> Any:
        return self.dataset[self.index_of(index)]

    def worker_setup(self) -> WorkerSetup:
        context = multiprocessing.get_context(start_method(self.start_method))
        return WorkerSetup(self.dataset, context, index_of=self.index_of)

    def describe(self, sample_id: int) -> dict[str, Any]:
        return {"path": self.config.target, "row": self.index_of(sample_id)}

    def files(self) -> list[Any]:
        return []

    def read(self, chunk: Chunk) -> Block:
        failures: dict[int, str] = {}
        wanted = chunk.ids[chunk.ids != PADDING].tolist()
        ids: list[int] = []  # of the samples in the batch

        def make_batch() -> Any:
            # Where no sample is left, any that can be read lets the rank take the step.
            size = self.catalog.size  # bad samples often lie together, so the tries are spread
            spares = ([id_] for id_ in range(0, size, max(1, size // _STAND_IN_TRIES)))
            for tried in chain([wanted], spares):
                failed = failures if tried is wanted else {}
                if len(samples := self._samples(tried, failed)):
                    ids.extend(id_ for id_ in tried if id_ not in failed)
                    return self._probe(samples)
            raise InputError(
                "No sample that was tried, from all over the dataset, can be read. Pass "
                "data.on_error=fail to see why."
            )

        self._set_epoch_and_seeds(chunk)
        with user_code():
            record = self._probe.watch(self.dataset, wanted, True, make_batch)
        record.indices = [id_ for id_ in wanted if id_ not in failures]
        return Block(np.array(ids, np.int64), {"record": record}, {}, failures)

    def _set_epoch_and_seeds(self, chunk: Chunk) -> None:
        """Make what is random in a batch depend only on that batch and its epoch."""
        takes_epoch = hasattr(self.dataset, "set_epoch") and not self._loop_sets_epoch
        if takes_epoch and chunk.epoch != self._epoch:
            self._epoch = chunk.epoch
            with user_code():
                self.dataset.set_epoch(chunk.epoch)
        if self._main_pid != os.getpid():  # outside a worker, the generators belong to the user
            seed = int(uniform(chunk.ids[:1], "batch", self._seed, chunk.epoch)[0] * 2**32)
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)

    def _samples(self, ids: list[int], failures: dict[int, str]) -> Any:
        """Read these samples, and note in `failures` why any is left out."""
        indices, skips = list(map(self.index_of, ids)), self.config.on_error == "skip"
        dataset = self._probe.to_read(self.dataset)
        if ids and not skips and (read_together := getattr(dataset, "__getitems__", None)):
            return read_together(indices)
        samples = []
        for id_, index in zip(ids, indices, strict=True):
            try:
                if (sample := dataset[index]) is None:
                    failures[id_] = "is None"
                else:
                    samples.append(sample)
            except Exception as error:
                if not skips:
                    raise
                raise_if_gpu_fault(error)
                failures[id_] = f"raised {type(error).__name__}: {error}"
        return samples
