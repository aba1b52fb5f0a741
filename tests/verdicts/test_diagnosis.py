"""The diagnosis's rules, on fixed figures and on trials that bench and watch recorded."""

import itertools
import json
from pathlib import Path

import pytest

from harness.evidence.timing import LoaderSettings
from harness.results.result import Trial
from harness.verdicts.speed import conclude
from tests.verdicts.fixed_figures import fixed_trial

OPAQUE = {"runs_user_code": True, "as_is": True}
DATA_LOADER = OPAQUE | {"workers": 2, "persistent": False}
BUILT_IN = {"workers": 2}
ON_GPU = BUILT_IN | {"device": "cuda", "layout": "source"}
SHARED = {"cores_used": 0.4, "ranks": [{"lost_cpu_s": 0.6}]}


def diagnosed(loader, **figures):
    return conclude([fixed_trial(**figures)], LoaderSettings(**{"device": "cpu"} | loader))


# At 200 samples a second, 10 ms for each keeps two workers busy.
@pytest.mark.parametrize(
    ("loader", "figures", "bottleneck", "advice"),
    [
        (DATA_LOADER, {"ms": {"blocked": 10}}, "read", "Set num_workers=8"),
        (BUILT_IN, {"ms": {"blocked": 10}}, "read", "Set backend.workers=8"),
        (DATA_LOADER, {"ms": {"transform": 10}, "cores_used": 2}, "transform", "Add cores"),
        (DATA_LOADER | {"workers": 0}, {"ms": {"transform": 5}}, "transform", "num_workers=2"),
        (DATA_LOADER, {"ms": {"collate": 10}}, "collate", "No single change"),
        (ON_GPU, {"ms": {"decode": 9, "read": 1}, "cores_used": 2}, "decode", "dali_gpu"),
        (BUILT_IN, {"ms": {"decode": 10}, "cores_used": 0.6}, "decode", "No single change"),
        (BUILT_IN, {"ms": {"read": 10}, "cores_used": 2}, "read", "Add cores"),
        (BUILT_IN, {"ms": {"blocked": 2}}, "read", "often idle"),
        # The step's thread takes the core that the loader leaves.
        (BUILT_IN | {"workers": 1}, {"ms": {"decode": 5, "step": 5}}, "decode", "Add cores"),
        (BUILT_IN | {"workers": 1}, {"ms": {"decode": 5}} | SHARED, "decode", "backend.workers=2"),
        (OPAQUE, SHARED | {"cores_used": 0.2}, "transform", "more processes"),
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
        (DATA_LOADER, {"ms": {"blocked": 5, "collate": 4.5}}, "unknown", "workers="),
        (BUILT_IN, {"ms": {"blocked": 5, "collate": 4.5}}, "read", "workers="),
        (DATA_LOADER, {"ms": {"transform": 1}}, "unknown", "No single change"),
        (BUILT_IN, {}, "unknown", "backend=torch_loader"),
        (
            BUILT_IN | {"dali_reads": True},
            {"ms": {"main_transfer": 1}},
            "unknown",
            "backend=torch_loader",
        ),
        (DATA_LOADER, {"ms": {"blocked": 1}, "starting_s": 0.5}, "startup", "persistent_workers"),
        (BUILT_IN, {"ms": {"blocked": 1}, "starting_s": 0.5}, "startup", "longer epochs"),
        (BUILT_IN, {"ms": {"blocked": 1}, "starting_s": 0.6}, "startup", "with more data"),
        (DATA_LOADER, {"ms": {"blocked": 10}, "starting_s": 0.45}, "read", "workers="),
        (BUILT_IN, {"ms": {"transform": 9}, "starting_s": 0.93}, "startup", "longer epochs"),
        (BUILT_IN, {"starting_s": 0.93, "utilization": 0.99}, "startup", "longer epochs"),
        (
            DATA_LOADER,
            {"ms": {"blocked": 4, "handover": 0.8}, "utilization": 0.8},
            "transfer",
            "More workers won't help",
        ),
        # Busy workers hand their batches over late, because their work holds the GIL.
        (
            DATA_LOADER,
            {"ms": {"collate": 9, "handover": 0.9}, "utilization": 0.8},
            "collate",
            "No single change",
        ),
        (
            DATA_LOADER,
            {"ms": {"blocked": 9, "handover": 0.2}, "utilization": 0.8},
            "read",
            "workers=",
        ),
        (DATA_LOADER, {"ms": {"blocked": 10}, "utilization": 0.96}, "none", "Nothing"),
        (DATA_LOADER, {"ms": {"blocked": 10}, "utilization": 0.94}, "read", "workers="),
        (OPAQUE, {"cores_used": 0.1}, "read", "more reads in flight"),
        (OPAQUE | {"device": "cuda"}, {"cores_used": 0.1}, "unknown", "data.target"),
        (OPAQUE, {"cores_used": 0.5}, "unknown", "data.target"),
        (OPAQUE, {"cores_used": 0.9}, "transform", "more processes"),
    ],
)
def test_the_figures_name_the_bottleneck(loader, figures, bottleneck, advice):
    conclusion = diagnosed(loader, **figures)
    assert conclusion.bottleneck == bottleneck, conclusion.diagnosis
    assert advice in conclusion.diagnosis.advice


