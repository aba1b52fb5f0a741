"""The checks of what batches hold: NaNs, the range of pictures, labels and padding.

A NaN is proved. A range only suggests its cause, so it is reported when it bears the marks of a
known mistake, and never for being merely unusual: models take uint8, 0–255, decibels and metres.
"""

import math
import re
from collections import defaultdict
from typing import Any

from harness.adapters.inspection import NOT_FINITE
from harness.evidence.epoch_log import reports_of
from harness.evidence.fields import (
    FieldFigures,
    SeenLabels,
    attention_masks,
    field_figures,
    seen_labels,
)
from harness.evidence.samples import SampleEvidence, SkippedCheck
from harness.loading.plan import IGNORE_INDEX
from harness.results.result import Finding
from harness.verdicts.assessment import Assessment
from harness.verdicts.findings import make_finding

_TARGET = re.compile(r"(.*[._])?(1|y|gt|\w*(label|target|depth|disparit|flow)\w*)", re.I)
_NO_PHOTOGRAPH = re.compile(r"spec|mel|audio|depth|disp|flow|mask|feat|latent|heat|normal", re.I)
# The mean and deviation of usual normalisations: to [-1, 1], MNIST's, ImageNet's blue and CLIP's.
_NORMALISATIONS = ((0.5, 0.5), (0.1307, 0.3081), (0.406, 0.225), (0.4578, 0.2613))
_FLAT_SPAN = 0.021  # of a channel that was divided by 255 twice, and then by a deviation of 0.19
_LEAST_PICTURES = 4
_LEAST_SAMPLES = 16
_LEAST_ALIKE = 8  # samples with the same infinity, before it is taken to be meant
_SHUFFLED_SAMPLES = 512  # that stand for a whole epoch's labels
_LEAST_OF_EACH_CLASS = 20  # below this, there may be rarer classes that have not come yet
_GREATEST_UNNAMED_CLASS = 9  # a greater constant in a tuple is more likely a length or a rate
_IGNORED_PIXEL = 255
_CLIP_WIDTH = 77  # its text encoder is trained on rows that are padded to this


def check_not_finite(evidence: Assessment) -> list[Finding]:
    """Report the fields that hold a NaN or an infinity."""
    by_field: dict[str, list[tuple[int, int, dict[str, Any]]]] = defaultdict(list)
    for logs in evidence.epochs:  # one epoch for each field, so that no sample counts twice
        earlier = set(by_field)
        for log, report in reports_of([logs], NOT_FINITE):
            for name in report.content.keys() - earlier:
                by_field[name].append((log.rank, report.step, report.content[name]))
    if not by_field:
        return []

    def may_be_marker(name: str) -> bool:
        reports = [facts for _, _, facts in by_field[name]]
        # An infinity in the same place of every sample is a constant, such as a prior of zero.
        is_constant = all(each.get("is_uniform") and not each["has_nan"] for each in reports)
        if is_constant and sum(each["samples"] for each in reports) >= _LEAST_ALIKE:
            return True
        is_partial = all(each["is_partial"] for each in reports)
        return is_partial and bool(_TARGET.fullmatch(name)) and not name.startswith("0.")

    name, *others = sorted(by_field, key=lambda each: (may_be_marker(each), each))
    found = by_field[name]
    count = sum(facts["samples"] for _, _, facts in found)
    value = "NaN" if any(facts["has_nan"] for _, _, facts in found) else "infinity"
    what = f"Field {name} holds {value} in at least {count:,} of the samples"
    examples = [f"index {index}" for _, _, facts in found for index in facts["indices"]]
    fix = (
        "Read one of them alone, and look for a damaged file, a division by a deviation of zero "
        "or a logarithm of zero. If such values mark what is missing, make sure that they are "
        "masked before the model and the loss."
    )
    if others:
        fix += f" These fields hold such values too: {', '.join(others[:5])}."
    finding = make_finding(
        "not_finite",
        what,
        fix,
        fails=not may_be_marker(name),
        count=count,
        examples=dict.fromkeys(examples or [f"step {step}" for _, step, _ in found]),
        ranks=[rank for rank, _, _ in found],
    )
    return [finding]


