"""Comparing the samples of two versions of a user's loader, for `audit.against=file.py:name`.

Both run side by side as the only rank of a job. A sample waits in memory until the other loader
delivers the one with the same id or index, so their orders and batch sizes may differ.
"""

from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

from harness.adapters.opening import open_adapter
from harness.loading.config import LoaderConfig
from harness.loading.global_generators import (
    global_states,
    restore_global_states,
    seed_global_generators,
)
from harness.loading.record import BatchRecord
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.tasks.audit.evidence import LoaderDifferences
from harness.tasks.audit.gather.recording import ENDLESS_SAMPLES, TimeBudget, as_rank
from harness.tasks.audit.gather.sample_matching import SampleMatcher

_CONTROL_STEPS = 4


def compare_loaders(
    config: LoaderConfig, other: LoaderConfig, cores: int, budget: TimeBudget
) -> LoaderDifferences:
    """Read an epoch through both loaders, and return how their samples differ."""
    names = _name_of(config), _name_of(other)
    with as_rank(config, 0, 1, cores) as placement:
        seeds = config.seed, config.seed
        matcher, ended = _read_both((config, other), seeds, placement, budget)
        differences = matcher.finish(names, ended)
        if not differences.fields and not any(differences.unmatched):
            return differences
        # A field that the first loader can't reproduce itself says nothing about the second.
        # Only samples with an index can be seeded one by one, so any other random field is such.
        seeds = config.seed, config.seed + (not matcher.has_indices)
        control, _ = _read_both((config, config), seeds, placement, budget, _CONTROL_STEPS)
    return differences.without_random(control.finish(names, ended=False))


def _name_of(config: Any) -> str:
    return str(config.data.target or config.data.command)


def _read_both(
    configs: tuple[LoaderConfig, LoaderConfig],
    seeds: tuple[int, int],
    placement: Placement,
    budget: TimeBudget,
    most_steps: int | None = None,
) -> tuple[SampleMatcher, bool]:
    """Return the matcher that was given both loaders' batches, and whether both epochs ended."""
    matcher = SampleMatcher()
    with ExitStack() as stack:
        running = {
            side: islice(stack.enter_context(closing(_seeded_epoch(*run, placement))), most_steps)
            for side, run in enumerate(zip(configs, seeds, strict=True))
        }
        while running:
            side = min(running, key=matcher.delivered.__getitem__)  # the one that is behind
            if (record := next(running[side], None)) is None:
                del running[side]
                continue
            matcher.add(side, record)
            if budget.is_spent() and not most_steps:
                return matcher, False
        return matcher, most_steps is None


def _seeded_epoch(
    config: LoaderConfig, seed: int, placement: Placement
) -> Generator[BatchRecord, None, None]:
    """Open the loader and yield an epoch, with global generators that nothing else draws from."""
    seed_global_generators(seed)
    adapter = open_adapter(config, placement, Progress(), inspect_samples=True, sample_seed=seed)
    with closing(adapter):
        seed_global_generators(seed)  # the two may have drawn differently while they were built
        samples = 0
        for record in adapter.epoch(0):
            states = global_states()
            yield record
            restore_global_states(states)
            samples += record.samples
            if adapter.traits.is_endless and samples >= ENDLESS_SAMPLES:
                return
