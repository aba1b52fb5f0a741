"""What changed between two watched runs: the rate, the time lost, the code and the findings.

A watch measures a job once, so there are no repeats to take an interval over. The range of the
ratio comes instead from how the rate varied within each run, with an allowance for the drift
between runs that neither of them can show. docs/guides/comparing.md gives the method.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import PurePath

import numpy as np

from harness.results.command import is_one_script
from harness.results.details import Changes, LineTime, TimeChange, WatchedLoader
from harness.results.finding_changes import finding_changes
from harness.results.ratios import Ratio
from harness.results.result import Result, Trial
from harness.results.settings import HARDWARE
from harness.results.statistics import student_t

_DRIFT = 1.1  # between two runs of one script, on a quiet machine
_STRETCHES, _LEAST_STRETCHES = 4, 3  # few and long, since neighbouring slices are correlated
_PAUSE_FACTOR = 3  # over the usual step: a slice that holds validation or a checkpoint
_NOTABLE = 1.1  # a factor between two steps
_NOTABLE_SHARE = 0.1  # of a sample's time, or of a machine's cores
_CLEAR_FACTOR = 1.25  # between two sampled times
_LISTED = 8

_LinePair = tuple[LineTime | None, LineTime | None]


def changes_between(before: Result, after: Result) -> Changes:
    """Compare the main loaders of two watched runs, and the findings of all their loaders."""
    old, new = before.main_loader, after.main_loader
    assert old and new
    ratio = _rate_ratio(before, after)
    obstacles = list(_obstacles(before, after, old, new))
    # Each run lists only its slowest lines, and none if it was too short to sample.
    lines = _line_changes(old.lines, new.lines) if old.lines and new.lines else []
    transforms = _transform_changes(old, new) if old.transforms and new.transforms else []
    sample_ms = max(_sample_ms(old), _sample_ms(new))
    return Changes(
        samples_per_s=(old.samples_per_s, new.samples_per_s),
        wait_share=(old.wait_share, new.wait_share),
        step_ms=(old.step_ms, new.step_ms),
        ratio=ratio and ratio.value,
        ratio_low=ratio and ratio.low,
        ratio_high=ratio and ratio.high,
        verdict=ratio.verdict if ratio else "undecided",
        loader_ratio=None if obstacles else _loader_ratio(ratio, old, new),
        lines=_greatest(lines, sample_ms),
        transforms=_greatest(transforms, sample_ms),
        findings=finding_changes(before, after),
        cautions=[*obstacles, *_cautions(before, after, old, new)],
    )


def is_loader_slower(changes: Changes, tolerance: float) -> bool:
    """Say whether the loader's part of the loss is beyond both the noise and the tolerance."""
    if not (changes.loader_ratio and changes.ratio and changes.ratio_high):
        return False
    return changes.loader_ratio * changes.ratio_high / changes.ratio < 1 - tolerance


# The rate


def _rate_ratio(before: Result, after: Result) -> Ratio | None:
    """Return the later rate over the earlier, with a range if both runs were long enough."""
    old, new = before.metrics.samples_per_s.mean, after.metrics.samples_per_s.mean
    if not (old and new):
        return None
    margins = [_margin(run.trials[0]) if run.trials else None for run in (before, after)]
    if margins[0] is None or margins[1] is None:
        return Ratio(new / old)
    factor = math.exp(math.hypot(margins[0], margins[1], math.log(_DRIFT)))
    # A run that shared its cores may have been faster without the other programs.
    low = new / old / factor * (1 - _cores_taken(before))
    return Ratio(new / old, low, new / old * factor / (1 - _cores_taken(after)))


def _margin(trial: Trial) -> float | None:
    """Return the half-width of the 95% interval of a run's log rate, by batch means."""
    rates = _rates_in_loop(trial)
    if len(rates) < _LEAST_STRETCHES or trial.samples_per_s <= 0:
        return None
    logs = [math.log(part.mean()) for part in np.array_split(rates, min(_STRETCHES, len(rates)))]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    # Whatever sets the slices apart from the reported rate, such as a late start, is doubt too.
    return student_t(len(logs) - 1, 0.05) * error + abs(
        math.log(trial.samples_per_s / rates.mean())
    )


