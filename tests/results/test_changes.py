"""What changed between two watched runs, and what must not be called a change."""

import numpy as np
import pytest

from harness.results.baseline import load_baseline
from harness.results.changes import changes_between, is_loader_slower
from harness.results.command import is_one_script
from harness.results.reading import read_result
from harness.system.errors import InputError
from tests.support.results import write_result
from tests.support.watched import DECODE, FLIP, STORED, watched, write_watched


@pytest.fixture
def between(tmp_path):
    def compare(before, after):
        return changes_between(watched(tmp_path, **before), watched(tmp_path, **after))

    return compare


def setting(*keys, value):
    def edit(result):
        node = result
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = value

    return {"edit": edit}


@pytest.mark.parametrize(
    ("after", "verdict", "loader_ratio", "fails"),
    [
        ({"wait_ms": 5}, "faster", 2, False),
        ({"wait_ms": 80}, "slower", 0.5, True),
        ({"wait_ms": 33}, "undecided", 50 / 53, False),  # within the drift between runs
        ({"wait_ms": 0, "step_ms": 100}, "slower", 1, False),  # a larger model
        ({"wait_ms": 45, "step_ms": 5}, "undecided", 1, False),  # a faster step waits more
        ({"wait_ms": 60, "step_ms": 40}, "slower", 1, False),  # a slower machine
        ({"wait_ms": 80, "paces": (1, 1)}, "undecided", 0.5, False),  # too short for a range
        ({"wait_ms": 80, "wait_share": None}, "slower", None, False),
    ],
)
def test_only_a_sure_loss_to_waiting_fails(between, after, verdict, loader_ratio, fails):
    changes = between({}, after)
    assert (changes.verdict, changes.loader_ratio) == (verdict, pytest.approx(loader_ratio))
    assert is_loader_slower(changes, 0.05) is fails


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (setting("details", "batch_size", value=8), "batch size changed from 32 to 8"),
        (setting("env", "world_size", value=2), "ranks went from 1 to 2"),
        (setting("env", "gpus", value=["H100"]), "other CPUs"),
        (setting("status", value="failed"), "later run did not end well"),
    ],
)
def test_the_loader_is_not_blamed_if_more_changed(between, change, words):
    changes = between({}, {"wait_ms": 80, **change})
    assert words in changes.cautions[0]
    assert changes.loader_ratio is None and not is_loader_slower(changes, 0.05)


def test_a_shared_machine_may_explain_a_loss(between):
    busy = setting("trials", 0, "ranks", 0, "lost_cpu_s", value=40)  # of 2 cores for 40 s
    changes = between({}, {"wait_ms": 80, **busy})
    assert changes.verdict == "undecided" and "50% of the cores" in changes.cautions[0]


def test_start_up_and_validation_are_no_noise(between):
    paces = (0, 0, 0.3, *[1] * 20, *[0.01] * 10, *[1] * 20)
    assert between({"paces": paces}, {"wait_ms": 20, "paces": paces}).verdict == "faster"


def test_one_stall_is_no_sure_loss(between):
    def stall(result):  # in the last third, and the rest is as fast as before
        result["trials"][0]["timeline"] |= {
            "samples_per_s": [640] * 40 + [2] * 20,
            "wait_ms": [30] * 40 + [16_000] * 20,
        }

    assert between({}, {"wait_ms": 55, "edit": stall}).verdict == "undecided"


def test_equal_runs_are_seldom_called_different(tmp_path):
    random = np.random.default_rng(0)

    def noisy():  # each run drifts by 4%, and its pace wanders by 15%
        paces = np.exp(np.convolve(random.normal(0, 0.15 / 8**0.5, 67), np.ones(8), "valid"))
        slowdown = random.lognormal(0, 0.04) / paces.mean()
        return watched(tmp_path, 30 * slowdown, 20 * slowdown, paces=list(paces / paces.mean()))

    verdicts = [changes_between(noisy(), noisy()).verdict for _ in range(200)]
    assert verdicts.count("undecided") >= 190


