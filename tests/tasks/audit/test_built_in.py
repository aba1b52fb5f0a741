import io

import numpy as np
import pytest
import torch
from PIL import Image

from harness.adapters.base import LoaderTraits
from harness.loading.record import BatchRecord
from harness.tasks.audit.against import compare_backends
from harness.tasks.audit.coverage import judge_epoch
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.recording import Clock
from harness.tasks.audit.universe import ExpectedSamples
from tests.support.corpora import documents, write_corpus
from tests.support.loading import CPU_BACKENDS
from tests.support.ranks import audit
from tests.support.workloads import WORKLOADS


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("write", WORKLOADS)
def test_every_workload_passes(tmp_path, write, backend, ranks):
    name, *options = write(tmp_path / "data")
    common = f"data.path={tmp_path / 'data' / name}", "batch_size=2", "backend.workers=1"
    report = audit(*common, f"backend={backend}", *options, ranks=ranks)
    assert (report.audit.verdict, report.audit.findings) == ("pass", [])
    assert report.audit.delivered == report.audit.expected
    assert report.notes.details["plan_checked"] and len(report.notes.details["resume_s"]) >= 4


@pytest.mark.parametrize("cap", ["null", "9000"])
def test_a_streams_ids_may_differ_from_epoch_to_epoch(tmp_path, cap):
    path = write_corpus(tmp_path / "a.txt", documents(400))
    report = audit("data=pinyin_stream", f"data.path={path}", f"data.max_samples={cap}")
    assert (report.audit.verdict, report.audit.findings) == ("pass", [])


@pytest.mark.parametrize("data", ["bdd_video", "pinyin_stream"])
def test_a_large_job_is_rehearsed_from_its_plan(h264, data):
    path = [f"data.path={h264}", "batch_size=1"] if data == "bdd_video" else []
    report = audit(f"data={data}", *path, "audit.simulate_ranks=64")
    assert (report.audit.verdict, report.audit.delivered) == ("pass", report.audit.expected)
    if data == "bdd_video":
        assert report.notes.details["simulation"] == {
            "ranks": 64,
            "steps": [1, 1],
            "idle_share": 2 / 64,
        }


@pytest.mark.dali
def test_two_backends_side_by_side(vp9):
    report = audit(f"data.path={vp9}", "data.size=32", "batch_size=8", "audit.against=dali_cpu")
    assert report.audit.verdict == "pass"
    assert 0 < report.notes.details["against"]["greatest_pixel_gap"] < 0.03
    assert Image.open(io.BytesIO(report.files["contact_sheet.png"])).width > 1000


class Listed:
    def __init__(self, image):
        self.record = BatchRecord({"image": image}, 1, ids=np.array([7]))

    def epoch(self, number):
        yield self.record


def test_a_backend_that_forgets_to_turn_a_picture_fails():
    image = torch.arange(0, 256, 16, dtype=torch.uint8).view(1, 16, 1, 1).expand(1, 16, 16, 3)
    turned = compare_backends(Listed(image), Listed(image.transpose(1, 2)), ("a", "b"), Clock(2e9))
    assert [own.kind for own in turned.findings] == ["backend_mismatch"]
    assert turned.findings[0].examples[0].startswith("sample 7")


@pytest.mark.parametrize(
    ("delivered", "planned", "failed", "kinds", "counts"),
    [
        ([2, 0, 1, -1], [2, 0, 1, -1], (), [], (0, 0, 1, 0)),
        ([0, -1, 2], [0, 1, 2], (1,), [], (0, 0, 0, 1)),
        ([0, -1, 2], [0, 1, 2], (), ["off_plan", "missing"], (1, 0, 1, 0)),
        ([1, 0, 2], [0, 1, 2], (), ["off_plan"], (0, 0, 0, 0)),
        ([0, 1, 1], [0, 1, 1], (), ["missing", "duplicated"], (1, 1, 0, 0)),
    ],
    ids=["whole", "skipped", "dropped", "reordered", "the plan is wrong"],
)
def test_deliveries_are_held_to_the_plan_and_the_catalog(delivered, planned, failed, kinds, counts):
    ledger, slots = EpochLog(0, whole=True), np.array(delivered)
    ledger.add(BatchRecord(None, int((slots >= 0).sum()), ids=slots), inspect_samples=False)
    ledger.hold_to_plan(slots, iter([np.array(planned)]), set(failed))
    found = judge_epoch([ledger], LoaderTraits(3, is_builtin=True), ExpectedSamples(3))
    assert [own.kind for own in found.findings] == kinds
    assert (found.missing, found.duplicated, found.padded, found.skipped) == counts
