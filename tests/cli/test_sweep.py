import os
import shutil
import signal

import pytest

from harness.system.gpus import gpu_names
from tests.support.command import ENDLESS, ONE_EPOCH, Command, run, wait_for


@pytest.mark.slow
@pytest.mark.dali
@pytest.mark.skipif(bool(gpu_names()), reason="this machine has a GPU")
def test_a_backend_that_cannot_run_here_is_recorded_and_is_no_failure(tmp_path, h264):
    command = run(tmp_path, "experiment=compare_backends", f"data.path={h264}", *ONE_EPOCH)
    assert [result["status"] for result in command.results] == ["ok", "ok", "unsupported"]
    fastest = max(command.results[:2], key=lambda r: r["metrics"]["samples_per_s"]["mean"])
    assert f"backend={fastest['config']['backend']['name']} leads at" in command.output


def test_jobs_that_fail_or_time_out_do_not_stop_the_rest(tmp_path, h264):
    grid = "measure.timeout_s=0.01,200", "--multirun", "batch_size=0,8"
    command = run(tmp_path, f"data.path={h264}", *ONE_EPOCH, *grid, expect=1)
    outcomes = {(r["config"]["batch_size"], r["status"]) for r in command.results}
    assert outcomes == {(0, "failed"), (8, "timeout"), (8, "ok")}
    assert len(command.results) == 4
    assert "Not measured" in command.output


@pytest.mark.slow
def test_a_sweep_killed_halfway_resumes_and_may_grow(tmp_path, h264):
    sweep = "--multirun", f"data.path={h264}", *ONE_EPOCH
    killed = Command(tmp_path, *sweep, "seed=1,2")
    wait_for(lambda: (killed.folder / "1/logs").exists())
    killed.process.kill()
    (finished,) = killed.finish().results

    resumed = run(
        tmp_path, *sweep, "seed=0,1,2", "resume=true", "parallel=2", "measure.timeout_s=500"
    )
    assert "1 of 3 jobs are already finished" in resumed.output
    assert resumed.results[0] == finished
    assert [(r["config"]["seed"], r["status"]) for r in resumed.results] == [
        (1, "ok"),
        (0, "ok"),
        (2, "ok"),
    ]
    assert "may have competed" in resumed.output


@pytest.mark.slow
def test_ctrl_c_ends_the_whole_sweep(tmp_path, h264):
    command = Command(tmp_path, "--multirun", f"data.path={h264}", *ENDLESS, "seed=1,2")
    command.rank()
    os.killpg(command.process.pid, signal.SIGINT)
    assert (command.finish().code, len(command.results)) == (130, 1)
    assert "resume=true" in command.output


@pytest.mark.parametrize(
    "launcher",
    ["launcher=slurm_gpu", pytest.param("hydra/launcher=submitit_slurm", marks=pytest.mark.slow)],
)
def test_a_launcher_never_falls_back_to_running_here(tmp_path, launcher):
    path = os.pathsep.join(p for p in os.get_exec_path() if not shutil.which("sbatch", path=p))
    command = run(tmp_path, launcher, env={"PATH": path}, expect=2)
    assert "sbatch is not on PATH" in command.output


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("data.path=/no/such/folder", "/no/such/folder"),
        pytest.param("slurm.minutes=5,0", "slurm.minutes=0", marks=pytest.mark.slow),
        pytest.param("slurm.partition='a\ntouch b'", "line break", marks=pytest.mark.slow),
        pytest.param("hydra.launcher.comment='a\ntouch b'", "line break", marks=pytest.mark.slow),
        pytest.param("slurm.wait=true,false", "Give it one value", marks=pytest.mark.slow),
    ],
)
def test_mistakes_are_caught_before_anything_is_queued(tmp_path, mistake, message):
    (sbatch := tmp_path / "sbatch").write_text(f"#!/bin/sh\ntouch {tmp_path}/queued")
    sbatch.chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    assert message in run(tmp_path, "launcher=slurm_cpu", mistake, env=env, expect=2).output
    assert not (tmp_path / "queued").exists()


@pytest.mark.slow
def test_the_worker_preset_sweeps_workers(tmp_path):
    command = run(tmp_path, "experiment=scale_workers", "data.path=/no/such/folder", expect=2)
    assert [r["config"]["backend"]["workers"] for r in command.results] == [1, 2, 4, 8, 16]
