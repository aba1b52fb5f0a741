"""Why a loader is slow: the summary's rows on its slowest code and its cure, and the page's tables.

The summary gives the few slowest lines and transforms, and the best cause. A result without causes,
such as that of a loader whose workers can't be seen, gives its diagnosis instead.
"""

from pathlib import PurePath
from typing import NamedTuple

from harness.report.formatting import figure, times
from harness.results.details import (
    BatchField,
    Cause,
    Details,
    SlowSample,
    TransformTime,
    WatchedLoader,
)
from harness.results.result import Result
from harness.results.statistics import FED_UTILIZATION

# The causes that a setting of the workers removes, which is what the tuner searches.
TUNABLE = ("few_workers", "worker_restarts", "slow_storage", "too_many_threads", "slow_samples")

_LINES_SHOWN = 3
_TRANSFORMS_SHOWN = 2
_SHOWN_SHARE = 0.1  # of a sample's time
_LONGEST_CODE = 70  # characters
_HOTTEST_SHOWN = 6
_SLOW_SHOWN = 5
_FIELD_HEADINGS = ["field", "dtype and shape", "min", "max", "mean", "not finite"]


class Table(NamedTuple):
    """A table on the page."""

    title: str
    headings: list[str]
    rows: list[list[str]]


def slowest_code(result: Result) -> list[str]:
    """List the lines, and then the transforms, that take much of a sample's time."""
    details = result.details
    if details.bottleneck == "none" and not details.causes:
        return []
    entries = [
        (f"{PurePath(line.file).name}:{line.line}", line.ms, cut_code(line.code or line.function))
        for line in (details.lines or [])[:_LINES_SHOWN]
    ] + [
        (transform.name, transform.ms, _sizes(transform))
        for transform in (details.transforms or [])[:_TRANSFORMS_SHOWN]
    ]
    shown = [
        (name, figure(ms), share, text)
        for name, ms, text in entries
        if (share := _share(ms, details)) >= _SHOWN_SHARE
    ]
    name_width = max((len(name) for name, _, _, _ in shown), default=0)
    ms_width = max((len(ms) for _, ms, _, _ in shown), default=0)
    return [
        f"{name:<{name_width}}  {ms:>{ms_width}} ms a sample {share:4.0%}  {text}".rstrip()
        for name, ms, share, text in shown
    ]


def cure(result: Result) -> list[str]:
    """Give the best cause with its code to paste, and name the others. Or say that all is well."""
    if _is_fed(result):
        return ["This loader keeps up with the step, so nothing needs changing for speed."]
    if not (causes := untried_causes(result)):
        return []
    best, *others = causes
    lines = [best.message, *(best.code or "").splitlines()]
    return [*lines, f"Other causes: {', '.join(map(named, others))}"] if others else lines


def best_cure(loader: WatchedLoader) -> str | None:
    """Say in a sentence or two what to change in a loader, if that is known."""
    if not loader.causes:
        return loader.diagnosis.advice if loader.diagnosis and loader.bottleneck != "none" else None
    best = loader.causes[0]
    place = f" at {best.place}" if best.place and best.place not in best.cure else ""
    return f"{named(best)}{place}: {best.cure}"


def bottleneck(result: Result) -> list[str]:
    """Give the diagnosis, without its advice if a cause or the tuner has better."""
    details = result.details
    if details.diagnosis is None:
        return []
    lines = [f"{details.bottleneck}: {details.diagnosis.evidence}"]
    if details.tune is None and not details.causes:
        lines.append(details.diagnosis.advice)
    return lines


def bottleneck_without_cure(result: Result) -> list[str]:
    return [] if cure(result) else bottleneck(result)


def stage_times(result: Result) -> list[str]:
    diagnosis = result.details.diagnosis
    if diagnosis is None or not diagnosis.stage_ms:
        return []
    stages = ", ".join(f"{stage} {figure(ms)}" for stage, ms in diagnosis.stage_ms.items())
    return [f"{stages} ms a sample"]


def hottest_functions(result: Result) -> list[str]:
    profile = [entry for entry in result.details.profile or [] if entry.share >= 0.005]
    return [f"{entry.share:4.0%} {entry.function}" for entry in profile[:_HOTTEST_SHOWN]]


