"""The keys of the samples that one rank's DataLoader draws from, a chunk at a time."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import IterableDataset, SubsetRandomSampler, WeightedRandomSampler

from harness.adapters.loader_settings import is_known_sampler, samplers_of
from harness.adapters.random_transforms import random_transforms
from harness.adapters.reports import KeyFacts
from harness.adapters.sample_keys import Identity, identify, spread
from harness.loading.plan import Ids
from harness.system.signal_handlers import suppress_ours

_MOST_KEYS = 12_000_000  # of one loader, on all ranks together
_CHUNK = 4096  # a chunk of file names takes a few milliseconds
_FILES_CHUNK, _CONTENTS_BUDGET_S = 32, 2


class LoaderKeys:
    """`indices` are those that the loader's sampler lists, as in `LoaderTraits`."""

    def __init__(self, loader: Any, indices: Ids | None, rank: int, world_size: int) -> None:
        dataset = loader.dataset
        self._identity = identity = identify(dataset)
        drawn = range(len(dataset)) if indices is None else indices
        stride = -(-len(drawn) * world_size // _MOST_KEYS) or 1
        self.indices = drawn[rank % stride :: stride]
        self.facts = KeyFacts(
            size=len(drawn),
            first=rank % stride,
            stride=stride,
            sources=sorted(identity.sources),
            basis=int(identity.basis),
            signature=_signature(loader, identity),
            preparers=list(identity.preparers) or [id(_innermost(dataset))],
            reaches_all=_reaches_all(loader, indices is not None),
            has_files=identity.contents_at is not None,
            readers=sorted(identity.readers),
            random_transforms=random_transforms(dataset),
            began_at=time.time(),
        )

    def chunks(self) -> Iterator[Ids]:
        """Yield the keys in the order of `indices`. They end early if the dataset has shrunk."""
        return self._look_up(self._identity.keys_at, _CHUNK)

    def contents(self) -> Ids:
        """Return the content keys of as many of the first samples as can be read quickly."""
        found = [np.empty(0, np.int64)]
        if contents_at := self._identity.contents_at:
            deadline = time.monotonic() + _CONTENTS_BUDGET_S
            for chunk in self._look_up(contents_at, _FILES_CHUNK):
                found.append(chunk)
                if time.monotonic() > deadline:
                    break
        return np.concatenate(found)

    def _look_up(self, lookup: Callable[[Ids], Ids], chunk: int) -> Iterator[Ids]:
        with suppress_ours(Exception):
            for start in range(0, len(self.indices), chunk):
                part = self.indices[start : start + chunk]
                rows = (
                    np.arange(part.start, part.stop, part.step) if isinstance(part, range) else part
                )
                yield lookup(rows)


def keys_of(loader: Any, indices: Ids | None, rank: int, world_size: int) -> LoaderKeys | None:
    """Return a DataLoader's keys, or None if it has no indices that can be followed."""
    if not isinstance(loader.dataset, IterableDataset):
        with suppress_ours(Exception):  # a dataset may have no length, or keys of any type
            return LoaderKeys(loader, indices, rank, world_size)
    return None


def signature_of(loader: Any) -> int | None:
    with suppress_ours(Exception):
        return _signature(loader, identify(loader.dataset))
    return None


def _signature(loader: Any, identity: Identity) -> int:
    sampler = samplers_of(loader)[-1]
    listed = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if isinstance(listed, list | range | np.ndarray) or (
        listed is not sampler and getattr(listed, "is_cpu", True)
    ):
        rows = np.array([listed[at] for at in spread(len(listed)).tolist()], np.int64).ravel()
    else:
        rows = spread(len(loader.dataset))
    return xxhash.xxh3_64_intdigest(identity.keys_at(rows).tobytes())


def _innermost(dataset: Any) -> Any:
    for _ in range(8):
        dataset = getattr(dataset, "__dict__", {}).get("dataset", dataset)
    return dataset


def _reaches_all(loader: Any, has_list: bool) -> bool:
    """Say whether the samplers are known to draw from every index, or from every listed one."""
    *outer, last = samplers_of(loader)
    if not all(map(is_known_sampler, outer)):
        return False
    if has_list:
        return True
    if isinstance(last, WeightedRandomSampler):  # a weight of zero leaves a sample out
        return False
    attributes = getattr(last, "__dict__", {})
    source = attributes.get("data_source", attributes.get("dataset"))
    return source is loader.dataset and is_known_sampler(last)
