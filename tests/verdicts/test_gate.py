"""`audit.accept` and `audit.strict`, on written audits and through the command."""

import re
import sys
from pathlib import Path

import pytest

import harness.verdicts
from harness.config.settings import AuditConfig
from harness.results.result import FINDING_KINDS, Audit, Finding, Result
from harness.system.errors import InputError
from harness.verdicts.gate import apply_gate, fails_gate, withhold_pass_if_much_was_skipped
from tests.support.command import run

REPEATS = {"kind": "duplicated", "severity": "failure"}
SHUFFLE = {"kind": "poor_shuffle", "severity": "warning"}


@pytest.mark.parametrize(
    ("findings", "seen", "strict", "accept", "verdict", "fails"),
    [
        ([REPEATS], "pass", False, [], "fail", True),
        ([REPEATS], "pass", True, "Duplicated", "pass", False),
        ([REPEATS], "partial", True, ["duplicated"], "partial", False),
        ([REPEATS, SHUFFLE], "pass", False, ["duplicated"], "pass", False),
        ([REPEATS, SHUFFLE], "pass", True, ["duplicated"], "fail", True),
        ([REPEATS], "unchecked", True, ["duplicated"], "unchecked", True),
        ([], "unchecked", False, None, "unchecked", False),
        ([], "unchecked", True, [], "unchecked", True),
        ([], "unchecked", True, ["unchecked"], "unchecked", False),
    ],
)
def test_a_gate_fails_on_whatever_is_not_accepted(findings, seen, strict, accept, verdict, fails):
    audit = Audit(
        verdict="fail" if findings else seen,
        verdict_without_findings=seen,
        findings=[Finding(message="", **finding) for finding in findings],
    )
    options = AuditConfig(1, strict, None, None, accept)
    apply_gate(audit, options)
    assert (audit.verdict, fails_gate(audit, options)) == (verdict, fails)
    assert len(audit.findings) == len(findings)


@pytest.mark.parametrize(
    ("skipped", "files", "verdict"),
    [
        ([f"{number}.mp4" for number in range(99)], 1, "unchecked"),
        ([f"assembly line 3/{number}.mp4" for number in range(99)], 1, "unchecked"),
        (["0.mp4"], 99, "pass"),
        (["a.txt line 7 of those after byte 4096"], 1, "pass"),
        ([f"a.jsonl line {number}" for number in range(5)], 1, "pass"),
        ([f"a.jsonl line {number}" for number in range(500)], 1, "unchecked"),
    ],
)
def test_an_audit_that_skipped_much_of_the_data_does_not_pass(skipped, files, verdict):
    result = Result(audit=Audit(verdict="pass", delivered=1000))
    result.details.files, result.details.skipped_files = files, dict.fromkeys(skipped, "bad")
    withhold_pass_if_much_was_skipped(result)
    assert result.audit.verdict == verdict


def test_a_misspelt_kind_is_refused_with_the_kinds():
    with pytest.raises(InputError, match=r"overlap is no kind of finding.*split_overlap"):
        AuditConfig(1, True, None, None, ["overlap"])


def test_every_kind_that_a_check_reports_can_be_accepted():
    code = "".join(path.read_text() for path in Path(harness.verdicts.__path__[0]).glob("*.py"))
    reported = set(re.findall(r'make_finding\(\s*"(\w+)"', code))
    assert len(reported) > 10 and reported <= FINDING_KINDS.keys()


@pytest.mark.parametrize(("accept", "status"), [("[]", 3), ("[duplicated]", 0)])
def test_a_strict_watch_is_a_gate(tmp_path, accept, status):
    loader = "torch.utils.data.DataLoader(range(64), 8, sampler=[*range(64), *range(9)])"
    script = f"import torch\nfor _ in {loader}: pass"
    options = "audit.strict=true", f"audit.accept={accept}"
    command = run(
        tmp_path, "task=watch", *options, "--", sys.executable, "-c", script, expect=status
    )
    assert [each["accepted"] for each in command.result["audit"]["findings"]] == [not status]