@pytest.mark.parametrize("stage", ["blocked", "read", "decode", "transform", "collate"])
@pytest.mark.parametrize("workers", [0, 1, 2, 4])
def test_advice_agrees_with_the_figures_and_the_machine(stage, workers):
    for cores_used, lost_s in itertools.product((0.6, 2), (0, 1)):
        figures = {"ms": {stage: 5 * max(1, workers)}, "ranks": [{"lost_cpu_s": lost_s}]}
        diagnosis = diagnosed({"workers": workers}, cores_used=cores_used, **figures).diagnosis
        advice = diagnosis.advice
        assert "gpu" not in advice.lower()
        assert "add cores" not in advice.lower() or cores_used == 2
        assert diagnosis.more_workers == advice.startswith("Set backend.workers")


def test_workers_that_are_never_busy_count_as_idle():
    trial = fixed_trial(ms={"transform": 10})
    trial.amounts["busy_ns"] = 0
    conclusion = conclude([trial], LoaderSettings(**DATA_LOADER))
    assert (conclusion.bottleneck, conclusion.diagnosis.workers_busy) == ("unknown", 0)


def test_a_slowed_step_is_named_and_its_time_alone_counts():
    ranks = [{"step_s": 0.96, "step_slowdown": 1.6}]
    ms = {"transform": 1.5, "blocked": 3, "step": 3}  # it is blocked while the step has the GIL
    conclusion = diagnosed({"workers": 0}, ms=ms, cores_used=0.3, utilization=0.6, ranks=ranks)
    diagnosis = conclusion.diagnosis
    assert (conclusion.bottleneck, diagnosis.stage_ms) == ("transform", {"transform": 1.5})
    assert diagnosis.evidence.endswith("the step takes 1.60× as long as it does alone")
    assert (diagnosis.more_workers, diagnosis.cores_per_gpu) == (True, pytest.approx(0.5))


@pytest.mark.parametrize(
    ("waits_s", "work_ms", "bottleneck"),
    [
        ((0.05, 0.95), (1, 20), "straggler"),
        ((0.05, 0.95), (None, None), "straggler"),
        ((0.05, 0.95), (10, 11), "read"),  # of two equal ranks, one may do all the waiting
        ((0.6, 0.9), (1, 20), "read"),
        ((0.01, 0.04), (1, 20), "read"),
    ],
)
def test_a_straggler_waits_longer_and_works_slower(waits_s, work_ms, bottleneck):
    ranks = [{"wait_s": s, "work_ms": ms} for s, ms in zip(waits_s, work_ms, strict=True)]
    conclusion = diagnosed(DATA_LOADER, ms={"blocked": 10}, ranks=ranks)
    assert conclusion.bottleneck == bottleneck
    assert ("rank 1 on node1" in conclusion.diagnosis.advice) == (bottleneck == "straggler")


def test_the_evidence_gives_the_figures():
    figures = {"ms": {"decode": 6, "blocked": 2}, "cores_used": 1.2, "utilization": 0.4}
    diagnosis = diagnosed(BUILT_IN, **figures).diagnosis
    assert diagnosis.evidence == (
        "decoding takes 6 of a sample's 8 ms; the workers are busy 80% of the time; the loader "
        "uses 1.2 of 2 cores"
    )
    assert diagnosis.stage_ms == {"read": 2, "decode": 6}
    assert diagnosis.cores_per_gpu == pytest.approx(3)


def test_a_straggler_is_named_by_its_rank_where_only_some_ranks_have_the_loader():
    trial = fixed_trial(ms={"blocked": 10}, ranks=[{"wait_s": 0.05}, {"wait_s": 0.95}])
    trial.ranks[1].rank = 4
    conclusion = conclude([trial], LoaderSettings(**DATA_LOADER))
    assert (conclusion.bottleneck, conclusion.straggler.rank) == ("straggler", 4)


def recorded(case, task):
    """Return the conclusion from what a task stored of a loader with one planted cause."""
    stored = json.loads((Path(__file__).parent / f"recorded/{case}.json").read_text())[task]
    loader = LoaderSettings(**OPAQUE, **stored["loader"], is_watched=task == "watch")
    return conclude([Trial(**stored["trial"])], loader)


PLANTED = {
    "fed": "none",
    "many_tensors": "transfer",
    "slow_collate": "collate",
    "slow_rank": "straggler",
    "slow_read": "read",
    "slow_transform": "transform",
    "worker_restarts": "startup",
}


@pytest.mark.parametrize(("case", "bottleneck"), PLANTED.items())
def test_bench_and_watch_blame_the_planted_cause(case, bottleneck):
    bench, watch = recorded(case, "bench"), recorded(case, "watch")
    assert bench.bottleneck == watch.bottleneck == bottleneck
    assert bench.diagnosis.more_workers == watch.diagnosis.more_workers


def test_a_watched_job_gets_no_advice_about_a_window():
    rough = [fixed_trial(steps=3)]
    assert "Raise measure.seconds" in conclude(rough, LoaderSettings()).caveats[0]
    assert not conclude(rough, LoaderSettings(is_watched=True)).caveats
