"""Whatever goes wrong, the run ends, says why, and leaves a result and no process."""

import os
import signal

import pytest

from tests.support.command import ENDLESS, HARNESS, QUICK, Command, run, with_startup_code
from tests.support.loading import CPU_BACKENDS


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.slow
def test_a_killed_worker(tmp_path, h264, backend):
    command = Command(tmp_path, f"data.path={h264}", f"backend={backend}", *ENDLESS)
    command.rank()[1][-1].kill()
    assert (command.finish().code, command.result["status"]) == (1, "failed")
    assert "A loader worker died" in command.output
    assert "Traceback" not in command.output


@pytest.mark.slow
def test_ctrl_c(tmp_path, h264):
    command = Command(tmp_path, f"data.path={h264}", *ENDLESS)
    command.rank()
    os.killpg(command.process.pid, signal.SIGINT)
    assert (command.finish().code, command.result["error"]) == (130, "Interrupted by Ctrl-C.")
    assert "Traceback" not in command.output


@pytest.mark.slow
def test_a_hang_up(tmp_path, h264):
    launcher = "env", "--default-signal=HUP", *HARNESS
    command = Command(tmp_path, f"data.path={h264}", *ENDLESS, launcher=launcher)
    command.rank()
    os.killpg(command.process.pid, signal.SIGHUP)
    assert (command.finish().code, command.result["error"]) == (130, "Stopped by SIGHUP.")


@pytest.mark.slow
def test_a_trial_does_not_outlive_a_supervisor_killed_outright(tmp_path, h264):
    command = Command(tmp_path, f"data.path={h264}", *ENDLESS)
    command.rank()
    command.process.kill()
    assert command.finish().code == -signal.SIGKILL


@pytest.mark.slow
def test_a_decoder_that_spins_in_c_is_ended_at_the_deadline(tmp_path, h264):
    code = """
import itertools, sys
if "harness.trials.rank" in sys.orig_argv:
    from harness.loading.media import video_decode
    def spin_in_decoder(*arguments):
        sum(itertools.repeat(0))
    video_decode.decode_wanted = spin_in_decoder
"""
    overrides = *QUICK, "sampler=sequential", "measure.timeout_s=20"
    env = with_startup_code(tmp_path, code)
    result = run(tmp_path, f"data.path={h264}", *overrides, env=env, expect=1).result
    assert result["status"] == "timeout"
    assert f"Being read: {h264 / 'a.mov'}" in result["error"]
    assert "spin_in_decoder" in result["details"]["stacks"]
