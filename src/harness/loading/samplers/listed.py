"""The samplers that list each batch's ids: `sequential`, `distributed` and a user's own, `custom`.

A `ListedPlan` reads each batch by itself and keeps nothing for later ones. Any sampler uses it when
the data has no locality, or when it ignores the locality.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from harness.loading.global_generators import seeded_globally
from harness.loading.plan import (
    PADDING,
    Catalog,
    Chunk,
    Footprint,
    Ids,
    Owed,
    Plan,
    Shape,
    Sharding,
    Step,
)
from harness.loading.samplers.config import CustomSamplerConfig, SamplerConfig
from harness.loading.samplers.window_plan import WindowPlan, owed_by_windows, typical_chunk_size
from harness.system.errors import InputError
from harness.system.user_code import find, user_code


class Sequential:
    """A sampler that keeps the ids in order, and gives each rank one consecutive part of them."""

    def __init__(self, config: SamplerConfig, catalog: Catalog, sharding: Sharding) -> None:
        self._catalog = catalog
        self._sharding = sharding
        self.steps = sharding.steps(catalog.size)
        self.footprint = listed_footprint(catalog, sharding)
        if catalog.locality:
            chunk_size = typical_chunk_size(catalog.locality)
            self.footprint = self.footprint._replace(chunk=chunk_size, window=chunk_size)

    def plan(self, epoch: int) -> Plan:
        catalog, sharding = self._catalog, self._sharding
        if catalog.locality is None:
            return _plan_of(sharding.rank_range(catalog.size), catalog, sharding)
        order = np.arange(len(catalog.locality.sources))
        return WindowPlan(catalog.locality, sharding, order, window=0, epoch=epoch)

    def owed(self, epoch: int, step: int) -> Owed:
        catalog, sharding = self._catalog, self._sharding
        if catalog.locality is not None:
            order = np.arange(len(catalog.locality.sources))
            return owed_by_windows(catalog.locality, sharding, order, 0, epoch, step)
        ranks = (replace(sharding, rank=rank) for rank in range(sharding.world_size))
        rest = slice(step * sharding.batch_size, self.steps * sharding.batch_size)
        parts = (rank.rank_range(catalog.size)[rest] for rank in ranks)
        return Owed.listing(np.concatenate([np.arange(part.start, part.stop) for part in parts]))


class Distributed:
    """A sampler with the order of torch's DistributedSampler, which pads instead of repeating."""

    def __init__(self, config: SamplerConfig, catalog: Catalog, sharding: Sharding) -> None:
        self._catalog = catalog
        self._sharding = sharding
        self.steps = sharding.steps(catalog.size)
        self.footprint = listed_footprint(catalog, sharding)

    def plan(self, epoch: int) -> Plan:
        return round_robin_plan(self._order(epoch), self._catalog, self._sharding)

    def owed(self, epoch: int, step: int) -> Owed:
        return owed_round_robin(self._order(epoch), self._sharding, step)

    def _order(self, epoch: int) -> Ids:
        generator = torch.Generator().manual_seed(self._sharding.seed + epoch)
        return torch.randperm(self._catalog.size, generator=generator, device="cpu").numpy()


@dataclass(frozen=True)
class ListedPlan:
    """A plan in which each step reads exactly the samples of its batch."""

    steps: int
    chunk_size: int
    batch_at: Callable[[int], tuple[Ids, Shape | None]]  # gives a step's ids, and its bucket

    def walk(self, start: int) -> Iterator[Step]:
        for step in range(start, self.steps):
            ids, shape = self.batch_at(step)
            yield Step(ids, split_into_chunks(ids, self.chunk_size, shape), shape)


def listed_footprint(catalog: Catalog, sharding: Sharding) -> Footprint:
    """Return the footprint of a `ListedPlan`, which has no window and no chunk over a batch."""
    chunk_size = min(catalog.chunk_size, sharding.batch_size)
    return Footprint(chunk_size, 0, sharding.batch_size, catalog.sample_bytes)


def round_robin_plan(order: Ids, catalog: Catalog, sharding: Sharding) -> ListedPlan:
    """Return the plan in which the ranks take turns at the ids in `order`."""
    # The copy lets the other ranks' ids be freed.
    return _plan_of(order[sharding.rank :: sharding.world_size].copy(), catalog, sharding)


def owed_round_robin(order: Ids, sharding: Sharding, step: int) -> Owed:
    return Owed.listing(order[step * sharding.slots : sharding.steps(len(order)) * sharding.slots])


def _plan_of(rank_ids: Ids | range, catalog: Catalog, sharding: Sharding) -> ListedPlan:
    """Return the plan in which this rank takes these ids, batch after batch."""
    size = sharding.batch_size

    def batch_at(step: int) -> tuple[Ids, None]:
        ids = np.array(rank_ids[step * size : (step + 1) * size], np.int64)
        return padded(ids, size), None

    return ListedPlan(sharding.steps(catalog.size), catalog.chunk_size, batch_at)


def split_into_chunks(ids: Ids, chunk_size: int, shape: Shape | None = None) -> list[Chunk]:
    """Split a batch's ids into chunks, leaving out the padding."""
    real = ids[ids != PADDING]
    return [Chunk(real[at : at + chunk_size], shape) for at in range(0, len(real), chunk_size)]


def padded(ids: Ids, size: int) -> Ids:
    """Return the ids, followed by as much PADDING as makes `size` of them."""
    return np.concatenate([ids, np.full(size - len(ids), PADDING)])


