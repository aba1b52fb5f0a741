"""Each cause's rule and gain, on written evidence."""

import random

import pytest

from harness.evidence.profile import BatchSize, Decoded, Frame, Profile, Resized, Stack, Threads
from harness.evidence.timing import LoaderSettings
from harness.results.details import SlowSample, Stall
from harness.verdicts.speed import conclude
from tests.verdicts.fixed_figures import fixed_trial

BUSY = {"ms": {"transform": 10}, "cores_used": 2}  # two workers fill two cores, at 200 a second
RESTARTING = {"ms": {"transform": 0.1}, "starting_s": 0.5, "turnover_s": 0.1}
PHOTO = {
    "decoded": [Decoded("Pillow", 4000, 3000, True, 10**6)],
    "resized": [Resized(4000, 3000, 224, 224)],
}
STALL = Stall(at_s=12, time="2026-01-01T00:00:12", seconds=0.5, lost_s=0.5, rank=0, ranks=1)


def at(line, share, *library_files, **facts):
    frames = [Frame("/job/data.py", line, "Data.__getitem__", "user")]
    frames += [Frame(f"/env/site-packages/{file}", 1, "call", "library") for file in library_files]
    return Stack(tuple(frames), round(share * 1e9), **facts)


def causes(figures, stacks=(), seen=None, loader=None, utilization=0.1, **more):
    settings = {"workers": 2, "persistent": False, "runs_user_code": True, "as_is": True}
    profile = Profile(list(stacks), looks=1000, **seen or {})
    trial = fixed_trial(**figures, utilization=utilization)
    settings = LoaderSettings(**settings | {"device": "cpu"} | (loader or {}))
    return conclude([trial], settings, lambda ranks: profile, **more).causes


