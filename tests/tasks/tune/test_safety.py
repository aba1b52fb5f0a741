import pytest

from harness.results.record import Audit, Finding
from harness.tasks.tune.safety import Audited, new_harm


def audited(delivered=100, is_counted=True, has_ids=False, **findings):
    found = [Finding(kind=kind, message="", count=count) for kind, count in findings.items()]
    return Audited(Audit(delivered=delivered, findings=found), is_counted, has_ids)


@pytest.mark.parametrize(
    ("own", "start", "harm"),
    [
        (audited(idle_workers=1), audited(), None),
        (audited(missing=3), audited(missing=3), None),
        (audited(is_counted=False, has_ids=True), audited(), None),
        (audited(duplicated=30), audited(duplicated=10), "duplicated"),
        (audited(same_order_every_epoch=1), audited(), "same_order"),
        (audited(400), audited(), "400 samples"),
        (audited(is_counted=False), audited(), "data.id_key"),
        (audited(None), audited(None), "did not finish"),
    ],
)
def test_more_workers_must_be_shown_harmless(own, start, harm):
    found = new_harm(own, start, may_multiply=True)
    assert harm in found if harm else found is None
