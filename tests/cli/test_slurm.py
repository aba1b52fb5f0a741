"""On a real two-node Slurm, which .ci/run starts."""

import csv
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.command import (
    ENDLESS,
    HARNESS,
    ONE_EPOCH,
    Command,
    run,
    wait_for,
    with_startup_code,
)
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


def states():
    return subprocess.check_output(["squeue", "-h", "-o", "%T"], text=True).split()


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


BOTH_NODES_BUILD = """
import fcntl, os, pathlib, sys, time
if "SLURMD_NODENAME" in os.environ and "harness.trials.rank" not in sys.orig_argv:
    from harness.loading.data import copy_builder
    fcntl.flock = lambda *_: None  # as between the nodes of GPFS
    fill = copy_builder.Builder._fill
    def together(builder, *arguments):
        log = pathlib.Path({log!r})
        (log / f"{{builder.layout}}-{{os.environ['SLURMD_NODENAME']}}").touch()
        while len(list(log.glob(f"{{builder.layout}}-*"))) < 2:
            time.sleep(0.05)
        return fill(builder, *arguments)
    copy_builder.Builder._fill = together
"""


def test_a_sweep_builds_each_layout_on_both_nodes_without_locks(tmp_path, h264):
    (log := tmp_path / "builders").mkdir()
    env = with_startup_code(tmp_path, BOTH_NODES_BUILD.format(log=str(log)))
    data = f"data.path={h264}", f"cache_dir={tmp_path}/cache", "data.layout=h264,raw", *ONE_EPOCH
    command = run(tmp_path, *TWO_NODES, *data, env=env)
    assert len(list(log.iterdir())) == 4
    with (command.folder / "report.csv").open(encoding="utf-8-sig") as file:
        reported = {int(row["layout_bytes"]) for row in csv.DictReader(file)}
    layouts = [result["details"]["layout"] for result in command.results]
    assert [layout["name"] for layout in layouts] == ["h264", "raw"]
    assert reported == {layout["bytes"] for layout in layouts}
    assert layouts[0]["psnr_db"] > 20 and layouts[1]["psnr_db"] is None
    for result, layout in zip(command.results, layouts, strict=True):
        audit = result["audit"]
        assert (audit["verdict"], audit["delivered"], audit["duplicated"]) == ("pass", 62, 0)
        assert len(set(hosts(result))) == 2
        files = [path for path in Path(layout["folder"]).iterdir() if path.is_file()]
        on_disk = sum(path.stat().st_size for path in files)
        assert layout["bytes"] < on_disk < layout["bytes"] + 5000 * len(files)  # stored only once
        assert f"data.layout={layout['name']}" in (command.folder / "report.html").read_text()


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
    page = (Path(__file__).parents[2] / "docs/guides/clusters.md").read_text()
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

    wait_for(lambda: "PENDING" in states())
    time.sleep(2)  # Slurm refuses a job that starts again in the second in which it was requeued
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


def test_a_shell_in_a_step_of_several_tasks_is_one_rank(tmp_path, h264):
    measure = *HARNESS, f"data.path={h264}", *ONE_EPOCH, "hydra.run.dir=out"
    ask = "import harness.system.placement as p; print(p.launcher_placement().world_size)"
    typed = (
        f"{shlex.join(measure)} > log 2>&1; "
        f"srun --overlap --ntasks=4 {shlex.join([sys.executable, '-c', ask])} > sizes; exit\n"
    )
    (tmp_path / "typed").write_text(typed)
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    srun = subprocess.Popen(
        ["srun", "--ntasks=4", "--pty", "bash", "--norc"],
        cwd=tmp_path,
        env=os.environ | {"PS1": "ready>", "HISTFILE": ""},
        **streams,
    )
    try:
        os.set_blocking(keyboard, False)
        screen = bytearray()

        def shows_prompt():
            with suppress(BlockingIOError):
                screen.extend(os.read(keyboard, 4096))
            return b"ready>" in screen

        wait_for(shows_prompt)
        os.write(keyboard, b". ./typed\n")
        assert srun.wait(120) == 0
    finally:
        srun.kill()
        os.close(keyboard)
        os.close(terminal)
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert (result["env"]["world_size"], result["audit"]["delivered"]) == (1, 62)
    assert (tmp_path / "sizes").read_text().split() == ["4"] * 4  # srun from that shell still works


