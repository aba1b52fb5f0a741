"""The diagnosis's rules on fixed figures, and the figures that real loaders give it.

Which bottleneck a real run shows depends on the machine and its load. So the tests of real
loaders check only that a planted delay is charged to the right stage.
"""

import io
import itertools

import numpy as np
import pytest
from PIL import Image

from harness.results.result import Result
from harness.results.statistics import summarise
from harness.system.notes import Notes
from harness.tasks.bench.caveats import caveats
from harness.tasks.bench.diagnosis import diagnose
from tests.support.command import run
from tests.support.images import write_files
from tests.support.ranks import LOADERS, bench, custom
from tests.tasks.bench.fixed_figures import fixed_trial

SLOW = LOADERS.with_name("slow_loaders.py")
DATA_LOADER = {"as_is": True, "workers": 2, "persistent": False}
OPAQUE = {"as_is": True}
BUILT_IN = {"workers": 2}
ON_GPU = BUILT_IN | {"device": "cuda"}
SHARED = {"cores_used": 0.4, "ranks": [{"lost_cpu_s": 0.6}]}


def details_of(trial, notes, runs_user_code=True):
    result = Result(trials=[trial], metrics=summarise([trial]))
    result.add(notes | caveats(result.trials))
    result.add(diagnose(result, runs_user_code))
    return result.details


def diagnosed(loader, **figures):
    notes = Notes({"device": "cpu"} | loader)
    return details_of(fixed_trial(**figures), notes, runs_user_code="as_is" in loader)


# At 200 samples a second, 10 ms for each keeps two workers busy.
@pytest.mark.parametrize(
    ("loader", "figures", "bottleneck", "advice"),
    [
        (DATA_LOADER, {"ms": {"blocked": 10}}, "read", "Raise num_workers"),
        (BUILT_IN, {"ms": {"blocked": 10}}, "read", "Raise backend.workers"),
        (DATA_LOADER, {"ms": {"transform": 10}, "cores_used": 2}, "transform", "Add cores"),
        (DATA_LOADER | {"workers": 0}, {"ms": {"transform": 5}}, "transform", "num_workers to 2"),
        (DATA_LOADER, {"ms": {"collate": 10}}, "collate", "whole arrays"),
        (ON_GPU, {"ms": {"decode": 9, "read": 1}, "cores_used": 2}, "decode", "dali_gpu"),
        (BUILT_IN, {"ms": {"decode": 10}, "cores_used": 0.6}, "decode", "more won't help"),
        (BUILT_IN, {"ms": {"read": 10}, "cores_used": 2}, "read", "Add cores"),
        (BUILT_IN, {"ms": {"blocked": 2}}, "read", "often idle"),
        # The step's thread takes the core that the loader leaves.
        (BUILT_IN | {"workers": 1}, {"ms": {"decode": 5, "step": 5}}, "decode", "Add cores"),
        (BUILT_IN | {"workers": 1}, {"ms": {"decode": 5}} | SHARED, "decode", "Other programs"),
        (OPAQUE, SHARED | {"cores_used": 0.2}, "transform", "Other programs"),
        (OPAQUE, {"cores_used": 2}, "transform", "more cores"),
        (DATA_LOADER, {"ms": {"transform": 0, "main_collate": 1}}, "collate", "won't help"),
        (BUILT_IN, {"ms": {"decode": 6, "main_collate": 4}}, "collate", "workers won't help"),
        (BUILT_IN, {"ms": {"decode": 6, "main_transfer": 4}}, "transfer", "smaller tensors"),
        # Six workers share the waiting, but only two cores share the computing.
        (
            DATA_LOADER | {"workers": 6},
            {"ms": {"blocked": 15, "transform": 10}, "cores_used": 2},
            "transform",
            "Add cores",
        ),
        # A user's loader gets the benefit of the doubt, and a built-in one does not.
        (DATA_LOADER, {"ms": {"blocked": 5, "collate": 4.5}}, "unknown", "profile=true"),
        (BUILT_IN, {"ms": {"blocked": 5, "collate": 4.5}}, "read", "Raise"),
        (DATA_LOADER, {"ms": {"transform": 1}}, "unknown", "profile=true"),
        (BUILT_IN, {}, "unknown", "backend=torch_loader"),
        (
            BUILT_IN | {"dali_reader": "readers.file"},
            {"ms": {"main_transfer": 1}},
            "unknown",
            "backend=torch_loader",
        ),
        (DATA_LOADER, {"ms": {"blocked": 1}, "starting_s": 0.5}, "startup", "persistent_workers"),
        (BUILT_IN, {"ms": {"blocked": 1}, "starting_s": 0.5}, "startup", "longer epochs"),
        (BUILT_IN, {"ms": {"blocked": 1}, "starting_s": 0.6}, "startup", "with more data"),
        (DATA_LOADER, {"ms": {"blocked": 10}, "starting_s": 0.45}, "read", "Raise"),
        (BUILT_IN, {"ms": {"transform": 9}, "starting_s": 0.93}, "startup", "longer epochs"),
        (BUILT_IN, {"starting_s": 0.93, "utilization": 0.99}, "startup", "longer epochs"),
        (
            DATA_LOADER,
            {"ms": {"blocked": 5, "handover": 0.8}, "utilization": 0.8},
            "transfer",
            "More workers won't help",
        ),
        (DATA_LOADER, {"ms": {"blocked": 9, "handover": 0.2}, "utilization": 0.8}, "read", "Raise"),
        (DATA_LOADER, {"ms": {"blocked": 10}, "utilization": 0.96}, "none", "Nothing"),
        (DATA_LOADER, {"ms": {"blocked": 10}, "utilization": 0.94}, "read", "Raise"),
        (OPAQUE, {"cores_used": 0.1}, "read", "more reads in flight"),
        (OPAQUE | {"device": "cuda"}, {"cores_used": 0.1}, "unknown", "data.target"),
        (OPAQUE, {"cores_used": 0.5}, "unknown", "data.target"),
        (OPAQUE, {"cores_used": 0.9}, "transform", "more processes"),
    ],
)
def test_the_figures_name_the_bottleneck(loader, figures, bottleneck, advice):
    details = diagnosed(loader, **figures)
    assert details.bottleneck == bottleneck, details.diagnosis
    assert advice in details.diagnosis.advice