def hottest_without_lines(result: Result) -> list[str]:
    """List the hottest functions of a benchmark that was profiled, but has no line to show."""
    details = result.details
    has_better = details.watch or details.lines or _is_fed(result)
    return [] if has_better else hottest_functions(result)


def slow_samples(result: Result) -> list[str]:
    samples = result.details.slow_samples
    return [slowest_samples(samples)] if samples else []


def slowest_samples(samples: list[SlowSample]) -> str:
    return ", ".join(f"index {s.index} ({figure(s.ms)} ms)" for s in samples[:_SLOW_SHOWN])


def tables(result: Result) -> list[Table]:
    """Return the causes, lines, transforms and fields of the main loader, and then of others."""
    found, watch = _tables_of(result.details, ""), result.details.watch
    for loader in watch.loaders if watch else ():
        if watch and loader.number != watch.main:
            found += _tables_of(loader, f" of loader {loader.number}")
    return [table for table in found if table.rows]


def _tables_of(loader: Details | WatchedLoader, whose: str) -> list[Table]:
    def time_cells(ms: float) -> list[str]:
        return [figure(ms), f"{_share(ms, loader):.0%}"]

    causes = [
        [_kind(each), times(each.gain) if each.gain else "not known", each.message, each.code or ""]
        for each in loader.causes or []
    ]
    lines = [
        [f"{each.file}:{each.line}", *time_cells(each.ms), each.function]
        for each in loader.lines or []
    ]
    transforms = [
        [each.name, *time_cells(each.ms), _sizes(each)] for each in loader.transforms or []
    ]
    return [
        Table(f"Causes{whose}", ["cause", "gain", "evidence and cure", "code"], causes),
        Table(f"Lines{whose}", ["line", "ms a sample", "share", "function"], lines),
        Table(f"Transforms{whose}", ["transform", "ms a sample", "share", "size"], transforms),
        Table(f"Fields{whose}", _FIELD_HEADINGS, list(map(_field_cells, loader.fields or []))),
    ]


def _field_cells(field: BatchField) -> list[str]:
    shape = ", ".join("varies" if length is None else str(length) for length in field.shape)
    figures = ["" if each is None else f"{each:.4g}" for each in (field.min, field.max, field.mean)]
    share = "" if field.not_finite_share is None else f"{100 * field.not_finite_share:.3g}%"
    return [field.name, f"{field.dtype}[{shape}]", *figures, share]


def _is_fed(result: Result) -> bool:
    # A loader whose loop waits for another loader has no bottleneck either.
    is_waiting = (result.metrics.utilization or 0) < FED_UTILIZATION
    return result.details.bottleneck == "none" and not (is_waiting or result.details.causes)


def untried_causes(result: Result) -> list[Cause]:
    """Return the causes, without those whose cure a tuning run has just tried."""
    details = result.details
    return [each for each in details.causes or [] if not (details.tune and each.cause in TUNABLE)]


def _share(ms: float, loader: Details | WatchedLoader) -> float:
    """Return a time's share of a sample's. The lines may cover only part of the stages' time."""
    stages_ms = sum(loader.diagnosis.stage_ms.values()) if loader.diagnosis else 0
    sample_ms = max(sum(line.ms for line in loader.lines or []), stages_ms)
    sample_ms = sample_ms or sum(transform.ms for transform in loader.transforms or [])
    return min(1, ms / sample_ms) if sample_ms else 0


def _sizes(transform: TransformTime) -> str:
    if not (transform.size_in or transform.size_out):
        return ""
    return f"{transform.size_in or ''} → {transform.size_out or ''}".strip()


def cut_code(code: str) -> str:
    code = code.strip()
    return code if len(code) <= _LONGEST_CODE else f"{code[: _LONGEST_CODE - 1]}…"


def _kind(cause: Cause) -> str:
    return cause.cause.replace("_", " ")


def named(cause: Cause) -> str:
    """Give a cause's kind with its gain, as in "few workers (1.80×)"."""
    if not cause.gain:
        return _kind(cause)
    return f"{_kind(cause)} ({'up to ' if cause.is_upper_bound else ''}{times(cause.gain)})"
