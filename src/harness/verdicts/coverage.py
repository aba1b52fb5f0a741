"""The checks that an epoch delivers each sample once: `missing`, `duplicated` and `off_plan`.

assessment.py counts the samples. These checks find the cause, and whether it is by design.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.evidence.epoch_log import (
    DETAILED_SAMPLES,
    EpochLog,
    batch_sizes,
    count_keys,
    is_in,
    key_kind_of,
    split_repeats,
)
from harness.loading.plan import Ids
from harness.results.result import Finding
from harness.verdicts.assessment import Assessment
from harness.verdicts.deliberate_repeats import SAME_SEQUENCE, explain_by_design
from harness.verdicts.findings import MAX_EXAMPLES, describe_keys, make_finding

_CHANCE_REPEATS = 0.1  # the share of an endless stream's early samples that may repeat by chance
_BEYOND_CHANCE = 4
_START_SAMPLES = 32
_OWN_SEED = " If it draws its samples at random, give each rank and worker its own seed instead."
_SPLIT_BY_WORKER = "Give each worker its own part, by get_worker_info(), or fewer workers."
_SPLIT_BY_RANK = "Split by rank, with a DistributedSampler or its like, and one seed on all ranks."
_MAY_BE_DRAWN = (
    "If it draws its shards with replacement, that is by design. Otherwise give each rank and "
    "worker its own shards."
)
_OWN_DATASETS = " If each rank has a dataset of its own, this is no fault; task=audit can tell."


def check_off_plan(evidence: Assessment) -> list[Finding]:
    """`off_plan`: a built-in backend delivered other ids or content than were planned."""
    fix = "Try another backend, and report it."
    if count := sum(log.off_plan for log in evidence.logs):
        ranks = [log.rank for log in evidence.logs if log.off_plan]
        what = f"{count:,} slots strayed from the plan"
        return [make_finding("off_plan", what, fix, fails=True, count=count, ranks=ranks)]
    if places := evidence.misread:
        what = "Delivered samples differ from the same samples when they are read alone"
        return [
            make_finding(
                "off_plan", what, fix, fails=True, count=len(places), examples=places, ranks=[0]
            )
        ]
    return []


def check_missing(evidence: Assessment) -> list[Finding]:
    """`missing`: an epoch lacks samples."""
    coverage = evidence.coverage
    if not coverage.missing:
        return []
    by_design = _explain_losses(evidence, coverage.missing)
    if by_design:
        fix = by_design
    elif sharded_twice := _explain_sharding_twice(evidence, coverage.missing):
        fix = sharded_twice
    elif coverage.duplicated:
        fix = "Shuffle with one seed on all ranks before splitting, and swap in no other sample."
    else:
        fix = "Split so that every remainder goes to some rank and worker."
    if evidence.repeats_are_uncertain and not by_design:
        fix += _OWN_DATASETS
    finding = make_finding(
        "missing",
        f"{coverage.missing:,} samples were not delivered",
        fix,
        fails=not by_design and not evidence.repeats_are_uncertain,
        count=coverage.missing,
        examples=describe_keys(coverage.missing_keys, evidence.logs),
        ranks=[log.rank for log in evidence.logs],
    )
    return [finding]


def _explain_losses(evidence: Assessment, missing: int) -> str | None:
    """Return what to tell the user if the loader is meant to lose these samples, or else None."""
    traits, world_size = evidence.traits, len(evidence.logs)
    sizes = batch_sizes(evidence.logs)
    fit_in_last_batches = missing < int(sizes.max(initial=0)) * world_size
    if traits.inexact_by == "replacement" and not traits.is_stream:
        return "Its sampler draws at random, so that is by design."
    may_be_drawn = traits.inexact_by or traits.is_stream or evidence.coverage.duplicated
    if may_be_drawn and (design := explain_by_design(evidence)):
        return design
    if traits.inexact_by == "dali" and fit_in_last_batches:
        return "DALI's last batch policy does that. Use LastBatchPolicy.PARTIAL and pad_last_batch."
    if evidence.coverage.duplicated:  # drop_last repeats nothing
        return None
    # Where the loader's settings can't be seen, only batches that are all full suggest drop_last.
    hides_settings = traits.is_opaque and not traits.is_builtin
    are_all_full = len(sizes) > 1 and np.ptp(sizes) == 0
    looks_dropped = hides_settings and are_all_full and fit_in_last_batches
    if missing < traits.droppable * world_size or looks_dropped:
        return "That is what drop_last costs; turn it off to see every sample."
    return None


def _explain_sharding_twice(evidence: Assessment, missing: int) -> str | None:
    """Return the repair, if just the share arrived that a second split of the data would leave."""
    coverage, traits, ranks = evidence.coverage, evidence.traits, len(evidence.logs)
    size, workers = coverage.expected or 0, max(1, traits.workers) if traits.is_stream else 1
    last_batches = int(batch_sizes(evidence.logs).max(initial=0)) * ranks * workers
    if (coverage.duplicated or 0) > min(last_batches, coverage.delivered // 4):
        return None
    among_ranks = (
        "Split it only once. If accelerate or Lightning splits the loader, leave out your own "
        "DistributedSampler, or your own split by rank."
    )
    among_workers = "Split it only once, by get_worker_info(): the stream may already do that."
    splits = [
        (ranks, "ranks", among_ranks),
        (workers, "workers", among_workers),
        (ranks * workers, "ranks and workers", "Split it only once."),
    ]
    for parts, who, repair in splits:
        leeway = min(max(last_batches, 0.1 * size / parts), 0.25 * size / parts)
        if parts > 1 and abs(size - missing - size / parts) <= leeway:
            return (
                f"Only about 1/{parts} of the data arrives, as when it is sharded twice among "
                f"the {who}. {repair}"
            )
    return None


def check_swapped_samples(evidence: Assessment) -> list[Finding]:
    """Report a dataset that answers an index with another's sample as `duplicated` and `missing`.

    The keys don't show this, since every index still comes once.
    """
    indices = sorted(evidence.swaps.indices)
    if not indices:
        return []
    how_many = f"At least {len(indices):,}" if evidence.swaps.may_be_more else f"{len(indices):,}"
    wording_by_kind = {
        "duplicated": f"{how_many} indices were answered with another's sample, or a placeholder",
        "missing": f"{how_many} samples were never delivered, since others were swapped in",
    }
    ranks = [log.rank for log in evidence.logs if is_in(log.keys.load(), np.array(indices)).any()]
    fix = "Let __getitem__ raise on a bad sample"
    if caught := evidence.swaps.caught:
        fix = f"The dataset catches {caught}. Let that raise, and remove or repair the bad samples"
    elif len(evidence.logs) > 1:
        fix += ", and build the same dataset on every rank"
    return [
        make_finding(
            kind,
            what,
            f"{fix}.",
            fails=True,
            count=len(indices),
            examples=[f"index {index}" for index in indices],
            ranks=ranks,
        )
        for kind, what in wording_by_kind.items()
    ]


class _Deliveries(NamedTuple):
    """Where and when some samples arrived. Each array has one entry for each delivery."""

    keys: Ids
    ranks: Ids
    workers: Ids
    steps: Ids
    in_last_batch: Ids  # of its rank: 1 or 0

    def select(self, mask: NDArray[np.bool_]) -> "_Deliveries":
        return _Deliveries(*(values[mask] for values in self))

    def repeats_across_ranks(self) -> int:
        """Count the times that a rank delivered a sample that another rank had."""
        return self._repeats_across(self.ranks)

    def repeats_across_workers(self) -> int:
        """Count the times that a worker delivered a sample that another, on any rank, had."""
        return self._repeats_across(self.ranks, self.workers)

    def _repeats_across(self, *source: Ids) -> int:
        keys_by_source = np.unique(np.stack([self.keys, *source]), axis=1)
        return int(keys_by_source.shape[1] - len(np.unique(self.keys)))


def check_duplicated(evidence: Assessment) -> list[Finding]:
    """`duplicated`: an epoch repeats samples."""
    coverage, logs, traits = evidence.coverage, evidence.logs, evidence.traits
    if coverage.duplicated is None:
        # An index means one sample on all ranks only if they are known to share a dataset.
        by_index = key_kind_of(logs) == "index"
        if key_kind_of(logs) == "none" or (by_index and not evidence.expected.can_count_repeats):
            return []
        if design := explain_by_design(evidence):
            return _describe_draws(evidence, design)
        identity = evidence.expected.identity
        if coverage.may_be_endless and (identity is None or identity.is_stable):
            return _check_endless_stream(evidence)
        return _check_same_start(evidence)
    if not coverage.duplicated:
        return []
    repeated = _find_deliveries(logs, keys=coverage.repeated_keys)
    by_design = _explain_repeats(evidence, coverage.duplicated, repeated)
    finding = _duplicated_finding(
        coverage.duplicated,
        repeated,
        evidence,
        fix=by_design or _suggest_fix(repeated, traits.is_stream),
        fails=not by_design,
        name_workers=traits.is_stream and traits.workers > 0,
    )
    return [finding]


def _describe_draws(evidence: Assessment, design: str) -> list[Finding]:
    """Describe the repeats of a stream that draws at random, though no pass shows all its data."""
    if not (evidence.traits.is_stream and evidence.saw_whole_epoch and evidence.other_epochs):
        return []
    repeats = count_keys(evidence.logs).repeats
    # The same repeats in each epoch are more likely equal samples in the data.
    if not len(repeats) or np.array_equal(repeats, count_keys(evidence.other_epochs[0]).repeats):
        return []
    repeated = _find_deliveries(evidence.logs, keys=np.unique(repeats[:DETAILED_SAMPLES]))
    return [
        _duplicated_finding(
            len(repeats), repeated, evidence, fix=design, fails=False, name_workers=False
        )
    ]


def _explain_repeats(evidence: Assessment, count: int, repeated: _Deliveries) -> str | None:
    """Return what to tell the user if the loader is meant to repeat these samples, or else None."""
    coverage, logs, traits = evidence.coverage, evidence.logs, evidence.traits
    if design := explain_by_design(evidence):
        return design

    # What remains is padding, which only a last batch holds.
    if not np.isin(coverage.repeated_keys, repeated.keys[repeated.in_last_batch == 1]).all():
        return None
    fit_in_last_batches = count <= int(batch_sizes(logs).max(initial=0)) * len(logs)
    ranks_read_one_shard = coverage.missing and 2 * count >= coverage.delivered
    if traits.inexact_by == "dali" and fit_in_last_batches and not ranks_read_one_shard:
        return (
            "DALI pads a last batch with samples of the next shard or epoch. Use "
            "LastBatchPolicy.PARTIAL, with pad_last_batch=True and reader_name."
        )
    if traits.pads_last_batch and fit_in_last_batches and not coverage.missing:
        return (
            "accelerate pads the last batch so that ranks are even. That skews evaluation: use "
            "gather_for_metrics there."
        )
    has_sampler = traits.is_sharded or not traits.is_stream
    loses_samples = coverage.missing and not traits.droppable
    if has_sampler and count < len(logs) and not loses_samples:
        return "The sampler pads so that ranks are even. That skews evaluation: drop them there."
    return None


def _suggest_fix(repeated: _Deliveries, is_stream: bool) -> str:
    across_ranks = repeated.repeats_across_ranks()
    fixes = []
    if across_ranks:
        fixes.append(_SPLIT_BY_RANK)
    if is_stream and repeated.repeats_across_workers() > across_ranks:
        fixes.append(_SPLIT_BY_WORKER)
    return " ".join(fixes) or "Look for a sample that is swapped in on error, or an id used twice."


def _check_endless_stream(evidence: Assessment) -> list[Finding]:
    """Find workers or ranks that repeat each other in a stream that was not seen to end.

    Such a stream may rightly go round again, or draw at random. So this looks only at the time in
    which it still had much that was new, and only for workers that repeat each other far more
    often than they repeat themselves.
    """
    deliveries = _first_deliveries(evidence.logs)
    by_step = np.argsort(deliveries.steps, kind="stable")
    first_deliveries = by_step[np.unique(deliveries.keys[by_step], return_index=True)[1]]
    last_step_with_new = deliveries.steps[first_deliveries].max(initial=0)
    is_excerpt = evidence.logs[0].is_excerpt and key_kind_of(evidence.logs) == "content"
    # An excerpt holds mostly the workers' starts, and its steps tell nothing of time.
    early = deliveries.select(is_excerpt | (2 * deliveries.steps <= last_step_with_new))

    repeats = split_repeats(early.keys.copy()).repeats
    across_workers = early.repeats_across_workers()
    # By chance, a worker repeats each other worker as often as it repeats itself.
    others = len(np.unique(np.stack([early.ranks, early.workers]), axis=1).T) - 1
    by_chance = (len(repeats) - across_workers) * others
    if across_workers <= max(_BEYOND_CHANCE * by_chance, _CHANCE_REPEATS * len(early.keys)):
        return _check_same_start(evidence)
    repeated = early.select(np.isin(early.keys, repeats))
    fix, fails = _suggest_fix(repeated, evidence.traits.is_stream), True
    if _check_same_start(evidence):
        fix += _OWN_SEED
    elif is_excerpt and _may_share_by_chance(early, repeated):
        fix, fails = _MAY_BE_DRAWN, False
    return [
        _duplicated_finding(
            len(repeats), repeated, evidence, fix=fix, fails=fails, name_workers=True
        )
    ]


def _may_share_by_chance(seen: _Deliveries, repeated: _Deliveries) -> bool:
    """Return whether only some workers share samples, or share them in runs, as shards are."""
    sources, sharing = (np.unique(np.stack([d.ranks, d.workers]), axis=1) for d in (seen, repeated))
    if sharing.shape[1] < sources.shape[1]:
        return True
    pairs = np.stack([repeated.keys[:-1], repeated.keys[1:]])
    return bool(np.unique(pairs, axis=1).shape[1] < 0.8 * pairs.shape[1])


def _check_same_start(evidence: Assessment) -> list[Finding]:
    """Find workers or ranks that begin with the same samples in the same order, and go on so.

    That is no chance, however often the data holds equal samples or a stream draws one again. Two
    that only drew the same first shard part ways after it.
    """
    deliveries = _first_deliveries(evidence.logs)
    sources = deliveries.ranks * (deliveries.workers.max(initial=0) + 1) + deliveries.workers
    by_source = np.argsort(sources, kind="stable")
    by_start = defaultdict(list)
    for positions in np.split(by_source, np.flatnonzero(np.diff(sources[by_source])) + 1):
        start = deliveries.keys[positions[:_START_SAMPLES]]
        if len(np.unique(start)) >= _START_SAMPLES // 2:
            by_start[start.tobytes()].append(positions)
    count, is_repeated = 0, np.zeros(len(sources), bool)
    for first, *others in by_start.values():
        for other in others:
            length = min(len(first), len(other))
            are_equal = deliveries.keys[first[:length]] == deliveries.keys[other[:length]]
            if evidence.traits.is_stream and are_equal.mean() <= SAME_SEQUENCE:
                continue
            count += int(are_equal.sum())
            is_repeated[first[:length][are_equal]] = is_repeated[other[:length][are_equal]] = True
    if not count:
        return []
    repeated = deliveries.select(is_repeated)
    fix = (_SPLIT_BY_RANK if repeated.repeats_across_ranks() else _SPLIT_BY_WORKER) + _OWN_SEED
    return [_duplicated_finding(count, repeated, evidence, fix=fix, fails=True, name_workers=True)]


def _first_deliveries(logs: Sequence[EpochLog]) -> _Deliveries:
    return _find_deliveries(logs, limit=max(1000, DETAILED_SAMPLES // len(logs)))


def _find_deliveries(
    logs: Sequence[EpochLog], keys: Ids | None = None, limit: int | None = None
) -> _Deliveries:
    """Return the deliveries of these sorted keys, or of all, in each rank's first `limit`."""
    parts = []
    for log in logs:
        delivered = log.keys.load(limit)
        if keys is None:
            positions = np.arange(len(delivered))
        else:
            positions = np.flatnonzero(is_in(delivered, keys))
        steps = np.searchsorted(np.cumsum(log.step_sizes.load()), positions, side="right")
        ranks = np.full(len(positions), log.rank)
        workers = log.step_workers.load()[steps]
        in_last_batch = steps == log.steps - 1
        parts.append(np.stack([delivered[positions], ranks, workers, steps, in_last_batch]))
    return _Deliveries(*np.concatenate(parts, axis=1))


