import pytest

from harness.results.result import Audit, Finding
from harness.tasks.tune.trials import SettingAudit, reason_to_reject


def audited(delivered=100, saw_whole_epoch=True, has_ids=False, **counts):
    findings = [Finding(kind=kind, message="", count=count) for kind, count in counts.items()]
    return SettingAudit(Audit(delivered=delivered, findings=findings), saw_whole_epoch, has_ids)


@pytest.mark.parametrize(
    ("candidate", "start", "expected"),
    [
        (audited(idle_workers=1), audited(), None),
        (audited(missing=3), audited(missing=3), None),
        (audited(saw_whole_epoch=False, has_ids=True), audited(), None),
        (audited(duplicated=30), audited(duplicated=10), "duplicated"),
        (audited(same_order_every_epoch=1), audited(), "same_order"),
        (audited(400), audited(), "400 samples"),
        (audited(99), audited(), "99 samples"),
        (audited(96)._replace(droppable=8), audited(), None),
        (audited(150, saw_whole_epoch=False, has_ids=True), audited(), "over 150 samples"),
        (audited(saw_whole_epoch=False), audited(), "data.id_key"),
        (audited(None), audited(None), "did not finish"),
    ],
)
def test_more_workers_must_be_shown_harmless(candidate, start, expected):
    reason = reason_to_reject(candidate, start, is_resharded=True)
    if expected is None:
        assert reason is None
    else:
        assert expected in reason


def test_a_loader_that_cannot_repeat_itself_need_not_be_counted():
    assert reason_to_reject(audited(saw_whole_epoch=False), audited(), is_resharded=False) is None
