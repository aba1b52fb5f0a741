"""The summary shows the rows that a result has the facts for, and no others."""

import json

import pytest

from harness.report.summary import summary_rows
from harness.results.reading import read_result
from harness.results.result import Audit, Result
from tests.support.results import SAMPLE, write_result

STORED = SAMPLE.with_name("results-v1")


def labels(result):
    return [label for label, _ in summary_rows(result) if label]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bench-custom", "Rate Feeds Limit Stages Audit Wait Phases Cost Loader"),
        ("audit-pass", "Audit Checked Resume Phases"),
        ("scan", "Scan Phases"),
        ("tune", "Rate Limit Stages Audit Wait Phases Cost Loader Tuned Use Trials"),
        ("failed", ""),
    ],
)
def test_each_task_has_its_rows(name, expected):
    assert labels(read_result(STORED / name / "result.json")) == expected.split()


@pytest.mark.parametrize(
    ("details", "row"),
    [
        (
            {"simulation": {"ranks": 8, "steps": [3, 4], "idle_share": 0.25}},
            ("Simulated", "8 ranks, 3 to 4 steps each, uneven work would idle them 25.0% of"),
        ),
        (
            {"against": {"backend": "dali_cpu", "steps": 1, "greatest_pixel_gap": 0.02}},
            ("Against", "dali_cpu, over 1 step; pictures differ by up to 2.0%"),
        ),
        (
            {"sources": {"secrets": "<redacted>", "chat": {"asked": 3, "delivered": 2}}},
            ("Sources", "chat: 2 of 3 rows"),
        ),
        (
            {"straggler": {"rank": 1, "host": "b", "wait_share": 0.5, "others_wait_share": 0}},
            ("Ranks", "rank 1 on b, waits for data 50% of the time, the others 0%"),
        ),
    ],
)
def test_a_section_of_the_details_gives_its_row(tmp_path, details, row):
    label, text = row
    assert text in dict(summary_rows(read_result(write_result(tmp_path, details=details))))[label]


@pytest.mark.parametrize("name", ["bench-baseline-profile", "audit-pass", "scan", "tune"])
def test_a_result_that_lacks_any_one_part_still_has_a_summary(name):
    stored = json.loads((STORED / name / "result.json").read_text("utf-8"))
    variants = [stored | {"config": {}}, stored | {"env": {}}, stored | {"trials": []}]
    for missing in stored["details"]:
        details = {key: value for key, value in stored["details"].items() if key != missing}
        variants.append(stored | {"details": details})
    for variant in variants:
        assert labels(Result.model_validate(variant))


@pytest.mark.parametrize(
    ("task", "faults", "line"),
    [
        ("audit", 0, "pass: 480 of 480 samples, each once"),
        (
            "watch",
            0,
            "pass: 480 of 480 samples, each once, going by their indices; "
            "task=audit also checks their content",
        ),
        ("audit", 7, "FAIL: 480 samples, at least 7 missing, at least 7 repeated"),
    ],
)
def test_the_audits_line_claims_no_more_than_was_checked(task, faults, line):
    result = Result(config={"task": {"name": task}, "data": {"name": "custom"}})
    counts = {"expected": 480, "delivered": 480, "missing": faults, "duplicated": faults}
    result.audit = Audit(verdict="fail" if faults else "pass", **counts)
    result.details.may_be_more_swaps = bool(faults)
    assert dict(summary_rows(result))["Audit"] == line