def _rates_in_loop(trial: Trial) -> np.ndarray:
    """Return the timeline's rates without the start and the pauses, which the rate omits too."""
    slices = zip(trial.timeline.samples_per_s, trial.timeline.wait_ms, strict=False)
    active = [(rate, wait_ms) for rate, wait_ms in slices if rate > 0][1:]
    if not (active and trial.steps):
        return np.empty(0)
    rates, waits_ms = np.array(active).T
    paces_ms = 1000 * trial.samples / trial.steps / rates
    # A slice that is slow for its waits is a stall, which counts.
    is_pause = paces_ms - waits_ms > _PAUSE_FACTOR * 1000 * trial.seconds / trial.steps
    return np.asarray(rates[~is_pause])


def _cores_taken(result: Result) -> float:
    """Return the greatest share of a rank's cores that other programs took when it needed them."""
    ranks = [rank for trial in result.trials for rank in trial.ranks if rank.seconds * rank.cores]
    shares = [(rank.lost_cpu_s or 0) / rank.seconds / rank.cores for rank in ranks]
    return min(0.9, max([0, *shares]))


def _loader_ratio(ratio: Ratio | None, old: WatchedLoader, new: WatchedLoader) -> float | None:
    """Return the part of the ratio that is due to waiting for data.

    A rate is the step's own rate times the share of time that it has data. That share alone would
    blame the loader for a faster step, so it counts only as far as the rate moved with it.
    """
    if ratio is None or old.wait_share is None or new.wait_share is None or old.wait_share >= 1:
        return None
    fed = (1 - new.wait_share) / (1 - old.wait_share)
    return statistics.median([1.0, fed, ratio.value])


# What weakens the comparison


def _obstacles(
    before: Result, after: Result, old: WatchedLoader, new: WatchedLoader
) -> Iterator[str]:
    """Yield each reason why the change in the rate can't be put down to the loader."""
    not_the_loader = "so a change in the rate may not be the loader's"
    sizes = before.details.batch_size, after.details.batch_size
    if sizes[0] != sizes[1]:
        both = f" from {sizes[0]} to {sizes[1]}" if all(type(n) is int for n in sizes) else ""
        yield f"The batch size changed{both}, {not_the_loader}."
    if before.world_size != after.world_size:
        yield (
            f"The number of ranks went from {before.world_size} to {after.world_size}, "
            f"{not_the_loader}."
        )
    if any(before.env.get(key) != after.env.get(key) for key in HARDWARE):
        yield f"The runs had other CPUs, usable cores or GPUs, {not_the_loader}."
    if old.is_evaluation != new.is_evaluation:
        yield "Only one of the two main loaders ran with gradients on, so the work differs."
    if old.counted_by != new.counted_by:
        yield "The runs' samples were counted in different ways, so their rates may not compare."
    for name, run in (("The earlier run", before), ("The later run", after)):
        if run.status != "ok":
            yield f"{name} did not end well, and its figures cover only the part that ran."


def _cautions(
    before: Result, after: Result, old: WatchedLoader, new: WatchedLoader
) -> Iterator[str]:
    if not is_one_script(before, after):
        yield "The scripts differ in name or folder, and are taken for two versions of one."
    if old.dataset != new.dataset or before.details.samples != after.details.samples:
        yield "The datasets differ in type or length, so the work may differ."
    elif _have_other_shapes(old, new):
        yield "The samples have other shapes, so the work may differ."
    if old.step_ms and new.step_ms and not 1 / _NOTABLE < new.step_ms / old.step_ms < _NOTABLE:
        yield (
            f"The training step went from {old.step_ms:,.1f} to {new.step_ms:,.1f} ms, which by "
            "itself changes the rate and the time lost."
        )
    for name, run in (("the earlier run", before), ("the later run", after)):
        if (taken := _cores_taken(run)) >= _NOTABLE_SHARE:
            yield f"Other programs took {taken:.0%} of the cores in {name}, which widens the range."
    old_ms, new_ms = (_stage_ms(loader).get("read") for loader in (old, new))
    if old_ms is not None and new_ms is not None:
        less, more = sorted([old_ms, new_ms])
        if more - 2 * less > _NOTABLE_SHARE * max(_sample_ms(old), _sample_ms(new)):
            yield (
                "The time to read a sample changed greatly. If you did not change the reading, "
                "only one run may have found its files in the page cache."
            )


