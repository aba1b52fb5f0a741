"""What a loader's batches hold, added up from the reports of adapters/field_inspectors.py."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from harness.adapters.inspection import FIELDS, LABELS, PICTURES
from harness.evidence.epoch_log import MOST_REPORTS, Epochs, reports_of
from harness.evidence.samples import SampleEvidence
from harness.results.details import BatchField

_MOST_FIELDS = 32
_MOST_LISTED_LABELS = 100
_LEAST_IDS = 16  # distinct values without a repeat, which make a field look like ids


@dataclass
class FieldFigures:
    """One field, over all the batches that were inspected."""

    name: str
    dtype: str
    shape: list[int | None]  # None for an axis whose length varies; the first is the longest seen
    is_on_gpu: bool = False
    samples: int = 0
    indices: list[int] = field(default_factory=list)  # of a few of those

    values: int = 0  # that were read; the figures below are of the finite ones
    finite: int = 0
    low: float = math.inf
    high: float = -math.inf
    total: float = 0
    squares: float = 0
    channels: list[tuple[float, float]] = field(default_factory=list)  # a picture's lows and highs

    label_form: str | None = None  # "class", "tokens" or "mask"
    counts: Counter[int] = field(default_factory=Counter)
    rows: int = 0  # of token labels or an attention mask
    masked_rows: int = 0

    positions: int = 0  # of an attention mask
    tokens: int = 0
    needed_positions: int = 0  # if each batch were only as wide as its longest row

    @property
    def mean(self) -> float:
        return self.total / self.finite

    @property
    def deviation(self) -> float:
        return math.sqrt(max(0, self.squares / self.finite - self.mean * self.mean))

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def add(self, facts: dict[str, Any], samples: int, indices: Sequence[int]) -> None:
        """Add what an inspector reported of one batch."""
        shape = facts["shape"]
        if shape and len(shape) == len(self.shape):
            rest = zip(shape[1:], self.shape[1:], strict=True)
            self.shape = [
                max(shape[0], self.shape[0] or 0),
                *(a if a == b else None for a, b in rest),
            ]
        self.is_on_gpu |= facts.get("is_on_gpu", False)
        self.samples += samples
        self.indices = list(dict.fromkeys([*self.indices, *indices]))[:3]
        self.values += facts.get("values", 0)
        if "low" in facts:
            self.finite += facts["finite"]
            self.low, self.high = min(self.low, facts["low"]), max(self.high, facts["high"])
            self.total += facts["sum"]
            self.squares += facts["squares"]
        spans = facts.get("channels", [])
        if spans and not any(map(math.isnan, chain(*spans))):
            pairs = zip(spans, self.channels or spans, strict=False)
            self.channels = [(min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs]
        self.label_form = facts.get("label_form", self.label_form)
        self.counts.update(dict(facts.get("counts", ())))
        if "masked_rows" in facts:
            self.rows += shape[0]
            self.masked_rows += facts["masked_rows"]
        if "tokens" in facts:
            self.positions += shape[0] * shape[1]
            self.tokens += facts["tokens"]
            self.needed_positions += shape[0] * facts["longest"]


class SeenLabels(NamedTuple):
    """The distinct values of a field of labels. Of tokens and masks, only two or so are known."""

    values: set[int]
    samples: int  # that were read, at least
    is_whole: bool  # every batch of an epoch was read, on every rank


def field_figures(epochs: Epochs) -> dict[str, FieldFigures]:
    """Return the figures of each field by its name, in the order of the batch."""
    found: dict[str, FieldFigures] = {}
    for _, (_, _, batch) in reports_of(epochs, FIELDS):
        for name, facts in batch["fields"].items():
            if name not in found and len(found) < _MOST_FIELDS:
                found[name] = FieldFigures(name, facts["dtype"], facts["shape"])
            if name in found:
                found[name].add(facts, batch["samples"], batch["indices"])
    _keep_likely_labels([each for each in found.values() if each.name.isdecimal()])
    return found


def _keep_likely_labels(unnamed: list[FieldFigures]) -> None:
    """Take a field of a tuple for labels only if no other can be, since it has no name to go by."""
    candidates = [each for each in unnamed if each.label_form]
    for each in candidates:
        is_ids = len(each.counts) >= max(_LEAST_IDS, each.samples / 4)
        if len(candidates) > 1 and each.label_form == "class" and is_ids:
            each.label_form = None
    candidates = [each for each in candidates if each.label_form]
    for each in candidates:
        if len(candidates) > 1 and each.high >= 0:  # no length or attention mask is negative
            each.label_form = None


def seen_labels(evidence: SampleEvidence, figures: FieldFigures) -> SeenLabels | None:
    """Return the labels that came in one field, or None if there were too many to keep."""
    values = set(figures.counts)
    if figures.finite:
        values |= {int(figures.low), int(figures.high)}
    for _, report in reports_of(evidence.epochs, LABELS):
        if (labels := report.content["labels"].get(figures.name, ())) is None:
            return None
        values.update(labels)
    is_whole, samples = evidence.saw_all_ranks, 0
    room = MOST_REPORTS // (evidence.world_size or len(evidence.logs))
    for log in evidence.logs:
        reports = log.reports.get(LABELS, [])
        is_whole &= log.ended and 0 < len(reports) < room
        is_whole &= all(each.content["is_whole"] for each in reports)
        samples += sum({each.worker: each.content["samples"] for each in reports}.values())
    if is_whole:
        samples = sum(log.delivered.samples for log in evidence.logs)
    return SeenLabels(values, samples, is_whole)


def thumbnails_of(epochs: Epochs) -> dict[str, list[dict[str, Any]]]:
    """Return the thumbnails of each field of pictures, from the first epoch that has any."""
    found: dict[str, list[dict[str, Any]]] = {}
    for log in chain(*epochs):
        for report in log.reports.get(PICTURES, ()):
            for name, thumbnails in report.content.items():
                found.setdefault(name, []).extend(thumbnails)
        if found:
            break
    return found


def attention_masks(fields: Mapping[str, FieldFigures]) -> list[FieldFigures]:
    return [each for each in fields.values() if each.positions]


def field_details(fields: Mapping[str, FieldFigures]) -> list[BatchField]:
    """Return the fields as `details.fields` lists them."""
    return list(map(_details_of, fields.values()))


def _details_of(figures: FieldFigures) -> BatchField:
    def shown(value: float) -> float | None:
        if not math.isfinite(value):
            return None
        return int(value) if value == int(value) and abs(value) < 2**53 else float(f"{value:.6g}")

    commonest = sorted(figures.counts.most_common(_MOST_LISTED_LABELS))
    has_labels = figures.label_form and commonest
    return BatchField(
        name=figures.name,
        shape=figures.shape,
        dtype=figures.dtype,
        samples=figures.samples,
        min=shown(figures.low),
        max=shown(figures.high),
        mean=shown(figures.mean) if figures.finite else None,
        not_finite_share=1 - figures.finite / figures.values if figures.values else None,
        labels={str(label): count for label, count in commonest} if has_labels else None,
    )