def check_value_range(evidence: Assessment) -> list[Finding]:
    """Report pictures that are constant, or whose range shows a mistake in their scaling."""
    fields = field_figures(evidence.epochs).values()
    faults = []
    for number, field in enumerate(each for each in fields if each.channels):
        is_input = not (_NO_PHOTOGRAPH.search(field.name) or _is_target(field))
        if field.samples < _LEAST_PICTURES or not (is_input or len(field.channels) == 3):
            continue
        if all(low == high for low, high in field.channels):
            if number or not is_input:
                continue
            what = f"Every picture in field {field.name} is blank, in all {_inspected(field)}"
            fix = "Look for a failed read that is replaced by zeros, or a cast to integers."
        elif not _NO_PHOTOGRAPH.search(field.name) and (mistake := _scaling_mistake(field)):
            what = f"Field {field.name} {_runs(field)} in {_inspected(field)}"
            fix = mistake
        else:
            continue
        faults.append((field, what, fix))
    if not faults:
        return []
    (field, what, fix), *others = faults
    for _, also, repair in others:
        fix += f" {also}, too." if repair in fix else f" {also}. {repair}"
    return [make_finding("value_range", what, fix, fails=False, examples=_examples(field))]


def _is_target(field: FieldFigures) -> bool:
    return bool(_TARGET.fullmatch(field.name)) and not field.name.startswith("0.")


def _scaling_mistake(field: FieldFigures) -> str | None:
    """Return sentences on the mistake that would give a field its range, and on the repair."""
    if not field.is_float:
        return None
    low, high, is_colour = field.low, field.high, len(field.channels) == 3
    span = max(top - bottom for bottom, top in field.channels)

    def is_near(value: float, expected: float) -> bool:
        return math.isclose(value, expected, rel_tol=0.02)

    # One channel may be a spectrogram or a depth map, so there the range must match more closely.
    is_tiny = low >= 0 and (high < 1.1 / 255 if is_colour else is_near(high, 1 / 255))
    is_flat = span < _FLAT_SPAN and high < -0.1
    is_shrunk = is_colour and -2.2 < 255 * low < -1.7 and 2 < 255 * high < 2.8
    if is_tiny or is_flat or is_shrunk:
        return (
            "The pictures seem to be divided by 255 twice. ToTensor and ToDtype(scale=True) "
            "already divide, so remove the other division."
        )
    if (is_colour and -3 < low < 0 and 400 < high < 1400) or any(
        is_near(high, (255 - mean) / std) and (is_colour or is_near(low, -mean / std))
        for mean, std in _NORMALISATIONS
        if low < 0 or high != round(high)  # a sensor gives whole counts
    ):
        return (
            "The pictures seem to be normalised from 0–255, with a mean and deviation that are "
            "meant for 0–1. Divide by 255 first."
        )
    # Standardised data with long tails may reach as far, but its deviation is near 1.
    is_stretched = -16 < low < -6 and 0.55 < high / -low < 1.2 and field.deviation > 2.2
    if (is_colour and is_stretched and field.mean < 1) or any(
        is_near(low, (-mean / std - mean) / std) and is_near(high, ((1 - mean) / std - mean) / std)
        for mean, std in _NORMALISATIONS
    ):
        return "The pictures seem to be normalised twice. Remove one of the two normalisations."
    return None


def check_bad_labels(evidence: Assessment) -> list[Finding]:
    """Report labels that are masked, or all of one class."""
    if _is_builtin_workload(evidence):
        return []
    fields = field_figures(evidence.epochs)
    findings = []
    for field in fields.values():
        if field.label_form and (seen := seen_labels(evidence, field)):
            findings += _masked_labels(evidence, field, seen)
            if _is_one_class(evidence, fields, field, seen) and _stands_for_epoch(evidence, seen):
                what = f"Field {field.name} has one class only, in {seen.samples:,} samples"
                fix = (
                    "Check how the labels are read: the folder above the classes, or a cast of "
                    "scaled masks to integers. If the training needs no labels, this is harmless."
                )
                examples = _examples(field)
                findings.append(
                    make_finding("bad_labels", what, fix, fails=False, examples=examples)
                )
    return sorted(findings, key=lambda finding: finding.severity != "failure")[:1]


