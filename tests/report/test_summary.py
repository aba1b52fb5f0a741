"""The summary shows the rows that a result has the facts for, and no others."""

import json

import pytest

from harness.report.summary import page_rows, print_summary, summary_rows
from harness.results.reading import read_result
from harness.results.result import Audit, Result
from tests.support.results import SAMPLE, with_causes, write_result

STORED = SAMPLE.with_name("results-v1")


def labels(result):
    return [label for label, _ in summary_rows(result) if label]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bench-custom", "Rate Feeds Limit Audit Loader"),
        ("audit-pass", "Audit Checked Resume"),
        ("scan", "Scan"),
        ("tune", "Rate Limit Audit Loader Tuned Trials"),  # it kept the given settings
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
        assert any(page_rows(Result.model_validate(variant)))


@pytest.mark.parametrize(
    ("task", "faults", "line"),
    [
        ("audit", 0, "pass: 480 of 480 samples, each once"),
        (
            "watch",
            0,
            "pass: 480 of 480 samples, each once. Not checked: resuming; a second epoch's order",
        ),
        ("audit", 7, "FAIL: 480 samples, at least 7 missing, at least 7 repeated"),
    ],
)
def test_the_audits_line_claims_no_more_than_was_checked(task, faults, line):
    result = Result(config={"task": {"name": task}, "data": {"name": "custom"}})
    counts = {"expected": 480, "delivered": 480, "missing": faults, "duplicated": faults}
    result.audit = Audit(verdict="fail" if faults else "pass", **counts)
    result.audit.not_checked = ["resume_mismatch", "same_order_every_epoch"]
    result.details.may_be_more_swaps = bool(faults)
    assert dict(summary_rows(result))["Audit"] == line


def row(result, label):
    """Return the lines of one row."""
    lines, current = [], None
    for name, text in summary_rows(result):
        current = name or current
        lines += [text] * (current == label)
    return lines


def with_slow_code(path, utilization=0.4):
    """Read a stored result, and give it lines, transforms and causes."""
    result = read_result(path)
    changes = {key.removeprefix("details__"): value for key, value in with_causes().items()}
    result.details, result.metrics.utilization = result.details.merged(changes), utilization
    return result


@pytest.fixture
def watched():
    result = with_slow_code(SAMPLE.with_name("watch-v1") / "result.json")
    watch = result.details.watch
    watch.loaders = [loader for loader in watch.loaders if loader.number == watch.main]
    result.audit.findings, result.warnings = [], []
    return result


def test_a_watch_gives_the_loss_the_slowest_code_and_the_best_cure(watched, tmp_path, capsys):
    assert labels(watched) == ["Waiting", "Rate", "Slowest", "Cure", "Audit", "Next", "Page"]
    assert row(watched, "Slowest") == [
        "pictures.py:31  60.0 ms a sample  60%  image = Image.open(path).convert('RGB')",
        "pictures.py:33  35.0 ms a sample  35%  return self.transform(image)",
        "decode          58.0 ms a sample  58%  → 12000×3000",
        "Unblur          30.0 ms a sample  30%  12000×3000 → float32[3, 224, 224]",
    ]
    best = watched.details.causes[0]
    others = "Other causes: few workers (1.80×), slow code"
    assert row(watched, "Cure") == [best.message, best.code, others]
    assert len(summary_rows(watched)) <= 14

    watched.warnings = ["The machine was shared."]
    print_summary(watched, tmp_path)
    printed = capsys.readouterr().out
    assert best.message in printed and "The machine was shared." in printed


def test_the_page_has_what_the_terminal_leaves_out(watched):
    watched.details.speedscope = "stacks.json"
    further = page_rows(watched)[1]
    assert {"Limit", "Stages", "Wait", "Cost", "Loader", "Watched"} <= dict(further).keys()
    assert "stacks.json (open it in speedscope)" in [text for _, text in further]


def test_a_share_is_of_the_whole_sample_even_if_the_lines_cover_little(watched):
    watched.details.lines, watched.details.transforms = watched.details.lines[2:], None
    assert row(watched, "Slowest") == []


def test_a_fed_job_needs_no_change(watched):
    watched.details.bottleneck, watched.details.causes = "none", []
    watched.metrics.utilization = 0.99
    assert labels(watched) == ["Waiting", "Rate", "Cure", "Audit", "Page"]
    (line,) = row(watched, "Cure")
    assert "nothing needs changing" in line

    watched.metrics.utilization = 0.5  # its loop waits for another loader
    assert labels(watched) == ["Waiting", "Rate", "Limit", "Audit", "Page"]


@pytest.mark.parametrize("causes", [None, []])
def test_a_waiting_job_without_causes_gets_its_diagnosis(watched, causes):
    watched.details.causes = causes
    assert (row(watched, "Cure"), row(watched, "Limit")[1]) == ([], "Add workers.")
    assert row(watched, "Next")


def test_the_tuner_is_offered_only_for_a_cause_that_it_can_cure(watched):
    del watched.details.causes[1]
    assert row(watched, "Next") == []


def test_a_tuning_run_does_not_advise_what_it_has_tried():
    result = with_slow_code(STORED / "tune/result.json")
    assert row(result, "Cure")[-1] == "Other causes: slow code"


def test_another_loader_gets_a_line_only_if_it_loses_notable_time(watched):
    watch, causes = watched.details.watch, watched.details.causes
    main = watch.loaders[0]
    main.seconds = 100
    for number, (seconds, share) in enumerate([(20, 0.87), (20, 0.02), (0.1, 0.9), (9, None)], 7):
        changes = {"number": number, "seconds": seconds, "wait_share": share, "causes": causes}
        watch.loaders.append(main.model_copy(update=changes))
    (line,) = row(watched, "Others")
    assert line.startswith("87% of 20.0 s went to waiting for loader 7 ")
    assert line.endswith(f"large images (2.5×) at {causes[0].place}: {causes[0].cure}")
    assert row(watched, "Waiting")[-1].startswith(f"loader {main.number}: ")