def test_a_suspended_job_is_waited_for_and_its_result_says_so(tmp_path, h264):
    paced = *ONE_EPOCH, "measure.step_ms=500"
    command = Command(tmp_path, "launcher=slurm_cpu", f"data.path={h264}", *paced)
    wait_for(lambda: (command.folder / "0/logs/trial-0.log").exists())
    (job,) = queue()
    subprocess.run(["scontrol", "suspend", job], check=True)
    wait_for(lambda: f"job {job} is suspended" in command.output)
    wait_for(lambda: any(process.status() == "stopped" for process in command.processes()))
    subprocess.run(["scontrol", "resume", job], check=True)
    assert command.finish().code == 0, command.output
    assert "was suspended" in " ".join(command.results[0]["warnings"])


def test_jobs_that_are_cancelled_from_outside_do_not_stop_the_sweep(tmp_path, h264):
    blocker = "sbatch", "--parsable", "--nodes=2", "--exclusive", "--wrap=sleep 120"
    blocking = subprocess.check_output(blocker, text=True, cwd=tmp_path).strip()
    command = Command(tmp_path, "launcher=slurm_cpu", f"data.path={h264}", *ENDLESS, "seed=1,2")
    pending = wait_for(lambda: re.search(r"job (\d+) is pending \(Resources\)", command.output))[1]
    subprocess.run(["scancel", pending, blocking], check=True)
    wait_for(lambda: (command.folder / "1/logs/trial-0.log").exists())
    subprocess.run(["scancel", *queue()], check=True)
    assert command.finish().code == 1, command.output
    assert ["cancelled in Slurm" in result["error"] for result in command.results] == [True, True]


def test_a_queued_sweep_goes_on_when_its_command_has_gone(tmp_path, h264):
    gate = tmp_path / "gate"  # holds the first job, so that nothing can end before we have looked
    setup = f"hydra.launcher.setup=['until [ -e {gate} ]; do sleep 0.2; done']"
    sweep = "launcher=slurm_cpu", f"data.path={h264}", *ONE_EPOCH, "slurm.cpus_per_rank=1", setup
    # As if from inside another job, whose variables would make the new jobs' srun fail.
    env = {"SLURM_JOB_ID": "999999", "SLURM_MEM_PER_NODE": "900000", "SLURM_GPUS": "8"}
    impossible = run(tmp_path / "impossible", *sweep, "slurm.wait=false", "nodes=3", expect=2)
    assert "would never start" in impossible.results[0]["error"]

    queued = "slurm.wait=false", "seed=1,2,3", "wandb.mode=offline"
    command = Command(tmp_path, *sweep, *queued, env=env)
    assert command.process.wait(120) == 0, command.output
    _, second, _ = re.search(r"Cancel it: scancel (.*)", command.output)[1].split()
    assert f"Report: {command.folder / 'report.html'}" in command.output
    subprocess.run(["scancel", second], check=True)
    again = run(tmp_path, *sweep, "seed=1", "resume=true", expect=2)
    assert "still in Slurm's queue" in again.output
    assert sorted(states()) == ["PENDING", "PENDING", "RUNNING"]  # though there is room for all

    gate.touch()
    wait_for(lambda: not queue(), timeout=180)
    command.finish()
    assert [result["status"] for result in command.results] == ["ok", "failed", "ok"]
    assert "cancelled in Slurm" in command.results[1]["error"]
    assert [result["details"]["wandb"]["mode"] for result in command.results] == ["offline"] * 3
    assert (command.folder / "report.html").exists()
    assert list(command.folder.glob("wandb/offline-run-*"))  # the ranking
    resumed = run(tmp_path, *sweep, "seed=1,3", "resume=true")
    assert "2 of 2 jobs are already finished" in resumed.output
