"""Ranking a set of results. The terminal, the CSV file and the page all show this."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.report.formatting import counted, figure, unit_of
from harness.results.result import Interval, Result
from harness.results.settings import HARDWARE, launched_ranks, measured_settings, work_of
from harness.results.statistics import bounds

_LABELLED_SETTINGS = 4


@dataclass
class Run:
    """One result, and its place among the others."""

    name: str  # its folder, below the one that all runs share
    result: Result
    settings: dict[str, Any]
    label: str = ""  # what sets it apart in its group
    place: int | None = None
    ties_with_best: bool = False
    share_of_best: float | None = None

    @property
    def rate(self) -> Interval:
        return self.result.metrics.samples_per_s

    @property
    def outcome(self) -> str:
        if self.result.status != "ok":
            return self.result.status
        if self.place is None and self.result.audit.verdict != "fail":
            return "not timed"
        if self.place is None:
            return "failed its audit"
        return "tie" if self.ties_with_best else "best" if self.place == 1 else "ok"


@dataclass
class Group:
    """Runs that did the same work. The ranked ones come first, fastest first."""

    runs: list[Run]
    title: str = ""
    answer: str = ""

    @property
    def ranked(self) -> list[Run]:
        return [run for run in self.runs if run.place]

    @property
    def unit(self) -> str:
        return f"{unit_of(self.runs[0].result)}/s"


@dataclass
class Comparison:
    """A set of runs, grouped by the work that they did and ranked within each group."""

    groups: list[Group]
    unmeasured: list[Run]
    differing: list[str]  # the settings that are not the same in every run
    problems: list[str] = field(default_factory=list)  # files that were passed over

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs] + self.unmeasured

    @property
    def caveats(self) -> list[str]:
        """List what qualifies the answer and is not plain from the table."""
        measured = [run.result for group in self.groups for run in group.runs]
        caveats = []
        if any(result.details.sample_data for result in measured):
            caveats.append("Runs without a data.path measured generated sample data.")
        if any(result.details.limit for result in measured):
            caveats.append("Runs with a data.limit measured a subset of the data.")
        if len({repr([r.env.get(key) for key in HARDWARE]) for r in measured}) > 1:
            caveats.append("These runs did not all have the same CPU, usable cores and GPUs.")
        tied = [run for group in self.groups for run in group.runs if run.ties_with_best]
        if any((run.share_of_best or 1) < 0.9 for run in tied):
            caveats.append(
                "A tie here hides a gap of over 10%. More measure.repeats may settle it."
            )
        return caveats

    @property
    def answers(self) -> list[str]:
        if len(self.groups) > 1:
            return [f"{group.title}: {group.answer}" for group in self.groups]
        if self.groups:
            return [self.groups[0].answer]
        finished = any(run.result.status == "ok" for run in self.unmeasured)
        return [f"No run {'was timed' if finished else 'finished'}, so none wins."]


def compare(results: dict[Path, Result], problems: Sequence[str] = ()) -> Comparison:
    paths = [path.parent if path.name == "result.json" else path for path in results]
    shared = os.path.commonpath([path.absolute().parent for path in paths])
    runs = [
        Run(os.path.relpath(path, shared), result, _settings(result))
        for path, result in zip(paths, results.values(), strict=True)
    ]
    by_work: dict[tuple[tuple[str, str], ...], list[Run]] = {}
    unmeasured = []
    for run in runs:
        if run.result.status == "ok" and run.rate.mean:
            by_work.setdefault(tuple(work_of(run.result).items()), []).append(run)
        else:
            unmeasured.append(run)
    _label(runs)
    groups = [_rank(members) for members in sorted(by_work.values(), key=len, reverse=True)]
    _title(groups)
    return Comparison(groups, unmeasured, differing([run.settings for run in runs]), list(problems))


def _settings(result: Result) -> dict[str, Any]:
    settings = measured_settings(result.config)
    if result.details.best:  # a tuning run's figures were measured with these
        settings |= result.details.best
    if ranks := launched_ranks(result):
        settings["ranks"] = ranks
    return settings


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys that have several values.

    `backend.device` is left out, because it only repeats the backend's name.
    """
    values: dict[str, set[str]] = {}
    for run_settings in settings:
        for key, value in run_settings.items():
            values.setdefault(key, set()).add(repr(value))
    return [key for key, seen in values.items() if len(seen) > 1 and key != "backend.device"]


def setting_text(value: Any) -> str:
    """Write a value as it would be typed in an override."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:g}" if isinstance(value, float) else str(value)


def pairs(run: Run, keys: Sequence[str]) -> str:
    """Write these settings of a run as overrides."""
    return " ".join(
        f"{key}={setting_text(run.settings[key])}" for key in keys if key in run.settings
    )


def _label(runs: Sequence[Run]) -> None:
    keys = differing([run.settings for run in runs])
    labels = [pairs(run, keys[:_LABELLED_SETTINGS]) for run in runs]
    uses = Counter(labels)
    for run, label in zip(runs, labels, strict=True):
        run.label = label or pairs(run, ["backend"])
        if uses[label] > 1 or not run.label:
            run.label = f"{run.label} (run {run.name})".strip()


def _title(groups: Sequence[Group]) -> None:
    works = [work_of(group.runs[0].result) for group in groups]
    keys = [key for key in differing(works) if key != "files"]
    if len({pairs(group.runs[0], keys) for group in groups}) < len(groups):
        keys.append("data.path")
    titles = [pairs(group.runs[0], keys or ["data"]) for group in groups]
    for group, title, work in zip(groups, titles, works, strict=True):
        group.title = title if titles.count(title) == 1 else f"{title}, files {work['files']}"


def _rank(runs: list[Run]) -> Group:
    _label(runs)
    runs.sort(key=lambda run: (run.result.audit.verdict == "fail", -(run.rate.mean or 0)))
    sound = [run for run in runs if run.result.audit.verdict != "fail"]
    for place, run in enumerate(sound, 1):
        run.place, run.share_of_best = place, (run.rate.mean or 0) / (sound[0].rate.mean or 1)
    tied = [run for run in sound if bounds(run.rate)[1] >= bounds(sound[0].rate)[0]]
    for run in tied:
        run.ties_with_best = len(tied) > 1
    group = Group(runs)
    group.answer = _answer(sound, tied, group.unit)
    if sound and len(sound) < len(runs):
        group.answer += f" {counted(len(runs) - len(sound), 'run')} failed the audit and can't win."
    return group


def _answer(sound: Sequence[Run], tied: Sequence[Run], unit: str) -> str:
    if not sound:
        return "Every run failed its audit, so none wins."
    best, rate = sound[0], f"{figure(sound[0].rate.mean or 0)} {unit}"
    if len(sound) == 1:
        return f"{best.label} delivers {rate}, with no other run to compare."
    if len(tied) > 1:
        rival = tied[1]
        others = f", as do {len(tied) - 2} more" if len(tied) > 2 else ""
        return (
            f"It is a tie: {best.label} ({rate}) and {rival.label} "
            f"({figure(rival.rate.mean or 0)}) overlap within their 95% intervals{others}."
        )
    second = sound[1]
    times = 1 / (second.share_of_best or 1)
    lead = f"{times:.1f}× the rate of" if times >= 2 else f"{times - 1:.1%} faster than"
    if best.rate.low is None or second.rate.low is None:
        return (
            f"{best.label} leads at {rate}, {lead} {second.label}, but one repeat gives no "
            "interval, so that may be noise."
        )
    return f"{best.label} wins at {rate}, {lead} {second.label}."
