"""What batches hold: the real inspectors' reports, the findings on them, and samples.png."""

import json
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from harness.adapters.base import LoaderTraits
from harness.adapters.field_inspectors import value_inspectors
from harness.adapters.inspection import MadeBatch
from harness.evidence.epoch_log import EpochLog, Report
from harness.evidence.fields import field_details, field_figures, thumbnails_of
from harness.evidence.samples import SampleEvidence
from harness.report.shareable import shareable
from harness.results.result import Result
from harness.storage.outputs import outputs_among
from harness.tasks.sample_sheet import write_sample_sheet
from harness.verdicts.judge import judge
from harness.verdicts.values import unseen_labels
from tests.support.command import run

KINDS = "not_finite", "value_range", "bad_labels", "wasted_padding"
ROWS = 8
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.481, 0.458, 0.408), (0.269, 0.261, 0.276)
HALF, MNIST = ((0.5,), (0.5,)), ((0.1307,), (0.3081,))


def evidence_of(make_batch, steps=6, ended=True, is_quick=False, shuffles=None, **facts):
    log, inspectors = EpochLog(0, "index", ended), value_inspectors(is_quick)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        batches = [make_batch(step) for step in range(steps)]
    for step, batch in enumerate(batches):
        indices = list(range(step * ROWS, (step + 1) * ROWS))
        log.add_step(np.array(indices))
        made = MadeBatch(batch, [None] * ROWS, indices, None, step + 1, lambda: math.inf)
        for each in inspectors:
            if each.is_due(made.number) and (report := each.inspect(made)) is not None:
                log.add_report(each.kind, Report(step, 0, json.loads(json.dumps(report))))
    return SampleEvidence([[log]], LoaderTraits(steps * ROWS, shuffles=shuffles), **facts)


def found(evidence):
    return [each for each in judge(evidence).audit.findings if each.kind in KINDS]


def pictures(channels=3):
    return torch.randint(256, (ROWS, channels, 16, 16)) / 255


def digits():
    return pictures(1) * (torch.rand(ROWS, 1, 16, 16) < 0.2)


def normal(values, constants=IMAGENET):
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in constants)
    return (values - mean) / std


def classes(count=4):
    return torch.arange(ROWS) % count


def zeros(*shape):
    return torch.zeros(ROWS, *shape, dtype=torch.int64)


def with_value(values, value, where=(3, 0)):
    values[where] = value
    return values


