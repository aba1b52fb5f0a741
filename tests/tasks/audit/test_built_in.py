"""The built-in loader passes its audit, on every workload and backend."""

import io
import math

import numpy as np
import pytest
import torch
from PIL import Image

from harness import open_loader
from harness.loading.record import BatchRecord
from harness.tasks.audit.backends import compare_backends
from harness.tasks.audit.recording import TimeBudget
from tests.support import workloads
from tests.support.command import run, with_startup_code
from tests.support.corpora import documents, stream, write_corpus
from tests.support.loading import real_ids
from tests.support.ranks import audit


def workload_cases():
    """Yield every workload, backend and number of ranks. `make test` runs one of them."""
    for write in workloads.WORKLOADS:
        marks = [] if write is workloads.pictures else [pytest.mark.slow]
        yield pytest.param(write, "torch_loader", 1, marks=marks)
        yield pytest.param(write, "torch_loader", 3, marks=pytest.mark.slow)
        for ranks in (1, 3):
            yield pytest.param(write, "dali_cpu", ranks, marks=[pytest.mark.dali, pytest.mark.slow])


def samples_in_an_epoch(*overrides):
    """Count samples without the audit, whose two counts agree in any audit that passes."""
    with open_loader(*overrides, "backend.workers=0", "device=cpu") as loader:
        return sum(int((batch["sample_id"] >= 0).sum()) for batch in loader)


@pytest.mark.parametrize(("write", "backend", "ranks"), list(workload_cases()))
def test_every_workload_passes(tmp_path, write, backend, ranks):
    name, *options = write(tmp_path / "data")
    data = f"data.path={tmp_path / 'data' / name}", "batch_size=2", *options
    report = audit(*data, f"backend={backend}", "backend.workers=1", ranks=ranks)
    assert (report.audit.verdict, report.audit.findings) == ("pass", [])
    samples = samples_in_an_epoch(*data)
    assert samples > 0
    assert (report.audit.expected, report.audit.delivered) == (samples, samples)
    assert report.notes.details["plan_checked"]
    assert len(report.notes.details["resume_s"]) >= 4


@pytest.mark.slow
@pytest.mark.parametrize("cap", ["null", "9000"])
def test_a_streams_ids_may_differ_from_epoch_to_epoch(tmp_path, cap):
    path = write_corpus(tmp_path / "a.txt", documents(400))
    ids_by_epoch = []
    with stream(path, f"data.max_samples={cap}") as loader:
        for epoch in (0, 1):
            loader.set_epoch(epoch)
            ids_by_epoch.append(set(real_ids(loader)))
    assert ids_by_epoch[0] != ids_by_epoch[1]

    report = audit("data=pinyin_stream", f"data.path={path}", f"data.max_samples={cap}")
    assert (report.audit.verdict, report.audit.findings) == ("pass", [])
    assert report.audit.delivered == len(ids_by_epoch[0])


def test_a_large_job_is_rehearsed_from_its_plan(h264):
    report = audit(f"data.path={h264}", "batch_size=1", "audit.simulate_ranks=64")
    assert report.audit.verdict == "pass"
    assert (report.audit.expected, report.audit.delivered, report.audit.padded) == (62, 62, 2)
    simulation = report.notes.details["simulation"]
    assert simulation == {"ranks": 64, "steps": [1, 1], "idle_share": 2 / 64}


def test_a_stream_is_rehearsed_by_its_pieces():
    report = audit("data=pinyin_stream", "audit.simulate_ranks=64")
    with open_loader("data=pinyin_stream", "data.generated=true", "device=cpu") as loader:
        pieces = loader.workload.catalog.size
    assert pieces > 1
    assert report.audit.verdict == "pass"
    assert (report.audit.expected, report.audit.delivered) == (pieces, pieces)
    assert report.notes.details["sample_unit"] == "pieces"
    assert report.notes.details["simulation"]["steps"] is None


@pytest.mark.slow
@pytest.mark.dali
def test_two_backends_side_by_side(vp9):
    report = audit(f"data.path={vp9}", "data.size=32", "batch_size=8", "audit.against=dali_cpu")
    assert report.audit.verdict == "pass"
    against = report.notes.details["against"]
    assert (against["backend"], against["steps"]) == ("dali_cpu", 8)  # all 62 clips
    assert 0 < against["greatest_pixel_gap"] < 0.03
    assert Image.open(io.BytesIO(report.contact_sheet)).width > 1000


GRADIENT = torch.arange(0, 256, 16, dtype=torch.uint8).view(1, 16, 1, 1).expand(1, 16, 16, 3)


class OneBatch:
    """Stands in for an adapter whose epoch is one batch of one sample."""

    def __init__(self, sample_id=7, image=GRADIENT, label=0):
        batch = {"image": image, "label": torch.tensor([label])}
        ids = np.array([sample_id])
        self.record = BatchRecord(batch, 1, ids=ids, row_ids=ids)

    def epoch(self, number):
        yield self.record


@pytest.mark.parametrize(
    ("other", "places"),
    [
        (OneBatch(), []),
        (OneBatch(image=GRADIENT + 7), []),
        (OneBatch(image=GRADIENT + 8), ["sample 7, by 3%"]),
        (OneBatch(image=GRADIENT.transpose(1, 2)), ["sample 7, by 33%"]),
        (OneBatch(image=GRADIENT[:, :8]), ["the shape or type of image at step 0"]),
        (OneBatch(label=1), ["label at step 0"]),
        (OneBatch(sample_id=8), ["the ids at step 0"]),
    ],
    ids=["equal", "within 3%", "over 3%", "not turned", "shape", "label", "id"],
)
def test_each_difference_between_backends_is_named(other, places):
    differences = compare_backends(OneBatch(), other, ("a", "b"), TimeBudget(math.inf))
    assert (differences.places, differences.steps, differences.ended) == (places, 1, True)


@pytest.mark.slow
def test_a_backend_that_delivers_black_video_fails(h264, tmp_path):
    blacken = """
from harness.loading.backends.torch_loader import TorchLoader
deliver = TorchLoader._deliver
TorchLoader._deliver = lambda self, name, array: deliver(self, name, array) * 0
"""
    env = with_startup_code(tmp_path, blacken)
    options = f"data.path={h264}", "data.size=32", "batch_size=8", "backend.workers=0"
    result = run(tmp_path, "task=audit", *options, env=env, expect=3).result
    failure, warning = result["audit"]["findings"]
    assert (failure["kind"], failure["count"], warning["kind"]) == ("off_plan", 8, "value_range")
