"""Which findings came or went between two watched runs.

That a run has no finding of some kind means little by itself: it may have ended sooner, or have had
too few workers for the fault to occur. So a finding is "gone" or "new" only if the run without it
could have shown it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from harness.results.details import WORKER_KINDS, FindingChange, WatchedLoader
from harness.results.migrations import kinds_not_checked
from harness.results.result import Finding, Result

_OTHER_LOADER = re.compile(r"In loader (\d+): ")
_OF_CONTENT = ("not_finite", "value_range", "bad_labels", "wasted_padding")
_OF_RARE_SAMPLES = ("not_finite", "bad_labels")
_OF_COVERAGE = ("missing", "duplicated")
_BETWEEN_RANKS = (*_OF_COVERAGE, "uneven_steps", "same_random_across_workers")
_AUDITED_EPOCHS = 2
_AS_FAR = 0.98  # of the samples, since two batch sizes stop at different counts
_LEAST_EXPECTED = 3  # bad samples among those inspected; finding none then has a chance of 5%
_ORDER = ("new", "found", "stays", "unchecked", "gone")


class _Found(NamedTuple):
    number: int  # in the audit's findings
    finding: Finding
    loader: WatchedLoader


def finding_changes(before: Result, after: Result) -> list[FindingChange]:
    """Return an entry for each kind of finding in each loader of either run, the worst first."""
    changes = []
    for run, other in ((after, before), (before, after)):
        in_other = {(each.finding.kind, each.loader.number) for each in _findings(other)}
        for number, finding, loader in _findings(run):
            partner = _partner(loader, run, other)
            why = None
            if partner and (finding.kind, partner.number) in in_other:
                if run is before:
                    continue
                state = "stays"
            else:
                why = _why_unseen(finding, run, loader, other, partner)
                checked, unchecked = ("new", "found") if run is after else ("gone", "unchecked")
                state = unchecked if why else checked
            changes.append(
                FindingChange(
                    kind=finding.kind,
                    state=state,
                    number=number,
                    loader=None if loader is run.main_loader else loader.number,
                    why=why,
                )
            )
    return sorted(changes, key=lambda change: _ORDER.index(change.state))


def _loaders(run: Result) -> list[WatchedLoader]:
    return run.details.watch.loaders if run.details.watch else []


def _findings(run: Result) -> Iterator[_Found]:
    """Yield the first finding of each kind in each loader."""
    by_number, seen = {str(loader.number): loader for loader in _loaders(run)}, set()
    for number, finding in enumerate(run.audit.findings):
        prefix = _OTHER_LOADER.match(finding.message)
        loader = by_number.get(prefix[1]) if prefix else run.main_loader
        if loader and (finding.kind, loader.number) not in seen:
            seen.add((finding.kind, loader.number))
            yield _Found(number, finding, loader)


def _partner(loader: WatchedLoader, run: Result, other: Result) -> WatchedLoader | None:
    """Return the other run's loader with the same role, if it is plain which one that is."""

    def peers(result: Result) -> list[WatchedLoader]:
        alike = (each for each in _loaders(result) if each.is_evaluation == loader.is_evaluation)
        return [each for each in alike if each is not result.main_loader]

    if loader is run.main_loader:
        main = other.main_loader
        return main if main and main.is_evaluation == loader.is_evaluation else None
    ours, theirs = peers(run), peers(other)
    return theirs[ours.index(loader)] if len(ours) == len(theirs) else None


def _why_unseen(
    finding: Finding,
    run: Result,
    loader: WatchedLoader,
    other: Result,
    partner: WatchedLoader | None,
) -> str | None:
    """Say why the other run could not have shown this run's finding, or return None if it could."""
    kind = finding.kind
    if partner is None:
        return "had no such loader"
    if (
        kind in kinds_not_checked(other)
        or (kind in _OF_CONTENT and not partner.fields)
        or (kind in _OF_COVERAGE and partner.verdict == "unchecked")
    ):
        return "did not check it"
    if not _went_as_far(kind, loader, other, partner):
        return "ended too soon to show it"
    needs_workers = kind in (*WORKER_KINDS, "stale_epoch") or (
        kind in _OF_COVERAGE and run.details.is_stream
    )
    if needs_workers and (partner.workers or 0) < min(2, loader.workers or 0):
        return "had too few workers to show it"
    if kind in _BETWEEN_RANKS and partner.ranks < min(2, loader.ranks):
        return "had too few ranks to show it"
    if kind in _OF_RARE_SAMPLES and finding.count and _inspected(loader):
        expected = finding.count * _inspected(partner) / _inspected(loader)
        size = other.details.samples if partner is other.main_loader else None
        whole = size or _samples(partner) / max(1, partner.epochs)
        if expected < _LEAST_EXPECTED and _inspected(partner) < whole:
            return "inspected too few samples to show it"
    return None


def _went_as_far(kind: str, loader: WatchedLoader, other: Result, partner: WatchedLoader) -> bool:
    """Say whether the partner ran through as much of the audited epochs as this loader did."""
    # Each restart of a loader counts as an epoch, and a dataset may change before any epoch.
    most_epochs = {"replayed_batches": 1, "stale_epoch": loader.epochs}.get(kind, _AUDITED_EPOCHS)
    epochs = max(1, min(loader.epochs, most_epochs))
    was_stopped = other.details.watch and other.details.watch.was_stopped
    was_cut = was_stopped or other.status != "ok" or partner.verdict != "pass"
    if partner.epochs - bool(was_cut) >= epochs:
        return True
    return partner.epochs >= epochs and _samples(partner) >= _AS_FAR * _samples(loader) > 0


def _samples(loader: WatchedLoader) -> float:
    return (loader.samples_per_s or 0) * loader.seconds


def _inspected(loader: WatchedLoader) -> int:
    return max((field.samples for field in loader.fields), default=0)