def text(lengths=(30, 32), masked=10, width=32):
    ids = torch.randint(1, 50_000, (ROWS, width))
    mask = torch.arange(width) < torch.tensor(lengths).repeat(ROWS // 2)[:, None]
    labels = with_value(ids.clone(), -100, np.s_[:, :masked])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def detections(_):
    targets = [{"boxes": 600 * torch.rand(n, 4), "labels": torch.ones(n).long()} for n in range(8)]
    return tuple(torch.rand(3, 16, 16 + n) for n in range(ROWS)), tuple(targets)


CORRECT = {
    "uint8": lambda _: ((pictures() * 255).byte().permute(0, 2, 3, 1), classes()),
    "0-255": lambda _: (pictures() * 255, classes()),
    "mean subtracted": lambda _: (pictures() * 255 - 116, classes()),
    "[-1, 1]": lambda _: (normal(pictures(), HALF).bfloat16(), classes()),
    "ImageNet": lambda _: (normal(pictures()), classes().tolist(), ["a.jpg"] * ROWS),
    "CLIP": lambda _: {"pixel_values": normal(pictures(), CLIP), **text((5, 9), 0, 77)},
    "dark": lambda _: (normal(pictures() / 10), classes()),
    "MNIST": lambda _: (normal(digits(), MNIST), classes()),
    "long tails": lambda _: (torch.randn(ROWS, 3, 16, 16) ** 3 / 4, classes()),
    "sparse masks": lambda step: (pictures(), with_value(zeros(16, 16), step == 5, (0, 1, 1))),
    "empty float masks": lambda _: (pictures(), zeros(1, 16, 16).float()),
    "ignored pixels": lambda _: (pictures(), with_value(zeros(16, 16) + 255, 3)),
    "regression": lambda _: (torch.randn(ROWS, 5), 1e6 * torch.rand(ROWS)),
    "depth": lambda _: (with_value(pictures(1) * 900, -1), classes()),
    "audio": lambda _: (torch.randn(ROWS, 1, 400) / 1000, zeros() + 16_000),
    "spectrograms": lambda _: (pictures(1) * 20 - 11.5, classes()),
    "tokens": lambda _: text(masked=28),
    "tuple of tokens": lambda _: (text()["input_ids"], zeros(32) + 1, zeros(32), classes()),
    "additive mask": lambda _: (text()["input_ids"], torch.full((ROWS, 9, 9), -math.inf).triu(1)),
    "detection": detections,
    "mixup": lambda _: (normal(pictures()), torch.rand(ROWS, 10).softmax(1)),
    "two views": lambda _: ([pictures(), pictures()], zeros()),
    "unlabelled": lambda _: (pictures(), zeros() - 1),
    "ten crops": lambda _: (torch.stack([normal(pictures())] * 10, 1), classes()),
    "odd values": lambda _: [
        torch.eye(3).to_sparse(),
        torch.ones(2) * 1j,
        None,
        2**70,
        torch.ones(0),
    ],
}
FAULTY = {
    "divided twice": (lambda _: pictures() / 255, "by 255 twice"),
    "digits divided twice": (lambda _: normal(digits() / 255, MNIST), "by 255 twice"),
    "divided twice, normalised": (lambda _: normal(pictures() / 255), "by 255 twice"),
    "normalised, divided": (lambda _: normal(pictures()) / 255, "by 255 twice"),
    "normalised twice": (lambda _: normal(normal(pictures())), "normalised twice"),
    "CLIP twice": (lambda _: normal(normal(pictures(), CLIP), CLIP), "normalised twice"),
    "[-3, 1]": (lambda _: normal(normal(pictures(), HALF), HALF), "normalised twice"),
    "from 0-255": (lambda _: list(normal(pictures() * 255)), "from 0–255"),
    "digits from 0-255": (lambda _: normal(digits() * 255, MNIST), "from 0–255"),
    "blank": (lambda _: normal(pictures() * 0), "is blank"),
    "one class": (lambda _: (pictures(), zeros()), "one class only"),
    "empty masks": (lambda _: (pictures(), zeros(16, 16)), "one class only"),
    "all ignored": (lambda _: (pictures(), zeros(16, 16) + 255), "is 255"),
    "mostly masked": (lambda step: text(masked=32 if step else 5), "In 40 of 48 rows"),
    "padding": (lambda _: text((4, 12)), "takes 75%"),
    "missing targets": (lambda _: (pictures(), with_value(torch.rand(8, 5), math.nan)), "mark"),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_data_gets_no_finding(name):
    assert found(evidence_of(CORRECT[name])) == []


@pytest.mark.parametrize("name", FAULTY)
def test_a_likely_mistake_is_a_warning_that_names_it(name):
    make_batch, words = FAULTY[name]
    (finding,) = found(evidence_of(make_batch))
    assert finding.severity == "warning"
    assert words in finding.message


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_an_audit_finds_one_bad_value_in_any_batch(value):
    evidence = evidence_of(lambda s: with_value(torch.rand(8, 4), value if s == 37 else 1), 40)
    (finding,) = found(evidence)
    assert (finding.severity, finding.count, finding.examples) == ("failure", 1, ["index 299"])


def test_an_infinity_that_every_sample_has_is_a_warning():
    prior = torch.tensor([0.5, 0.5, 0]).log().repeat(ROWS, 1)
    (finding,) = found(evidence_of(lambda _: {"log_prior": prior}))
    assert (finding.kind, finding.severity) == ("not_finite", "warning")


@pytest.mark.parametrize("marks_padding", [False, True])
@pytest.mark.parametrize(("length", "shares"), [(30, []), (32, []), (8, ["75%"])])
def test_a_boolean_mask_is_read_by_its_ids(marks_padding, length, shares):
    batch = text((length, length))
    is_token = batch["attention_mask"].bool()
    batch = {"input_ids": batch["input_ids"] * is_token, "attention_mask": is_token ^ marks_padding}
    assert [each.message.split()[2] for each in found(evidence_of(lambda _: batch))] == shares
    assert found(evidence_of(lambda _: {"attention_mask": batch["attention_mask"]})) == []


@pytest.mark.parametrize(("label", "examples"), [(4, [["label 4"]]), (999, [])])
def test_the_last_class_of_sorted_data_is_no_placeholder(label, examples):
    training = evidence_of(lambda _: (pictures(), classes()))
    validation = evidence_of(lambda _: (pictures(), zeros() + label))
    assert [each.examples for each in unseen_labels(training, validation)] == examples


def test_every_badly_scaled_field_is_named():
    evidence = evidence_of(lambda _: {"left": pictures() / 255, "right": normal(pictures() * 255)})
    (finding,) = found(evidence)
    assert all(each in finding.message for each in ("left", "255 twice", "right", "from 0–255"))


def test_labels_that_are_all_masked_fail():
    (finding,) = found(evidence_of(lambda _: text(masked=32)))
    assert (finding.kind, finding.severity) == ("bad_labels", "failure")


def test_the_start_of_sorted_data_is_not_judged():
    evidence = evidence_of(lambda _: (pictures(), zeros()), ended=False)
    assert found(evidence) == []
    assert "bad_labels" in judge(evidence).unchecked


@pytest.mark.parametrize(
    ("validation", "kinds"),
    [
        (lambda _: (normal(pictures() * 0.8), classes(3)), []),
        (lambda _: ((pictures() * 255).byte(), zeros() - 1), []),
        (lambda _: (pictures(), classes()), ["value_range"]),
        (lambda _: (pictures() * 255, classes()), ["value_range"]),
        (lambda _: (normal(pictures()), classes() + 1), ["bad_labels"]),
    ],
)
def test_validation_is_compared_with_training(validation, kinds):
    training = evidence_of(CORRECT["ImageNet"])
    evidence = evidence_of(validation, is_training=False, training=training)
    assert [each.kind for each in found(evidence)] == kinds


def test_a_class_is_unseen_only_after_enough_of_training():
    validation = evidence_of(lambda _: (pictures(), classes(5)), is_training=False)
    rare = evidence_of(lambda step: (pictures(), classes(5 if step == 37 else 4)), 40)
    assert found(replace(validation, training=rare)) == []
    early = replace(validation, training=evidence_of(CORRECT["0-255"], ended=False))
    assert "bad_labels" in judge(early).unchecked


def test_the_figures_are_exact_and_no_content_is_shared():
    values = with_value(torch.arange(ROWS * 4.0).view(ROWS, 2, 2), math.nan, (0, 0, 0))
    evidence = evidence_of(lambda _: {"x": values, "label": classes(2) + 31_337}, steps=2)
    x, label = fields = field_details(field_figures(evidence.epochs))
    assert (x.shape, x.dtype, x.min, x.max, x.mean) == ([8, 2, 2], "float32", 1, 31, 16)
    assert (x.not_finite_share, label.labels) == (1 / 32, {"31337": 8, "31338": 8})
    result = Result()
    result.details.fields = fields
    shared = shareable(result).details
    assert shared.fields[0].max == 31
    assert "3133" not in shared.model_dump_json()


def test_a_watch_leaves_the_batch_and_the_generator_alone():
    batch = torch.rand(ROWS, 3, 224, 224), classes()
    copy, state = batch[0].clone(), torch.get_rng_state()
    figures = field_figures(evidence_of(lambda _: batch, 1, is_quick=True).epochs)
    assert 1000 < figures["0"].values <= 1 << 14
    assert torch.equal(batch[0], copy)
    assert torch.equal(state, torch.get_rng_state())
    assert len(batch[1].resize_(1000)) == 1000


def test_the_sheet_shows_true_colours_and_spares_a_users_file(tmp_path):
    red = with_value(torch.full((ROWS, 3, 16, 16), -1.0), 1, np.s_[:, 0])
    thumbnails = thumbnails_of(evidence_of(lambda _: red).epochs)
    (tmp_path / "samples.png").write_text("mine")
    path = write_sample_sheet({"loader 0": thumbnails}, tmp_path)
    with Image.open(path) as sheet:
        assert sheet.getpixel((60, 110)) == (255, 0, 0)
    assert (tmp_path / "samples.png").read_text() == "mine"
    assert outputs_among(tmp_path, ["samples.png", "samples-2.png"]) == {"samples-2.png"}


SCRIPT = """
import torch
def sample(i):
    image = torch.rand(3, 16, 16) / (i != 21)
    return {"image": image, "attention_mask": (torch.arange(40) < 10).long(), "label": i % 4}
data = torch.utils.data.Subset([sample(i) for i in range(64)], range(64))
if __name__ == "__main__":
    for batch in torch.utils.data.DataLoader(data, 8, num_workers=1):
        pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("task", ["watch", "audit"])
def test_a_command_reports_fields_findings_and_pictures(tmp_path, task):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    if task == "watch":
        command = run(tmp_path, "task=watch", "--", sys.executable, script)
    else:
        target = f"data.target={script}:data"
        command = run(tmp_path, "task=audit", "data=custom", target, "batch_size=8", expect=3)
    result = command.result
    findings = {each["kind"]: each for each in result["audit"]["findings"]}
    assert findings["not_finite"]["examples"] == ["index 21"]
    assert "75%" in findings["wasted_padding"]["message"]
    assert [each["name"] for each in result["details"]["fields"]][-1] == "label"
    assert "samples.png" in command.output
    with Image.open(result["details"]["sample_sheet"]) as sheet:
        assert sheet.format == "PNG"
    if task == "watch":
        metrics = result["metrics"]
        assert metrics["tokens_per_s"] == pytest.approx(10 * metrics["samples_per_s"]["mean"])
