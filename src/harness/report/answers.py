"""Putting a ranking into words: who wins, what each layout costs, and what to run next."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from harness.report.formatting import (
    command_line,
    counted,
    figure,
    layout_cost,
    layout_projection,
    plain_overrides,
    ratio_interval,
    setting_text,
    size_text,
    times,
)
from harness.report.runs import Run, differing, is_workers_key
from harness.results.details import LayoutDetails
from harness.results.ratios import SAME_WITHIN, Ratio
from harness.results.settings import flatten
from harness.results.statistics import FED_UTILIZATION

_MOST_NAMED = 4
_LONGEST_NAME = 44  # characters of a run's name in a headline
_REPEAT_KEYS = ("measure.repeats", "measure.max_repeats")


class Answer(NamedTuple):
    """Which run wins, by how much, and how sure that is."""

    sentence: str  # complete in itself, for the terminal and W&B
    headline: str  # the page's short form
    evidence: str = ""  # what the page says under that headline


def answer(ranked: Sequence[Run], unit: str) -> Answer:
    if not ranked:
        return Answer("Every run failed its audit, so none wins.", "Every run failed its audit")
    best, *others = ranked
    rate = f"{figure(best.rate.mean or 0)} {unit}"
    others = [run for run in others if not _is_same_measurement(run, best)]
    if not others:
        return Answer(
            f"{best.label} delivers {rate}, with no other run to compare.",
            f"{_short_name(best)} delivers {rate}",
            "There is no other run to compare.",
        )
    if not differing([run.settings for run in ranked]):
        latest = figure(max(ranked, key=lambda run: run.result.started).rate.mean or 0)
        lowest = figure(ranked[-1].rate.mean or 0)
        span = f"{len(ranked)} runs of one setting deliver {lowest} to {rate}"
        return Answer(
            f"{span}, and the latest delivers {latest}.",
            f"The latest run delivers {latest} {unit}",
            f"{span}.",
        )
    return _contest(best, others, rate)


def _contest(best: Run, others: Sequence[Run], rate: str) -> Answer:
    """Answer for runs with different settings. `rate` is the best's, with its unit."""
    slower = [run for run in others if run.verdict == "slower"]
    undecided = [run for run in others if run.verdict == "undecided"]
    same = [run for run in others if run.verdict == "same"]
    name, rival = _short_name(best), (undecided or same or slower)[0]
    evidence = f"It delivers {rate}, {_lead(best, rival, _short_name(rival))}"
    lead, margin = _lead(best, rival, rival.label), _margin(others[0])
    if not undecided and not same:
        sentence = f"{best.label} wins at {rate}, {lead}."
        return Answer(sentence, f"{name} wins, {margin}", f"{evidence}.")
    if undecided:
        headline = f"Undecided: {name} leads, {margin}"
        if _ratio(rival).low is None:
            doubt = ", but one repeat gives no interval, so that may be noise."
            return Answer(
                f"{best.label} leads at {rate}, {lead}{doubt}", headline, evidence + doubt
            )
        sentence = f"Undecided: {best.label} leads at {rate}, {lead}"
        if as_fast := [*undecided[1:], *same]:
            sentence += f", and {_listed(as_fast, 'or')} may be as fast too"
            evidence += f". {counted(len(as_fast), 'other run')} may be as fast too"
    else:
        headline = f"{name} ties with {counted(len(same), 'other run')}, within {SAME_WITHIN:.0%}"
        sentence = (
            f"{best.label} ({rate}) and {_listed(same, 'and')} are the same, within "
            f"{SAME_WITHIN:.0%} at 95% confidence"
        )
    if slower:
        sentence += f"; {slower[0].label} is slower, at {times(_ratio(slower[0]).value)} that rate"
    return Answer(f"{sentence}.", headline, f"{evidence}.")