@pytest.mark.parametrize("stage", ["blocked", "read", "decode", "transform", "collate"])
@pytest.mark.parametrize("workers", [0, 1, 2, 4])
def test_advice_agrees_with_the_figures_and_the_machine(stage, workers):
    for cores_used, lost_s in itertools.product((0.6, 2), (0, 1)):
        figures = {"ms": {stage: 5 * max(1, workers)}, "ranks": [{"lost_cpu_s": lost_s}]}
        diagnosis = diagnosed({"workers": workers}, cores_used=cores_used, **figures).diagnosis
        advice = diagnosis.advice
        assert "gpu" not in advice.lower()
        assert "add cores" not in advice.lower() or cores_used == 2
        assert "Cores are idle" not in advice or (cores_used, lost_s) == (0.6, 0)
        assert diagnosis.more_workers == ("backend.workers" in advice)


def test_workers_that_are_never_busy_count_as_idle():
    trial = fixed_trial(ms={"transform": 10})
    trial.amounts["busy_ns"] = 0
    details = details_of(trial, Notes(DATA_LOADER))
    assert (details.bottleneck, details.diagnosis.workers_busy) == ("unknown", 0)


def test_a_slowed_step_is_named_and_its_time_alone_counts():
    ranks = [{"step_s": 0.96, "step_slowdown": 1.6}]
    ms = {"transform": 1.5, "blocked": 3, "step": 3}  # it is blocked while the step has the GIL
    details = diagnosed({"workers": 0}, ms=ms, cores_used=0.3, utilization=0.6, ranks=ranks)
    diagnosis = details.diagnosis
    assert (details.bottleneck, diagnosis.stage_ms) == ("transform", {"transform": 1.5})
    assert diagnosis.evidence.endswith("the step takes 1.60× as long as it does alone")
    assert (diagnosis.more_workers, diagnosis.cores_per_gpu) == (True, pytest.approx(0.5))


@pytest.mark.parametrize(
    ("waits_s", "work_ms", "bottleneck"),
    [
        ((0.05, 0.95), (1, 20), "straggler"),
        ((0.05, 0.95), (None, None), "straggler"),
        ((0.05, 0.95), (10, 11), "read"),  # of two equal ranks, one may do all the waiting
        ((0.6, 0.9), (1, 20), "read"),
        ((0.01, 0.1), (1, 20), "read"),
    ],
)
def test_a_straggler_waits_longer_and_works_slower(waits_s, work_ms, bottleneck):
    ranks = [{"wait_s": s, "work_ms": ms} for s, ms in zip(waits_s, work_ms, strict=True)]
    details = diagnosed(DATA_LOADER, ms={"blocked": 10}, ranks=ranks)
    assert details.bottleneck == bottleneck
    assert ("rank 1 on node1" in details.diagnosis.advice) == (bottleneck == "straggler")


def test_the_evidence_gives_the_figures():
    figures = {"ms": {"decode": 6, "blocked": 2}, "cores_used": 1.2, "utilization": 0.4}
    diagnosis = diagnosed(BUILT_IN, **figures).diagnosis
    assert diagnosis.evidence == (
        "decoding takes 6 of a sample's 8 ms; the workers are busy 80% of the time; the loader "
        "uses 1.2 of 2 cores"
    )
    assert diagnosis.stage_ms == {"read": 2, "decode": 6}
    assert diagnosis.cores_per_gpu == pytest.approx(3)


def measured(*overrides, ranks=1, runs_user_code=True):
    report = bench(*overrides, "measure.epochs=1", ranks=ranks)
    return report.trial, details_of(report.trial, report.notes, runs_user_code)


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
    trial, details = measured(*custom(f"{SLOW}:loader", start_s=0.5, size=8))
    assert trial.starting_s >= 0.5
    assert (details.persistent, details.workers) == (False, 2)


@pytest.mark.slow
def test_a_users_step_is_timed():
    trial, _ = measured(*custom(f"{SLOW}:loader", f"measure.step={SLOW}:step", workers=0, size=8))
    assert trial.ranks[0].step_s >= 2 * 0.4
    assert trial.utilization >= 0.39 / trial.seconds  # the first step is left out


def test_each_rank_reports_its_work():
    trial, details = measured(*custom(f"{SLOW}:one_slow_rank"), ranks=2)
    assert trial.ranks[1].work_ms >= 50
    assert details.straggler.wait_share == max(r.wait_s for r in trial.ranks) / trial.seconds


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
    assert "cores for each GPU" in command.output and "spin (" in command.output
    rank = command.result["trials"][0]["ranks"][0]
    alone_s = rank["step_s"] / rank["step_slowdown"]
    assert details["diagnosis"]["cores_per_gpu"] == pytest.approx(rank["cpu_s"] / alone_s)
