import numpy as np
import pytest

from harness.measure.audit import Seen, audit_epoch


def seen(delivered, planned=None, skipped=()):
    planned = None if planned is None else np.array(planned)
    return Seen(np.array(delivered), planned, np.array(skipped, np.int64))


@pytest.mark.parametrize(
    ("ranks", "whole", "verdict", "kinds", "counts"),
    [
        ([seen([0, 1], [0, 1]), seen([2, -1], [2, -1])], True, "pass", [], (0, 0, 1, 0)),
        ([seen([2], [2])], False, "partial", [], (0, 0, 0, 0)),
        ([seen([0, -1, 2], [0, 1, 2], skipped=[1])], True, "pass", [], (0, 0, 0, 1)),
        ([seen([0, -1], [0, 1])], False, "fail", ["off_plan", "missing"], (1, 0, 1, 0)),
        ([seen([1, 0, 2], [0, 1, 2])], True, "fail", ["off_plan"], (0, 0, 0, 0)),
        ([seen([0, 1]), seen([1, -1])], True, "fail", ["missing", "duplicated"], (1, 1, 1, 0)),
        ([seen([0, 1], [0, 1])], True, "fail", ["missing"], (1, 0, 0, 0)),
    ],
    ids=["whole", "part", "skipped", "dropped", "reordered", "shards overlap", "the plan is short"],
)
def test_verdicts(ranks, whole, verdict, kinds, counts):
    audit = audit_epoch(ranks, expected=3, whole=whole)
    assert (audit.verdict, [finding.kind for finding in audit.findings]) == (verdict, kinds)
    assert (audit.missing, audit.duplicated, audit.padded, audit.skipped) == counts
