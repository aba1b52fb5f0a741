"""Grouping results by the work that they did, and ranking each group.

The terminal's table, the CSV file, the page and W&B all show the `Comparison` that this makes.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from harness.report.answers import (
    Answer,
    advice_in_sweep,
    answer,
    compare_layouts,
    more_repeats_command,
    watched_answer,
)
from harness.report.doubts import doubt_cautions
from harness.report.formatting import unit_of
from harness.report.runs import Run, differing, label_runs, pairs, used_settings
from harness.results.command import script_of
from harness.results.ratios import SAME_WITHIN, Ratio, ratios_to_best
from harness.results.result import RESULT_FILE, Result
from harness.results.settings import HARDWARE, shape_change, work_of, works_of


@dataclass
class Group:
    """Runs that did the same work. The ranked ones come first, fastest first.

    Watched jobs that can't be ranked form one group too, with the greatest loss of time first.
    """

    runs: list[Run]
    answer: Answer
    title: str = ""
    doubts: list[str] = field(default_factory=list)  # from the runs' own warnings
    cautions: list[str] = field(default_factory=list)  # what qualifies that answer
    layouts: list[str] = field(default_factory=list)  # what each `data.layout` costs
    more_repeats: str | None = None  # the command that may settle what is undecided

    @property
    def ranked(self) -> list[Run]:
        return [run for run in self.runs if run.place]

    @property
    def contenders(self) -> list[Run]:
        """The best run and those that are undecided against it, or none if all is decided."""
        undecided = [run for run in self.runs if run.verdict == "undecided"]
        return [self.runs[0], *undecided] if undecided else []

    @property
    def unit(self) -> str:
        return f"{unit_of(self.runs[0].result)}/s"


@dataclass
class Comparison:
    """A set of runs, grouped by the work that they did and ranked within each group."""

    groups: list[Group]
    unmeasured: list[Run]
    differing: list[str]  # the settings that are not the same in every run
    results: dict[Path, Result]  # as they were given, by file
    problems: list[str] = field(default_factory=list)  # files that were passed over

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups for run in group.runs] + self.unmeasured

    @property
    def failed_audits(self) -> list[Run]:
        return [run for run in self.runs if run.failed_audit]

    @property
    def caveats(self) -> list[str]:
        """List what qualifies every group's answer and is not plain from the table."""
        measured = [run.result for group in self.groups for run in group.runs]
        caveats = []
        if any(result.details.sample_data for result in measured):
            caveats.append("Runs without a data.path measured generated sample data.")
        if any(result.details.is_subset for result in measured):
            caveats.append("Runs with a data.limit measured a subset of the data.")
        if len({repr([r.env.get(key) for key in HARDWARE]) for r in measured}) > 1:
            caveats.append("These runs did not all have the same CPU, usable cores and GPUs.")
        return caveats

    @property
    def answers(self) -> list[str]:
        if len(self.groups) > 1:
            return [f"{group.title}: {group.answer.sentence}" for group in self.groups]
        if self.groups:
            return [self.groups[0].answer.sentence]
        finished = any(run.result.status == "ok" for run in self.unmeasured)
        return [f"No run {'was timed' if finished else 'finished'}, so none wins."]


def compare(results: dict[Path, Result], problems: Sequence[str] = ()) -> Comparison:
    """Rank results, which are given by their files. The results are not changed."""
    paths = [(path.parent if path.name == RESULT_FILE else path).absolute() for path in results]
    shared = os.path.commonpath([path.parent for path in paths] or [Path()])
    runs = []
    for path, result in zip(paths, results.values(), strict=True):
        name = os.path.relpath(path, shared)
        runs.append(Run(path, name, result, used_settings(result), _sweep_of(result, path)))
    label_runs(runs)
    for sweep in {run.sweep for run in runs} - {None}:  # so that a failed job reads like the rest
        if len(jobs := [run for run in runs if run.sweep == sweep]) > 1:
            label_runs(jobs)
    by_work = _by_work(list(filter(_is_timed, runs)))
    rivals = [members for members in by_work if members[1:] or not members[0].result.details.watch]
    groups = [_rank(members, runs) for members in rivals]
    _title(groups)
    grouped = set(chain.from_iterable(rivals))
    # A job that crashed or is still running has figures too.
    if jobs := [run for run in runs if run not in grouped and _has_watched_figures(run)]:
        groups.append(_watched_jobs(jobs))
        grouped.update(jobs)
    groups.sort(key=lambda group: -len(group.runs))
    untimed = [run for run in runs if run not in grouped]
    keys = differing([run.settings for run in runs])
    return Comparison(groups, untimed, keys, results, list(problems))


def _is_timed(run: Run) -> bool:
    return run.result.status == "ok" and (run.rate.mean or 0) > 0


def _has_watched_figures(run: Run) -> bool:
    return run.result.details.watch is not None and (run.rate.mean or 0) > 0


def _watched_jobs(jobs: list[Run]) -> Group:
    label_runs(jobs)
    jobs = sorted(jobs, key=lambda job: (job.failed_audit, -(job.wait_share or 0)))
    return Group(jobs, watched_answer(jobs), "watched jobs, not ranked", doubt_cautions(jobs))


def _sweep_of(result: Result, folder: Path) -> Path | None:
    """Return the folder of a job's sweep. `hydra.sweep.subdir` may put it several levels up."""
    if result.details.sweep is None or result.details.tune_trial:
        return None
    name = result.details.sweep.name
    named = (parent for parent in folder.parents if f"{parent.parent.name}/{parent.name}" == name)
    return next(named, folder.parent)