def _have_other_shapes(old: WatchedLoader, new: WatchedLoader) -> bool:
    """Compare the sizes of fields that both have. A cure may change a dtype or an axis order."""

    def sizes(loader: WatchedLoader) -> dict[str, int]:
        fixed = (field for field in loader.fields if None not in field.shape[1:])
        return {field.name: math.prod(filter(None, field.shape[1:])) for field in fixed}

    first, second = sizes(old), sizes(new)
    return any(first[name] != second[name] for name in first.keys() & second.keys())


# Lines and transforms


def _stage_ms(loader: WatchedLoader) -> dict[str, float]:
    return loader.diagnosis.stage_ms if loader.diagnosis else {}


def _sample_ms(loader: WatchedLoader) -> float:
    return max(
        sum(_stage_ms(loader).values()),
        sum(line.ms for line in loader.lines),
        sum(transform.ms for transform in loader.transforms),
    )


def _line_changes(old: Sequence[LineTime], new: Sequence[LineTime]) -> list[TimeChange]:
    def place(line: LineTime | None) -> str | None:
        return f"{PurePath(line.file).name}:{line.line}" if line else None

    return [
        TimeChange(
            names=(place(first), place(second)),
            ms=(first.ms if first else None, second.ms if second else None),
            function=line.function,
            code=line.code,
        )
        for first, second in _matched(old, new)
        if (line := second or first)
    ]


def _matched(old: Sequence[LineTime], new: Sequence[LineTime]) -> list[_LinePair]:
    """Pair lines by their text, since an edit shifts their numbers. An edited line has no pair."""

    def text(line: LineTime) -> str | int:
        return "".join(line.code.split()) if line.code else line.line

    keys: list[Callable[[LineTime], Hashable]] = [
        lambda line: (line.file, line.function, text(line)),
        lambda line: (PurePath(line.file).name, line.function, text(line)),  # the project moved
        lambda line: line.code and (line.function, text(line)),  # the script was renamed
        lambda line: line.code and (line.file, text(line)),  # the function was
    ]
    # Lines that read alike are paired in the order of the file.
    firsts, seconds = (sorted(lines, key=lambda line: line.line) for lines in (old, new))
    pairs: list[_LinePair] = []
    for key in keys:
        for first in [line for line in firsts if key(line)]:
            if second := next((line for line in seconds if key(line) == key(first)), None):
                pairs.append((first, second))
                firsts.remove(first)
                seconds.remove(second)
    return [*pairs, *((line, None) for line in firsts), *((None, line) for line in seconds)]


def _transform_changes(old: WatchedLoader, new: WatchedLoader) -> list[TimeChange]:
    first, second = ({each.name: each.ms for each in loader.transforms} for loader in (old, new))
    return [
        TimeChange(
            names=(name if name in first else None, name if name in second else None),
            ms=(first.get(name), second.get(name)),
        )
        for name in first | second
    ]


def _greatest(changes: list[TimeChange], sample_ms: float) -> list[TimeChange]:
    """Return the changes that sampling and drift can't explain, and then the slowest others."""

    def rank(change: TimeChange) -> tuple[bool, float]:
        less, more = sorted(ms or 0 for ms in change.ms)
        return change.is_clear, more - less if change.is_clear else more

    for change in changes:
        less, more = sorted(ms or 0 for ms in change.ms)
        change.is_clear = more - less >= _NOTABLE_SHARE * sample_ms and more > _CLEAR_FACTOR * less
    return sorted(changes, key=rank, reverse=True)[:_LISTED]
