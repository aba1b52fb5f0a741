"""Waiting for a job, in the states that the private cluster can't be brought into."""

import os
import sys

import pytest

from harness.cli import slurm
from harness.cli.slurm import Cluster, NoAnswerError, explain_state
from harness.system.errors import InputError

GONE = "!slurm_load_jobs error: Invalid job id specified"
DOWN = "!Unable to contact slurm controller"
# Gives the next line of its file of answers. One that starts with "!" is an error.
COMMAND = """#!/bin/sh
answer=$(head -n 1 "$0.answers"); tail -n +2 "$0.answers" > "$0.rest"; mv "$0.rest" "$0.answers"
case $answer in !*) echo "$answer" >&2; exit 1;; *) echo "$answer";; esac
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")


@pytest.fixture
def answer(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_LONGEST_PAUSE_S", 0)

    def answer(**answers):
        for program, lines in answers.items():
            (tmp_path / program).write_text(COMMAND)
            (tmp_path / program).chmod(0o755)
            (tmp_path / f"{program}.answers").write_text("\n".join(lines) + "\n")

    return answer


def test_a_preempted_job_has_ended_and_what_held_it_up_is_said_once(answer):
    answer(squeue=[*["PENDING|Priority"] * 2, "RUNNING|None", DOWN, "PREEMPTED|None"])
    said = []
    state = Cluster().wait("7", said.append)
    assert "preempted" in str(explain_state(state))
    pending, outage = said
    assert ("pending (Priority)" in pending, "Unable to contact" in outage) == (True, True)


@pytest.mark.parametrize(
    ("recorded", "state"),
    [("CANCELLED by 1000", "CANCELLED"), ("RUNNING", "UNKNOWN"), ("!no accounting", "UNKNOWN")],
)
def test_a_job_that_squeue_has_forgotten_has_ended(answer, recorded, state):
    answer(squeue=[GONE], sacct=[recorded])
    assert Cluster().wait("7", print) == state


def test_a_controller_that_stays_away_ends_the_wait(answer, monkeypatch):
    answer(squeue=[DOWN])
    monkeypatch.setattr(slurm, "_LONGEST_OUTAGE_S", -1)
    with pytest.raises(NoAnswerError, match="Unable to contact"):
        Cluster().wait("7", print)


@pytest.mark.parametrize(
    ("job", "partitions", "is_cancelled"),
    [
        ("2|a", ["MaxNodes=UNLIMITED MinNodes=0 TotalNodes=2"], False),  # so some are down
        ("3|a", ["MaxNodes=UNLIMITED MinNodes=0 TotalNodes=2"], True),
        ("3|a", ["MaxNodes=2 MinNodes=0 TotalNodes=8"], True),
        ("1|a", ["MaxNodes=8 MinNodes=2 TotalNodes=8"], True),
        ("3|a,b", ["MaxNodes=2 TotalNodes=8", "MaxNodes=4 TotalNodes=8"], False),
        ("3|a", [DOWN], False),
        (DOWN, [], False),
    ],
)
def test_a_node_limit_cancels_only_a_job_that_no_partition_could_hold(
    answer, tmp_path, job, partitions, is_cancelled
):
    states = ["PENDING|PartitionNodeLimit", job, "COMPLETED|None"]
    answer(squeue=states, scontrol=partitions, scancel=["unused"])
    if is_cancelled:
        with pytest.raises(InputError, match="would never start"):
            Cluster().wait("7", print)
    else:
        assert Cluster().wait("7", print) == "COMPLETED"
    assert ("unused" not in (tmp_path / "scancel.answers").read_text()) == is_cancelled