def _is_builtin_workload(evidence: SampleEvidence) -> bool:
    """Such a workload checks its own labels, measures its own padding, and has filler rows."""
    return evidence.traits.is_builtin and not any(log.batches_made for log in evidence.logs)


def _masked_labels(evidence: Assessment, field: FieldFigures, seen: SeenLabels) -> list[Finding]:
    fix = (
        "They teach the model nothing, and a batch of them makes the loss NaN. Check that "
        "truncation leaves the answer in, and that the mask finds where the answer begins."
    )
    fails, count = False, max(seen.samples, field.samples)
    if seen.values == {IGNORE_INDEX}:
        what = f"Every label in field {field.name} is masked with -100, in {count:,} samples"
        fails = evidence.is_training and _stands_for_epoch(evidence, seen)
    elif field.label_form == "mask" and seen.values == {_IGNORED_PIXEL}:
        what = f"Every label in field {field.name} is 255, in {count:,} samples"
        fix = "That value usually means ignore. Check how the masks are mapped to classes."
    elif field.rows >= _LEAST_SAMPLES and field.masked_rows > field.rows / 2:
        count = field.masked_rows
        what = f"In {count:,} of {field.rows:,} rows, all of field {field.name} is masked with -100"
        return [make_finding("bad_labels", what, fix, fails=False, count=count)]
    else:
        return []
    examples = _examples(field)
    return [make_finding("bad_labels", what, fix, fails=fails, count=count, examples=examples)]


def _is_one_class(
    evidence: SampleEvidence, fields: dict[str, FieldFigures], field: FieldFigures, seen: SeenLabels
) -> bool:
    """Say whether all labels so far are alike, and show no sign of being placeholders."""
    if len(seen.values) != 1 or not evidence.is_training or seen.samples < _LEAST_SAMPLES:
        return False
    label = min(seen.values)
    has_views = sum(bool(each.channels) and each is not field for each in fields.values()) > 1
    may_be_other = field.name.isdecimal() and (
        label > _GREATEST_UNNAMED_CLASS or field.label_form == "tokens"
    )
    return label >= 0 and not has_views and not may_be_other


def _stands_for_epoch(evidence: SampleEvidence, seen: SeenLabels) -> bool:
    """Say whether the labels are more than the start of data that may be sorted by class."""
    # A stream shuffles within a buffer, which may hold one class.
    is_shuffled = bool(evidence.traits.shuffles) and not evidence.traits.is_stream
    return seen.is_whole or (is_shuffled and seen.samples >= _SHUFFLED_SAMPLES)


def check_wasted_padding(evidence: Assessment) -> list[Finding]:
    """Report an attention mask of which most positions are padding."""
    if _is_builtin_workload(evidence):
        return []
    for mask in attention_masks(field_figures(evidence.epochs)):
        share = 1 - mask.tokens / mask.positions
        if share <= 0.5 or mask.samples < _LEAST_SAMPLES or mask.shape[1] == _CLIP_WIDTH:
            continue
        fix = "Pack the sequences, or batch those of like length, as group_by_length does."
        if mask.needed_positions < 0.8 * mask.positions:
            left = 1 - mask.tokens / mask.needed_positions
            fix = f"Padding each batch only to its longest row would leave {left:.0%}. {fix}"
        what = f"Padding takes {share:.0%} of the positions of {mask.name}, in {_inspected(mask)}"
        return [make_finding("wasted_padding", what, fix, fails=False)]
    return []


def skipped_value_checks(evidence: SampleEvidence) -> list[SkippedCheck]:
    """Return the checks of values that the inspected batches leave open."""
    fields = field_figures(evidence.epochs)
    kinds, skipped = ("not_finite", "value_range", "bad_labels", "wasted_padding"), []
    if evidence.is_watched and not fields:
        why = "Not checked: what the batches hold, which a watch sees only inside a DataLoader."
        skipped += [SkippedCheck(kind, why) for kind in kinds]
    if on_gpu := [each.name for each in fields.values() if each.is_on_gpu]:
        why = f"Not checked: the values of fields that are on a GPU: {', '.join(on_gpu[:5])}."
        skipped += [SkippedCheck(kind, why) for kind in kinds]
    for field in () if _is_builtin_workload(evidence) else fields.values():
        seen = seen_labels(evidence, field) if field.label_form else None
        if not seen or _stands_for_epoch(evidence, seen):
            continue
        if _is_one_class(evidence, fields, field, seen):
            why = (
                f"Not checked: whether field {field.name} has a second class. The first "
                f"{seen.samples:,} samples have one, but the data may be sorted."
            )
            skipped.append(SkippedCheck("bad_labels", why))
    return skipped