def _by_work(runs: Sequence[Run]) -> list[list[Run]]:
    """Group runs that did the same work.

    Two of a user's loaders may have nothing in common. But by sweeping over them, the user has
    said that they are versions of one, so the groups of such jobs are joined.
    """
    groups: dict[str, list[Run]] = {}
    first_in_sweep: dict[tuple[Path, str], str] = {}
    joined: dict[str, str] = {}

    def group_of(work: str) -> str:
        return group_of(joined[work]) if work in joined else work

    results = [run.result for run in runs]
    works = list(map(repr, works_of(results)))
    for run, work, shared in zip(runs, works, works_of(results, any_version=True), strict=True):
        if run.sweep is not None:
            first = group_of(first_in_sweep.setdefault((run.sweep, repr(shared)), work))
            if first != group_of(work):
                joined[group_of(work)] = first
    for run, work in zip(runs, works, strict=True):
        groups.setdefault(group_of(work), []).append(run)
    return list(groups.values())


def _title(groups: Sequence[Group]) -> None:
    """Title each group by the settings in which its work differs from the others'."""
    firsts = [group.runs[0] for group in groups]
    works = [work_of(run.result) for run in firsts]
    keys = [key for key in differing(works) if key != "files"]
    if len({pairs(run, keys) for run in firsts}) < len(groups):
        keys.append("data.path")
    titles = []
    for group in groups:
        varying = differing([run.settings for run in group.runs])
        settings = group.runs[0].settings
        fixed = [key for key in keys if key not in varying and not _is_unset(settings, key)]
        title = pairs(group.runs[0], fixed)
        if "data.command" in varying and group.runs[0].result.details.watch:
            title = f"{script_of(group.runs[0].result)} {title}".strip()
        titles.append(title or pairs(group.runs[0], ["data"]))
    for group, title, work in zip(groups, titles, works, strict=True):
        group.title = title if titles.count(title) == 1 else f"{title}, files {work['files']}"


def _is_unset(settings: dict[str, Any], key: str) -> bool:
    return settings.get(key) is None or (key, settings[key]) == ("measure.step_ms", 0)


def _rank(runs: list[Run], all_runs: Sequence[Run]) -> Group:
    """Rank runs of the same work. One that failed its audit has no valid rate, and comes last."""
    label_runs(runs)
    ratios = _ratios([run for run in runs if not run.failed_audit])
    ranked = sorted(ratios, key=lambda run: -ratios[run].value)
    for place, run in enumerate(ranked, 1):
        run.place, run.ratio = place, ratios[run]
    for jobs in _by_sweep(ranked):
        is_all = len(jobs) == len(ranked)
        for run, ratio in (ratios if is_all else _ratios(jobs)).items():
            verdict = "undecided" if ratio.verdict == "faster" else ratio.verdict
            run.verdict_in_sweep = "best" if run is jobs[0] else verdict
    for run in ranked:
        run.advice = advice_in_sweep(run, ranked)

    unit = f"{unit_of(runs[0].result)}/s"
    group = Group(ranked + [run for run in runs if run.failed_audit], answer(ranked, unit))
    group.doubts = doubt_cautions(ranked)
    group.cautions = _cautions(ranked)
    group.layouts = compare_layouts(ranked)
    if group.contenders:
        group.more_repeats = more_repeats_command(group.contenders, all_runs)
    return group


def _ratios(runs: Sequence[Run]) -> dict[Run, Ratio]:
    """Return each run's rate over the best's. Only the jobs of one sweep pool their noise."""
    together = _by_sweep(runs)
    ratios = ratios_to_best([[job.result for job in jobs] for jobs in together])
    return dict(zip(chain.from_iterable(together), ratios, strict=True))


def _by_sweep(runs: Sequence[Run]) -> list[list[Run]]:
    together: dict[object, list[Run]] = {}
    for run in runs:
        together.setdefault(_measured_with(run), []).append(run)
    return list(together.values())


def _measured_with(run: Run) -> object:
    """Return what the jobs of one sweep share. Results of two may have been copied together."""
    details = run.result.details.sweep
    return (run.sweep, details.name) if run.sweep and details else run


def _cautions(ranked: Sequence[Run]) -> list[str]:
    cautions = []
    if any(run.ratio and run.ratio.low and not run.ratio.paired for run in ranked[1:]):
        cautions.append(
            "Some runs did not take turns with the best, so they are compared unpaired: a drift in "
            "the machine's speed would look like a difference."
        )
    best_work = work_of(ranked[0].result) if ranked else {}
    for run in ranked[1:]:
        if work_of(run.result) != best_work:
            change = shape_change(ranked[0].result, run.result, ranked[0].label, run.label)
            cautions += [change] if change else []
    if any(_ratio_departs_from_rates(run, ranked[0]) for run in ranked[1:]):
        cautions.append(
            "A ratio compares repeats round by round. These runs did not share all their rounds, "
            "so it differs from the quotient of their rates."
        )
    return cautions


def _ratio_departs_from_rates(run: Run, best: Run) -> bool:
    if not (run.ratio and run.ratio.paired and run.rate.mean and best.rate.mean):
        return False
    return abs(run.ratio.value * best.rate.mean / run.rate.mean - 1) > SAME_WITHIN
