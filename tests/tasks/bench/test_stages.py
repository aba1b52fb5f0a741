"""The stage times that a benchmark gathers from real loaders.

Which bottleneck a real run shows depends on the machine and its load. So these tests check only
that a planted delay is charged to the right stage.
"""

import io

import numpy as np
import pytest
from PIL import Image

from harness.evidence.timing import LoaderSettings
from harness.verdicts.speed import conclude
from tests.support.command import run
from tests.support.images import write_files
from tests.support.ranks import LOADERS, bench, custom

SLOW = LOADERS.with_name("slow_loaders.py")


def measured(*overrides, ranks=1, runs_user_code=True):
    report = bench(*overrides, "measure.epochs=1", ranks=ranks)
    loader = LoaderSettings(report.notes.details.get("workers"), runs_user_code=runs_user_code)
    return report.trial, conclude([report.trial], loader)


# Each plants 50 ms for a sample. A sleep may be charged a little less, since the time spent waiting
# for a core is taken off, and that is known only roughly.
@pytest.mark.parametrize(
    ("target", "stage"),
    [
        (custom(f"{SLOW}:loader", wait_s=0.05, size=8), "read"),
        (custom(f"{SLOW}:loader", spin_s=0.05, size=8), "transform"),
        (custom(f"{SLOW}:loader", spin_s=0.05, size=8, workers=0), "transform"),
        (custom(f"{SLOW}:loader", collate_s=0.2, size=8), "collate"),
        (custom(f"{SLOW}:stalling"), "read"),
        (custom(f"{SLOW}:Slow", "batch_size=4", "backend.workers=1", wait_s=0.05, size=8), "read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_delay_is_charged_to_its_stage(target, stage):
    stage_ms = measured(*target)[1].diagnosis.stage_ms
    assert stage_ms[stage] > 25, stage_ms


def test_a_slow_start_of_the_workers_is_counted_as_starting():
    report = bench(*custom(f"{SLOW}:loader", "measure.epochs=1", start_s=0.5, size=8))
    assert report.trial.starting_s >= 0.5
    assert (report.notes.details["persistent"], report.notes.details["workers"]) == (False, 2)
    # Watch counts the same two, so that both tasks can blame the transfer.
    assert {"handover_ns", "main_transfer_ns"} <= report.trial.amounts.keys()


@pytest.mark.slow
def test_a_users_step_is_timed():
    trial, _ = measured(*custom(f"{SLOW}:loader", f"measure.step={SLOW}:step", workers=0, size=8))
    assert trial.ranks[0].step_s >= 2 * 0.4
    assert trial.utilization >= 0.39 / trial.seconds  # the first step is left out


def test_each_rank_reports_its_work():
    trial, conclusion = measured(*custom(f"{SLOW}:one_slow_rank"), ranks=2)
    assert trial.ranks[1].work_ms >= 50
    assert conclusion.straggler.wait_share == max(r.wait_s for r in trial.ranks) / trial.seconds


def test_an_opaque_loader_shows_no_stages():
    diagnosis = measured(*custom(f"{SLOW}:opaque", wait_s=0.02))[1].diagnosis
    assert (diagnosis.stage_ms, diagnosis.workers_busy) == ({}, None)


@pytest.mark.parametrize(
    "way",
    [
        "backend=torch_loader",
        pytest.param("backend=dali_cpu", marks=[pytest.mark.dali, pytest.mark.slow]),
        pytest.param(
            "backend=dali_cpu data.dali_reader=external", marks=[pytest.mark.dali, pytest.mark.slow]
        ),
    ],
)
def test_a_costly_decode_is_charged_to_decoding(tmp_path, way):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8))
    jpeg = io.BytesIO()
    noise.save(jpeg, "JPEG", quality=100, subsampling=0)
    write_files(tmp_path, {f"{number}.jpg": jpeg.getvalue() for number in range(120)})
    options = "data=image_folder", f"data.path={tmp_path}", "data.size=32", "batch_size=2"
    stage_ms = measured(*options, *way.split(), runs_user_code=False)[1].diagnosis.stage_ms
    assert {"read", "decode", "collate"} <= stage_ms.keys()
    # Both are CPU time. That of reading also holds waits, which depend on the machine.
    assert stage_ms["decode"] > stage_ms["collate"], stage_ms


@pytest.mark.slow
def test_the_command_profiles_and_counts_the_cores_for_a_step(tmp_path):
    options = "profile=true", "measure.step_ms=20", "measure.seconds=0.5", "measure.repeats=1"
    command = run(tmp_path, *custom(f"{SLOW}:loader", *options, spin_s=0.02, workers=1))
    details = command.result["details"]
    assert len(command.result["trials"]) == 1
    assert details["diagnosis"]["stage_ms"]["transform"] >= 20
    assert details["profile"][0]["function"].startswith("spin (support/slow_loaders.py")
    assert "cores for each GPU" in command.output and "Slowest   slow_loaders.py:" in command.output
    rank = command.result["trials"][0]["ranks"][0]
    alone_s = rank["step_s"] / rank["step_slowdown"]
    assert details["diagnosis"]["cores_per_gpu"] == pytest.approx(rank["cpu_s"] / alone_s)