@pytest.mark.parametrize("command", ["python train.py --fast", "python train_fixed.py"])
def test_lines_are_matched_by_their_text(between, command):
    lines = [(23, 2.0, DECODE), (19, 1.1, FLIP), (20, 3.0, "image = blur(image)")]
    changes, file = between({}, {"lines": lines, "command": command}), command.split()[1]
    assert [(each.names, each.ms, each.is_clear) for each in changes.lines] == [
        (("train.py:19", f"{file}:23"), (8, 2), True),
        ((None, f"{file}:20"), (None, 3), True),
        (("train.py:20", f"{file}:19"), (1, 1.1), False),
    ]
    assert changes.transforms[0].ms == (8, 2)
    assert any("scripts differ" in each for each in changes.cautions) is (file != "train.py")


def test_a_run_without_lines_has_not_lost_them(between):
    assert between({}, {"lines": []}).lines == []


RANDOM, ORDER = "same_random_across_workers", "same_order_every_epoch"


@pytest.mark.parametrize(
    ("kind", "without", "why"),
    [
        (RANDOM, {}, None),
        (RANDOM, {"workers": 0}, "too few workers"),
        (ORDER, {"workers": 0}, None),
        (ORDER, {"epochs": 1}, "ended too soon"),
        (ORDER, setting("audit", "not_checked", value=[ORDER]), "did not check"),
        ("missing", {"epochs": 1, "verdict": "partial", "seconds": 1}, "ended too soon"),
        ("missing", {"verdict": "unchecked"}, "did not check"),
        ("value_range", {"fields": []}, "did not check"),
        ("replayed_batches", {"epochs": 1}, None),
    ],
)
def test_a_finding_comes_or_goes_only_if_both_runs_could_show_it(between, kind, without, why):
    (went,) = between({"findings": [kind]}, without).findings
    (came,) = between(without, {"findings": [kind]}).findings
    assert (went.state, came.state) == (("unchecked", "found") if why else ("gone", "new"))
    assert why in went.why if why else went.why is None


def test_a_fault_between_ranks_needs_ranks(between):
    (change,) = between({"findings": ["duplicated"], "ranks": 2}, {}).findings
    assert "too few ranks" in change.why


@pytest.mark.parametrize(("count", "state"), [(1, "unchecked"), (10, "gone")])
def test_a_rare_nan_may_have_been_missed(between, count, state):
    found = {"findings": ["not_finite"], **setting("audit", "findings", 0, "count", value=count)}
    assert between(found, {}).findings[0].state == state


def test_a_finding_belongs_to_its_loader(between):
    def in_validation(result):
        loaders = result["details"]["watch"]["loaders"]
        loaders.append(loaders[0] | {"number": 1, "is_evaluation": True})
        result["audit"]["findings"][0]["message"] = "In loader 1: It repeats."

    both = {"findings": ["duplicated"], "edit": in_validation}
    changes = between(both, {"findings": ["duplicated"]}).findings
    assert [(each.state, each.loader) for each in changes] == [("new", None), ("unchecked", 1)]
    assert [(each.state, each.loader) for each in between(both, both).findings] == [("stays", 1)]


def test_the_last_releases_watch_is_a_baseline(tmp_path):
    after = watched(tmp_path, findings=["not_finite", ORDER])
    changes = load_baseline(str(STORED), for_watch=True).judge_watch(after, 0.05).details["changes"]
    assert changes.ratio == pytest.approx(640 / 346.96, 0.001) and changes.lines == []
    assert {each.kind: each.state for each in changes.findings} == {
        ORDER: "new",
        "not_finite": "found",
    }
    assert is_one_script(read_result(STORED), after)


def test_a_watch_and_a_benchmark_are_no_baselines_for_each_other(tmp_path):
    failed = write_watched(tmp_path / "watch", **setting("audit", "verdict", value="fail"))
    assert load_baseline(str(failed), for_watch=True).result.audit.verdict == "fail"
    with pytest.raises(InputError, match="is of a watched job"):
        load_baseline(str(STORED))
    with pytest.raises(InputError, match="holds no watched loader"):
        load_baseline(str(write_result(tmp_path)), for_watch=True)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("python train.py 0", "torchrun --nproc-per-node 2 ./train.py 2", True),
        ("python -m pkg.train --a", "python -m pkg.train --b", True),
        ("python a/train.py", "python b/train.py", False),
        ("make train", "make evaluate", False),
    ],
)
def test_a_script_is_known_without_its_launcher_and_arguments(tmp_path, first, second, is_same):
    assert is_one_script(*(watched(tmp_path, command=each) for each in (first, second))) is is_same