def watched_answer(jobs: Sequence[Run]) -> Answer:
    """Say which of these watched jobs loses the greatest share of its time to its loader."""
    known = [job for job in jobs if job.wait_share is not None]
    if not known:
        headline = "The time lost to waiting for data is not known"
        return Answer(f"{headline}.", headline)
    worst = max(known, key=lambda job: job.wait_share or 0)
    loss = f"waits for data {worst.wait_share:.0%} of the time"
    evidence = ""
    if jobs[1:]:
        waiting = sum(1 - (job.wait_share or 0) < FED_UTILIZATION for job in known)
        evidence = (
            f"That is the most of {len(jobs):,} watched jobs, of which {waiting:,} "
            f"{'loses' if waiting == 1 else 'lose'} over {1 - FED_UTILIZATION:.0%}."
        )
        if unknown := len(jobs) - len(known):
            evidence += f" For {unknown:,}, the time lost is not known."
    sentence = f"{worst.label} {loss}. {evidence}".strip()
    return Answer(sentence, f"{_short_name(worst)} {loss}", evidence)


def _short_name(run: Run) -> str:
    """Name a run in a headline. A long label loses its keys' sections and its paths' folders.

    If it is still too long, the run's folder names it.
    """
    bare = re.sub(r"(?<!\S)(\w+\.)+(?=\w+=)|[^\s=]*/(?=[^\s/])", "", run.label)
    fitting = (name for name in (run.label, bare) if len(name) <= _LONGEST_NAME)
    folder = run.name if len(run.name) <= _LONGEST_NAME else f"…{run.name[-_LONGEST_NAME:]}"
    return next(fitting, f"Run {folder}")


def _margin(runner_up: Run) -> str:
    lead = 1 / _ratio(runner_up).value
    if lead >= 1.5:
        return f"{times(lead)} as fast as the next"
    return f"{'under 1%' if lead < 1.01 else f'{lead - 1:.0%}'} faster than the next"


def _is_same_measurement(first: Run, second: Run) -> bool:
    """Say whether one run is a tuning job, and the other the trial whose figures it shows."""
    is_tuning = bool(first.result.details.tune or second.result.details.tune)
    return is_tuning and first.rate == second.rate


def _ratio(run: Run) -> Ratio:
    assert run.ratio is not None
    return run.ratio


def _lead(best: Run, rival: Run, rival_name: str) -> str:
    lead = _ratio(rival).inverse()
    text = f"{times(lead.value)} the rate of {rival_name}"
    if lead.low is None or lead.high is None:
        return text
    repeats = counted(min(len(best.result.trials), len(rival.result.trials)), "repeat")
    how = "in turns" if lead.paired else "not in turns"
    return f"{text} (95% interval {ratio_interval(lead.low, lead.high)}×, {repeats} {how})"


def _listed(runs: Sequence[Run], conjunction: str) -> str:
    labels = [run.label for run in runs]
    if len(labels) > _MOST_NAMED:
        return f"each of {len(labels)} other runs"
    return f"{', '.join(labels[:-1])} {conjunction} {labels[-1]}" if labels[1:] else labels[0]


def more_repeats_command(contenders: Sequence[Run], all_runs: Sequence[Run]) -> str | None:
    """Return the sweep command that may settle undecided runs, or None if there is none.

    Jobs of one sweep are resumed with more repeats. Other runs are swept anew, in turns.
    """
    best = contenders[0]
    is_one_sweep = best.sweep is not None and all(run.sweep == best.sweep for run in contenders)
    runs = [run for run in all_runs if run.sweep == best.sweep] if is_one_sweep else contenders
    grid = _grid_of(runs)
    is_bench = flatten(best.result.config).get("task") == "bench"
    if not is_bench or not grid or all(len(values) == 1 for values in grid.values()):
        return None
    if not is_one_sweep and math.prod(map(len, grid.values())) > len(runs):
        return None  # a sweep would also run every mixture of their settings
    words = [f"{key}={','.join(values)}" if values[0] else key for key, values in grid.items()]
    if is_one_sweep:
        repeats = max(len(run.result.trials) for run in contenders)
        was_extended = best.result.details.sweep and best.result.details.sweep.looks > 1
        key = "measure.max_repeats" if was_extended else "measure.repeats"
        words += [f"{key}={max(2 * repeats, 6)}", "resume=true", f"hydra.sweep.dir={best.sweep}"]
    return command_line(best.result, ["--multirun", *words])


