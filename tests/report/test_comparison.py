from pathlib import Path

import pytest

import harness
from harness.report.comparison import compare
from harness.report.doubts import DOUBTS
from harness.report.shareable import shareable_comparison
from harness.results.reading import read_results
from tests.support.results import write_job, write_result, write_watched, write_watched_jobs

SWEEP = {"details__sweep": {"name": "day/sweep", "label": ""}}
IN_TURNS = {"details__sweep": SWEEP["details__sweep"] | {"looks": 6}, "rounds": [0, 1, 2]}


def compared(folder, *runs):
    for number, changes in enumerate(runs):
        workers = {"config__backend__workers": number, "details__workers": number}
        overrides = {"overrides": ["data.path='/videos'", f"backend.workers={number}"]}
        alone = {"details__sweep": None}
        write_result(folder / str(number), **workers | overrides | alone | changes)
    return compare(*read_results([folder]))


def users_loader(target, shape="float32[4, 3]", **arguments):
    details = {"as_is": True, "loader": "DataLoader", "batch_size": 4, "workers": 1}
    details |= {"batch_shapes": {"x": shape}, "data_fingerprint": None, "sample_unit": None}
    config = {"config__data": {"name": "custom", "target": target, "args": arguments}}
    return config | {f"details__{key}": value for key, value in details.items()}


@pytest.mark.parametrize(
    ("runs", "answer"),
    [
        ([{}], "backend=torch_loader delivers 100 clips/s, with no other run"),
        ([{}, {"rate": 125}], "workers=1 wins at 125 clips/s, 1.25× the rate of backend.workers=0"),
        (
            [{"rates": [259, 200, 379]}, {"rates": [51, 50, 46]}],
            "backend.workers=0 wins at 279 clips/s, 5.7× the rate of backend.workers=1 (95% "
            "interval 3.4–9.6×, 3 repeats not in turns).",
        ),
        ([{"rates": [38, 95.4]}, {"rates": [38.9, 39.1]}], "Undecided: backend.workers=0 leads"),
        (
            [{}, {"rate": 101}, {"rate": 50}],
            "backend.workers=1 (101 clips/s) and backend.workers=0 are the same, within 5% at 95% "
            "confidence; backend.workers=2 is slower, at 0.50× that rate.",
        ),
        (
            [{"rate": 110, "margin": 0.5}, {"rate": 105}, {}],
            "not in turns), and backend.workers=2 may be as fast too.",
        ),
        ([{"margin": None}, {"rate": 150, "margin": None}], "one repeat gives no interval"),
        ([{}, {"rate": 80, "details__workers": 0}], "2 runs of one setting deliver 80.0 to 100"),
        ([{"status": "failed", "error": "x"}], "No run finished"),
        ([{"audit__verdict": "fail"}], "Every run failed its audit"),
    ],
)
def test_the_answer(tmp_path, runs, answer):
    (sentence,) = compared(tmp_path, *runs).answers
    assert answer in sentence


@pytest.mark.parametrize(
    ("runs", "headline"),
    [
        ([{}, {"rate": 750}], "backend.workers=1 wins, 7.5× as fast as the next"),
        ([{}, {"rate": 125}], "backend.workers=1 wins, 25% faster than the next"),
        (
            [{"rate": 110, "margin": 0.5}, {}],
            "Undecided: backend.workers=0 leads, 10% faster than the next",
        ),
        (
            [{"margin": None}, {"rate": 300, "margin": None}],
            "Undecided: backend.workers=1 leads, 3.0× as fast as the next",
        ),
        ([{}, {"rate": 101}], "backend.workers=1 ties with 1 other run, within 5%"),
        (
            [{"config__seed": f"{n}" * 99, "details__workers": 0, "rate": 9 / n} for n in (1, 2)],
            "Run 0 wins, 2.0× as fast as the next",
        ),
    ],
)
def test_the_headline_is_short_and_has_the_margin(tmp_path, runs, headline):
    assert compared(tmp_path, *runs).groups[0].answer.headline == headline


def test_watched_jobs_are_listed_by_their_time_lost_and_none_is_best(tmp_path):
    comparison = compare(*read_results([write_watched_jobs(tmp_path)]))
    (group,) = comparison.groups
    assert [(run.label, run.verdict, run.why_not_ranked) for run in group.runs] == [
        ("python crashes.py", None, "failed"),
        ("python slow.py", None, "watched"),
        ("python fed.py", None, "watched"),
    ]
    assert comparison.answers == [
        "python crashes.py waits for data 78% of the time. That is the most of 3 watched jobs, of "
        "which 2 lose over 5%."
    ]


def test_watched_runs_of_one_command_are_still_ranked(tmp_path):
    for name in "ab":
        write_watched(tmp_path / name, "train.py", 0.3)
    assert [run.place for run in compare(*read_results([tmp_path])).runs] == [1, 2]