def differing_ranges(training: SampleEvidence, validation: SampleEvidence) -> list[Finding]:
    """Report an input whose scale in validation is far from its scale in training."""
    trained, validated = field_figures(training.epochs), field_figures(validation.epochs)
    for number, (name, first) in enumerate(trained.items()):
        second = validated.get(name)
        if not second or _is_target(first) or not (first.channels or number == 0):
            continue
        # Bytes beside floats would crash a model, unless the script converts them itself.
        pair = first, second
        if not all(f.is_float and f.high > f.low and f.samples >= _LEAST_PICTURES for f in pair):
            continue
        if len(first.shape) != len(second.shape) or "mask" in name.lower():
            continue
        narrow, wide = sorted(pair, key=lambda each: each.high - each.low)
        factor = 3 if len(first.channels) == 3 else 10 if first.channels else 20
        is_scaled = wide.deviation > factor * narrow.deviation and (
            wide.high - wide.low > factor * (narrow.high - narrow.low)
        )
        # Noise may take 0–1 below zero, but not as far as normalising does.
        is_shifted = (
            bool(first.channels)
            and 0 <= narrow.low < 0.5 < narrow.high <= 1
            and (wide.low < -0.4 and wide.deviation > 1.8 * narrow.deviation)
        )
        if is_scaled or is_shifted:
            what = f"Field {name} {_runs(second)} here, and {_runs(first)} in {training.name}"
            fix = "Scale and normalise both loaders alike, unless the script does so later."
            return [make_finding("value_range", what, fix, fails=False)]
    return []


def unseen_labels(
    training: SampleEvidence, validation: SampleEvidence
) -> list[Finding | SkippedCheck]:
    """Report classes that validation has, and that training never has."""
    validated = field_figures(validation.epochs)
    for name, first in field_figures(training.epochs).items():
        second = validated.get(name)
        if not (second and first.label_form == second.label_form == "class"):
            continue
        trained, tested = seen_labels(training, first), seen_labels(validation, second)
        if not (trained and tested and len(trained.values) > 1):
            continue
        # Indices and lengths have few repeats, and placeholders have one value. But a split of
        # sorted data may leave validation with only the next class.
        is_varied = len(tested.values) > 1 or tested.values == {max(trained.values) + 1}
        are_classes = trained.samples >= 5 * len(trained.values) and is_varied
        has_no_tail = min(first.counts.values(), default=0) >= _LEAST_OF_EACH_CLASS
        is_enough = trained.is_whole or (_stands_for_epoch(training, trained) and has_no_tail)
        unseen = sorted(label for label in tested.values - trained.values if label >= 0)
        if unseen and are_classes and not is_enough:
            why = (
                f"Not checked: whether training has all the labels in field {name}. Too few of "
                "its batches were read."
            )
            return [SkippedCheck("bad_labels", why)]
        if unseen and are_classes:
            what = (
                f"Field {name} has labels that are in none of {trained.samples:,} samples of "
                f"training ({training.name})"
            )
            fix = (
                "Use one mapping of classes for both, and shuffle or stratify before you split. "
                "If the classes are meant to be new, as in retrieval, this is harmless."
            )
            examples = [f"label {label}" for label in unseen]
            count = len(unseen)
            return [
                make_finding("bad_labels", what, fix, fails=False, count=count, examples=examples)
            ]
    return []


def _runs(field: FieldFigures) -> str:
    return f"runs from {field.low:.4g} to {field.high:.4g}"


def _inspected(field: FieldFigures) -> str:
    return f"{field.samples:,} inspected samples"


def _examples(field: FieldFigures) -> list[str]:
    return [f"index {index}" for index in field.indices]
