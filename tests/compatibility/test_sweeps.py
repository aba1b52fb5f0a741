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
    # The same command checks a stored baseline. Its interval starts at 0, so no run is slower.
    results = resume(sweep, "seed=1,2", f"baseline={FORMATS / 'results-v1/bench'}")
    assert results[1]["details"]["baseline"]["slower"] is False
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
