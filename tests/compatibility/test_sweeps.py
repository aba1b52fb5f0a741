"""A stored sweep goes on with `resume=true`, and its finished job is left as it is."""

import shutil

import pytest

from tests.compatibility.samples import FORMATS, changed_types, make_older, read_sample
from tests.support.command import run

FINISHED = read_sample("sweep-v1/0/result.json")
SETTINGS = [override for override in FINISHED["overrides"] if not override.startswith("seed=")]


@pytest.fixture
def sweep(folder):
    """Copy the stored sweep to the folder that the command writes to."""
    return shutil.copytree(FORMATS / "sweep-v1", folder / "out")


def resume(sweep, *overrides):
    """Resume the sweep, check that job 0 is untouched, and return all results."""

    def files_of_first_job():
        return {path: path.read_bytes() for path in (sweep / "0").rglob("*") if path.is_file()}

    before = files_of_first_job()
    command = run(sweep.parent, "--multirun", *SETTINGS, *overrides, "resume=true")
    assert files_of_first_job() == before
    return command.results


@pytest.mark.slow
def test_a_half_finished_sweep_runs_only_its_other_job(sweep):
    results = resume(sweep, "seed=1,2")
    assert [(job["config"]["seed"], job["status"]) for job in results] == [(1, "ok"), (2, "ok")]
    assert not changed_types(FINISHED, results[1])
    assert (sweep / "report.html").is_file() and (sweep / "report.csv").is_file()


@pytest.mark.slow
def test_a_job_is_kept_after_keys_are_added_and_modules_move(sweep):
    make_older(sweep / "0/result.json")
    assert len(resume(sweep, "seed=1")) == 1


@pytest.mark.slow
def test_a_job_that_changes_an_added_key_is_another_job(sweep):
    make_older(sweep / "0/result.json")
    _, added = resume(sweep, "seed=1", "drop_last=false,true")
    assert added["config"]["drop_last"] is True


@pytest.mark.slow
def test_a_stored_baseline_is_checked_by_a_job_of_its_own(sweep):
    # The baseline's interval starts at 0, so no run is slower.
    _, checked = resume(sweep, "seed=1", f"baseline={FORMATS / 'results-v1/bench'}")
    assert checked["details"]["baseline"]["slower"] is False


@pytest.mark.parametrize("repeats", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_sweep_in_turns_keeps_its_repeats_and_the_defaults_that_it_began_with(folder, repeats):
    shutil.copytree(FORMATS / "sweep-v1-in-turns", folder / "out")
    stored = [read_sample(f"sweep-v1-in-turns/{job}/result.json") for job in (0, 1)]
    changed = ("backend.workers=", "measure.repeats=")
    settings = [word for word in stored[0]["overrides"] if not word.startswith(changed)]
    grid = "backend.workers=0,1", f"measure.repeats={repeats}", "resume=true"
    command = run(folder, "--multirun", *settings, *grid)
    assert ("2 of 2 jobs are already finished" in command.output) == (repeats == 2)
    assert [len(job["trials"]) for job in command.results] == [repeats, repeats]
    assert [job["config"]["padding"] for job in command.results] == ["mask", "mask"]
    if repeats == 2:
        assert command.results == stored
