"""Faults planted in rank 1, wherever it runs."""

from tests.support.command import with_startup_code

_AT_ITS_THIRD_STEP = """
import os, signal, sys, time
rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID"))
if "harness.trials.rank" in sys.orig_argv and rank == "1":
    from harness.trials.protocol import Heartbeat
    enter, calls = Heartbeat.enter, []
    def planted_fault(*arguments):
        enter(*arguments)
        calls.append(1)
        if len(calls) == 3:
            {action}
    Heartbeat.enter = planted_fault
"""

# What the rank does, and the status and cause that the result must give.
FAULTS = {
    "raises": ("raise ValueError('a planted bug')", "failed", "ValueError: a planted bug"),
    "is killed": ("os.kill(os.getpid(), signal.SIGKILL)", "failed", "killed by SIGKILL"),
    "hangs": ("time.sleep(3600)", "timeout", "passed its deadline"),
    "loses its task": ("os.kill(os.getppid(), signal.SIGKILL)", "failed", "stopped answering"),
    "freezes with its task": (  # like a lost node, it closes no connection
        "os.kill(os.getppid(), signal.SIGSTOP); time.sleep(3600)",
        "failed",
        "stopped answering",
    ),
}


def planted(folder, fault):
    """The environment that plants it, and the deadline to run under."""
    env = with_startup_code(folder, _AT_ITS_THIRD_STEP.format(action=FAULTS[fault][0]))
    return env, f"measure.timeout_s={35 if fault == 'hangs' else 900}"


def assert_blames_rank_1(result, fault):
    _, status, cause = FAULTS[fault]
    assert (result["status"], result["details"]["failed_rank"]) == (status, 1), result["error"]
    assert result["error"].startswith("Rank 1: ")
    assert cause in result["error"]
    if fault == "hangs":
        assert "planted_fault" in result["details"]["stacks"]
