"""A user's map-style dataset as a workload. A run is a whole batch, collated by its worker."""

import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from harness.adapters.config import CustomConfig
from harness.adapters.probe import Probe
from harness.loading.plan import PADDING, Catalog, Chunk
from harness.loading.shuffle import subset, uniform
from harness.loading.workload import Block, Workload
from harness.storage.cache import digest
from harness.system.errors import InputError
from harness.system.notes import Notes
from harness.system.user_code import find, user_code

_STAND_IN_TRIES = 100


def collate_of(config: CustomConfig) -> Callable[[Any], Any]:
    collate: Any = find("data.collate", config.collate) if config.collate else default_collate
    if not callable(collate):
        raise InputError(f"data.collate={config.collate} is not callable. Name a function.")
    return collate  # type: ignore[no-any-return]


class DatasetWorkload(Workload):
    decoder = "your dataset"
    main_stage = "transform"
    runs_user_code = True
    fields: tuple[str, ...] = ()
    host_fields: tuple[str, ...] = ()
    growth = 1

    def __init__(self, config: CustomConfig, dataset: Any, seed: int, deep: bool) -> None:
        self.config, self.dataset, self._seed, self.skipped = config, dataset, seed, {}
        self._opened_by, self._epoch = os.getpid(), -1
        with user_code():
            length = len(dataset)
        if not length:
            raise InputError(f"data.target={config.target} is an empty dataset.")
        self._rows = subset(length, config.limit, seed) if config.limit else None
        self._probe = Probe(collate_of(config), deep, hashes=config.id_key is None)
        size = min(length, config.limit or length)
        # Its samples' size is unknown: reading one here might open what the workers must open.
        fingerprint = digest(str(config.target).rpartition(":")[2], length, size)
        self.catalog = Catalog(size, 1, fingerprint, chunk_size=size, collated=True)
        self.notes = Notes({"samples": size, "available": f"{length:,} samples"})

    def index_of(self, sample_id: int) -> int:
        return sample_id if self._rows is None else int(self._rows[sample_id])

    def describe(self, sample_id: int) -> dict[str, Any]:
        return {"path": self.config.target, "row": self.index_of(sample_id)}

    def files(self) -> list[Any]:
        return []

    def read(self, chunk: Chunk) -> Block:
        """A batch that would be empty holds a stand-in, so that every rank takes the step."""
        failures: dict[int, str] = {}
        wanted = chunk.ids[chunk.ids != PADDING].tolist()

        def batch() -> Any:
            samples = self._samples(wanted, failures)
            for id_ in range(min(_STAND_IN_TRIES, self.catalog.size)):
                if len(samples := samples if len(samples) else self._samples([id_], {})):
                    return self._probe(samples)
            raise InputError("No sample of the dataset can be read. Pass data.on_error=fail.")

        self._prepare(chunk)
        with user_code():
            marked = self._probe.around(self.dataset, wanted, True, batch)
        ids = np.array([id_ for id_ in wanted if id_ not in failures], np.int64)
        marked.marks.indices = ids.tolist()
        return Block(ids, {"batch": marked}, {}, failures)

    def _prepare(self, chunk: Chunk) -> None:
        """Chance depends on the batch and the epoch. Outside a worker, the seeds aren't ours."""
        if hasattr(self.dataset, "set_epoch") and chunk.epoch != self._epoch:
            self._epoch = chunk.epoch
            with user_code():
                self.dataset.set_epoch(chunk.epoch)
        if self._opened_by != os.getpid():
            seed = int(uniform(chunk.ids[:1], "batch", self._seed, chunk.epoch)[0] * 2**32)
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)

    def _samples(self, ids: list[int], failures: dict[int, str]) -> Any:
        indices, skips = list(map(self.index_of, ids)), self.config.on_error == "skip"
        if ids and not skips and (together := getattr(self.dataset, "__getitems__", None)):
            return together(indices)
        samples = []
        for id_, index in zip(ids, indices, strict=True):
            try:
                if (sample := self.dataset[index]) is None:
                    failures[id_] = "is None"
                else:
                    samples.append(sample)
            except Exception as error:
                if not skips:
                    raise
                failures[id_] = f"raised {type(error).__name__}: {error}"
        return samples
