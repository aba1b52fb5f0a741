"""Comparing the samples of two versions of a user's loader, for `audit.against=file.py:name`.

Both run side by side as the only rank of a job. A sample waits in memory until the other loader
delivers the one with the same id or index, so their orders and batch sizes may differ.
"""

from collections import defaultdict, deque
from collections.abc import Generator, Hashable
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, NamedTuple

import torch

from harness.adapters.batch_contents import as_array, content_hash, is_array, parts, rows_of
from harness.adapters.opening import open_adapter
from harness.evidence.samples import FieldDifference, LoaderDifferences
from harness.loading.config import LoaderConfig
from harness.loading.global_generators import (
    global_states,
    restore_global_states,
    seed_global_generators,
)
from harness.loading.record import BatchRecord
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.tasks.audit.differences import INCOMPARABLE, Hashed, compare_fields, fields_of, hash_of
from harness.tasks.audit.recording import ENDLESS_SAMPLES, TimeBudget, as_rank
from harness.verdicts.findings import MAX_EXAMPLES

_CONTROL_STEPS = 4
_MOST_WAITING_BYTES = 2 * 10**9  # past this, a sample waits as a hash of each field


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
        # Without indices we can't seed each sample. Use another seed then, so that random fields
        # differ and are ignored.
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
) -> tuple["SampleMatcher", bool]:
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


class _Sample(NamedTuple):
    name: str  # as the user knows it, such as "index 7"
    fields: dict[str, Any]
    batch: int  # a hash of its batch's ids; samples of equal batches are padded alike
    nbytes: int


class SampleMatcher:
    """Takes the batches of two loaders, side 0 and side 1, in any order."""

    def __init__(self) -> None:
        self.delivered = [0, 0]
        self.has_indices = True  # of every sample so far
        self._steps = self._compared = self._waiting_bytes = 0
        self._waiting: list[dict[Hashable, deque[_Sample]]] = [defaultdict(deque) for _ in range(2)]
        self._key_kinds: set[str] = set()
        self._fields: dict[str, FieldDifference] = {}
        self._equal_fields: set[str] = set()  # in at least one pair
        self._opaque: set[str] = set()  # fields whose content can't be seen
        self._unsplit: set[str] = set()  # fields that have no entry for each sample
        self._batches: list[tuple[int, dict[str, Any]] | None] = [None, None]  # the latest of those

    def add(self, side: int, record: BatchRecord) -> None:
        self._steps += side == 0
        self.has_indices &= record.indices is not None
        rows, whole = _split(record)
        kind, keys = _keys_of(record, rows)
        self._key_kinds.add(kind)
        batch = hash(tuple(keys))
        for key, fields in zip(keys, rows, strict=True):
            name = f"sample {self.delivered[side]:,}" if kind == "content" else f"{kind} {key}"
            self.delivered[side] += 1
            self._pair(side, key, _Sample(name, fields, batch, _bytes_of(fields)))
        self._compare_whole(side, batch, whole)

    def finish(self, names: tuple[str, str], ended: bool) -> LoaderDifferences:
        """Return the differences. `ended` says that no further sample would have come."""
        if self._key_kinds != {"id"} and self._key_kinds != {"index"}:
            self._pair_by_a_field()
        left = [[s for queue in waiting.values() for s in queue] for waiting in self._waiting]
        return LoaderDifferences(
            names,
            self._steps,
            self._compared,
            matched_by=" or ".join(sorted(self._key_kinds)),
            fields=dict(self._fields),
            unmatched=(len(left[0]), len(left[1])) if ended else (0, 0),
            examples=[sample.name for side in left for sample in side[:MAX_EXAMPLES]],
            uncompared=sorted(
                self._opaque | (self._unsplit - self._equal_fields - self._fields.keys())
            ),
            ended=ended,
        )

    def _pair(self, side: int, key: Hashable, sample: _Sample) -> None:
        others = self._waiting[1 - side]
        if key in others:
            other = others[key].popleft()
            if not others[key]:
                del others[key]
            self._waiting_bytes -= other.nbytes
            self._compare(*((other, sample) if side else (sample, other)))
            return
        if self._waiting_bytes + sample.nbytes > _MOST_WAITING_BYTES:
            hashed = {name: Hashed(content_hash(v)) for name, v in sample.fields.items()}
            sample = sample._replace(fields=hashed, nbytes=0)
        self._waiting_bytes += sample.nbytes
        self._waiting[side][key].append(sample)

    def _pair_by_a_field(self) -> None:
        """Pair the samples that have no equal through the field that tells most of them apart."""
        left = [[s for queue in waiting.values() for s in queue] for waiting in self._waiting]
        best: list[tuple[_Sample, _Sample]] = []
        for name in left[0][0].fields if all(left) else ():
            first, second = (_by_unique_value(samples, name) for samples in left)
            best = max(best, [(first[v], second[v]) for v in first if v in second], key=len)
        for pair in best:
            self._compare(*pair)
        paired = {id(sample) for pair in best for sample in pair}
        for waiting, samples in zip(self._waiting, left, strict=True):
            waiting.clear()
            waiting[None].extend(sample for sample in samples if id(sample) not in paired)

    def _compare(self, first: _Sample, second: _Sample) -> None:
        self._compared += 1
        self._compare_fields(first.name, first.fields, second.fields, first.batch != second.batch)

    def _compare_whole(self, side: int, batch: int, fields: dict[str, Any]) -> None:
        """Compare the fields that can't be split, if both loaders made a batch of the same ids."""
        self._unsplit |= fields.keys()
        self._batches[side] = batch, fields
        first, second = self._batches
        if first and second and first[0] == second[0]:
            self._compare_fields(f"step {self._steps - 1:,}", first[1], second[1], False)
            self._batches = [None, None]

    def _compare_fields(
        self, place: str, first: dict[str, Any], second: dict[str, Any], may_be_padded: bool
    ) -> None:
        for name, difference in compare_fields(first, second, may_be_padded).items():
            if any(side.get(name) is INCOMPARABLE for side in (first, second)):
                self._opaque.add(name)
                continue
            if difference is None:
                self._equal_fields.add(name)
                continue
            what, gap = difference
            known = self._fields.get(name, FieldDifference(0, f"at {place}, {what}", gap))
            greatest = None if gap is None else max(gap, known.greatest_gap or 0)
            self._fields[name] = FieldDifference(known.samples + 1, known.example, greatest)