def test_a_run_that_is_undecided_in_its_sweep_is_not_slower_beside_its_leaders_twin(tmp_path):
    for number, rates in enumerate([[100, 104, 96], [92, 88, 90], [50, 54, 46], [40, 36, 44]]):
        write_job(tmp_path / "sweep" / str(number), rates, workers=number)
    write_result(tmp_path / "again", rates=[101, 102, 100], details__sweep=None)
    for folder in (tmp_path / "sweep", tmp_path):
        verdicts = [run.verdict for run in compare(*read_results([folder])).runs]
        assert verdicts[-3:] == ["undecided", "slower", "slower"]
    write_result(tmp_path / "far better", rate=900, details__sweep=None)
    second = compare(*read_results([tmp_path])).runs[-3]
    assert (second.verdict, second.verdict_in_sweep) == ("slower", "undecided")


@pytest.mark.parametrize("doubt", DOUBTS, ids=lambda doubt: doubt.name)
def test_each_doubt_is_a_warning_that_a_run_can_give(doubt):
    sources = (p for p in Path(harness.__file__).parent.rglob("*.py") if p.name != "doubts.py")
    assert any(doubt.phrase in path.read_text("utf-8") for path in sources)


def test_a_warning_that_undermines_the_answer_stands_beside_it(tmp_path):
    busy = {"warnings": ["The machine was shared: other programs took 1.1 of a rank's 2 cores"]}
    (group,) = shareable_comparison(compared(tmp_path, busy, busy, {"warnings": ["Odd."]})).groups
    assert group.doubts == [
        "Other programs took cores during 2 of 3 runs, which may have lowered the rate."
    ]


def test_a_run_that_failed_its_audit_never_wins(tmp_path):
    comparison = compared(tmp_path, {"rate": 900, "audit__verdict": "fail"}, {}, {"rate": 50})
    places = [(run.name, run.place, run.why_not_ranked) for run in comparison.runs]
    assert places == [("1", 1, None), ("2", 2, None), ("0", None, "failed its audit")]


@pytest.mark.parametrize(
    "change",
    [
        {"config__data__size": 112},
        {"config__data__dtype": "float32"},
        {"config__data__path": "/other", "details__data_fingerprint": "other"},
        {"details__data_fingerprint": "other"},
        {"config__measure__step_ms": 50.0},
    ],
    ids=str,
)
def test_different_work_is_never_ranked_together(tmp_path, change):
    comparison = compared(tmp_path, {}, {"rate": 900} | change)
    assert [run.place for run in comparison.runs] == [1, 1]
    assert len({group.title for group in comparison.groups}) == 2


def test_a_folder_and_its_shards_are_compared(tmp_path):
    folder = {"details__content_fingerprint": "same"}
    shards = folder | {
        "rate": 900,
        "details__data_fingerprint": "other",
        "config__data__path": "/s",
    }
    without_content_fingerprint = {"rate": 50}
    comparison = compared(tmp_path, folder, shards, without_content_fingerprint)
    assert [run.place for run in comparison.runs] == [1, 2, 3]


def test_two_copies_of_the_same_data_are_compared(tmp_path):
    comparison = compared(tmp_path, {}, {"rate": 900, "config__data__path": "/scratch"})
    assert [run.place for run in comparison.runs] == [1, 2]
    assert comparison.differing == ["data.path", "backend.workers"]


def test_runs_with_the_same_settings_are_told_apart_and_other_hardware_is_flagged(tmp_path):
    comparison = compared(tmp_path, {}, {"details__workers": 0, "env__usable_cores": 64})
    assert len({run.label for run in comparison.runs}) == 2
    assert "same CPU" in comparison.caveats[0]


def test_only_runs_that_took_turns_are_paired_and_the_rest_say_so(tmp_path):
    runs = {"rates": [100, 80, 60]}, {"rates": [80, 64.5, 48]}
    (paired,) = compared(tmp_path / "a", *(run | IN_TURNS for run in runs)).groups
    assert (paired.runs[1].verdict, paired.cautions, paired.more_repeats) == ("slower", [], None)
    (unpaired,) = compared(tmp_path / "b", *(run | SWEEP for run in runs)).groups
    assert unpaired.runs[1].verdict == "undecided" and "unpaired" in unpaired.cautions[0]
    copied_here = runs[1] | IN_TURNS | {"details__sweep": {"name": "another/sweep", "label": ""}}
    assert not compared(tmp_path / "c", runs[0] | IN_TURNS, copied_here).runs[1].ratio.paired


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        (IN_TURNS, ",2 measure.max_repeats=6 resume=true hydra.sweep.dir={}"),
        (SWEEP, ",2 measure.repeats=6 resume=true hydra.sweep.dir={}"),
        ({}, ""),
    ],
    ids=["in turns", "one after another", "separate runs"],
)
def test_an_undecided_verdict_gives_the_command_that_adds_repeats(tmp_path, kind, ending):
    runs = {"rates": [100, 130, 100]}, {"rates": [120, 90, 100]}, {"rate": 5}
    (group,) = compared(tmp_path, *(run | kind for run in runs)).groups
    start = "python -m harness --multirun data.path=/videos backend.workers=0,1"
    assert group.more_repeats == start + ending.format(tmp_path)