def _duplicated_finding(
    count: int,
    repeated: _Deliveries,
    evidence: Assessment,
    *,
    fix: str,
    fails: bool,
    name_workers: bool,
) -> Finding:
    keys = np.unique(repeated.keys)[:MAX_EXAMPLES]
    examples = describe_keys(keys, evidence.logs)
    if not examples:  # a hash means nothing to the user, so say where one sample came twice
        one = repeated.select(repeated.keys == keys[0])
        places = zip(one.steps[:2], one.ranks[:2], strict=True)
        where = " and ".join(f"step {step} of rank {rank}" for step, rank in places)
        examples = [f"one at {where}"]
    if evidence.repeats_are_uncertain and fails:
        fix, fails = fix + _OWN_DATASETS, False
    what = f"{count:,} deliveries repeated a sample"
    if identity := evidence.expected.identity:
        what += f" (known by {', '.join(f'`{name}`' for name in identity.fields)})"
        if identity.may_be_counter:
            fix, fails = f"{fix} If each worker only counts its samples there, all is well.", False
    return make_finding(
        "duplicated",
        what,
        fix,
        fails=fails and evidence.is_training,  # every rank may evaluate on everything
        count=count,
        examples=examples,
        ranks=repeated.ranks.tolist(),
        workers=repeated.workers.tolist() if name_workers else (),
    )
