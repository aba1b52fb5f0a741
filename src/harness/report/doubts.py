"""The warnings that put a run's rate in doubt, which a comparison shows beside its answer.

A result stores its warnings as text, so each kind is known by a phrase.
"""

from collections.abc import Sequence
from typing import NamedTuple

from harness.report.runs import Run


class Doubt(NamedTuple):
    """One reason to distrust a rate."""

    phrase: str  # in the warning
    name: str  # for the run's row
    caution: str  # `{}` stands for the runs that have the warning


DOUBTS = (
    Doubt(
        "The machine was shared",
        "busy machine",
        "Other programs took cores during {}, which may have lowered the rate.",
    ),
    Doubt(
        "other jobs may have competed",
        "parallel jobs",
        "Other jobs of the sweep may have competed for cores and storage during {}.",
    ),
    Doubt(
        "Several ranks share a GPU",
        "shared GPU",
        "Several ranks shared a GPU in {}, which may have lowered the rate.",
    ),
    Doubt(
        "so the rate is rough",
        "short window",
        "The window held too few batches in {}, so the rate is rough. Raise measure.seconds.",
    ),
    Doubt(
        "the rate is understated",
        "very brief batches",
        "Batches were so brief in {} that watching them lowered the rate.",
    ),
    Doubt(
        "includes many epoch turnovers",
        "short epochs",
        "Epochs were so short in {} that starting them lowered the rate.",
    ),
    Doubt(
        "The cache was not cold",
        "cache not cold",
        "The page cache was not cold in {}, so storage may be slower than it seems.",
    ),
    Doubt(
        "only its first epoch was cold",
        "data looped",
        "The data looped in {}, and only the first epoch was cold.",
    ),
)


def doubts_of(run: Run) -> list[Doubt]:
    return [d for d in DOUBTS if any(d.phrase in warning for warning in run.result.warnings)]


def doubt_cautions(runs: Sequence[Run]) -> list[str]:
    """Return one sentence for each kind of doubt that some of these runs have."""
    cautions = []
    for doubt in DOUBTS:
        if not (affected := [run for run in runs if doubt in doubts_of(run)]):
            continue
        if len(affected) == 1:
            which = f"run {affected[0].name}"
        elif len(affected) == len(runs):
            which = "every run"
        else:
            which = f"{len(affected):,} of {len(runs):,} runs"
        cautions.append(doubt.caution.format(which))
    return cautions
