"""Sweeps that take turns, through the real command."""

import csv
import json
import os
import re
import shlex
import signal

import pytest

from harness.results.statistics import mean_interval
from tests.support.command import Command, run, wait_for, with_startup_code
from tests.support.results import SAMPLE

VERSIONS = """
import torch

def v1():
    for _ in range(2):
        yield {"x": torch.zeros(4, 3)}

def v2():
    for _ in range(2):
        yield {"x": torch.zeros(4, 5)}
"""

# Stands in for the rank's process, so that these tests choose each trial's rate and take no time.
SCRIPTED_TRIALS = """
import json, os, sys, time
if "--multirun" in sys.orig_argv:
    from harness.results.result import Trial
    from harness.system.notes import Notes
    from harness.tasks.bench.task import Benchmark

    def run_trial(self, spec, title):
        seed = spec.loader.seed
        with open("order.txt", "a") as order:
            order.write(str(seed))
        if f"{{seed}}/{{spec.repeat}}" == os.environ.get("HANG_AT"):
            time.sleep(600)
        stored = json.load(open({sample!r}))["trials"][0]
        rate = {{1: (100, 125), 2: (125, 100), 3: (10, 10)}}[seed][spec.repeat % 2]
        notes = Notes({{"skipped_files": {{}}, "device": "cpu"}}, ["From the loader."])
        return Trial(**stored | {{"repeat": spec.repeat, "samples_per_s": rate}}), notes

    Benchmark.run_trial = run_trial
"""


def verdicts(command):
    with (command.folder / "report.csv").open(encoding="utf-8-sig") as file:
        return {row["run"]: row["verdict"] for row in csv.DictReader(file)}


def set_rates(path, rates):
    """Replace the measured rates in a result, so that no verdict depends on this machine."""
    result = json.loads(path.read_text("utf-8"))
    for trial, rate in zip(result["trials"], rates, strict=True):
        trial["samples_per_s"] = rate
    result["metrics"]["samples_per_s"] = mean_interval(rates).model_dump()
    path.write_text(json.dumps(result))


@pytest.mark.slow
def test_a_sweep_says_how_much_faster_a_rewrite_is(tmp_path):
    (tmp_path / "a.py").write_text(VERSIONS)
    sweep = "--multirun", "data=custom", "data.target=a.py:v1,a.py:v2", "measure.epochs=1"
    folder = run(tmp_path, *sweep, "measure.repeats=2").folder
    set_rates(folder / "0/result.json", [2.5e11, 2.51e11])
    set_rates(folder / "1/result.json", [1e12, 1e12])
    command = run(tmp_path, *sweep, "measure.repeats=2", "resume=true")
    assert "2 of 2 jobs are already finished" in command.output
    assert verdicts(command) == {"0": "slower", "1": "best"}
    assert re.search(r"a.py:v2 wins at .* 4.0× the rate of a.py:v1 \(95% interval", command.output)
    assert "x is float32[4, 5] in a.py:v2 and float32[4, 3] in a.py:v1" in command.output

    gate = "data=custom", "data.target=a.py:v1", "measure.epochs=1", "measure.repeats=1"
    gate += ("baseline=out/1",)
    slower = Command(tmp_path, *gate, "hydra.run.dir=gate", default_folder=True).finish()
    assert slower.code == 4 and "other shapes" in slower.output, slower.output


@pytest.fixture
def scripted(tmp_path):
    """Return the arguments and the environment of a sweep with two close jobs and a slow one."""
    (tmp_path / "a.py").write_text(VERSIONS)
    env = with_startup_code(tmp_path, SCRIPTED_TRIALS.format(sample=str(SAMPLE)))
    return ("--multirun", "data=custom", "data.target=a.py:v1", "seed=1,2,3"), env


@pytest.mark.slow
def test_undecided_jobs_get_more_rounds_and_the_printed_command_adds_to_them(tmp_path, scripted):
    sweep, env = scripted
    first = run(tmp_path, *sweep, "measure.max_repeats=4", env=env)
    assert (tmp_path / "order.txt").read_text() == "123" + "321" + "123" + "21"
    assert sorted(verdicts(first).values()) == ["best", "slower", "undecided"]
    slow_job = (first.folder / "2/result.json").read_bytes()

    words = shlex.split(re.search(r"python -m harness (--multirun .*)", first.output)[1])
    again = Command(tmp_path, *words, env=env, default_folder=True).finish()
    assert again.code == 0, again.output
    rounds = [[trial["round"] for trial in result["trials"]] for result in again.results]
    assert rounds == [list(range(8)), list(range(8)), [0, 1, 2]]
    assert (first.folder / "2/result.json").read_bytes() == slow_job


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hang_at", "stop", "before"),
    [
        ("2/1", signal.SIGINT, "12332"),
        ("2/1", signal.SIGKILL, "12332"),
        ("2/0", signal.SIGINT, "12"),
    ],
)
def test_an_interrupted_sweep_keeps_its_repeats(tmp_path, scripted, hang_at, stop, before):
    sweep, env = scripted
    sweep, order = (*sweep, "measure.repeats=3"), tmp_path / "order.txt"
    stopped = Command(tmp_path, *sweep, env=env | {"HANG_AT": hang_at})
    wait_for(lambda: order.exists() and order.read_text() == before)
    os.killpg(stopped.process.pid, stop)
    assert {result["status"] for result in stopped.finish().results} == {"failed"}
    assert stop == signal.SIGKILL or ", unfinished: The sweep stopped" in stopped.output

    resumed = run(tmp_path, *sweep, "resume=true", env=env)
    assert f"The others keep the {len(before) - 1} repeat" in resumed.output
    assert len(order.read_text()) == 9 + 1  # only the trial that was cut short ran twice
    for result in resumed.results:
        assert (result["status"], len(result["trials"])) == ("ok", 3)
        assert not result["details"]["sweep"].get("unfinished")
        assert result["warnings"].count("From the loader.") == 1
    assert (
        "3 of 3 jobs are already finished" in run(tmp_path, *sweep, "resume=true", env=env).output
    )
