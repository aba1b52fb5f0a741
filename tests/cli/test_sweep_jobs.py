"""Which stored result a sweep takes for one of its jobs."""

import shutil

import pytest

from harness.cli.sweep_jobs import _is_same_job
from harness.config.compose import compose_node, resolved
from harness.results.details import SweepJob
from harness.results.reading import read_result
from harness.results.result import Result
from harness.results.settings import flatten, job_key
from tests.compatibility.samples import FORMATS, make_older


def config_of(overrides):
    return resolved(compose_node([each for each in overrides if "hydra" not in each]))


def is_same_job(then, now):
    stored = Result(overrides=then, config=config_of(then))
    key = job_key(flatten(stored.config), then, 1)
    stored.details.sweep = SweepJob(name="sweep", label="", job_key=key)
    return _is_same_job(stored, config_of(now), now, set())


@pytest.mark.parametrize(
    "change",
    [
        "audit.simulate_ranks=4",
        "audit.strict=true",
        "scan.decode=false",
        "tune.budget_s=5",
        "watch.steps=5",
        "profile=true",
        "baseline=result.json",
        "cache_dir=/fast",
        "padding=repeat",
        "+hydra.job.env_set.THREADS=4",
    ],
)
def test_any_setting_that_can_change_the_result_makes_another_job(change):
    assert is_same_job([change], [change, "resume=true", "wandb.project=other", "parallel=2"])
    assert not is_same_job([], [change, "resume=true"])
    assert not is_same_job([change], [])


def test_only_a_resumed_job_may_have_another_time_limit():
    assert is_same_job([], ["measure.timeout_s=9", "resume=true"])
    assert not is_same_job([], ["measure.timeout_s=9"])


def test_a_job_under_a_launcher_with_other_ranks_is_another_job():
    settings = flatten(config_of([]))
    assert job_key(settings, [], 1) != job_key(settings, [], 2)


def test_typing_a_default_makes_no_other_job():
    assert is_same_job([], ["padding=short", "measure.step_ms=0"])


@pytest.mark.parametrize("sample", ["sweep-v1/0", "sweep-v1-in-turns/1", "results-v1/bench-custom"])
def test_a_job_that_was_stored_without_a_key_is_resumed(tmp_path, sample):
    shutil.copy(FORMATS / sample / "result.json", tmp_path)
    if "custom" in sample:  # it ran alone
        text = (tmp_path / "result.json").read_text()
        place = '"details": {"sweep": {"name": "a/b", "label": ""},'
        (tmp_path / "result.json").write_text(text.replace('"details": {', place))
    else:
        make_older(tmp_path / "result.json")
    stored = read_result(tmp_path / "result.json")

    def matches(*changes):
        typed = [*stored.overrides, *changes]
        return _is_same_job(stored, config_of(typed), typed, set())

    assert matches("resume=true")
    assert not matches("resume=true", "seed=77")