def _split(record: BatchRecord) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the fields of each sample of a batch, and the fields that belong to no one sample."""
    batch = record.batch
    if hasattr(batch, "to_data_list"):  # PyG's graphs
        batch = [graph.to_dict() for graph in batch.to_data_list()]
    rows: list[dict[str, Any]] = [{} for _ in range(record.samples)]
    whole: dict[str, Any] = {}
    for name, value, is_column in parts(batch, record.samples):
        if name == "sample_id" and record.ids is not None:  # the built-in loader added it
            continue
        if not is_column:
            whole |= fields_of(value, name)
            continue
        is_dense = isinstance(value, torch.Tensor) and not value.is_nested
        for row, item in zip(rows, as_array(value) if is_dense else rows_of(value), strict=True):
            row.update(fields_of(item, name))
    return rows, whole


def _keys_of(record: BatchRecord, rows: list[dict[str, Any]]) -> tuple[str, list[Hashable]]:
    if record.user_ids is not None:
        return "id", [str(id_.tolist() if is_array(id_) else id_) for id_ in record.user_ids]
    if record.indices is not None and len(record.indices) == len(rows):
        return "index", [int(index) for index in record.indices]
    if not any(rows):  # so only whole batches of one position can be compared
        return "content", [None] * len(rows)
    return "content", [content_hash(dict(sorted(row.items()))) for row in rows]


def _bytes_of(fields: dict[str, Any]) -> int:
    return sum(200 + getattr(value, "nbytes", 0) for value in fields.values())


def _by_unique_value(samples: list[_Sample], name: str) -> dict[int, _Sample]:
    by_value = defaultdict(list)
    for sample in samples:
        if name in sample.fields:
            by_value[hash_of(sample.fields[name])].append(sample)
    return {value: same[0] for value, same in by_value.items() if len(same) == 1}