_MOST_ROUNDS = 100  # times the size of the data, that one epoch may draw


class CustomSampler:
    """Builds the user's sampler anew for each epoch, so that a plan depends on nothing before it.

    A sampler that takes a `rank` gives that rank's part. Any other gives the whole epoch, and the
    ranks take turns at its samples or batches.
    """

    def __init__(self, config: CustomSamplerConfig, catalog: Catalog, sharding: Sharding) -> None:
        self._config, self._catalog, self._sharding = config, catalog, sharding
        self._make = find("sampler.target", str(config.target))
        if not callable(self._make):
            raise InputError(f"sampler.target={config.target} must be a class or a function.")
        self.draws_with_replacement = False
        self.footprint = listed_footprint(catalog, sharding)
        self._cached_plan = lru_cache(maxsize=2)(self._plan)
        self.steps = self.plan(0).steps

    def plan(self, epoch: int) -> ListedPlan:
        return self._cached_plan(epoch)

    def owed(self, epoch: int, step: int) -> Owed:
        ranks = (replace(self._sharding, rank=rank) for rank in range(self._sharding.world_size))
        batches = [batch for rank in ranks for batch in self._batches(rank, epoch)[step:]]
        ids = np.concatenate([np.empty(0, np.int64), *batches])
        return Owed.listing(ids[ids != PADDING])

    def _plan(self, epoch: int) -> ListedPlan:
        batches = self._batches(self._sharding, epoch)
        return ListedPlan(len(batches), self._catalog.chunk_size, lambda at: (batches[at], None))

    def _batches(self, sharding: Sharding, epoch: int) -> list[Ids]:
        arguments, splits_itself = self._arguments(sharding)
        # Ranks that divide one order among them must all draw that same order.
        seed = sharding.seed, epoch, sharding.rank if splits_itself else 0
        with seeded_globally("sampler", *seed), user_code():
            sampler = self._make(*arguments.args, **arguments.kwargs)
            for part in (sampler, getattr(sampler, "sampler", None)):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)  # type: ignore[union-attr]
                self.draws_with_replacement |= bool(getattr(part, "replacement", False))
            items = self._drawn(iter(sampler))

        rank, ranks = (0, 1) if splits_itself else (sharding.rank, sharding.world_size)
        size = sharding.batch_size
        if isinstance(items[0], Integral) or getattr(items[0], "ndim", 1) == 0:
            ids = self._checked(items)
            steps = replace(sharding, world_size=ranks).steps(len(ids))
            rank_ids = ids[rank::ranks]
            return [padded(rank_ids[at * size : (at + 1) * size], size) for at in range(steps)]
        steps = len(items) // ranks if sharding.drop_last else -(-len(items) // ranks)
        batches = [self._checked(batch) for batch in items[rank::ranks][:steps]]
        return batches + [np.array([PADDING])] * (steps - len(batches))

    def _arguments(self, sharding: Sharding) -> tuple[inspect.BoundArguments, bool]:
        """Return what to call the target with, and whether that tells it its rank."""
        catalog, signature = self._catalog, inspect.signature(self._make)
        costs = np.ones(catalog.size, np.int64) if catalog.costs is None else catalog.costs
        offered = {
            "rank": sharding.rank,
            "world_size": sharding.world_size,
            "num_replicas": sharding.world_size,
            "batch_size": sharding.batch_size,
            "drop_last": sharding.drop_last,
            "seed": sharding.seed,
            "lengths": costs,
            "labels": catalog.labels,
        }
        named: dict[str, Any] = {
            name: offered[name] for name in signature.parameters if name in offered
        }
        passes_on = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        if passes_on and inspect.isclass(self._make) and issubclass(self._make, DistributedSampler):
            named |= {"rank": sharding.rank, "num_replicas": sharding.world_size}
        if isinstance(named.get("lengths"), np.ndarray):
            named["lengths"] = costs.tolist()
        named |= self._config.args
        first = next(iter(signature.parameters), None)
        data = range(catalog.size) if catalog.dataset is None else catalog.dataset
        try:
            given = () if first is None or first in named else (data,)
            return signature.bind(*given, **named), "rank" in named
        except TypeError as error:
            raise InputError(
                f"sampler.target={self._config.target} takes ({', '.join(signature.parameters)}): "
                f"{error}. Pass each argument as +sampler.args.NAME=VALUE."
            ) from None

    def _drawn(self, items: Iterator[Any]) -> list[Any]:
        most = _MOST_ROUNDS * self._catalog.size
        drawn = list(islice(items, most + 1))
        if not drawn or len(drawn) > most:
            what = f"over {_MOST_ROUNDS} times as many as there are samples" if drawn else "nothing"
            raise InputError(
                f"sampler.target={self._config.target} gives {what}. It must give one epoch of "
                "indices, or of lists of them, and then end."
            )
        return drawn

    def _checked(self, indices: Any) -> Ids:
        size = self._catalog.size
        try:
            ids = np.array([index.__index__() for index in indices], np.int64)
        except (AttributeError, TypeError, OverflowError):
            ids = np.array([-1])
        if len(ids) and not 0 <= ids.min() <= ids.max() < size:
            raise InputError(
                f"sampler.target={self._config.target} gives something other than indices from 0 "
                f"to {size - 1:,}, or lists of them."
            )
        return ids