def test_versions_of_a_users_loader_are_ranked_together_only_in_a_sweep(tmp_path):
    runs = users_loader("/code/a.py:v1"), users_loader("/code/a.py:v2", "uint8[4, 3]", fast=True)
    assert len(compared(tmp_path / "apart", *runs).groups) == 2
    (group,) = compared(tmp_path / "sweep", runs[0] | SWEEP, runs[1] | SWEEP | {"rate": 300}).groups
    assert group.answer.sentence.startswith(
        "a.py:v2 wins at 300 samples/s, 3.0× the rate of a.py:v1"
    )
    assert "x is uint8[4, 3] in a.py:v2 and float32[4, 3] in a.py:v1" in group.cautions[-1]


def test_a_users_loader_shows_the_settings_that_it_ran_with(tmp_path):
    first, second = compared(tmp_path, users_loader("a.py:f"), users_loader("a.py:f", n=2)).runs
    assert (first.settings["batch_size"], first.settings["backend.workers"]) == (4, 1)
    assert "backend" not in first.settings and first.label == second.label == "a.py:f"


def test_advice_to_raise_the_workers_gives_way_to_what_the_sweep_measured(tmp_path):
    diagnosis = {"evidence": "", "advice": "Raise them.", "more_workers": True, "stage_ms": {}}
    diagnosis |= {"workers_busy": 1, "cores_used": 1, "cores_per_gpu": None}
    run = SWEEP | {"details__diagnosis": diagnosis}
    fewer, more = compared(tmp_path, run, run | {"rate": 80}).runs
    assert fewer.advice == (
        "This sweep measured backend.workers=1 at 0.80× this rate. Its best setting is this one."
    )
    assert more.advice is None
    undecided, _ = compared(tmp_path, run | {"margin": 0.5}, run | {"rate": 90}).runs
    assert undecided.advice.endswith(
        "0.90× this rate. It has not decided which setting is fastest."
    )
    assert fewer.result.details.diagnosis.advice == "Raise them."


def test_no_command_is_given_that_would_run_mixtures_of_two_runs_settings(tmp_path):
    other = {"overrides": ["data.path='/videos'", "backend.workers=1", "seed=5"], "config__seed": 5}
    (group,) = compared(tmp_path, {"margin": 0.5}, {"margin": 0.5, "rate": 90} | other).groups
    assert (group.runs[1].verdict, group.more_repeats) == ("undecided", None)


def test_a_failed_job_is_labelled_like_the_others_of_its_sweep(tmp_path):
    failed = {"status": "failed", "error": "x"} | SWEEP
    comparison = compared(tmp_path, SWEEP, SWEEP, failed, users_loader("a.py:f"))
    assert [run.label for run in comparison.unmeasured] == ["backend.workers=2"]


def test_a_copy_pays_for_itself_once_it_has_saved_its_build_time(tmp_path):
    for number, (name, rate, build_s) in enumerate([("source", 10, 0), ("jpeg", 50, 240)]):
        layout = {"name": name, "bytes": 3e9, "source_bytes": 2e9, "build_s": build_s}
        write_job(
            tmp_path / str(number),
            [rate] * 3,
            config__data__layout=name,
            details__samples=1000,
            details__layout=layout | {"psnr_db": 41},
        )
    (group,) = compare(*read_results([tmp_path])).groups
    assert group.layouts[0] == (
        "data.layout=jpeg: 3.00 GB (1.50× the source), built in 4.00 min, PSNR 41.0 dB; it pays "
        "for itself after 3.00 epochs."
    )


@pytest.mark.parametrize(
    ("available", "is_subset"), [("12 files", False), ("200 rows", False), ("1,000 files", True)]
)
def test_a_limit_that_leaves_nothing_out_is_no_subset(tmp_path, available, is_subset):
    comparison = compared(tmp_path, {"details__limit": 200, "details__available": available})
    assert any("subset" in caveat for caveat in comparison.caveats) == is_subset


@pytest.mark.parametrize(("rounds", "is_explained"), [([0, 1, 2], False), ([0, 1, 3], True)])
def test_a_ratio_that_the_rates_beside_it_do_not_give_is_explained(tmp_path, rounds, is_explained):
    (group,) = compared(
        tmp_path, IN_TURNS, IN_TURNS | {"rates": [50, 52, 20], "rounds": rounds}
    ).groups
    assert any("round by round" in caution for caution in group.cautions) == is_explained