DECODING = [at(3, 0.7, "PIL/ImageFile.py"), at(4, 0.3, "PIL/Image.py", callee="resize")]
SPREAD = [at(line, 0.1) for line in range(10)]
CASES = {
    "few_workers": (
        lambda: causes({"ms": {"transform": 4.5}}, SPREAD, loader={"workers": 0}),
        5 / 2.25,
        "num_workers=2",
    ),
    "few_cores": (lambda: causes(BUSY, SPREAD, utilization=0.5), 2, "each rank 4"),
    "few_cores, pinned": (
        lambda: causes({"ms": {"transform": 5}}, SPREAD, {"pinned": {0: 2}}),
        2,
        "sched_setaffinity",
    ),
    "worker_restarts": (
        lambda: causes(
            {"ms": {"transform": 0.1}, "starting_s": 0.5, "turnover_s": 0.1}, utilization=0.5
        ),
        2,
        "persistent_workers=True",
    ),
    "slow_storage": (
        lambda: causes({"ms": {"blocked": 10}, "cores_used": 0}, [at(3, 1, state="blocked")]),
        4,
        "data.py:3",
    ),
    "slow_code": (
        lambda: causes(BUSY, [at(5, 0.8, transform="Blur"), at(6, 0.2)]),
        5,
        "Blur takes 8",
    ),
    "slow_code, before shrinking": (
        lambda: causes(
            BUSY,
            [at(5, 0.8, transform="Blur"), at(6, 0.2)],
            {"sizes": {"Blur": ("448×448", "448×448")}, "resized": [Resized(448, 448, 224, 224)]},
        ),
        2.5,
        "Shrink first",
    ),
    "large_images": (lambda: causes(BUSY, DECODING, PHOTO), 3.77, 'draft("RGB", (448, 448))'),
    "video_seeking": (
        lambda: causes(BUSY, [at(3, 0.5, "decord/video_reader.py"), *SPREAD[:5]]),
        1.94,
        "data.layout",
    ),
    "row_formatting": (
        lambda: causes(BUSY, [at(3, 1, "datasets/formatting/formatting.py", callee="to_pydict")]),
        5,
        "with_format",
    ),
    "slow_collate": (
        lambda: causes(BUSY, [at(9, 0.5, is_collating=True), *SPREAD[:5]]),
        1.94,
        "data.py:9",
    ),
    "large_batches": (
        lambda: causes(
            BUSY,
            [at(9, 1, is_collating=True, callee="stack")],
            {"batches": [BatchSize(154 * 10**6, 385 * 10**5, 1, "float32")]},
        ),
        4,
        "154 MB of float32",
    ),
    "too_many_threads": (
        lambda: causes(BUSY, SPREAD, {"threads": [Threads(16, 3, 1, 16)]}),
        None,
        "cv2.setNumThreads(0)",
    ),
    "slow_samples": (
        lambda: causes(
            {"ms": {"transform": 4}, "cores_used": 0.8},
            SPREAD,
            utilization=0.5,
            slow_samples=[SlowSample(index=index, ms=90, rank=0) for index in (7, 8, 9)],
        ),
        2,
        "index 7 (90.0 ms)",
    ),
    "garbage_collection": (
        lambda: causes(BUSY, [at(3, 0.5, state="gc"), *SPREAD[:5]]),
        2,
        "gc.freeze()",
    ),
    "slow_rank": (
        lambda: causes(
            {
                "ms": {"transform": 6},
                "ranks": [{"wait_s": 0.05, "work_ms": 2}, {"wait_s": 0.6, "work_ms": 10}],
            },
            utilization=0.4,
        ),
        2.5,
        "Rank 1 on node1",
    ),
    "stall": (
        lambda: causes(
            {"ms": {"blocked": 3, "transform": 1}, "cores_used": 0.2},
            [at(3, 0.75, state="blocked", batch="unusual"), at(4, 0.25)],
            utilization=0.5,
            stalls=[STALL],
        ),
        2,
        "0.50 s (data.py:3)",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_planted_cause_comes_first_with_its_gain_and_its_cure(case):
    find, gain, words = CASES[case]
    best = find()[0]
    assert best.cause == case.partition(",")[0]
    assert best.gain == (gain and pytest.approx(gain, rel=0.03))
    assert words in f"{best.message} {best.code}"


@pytest.mark.parametrize(
    "seen",
    [
        {"resized": []},
        {"resized": [Resized(256, 256, 224, 224)]},
        {"cropped": [Resized(4000, 3000, 128, 128)]},
        {"kept_pixels": 512 * 512},
    ],
    ids=["no resizing", "a small box", "a crop beside the thumbnail", "a slice beside it"],
)
def test_a_crop_at_full_resolution_is_never_told_to_decode_less(seen):
    found = causes(BUSY, DECODING, PHOTO | seen)
    assert found and "large_images" not in [each.cause for each in found]


def test_a_picture_that_is_no_jpeg_gets_smaller_copies_in_place_of_draft():
    seen = PHOTO | {"decoded": [Decoded("Pillow", 4000, 3000, False, 10**7)]}
    best = causes(BUSY, DECODING, seen)[0]
    assert (best.cause, best.code) == ("large_images", None) and "side of 448" in best.cure


def test_waiting_for_a_producer_thread_is_not_blamed_on_storage():
    stacks = [at(3, 1, "queue.py", state="blocked")]
    assert causes({"ms": {"blocked": 4.5}, "cores_used": 0}, stacks, loader={"workers": None}) == []


def test_no_gain_exceeds_a_perfect_loaders_and_a_fed_step_has_no_cause():
    rng = random.Random(0)
    for _ in range(300):
        utilization = rng.uniform(0.05, 1)
        ms = {name: rng.uniform(0, 12) for name in ("transform", "blocked", "collate", "handover")}
        stacks = [*DECODING, at(7, rng.random(), state="blocked"), at(8, rng.random(), state="gc")]
        figures = {"ms": ms, "cores_used": rng.uniform(0, 2)}
        found = causes(figures, stacks, PHOTO, {"workers": rng.randrange(5)}, utilization)
        assert all(1.04 <= each.gain <= 1 / utilization for each in found)
        assert utilization < 0.95 or not found


def test_a_few_large_pictures_among_small_ones_are_named():
    seen = {"decoded": [Decoded("Pillow", 400, 300, True, 10**4)], "costly_size": (3000, 2000)}
    best = causes(BUSY, DECODING, seen | {"resized": [Resized(400, 300, 341, 256)]})[0]
    assert best.cause == "large_images" and "decode 3000×2000 and keep 341×256" in best.message


def test_workers_that_queue_for_a_lock_are_not_told_to_multiply():
    stacks = [
        at(2, 0.5, "multiprocessing/synchronize.py", state="blocked"),
        at(3, 0.5, state="blocked"),
    ]
    best = causes({"ms": {"blocked": 10}, "cores_used": 0}, stacks)[0]
    assert (best.place, best.code, best.gain) == ("data.py:2", None, 2)