def _grid_of(runs: Sequence[Run]) -> dict[str, list[str]] | None:
    """Return each override's values in these runs, or None if a sweep can't express them."""
    typed = [dict(word.partition("=")[::2] for word in plain_overrides(r.result)) for r in runs]
    if len({run.result.cwd for run in runs} - {None}) > 1:
        return None
    grid: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for overrides in typed for key in overrides):
        if key in _REPEAT_KEYS:
            continue
        values = []
        for run, overrides in zip(runs, typed, strict=True):
            config = flatten(run.result.config)
            if key in overrides:
                values.append(overrides[key])
            elif (name := key.lstrip("+")) in config:  # this run left it at its default
                values.append(setting_text(config[name]))
            else:
                return None
        grid[key] = list(dict.fromkeys(values))
        if grid[key][1:] and key.lstrip("+~").startswith(("--", "hydra")):
            return None  # Hydra sweeps neither its flags nor its own settings
    return grid


def advice_in_sweep(run: Run, ranked: Sequence[Run]) -> str | None:
    """Return advice to replace "raise the workers", if the run's sweep has already tried that."""
    diagnosis, workers = run.result.details.diagnosis, run.result.details.workers or 0
    if run.sweep is None or diagnosis is None or not diagnosis.more_workers:
        return None
    with_more = [
        other
        for other in ranked
        if other.sweep == run.sweep
        and (other.result.details.workers or 0) > workers
        and all(map(is_workers_key, differing([run.settings, other.settings])))
    ]
    if not with_more:
        return None
    tried = with_more[0]
    gain = times(_ratio(tried).value / _ratio(run).value)
    measured = f"This sweep measured {tried.label} at {gain} this rate."
    leader, *rivals = (other for other in ranked if other.sweep == run.sweep)
    verdicts = {rival.verdict_in_sweep for rival in rivals}
    if "undecided" in verdicts:
        return f"{measured} It has not decided which setting is fastest."
    choice = "this one" if run is leader else leader.label
    if "same" in verdicts:
        return f"{measured} Several settings tie for first place, among them {choice}."
    return f"{measured} Its best setting is {choice}."


def compare_layouts(ranked: Sequence[Run]) -> list[str]:
    """Set each copy's `payback_epochs`, and return a sentence for each layout's fastest run."""
    layouts = {run: run.result.details.layout for run in ranked if run.result.details.layout}
    if all(layout and layout.name == "source" for layout in layouts.values()):
        return []
    sources = [run for run, layout in layouts.items() if layout and layout.name == "source"]
    sentences: dict[str, str] = {}
    for run, layout in layouts.items():
        assert layout is not None
        if layout.name == "source":
            parts = [size_text(layout.bytes)]
        else:
            parts = [layout_cost(layout), *_payback(run, layout, sources)]
        sentences.setdefault(layout.name, "; ".join([*parts, *layout_projection(layout)]))
    return [f"data.layout={name}: {text}." for name, text in sentences.items()]


def _payback(run: Run, layout: LayoutDetails, sources: Sequence[Run]) -> list[str]:
    """Compare a copy with the run on the source that differs from it least."""
    if not sources or not run.result.details.samples:
        return []
    source = min(sources, key=lambda other: len(differing([run.settings, other.settings])))
    assert source.rate.mean and run.rate.mean
    saved_s = run.result.details.samples * (1 / source.rate.mean - 1 / run.rate.mean)
    if saved_s <= 0:
        return ["it is no faster than the source, so it never pays for itself"]
    run.payback_epochs = layout.build_s / saved_s
    return [f"it pays for itself after {figure(run.payback_epochs)} epochs"]
