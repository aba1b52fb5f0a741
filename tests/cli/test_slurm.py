"""On a real two-node Slurm, which .ci/run starts."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import ENDLESS, ONE_EPOCH, Command, run, wait_for
from tests.support.faults import FAULTS, assert_blames_rank_1, planted
from tests.support.ranks import LOADERS, custom

pytestmark = pytest.mark.slurm
TWO_NODES = "launcher=slurm_cpu", "nodes=2", "slurm.partition=debug"


def queue():
    return subprocess.check_output(["squeue", "-h", "-o", "%i"], text=True).split()


@pytest.fixture(autouse=True)
def _leaves_no_job():
    yield
    assert wait_for(lambda: not queue(), timeout=30)


def hosts(result):
    return [rank["host"] for rank in result["trials"][0]["ranks"]]


def test_a_sweep_of_two_node_jobs_delivers_every_clip_once(tmp_path, h264):
    sweep = "ranks=1,2", "slurm.cpus_per_rank=1", "slurm.minutes=2", "measure.repeats=2"
    command = run(tmp_path, *TWO_NODES, f"data.path={h264}", *ONE_EPOCH, *sweep)
    assert [result["env"]["world_size"] for result in command.results] == [2, 4]
    for result in command.results:
        audit = result["audit"]
        assert (audit["verdict"], audit["delivered"], audit["duplicated"]) == ("pass", 62, 0)
        assert len(set(hosts(result))) == 2
        assert "only one usable core" in " ".join(result["warnings"])
    assert len(list(command.folder.rglob("result.json"))) == 2


def test_nodes_are_swept_and_an_impossible_job_does_not_stop_the_rest(tmp_path, h264):
    sweep = "experiment=scale_nodes", "nodes=3,1,2"
    command = run(tmp_path, f"data.path={h264}", *ONE_EPOCH, *sweep, expect=2)
    refused, *others = command.results
    assert "would never start" in refused["error"]
    assert [len(set(hosts(result))) for result in others] == [1, 2]


def test_hydras_own_launcher_and_gpus_are_checked_inside_the_job(tmp_path, h264):
    launcher = "hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2"
    command = run(tmp_path, *launcher, f"data.path={h264}", *ONE_EPOCH, "device=cuda,cpu")
    unsupported, ok = command.results
    assert (unsupported["status"], ok["env"]["world_size"]) == ("unsupported", 2)


def test_the_site_launcher_in_the_docs(tmp_path, h264):
    page = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
    (tmp_path / "site/launcher").mkdir(parents=True)
    (tmp_path / "site/launcher/my_site.yaml").write_text(
        re.search(r"(?s)```yaml\n(.*?)```", page)[1]
    )
    here = "slurm.partition=debug", "slurm.account=null", "slurm.gpus_per_node=null", "device=cpu"
    small = "ranks=1", "slurm.cpus_per_rank=2", "slurm.memory_gb=1", f"data.path={h264}", *ONE_EPOCH
    command = run(tmp_path, "--config-dir", "site", "launcher=my_site", *here, *small)
    assert command.results[0]["audit"]["verdict"] == "pass"
    (script,) = command.folder.glob("0/.submitit/*_submission.sh")
    assert "--exclusive" in script.read_text()
    assert "SRUN_CPUS_PER_TASK=2" in script.read_text()


def test_joining_the_tasks_of_srun(tmp_path, h264):
    srun = "srun", "--nodes=2", "--cpus-per-task=2", sys.executable, "-m", "harness"
    result = run(tmp_path, f"data.path={h264}", *ONE_EPOCH, launcher=srun).result
    assert (len(set(hosts(result))), result["audit"]["verdict"]) == (2, "pass")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_rank_1(tmp_path, h264, fault):
    env, deadline = planted(tmp_path, fault)
    command = run(tmp_path, *TWO_NODES, f"data.path={h264}", *ENDLESS, deadline, env=env, expect=1)
    assert_blames_rank_1(command.results[0], fault)


def test_a_requeued_job_starts_clean(tmp_path, h264):
    paced = *ONE_EPOCH, "measure.step_ms=1500", "measure.repeats=2"
    command = Command(tmp_path, *TWO_NODES, f"data.path={h264}", *paced)
    wait_for(lambda: (command.folder / "0/logs/trial-1-rank-1.log").exists())
    (job,) = queue()
    subprocess.run(["scontrol", "requeue", job], check=True)

    def release():  # Slurm holds a requeued job back for two minutes
        return not subprocess.run(
            ["scontrol", "update", f"JobId={job}", "StartTime=now"]
        ).returncode

    wait_for(lambda: b"PENDING" in subprocess.check_output(["squeue", "-h", "-o", "%T"]))
    wait_for(release)
    assert command.finish().code == 0, command.output
    (result,) = command.results
    assert (result["status"], [trial["repeat"] for trial in result["trials"]]) == ("ok", [0, 1])


def test_ctrl_c_cancels_the_job(tmp_path, h264):
    command = Command(tmp_path, *TWO_NODES, f"data.path={h264}", *ENDLESS)
    command.rank(1)
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.finish().code == 130


def test_a_users_loader_is_audited_and_tuned_on_two_nodes(tmp_path):
    result = run(tmp_path / "a", *TWO_NODES, "task=audit", *custom("uneven"), expect=3).results[0]
    assert [finding["kind"] for finding in result["audit"]["findings"]] == ["uneven_steps"]
    slow = f"{LOADERS.with_name('slow_loaders.py')}:Slow"
    target = custom(slow, "batch_size=2", "backend.workers=1", wait_s=0.03, most_workers=1)
    options = "task=tune", "tune.seconds=0.2", "tune.budget_s=150"
    details = run(tmp_path / "b", *TWO_NODES, *target, *options).results[0]["details"]
    crashed, following = details["tune"]["trials"][1:3]
    assert ("worker died" in crashed["outcome"], following["outcome"]) == (True, "ok")
