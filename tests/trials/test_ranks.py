import json
import sys

import pytest

from harness import HarnessError
from harness.trials.distributed_group import first_host
from harness.trials.rank_group import require_separate_gpus
from tests.support.command import (
    ENDLESS,
    ONE_EPOCH,
    Command,
    free_port,
    run,
    with_startup_code,
)
from tests.support.faults import assert_blames_rank_1, planted


def torchrun(ranks):
    port = free_port()
    options = f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"
    return sys.executable, "-m", "torch.distributed.run", *options, "-m", "harness"


@pytest.mark.slow
def test_ranks_meet_at_every_step_and_the_straggler_is_named(tmp_path, h264):
    # Each of rank 1's four batches comes after rank 0's, however slow the machine makes that.
    code = """
import itertools, os, sys, time
if "harness.trials.rank" in sys.orig_argv:
    from harness.loading.data.bdd_video.workload import VideoClips
    collate, steps = VideoClips.collate, itertools.count()
    def collate_in_order_of_rank(*arguments):
        batch, step = collate(*arguments), next(steps)
        if os.environ["RANK"] == "0":
            open(f"collated-{step}", "w").close()
        elif step < 4:
            while not os.path.exists(f"collated-{step}"):
                time.sleep(0.01)
            time.sleep(0.5)
        return batch
    VideoClips.collate = collate_in_order_of_rank
"""
    overrides = f"data.path={h264}", *ONE_EPOCH, "ranks=2", "device=cpu"
    command = run(tmp_path, *overrides, env=with_startup_code(tmp_path, code))
    result = command.result
    assert (result["env"]["world_size"], result["details"]["collectives"]) == (2, "gloo")
    assert (result["audit"]["verdict"], result["audit"]["delivered"]) == ("pass", 62)
    (trial,) = result["trials"]
    fast, slow = trial["ranks"]
    assert fast["meet_s"] > slow["meet_s"]
    assert trial["samples"] == fast["samples"] + slow["samples"]
    assert trial["seconds"] == max(fast["seconds"], slow["seconds"])
    assert fast["cores"] == max(1, result["env"]["usable_cores"] // 2)
    assert result["details"]["straggler"]["rank"] == 1
    assert "the slowest, rank 1" in command.output


@pytest.mark.gpu
def test_each_rank_gets_its_own_gpu(tmp_path, h264):
    import torch

    ranks = torch.cuda.device_count()
    result = run(tmp_path, f"data.path={h264}", *ONE_EPOCH, f"ranks={ranks}").result
    devices = [rank["device"] for rank in result["trials"][0]["ranks"]]
    assert devices == [f"cuda:{number}" for number in range(ranks)]
    assert result["details"]["collectives"] == ("nccl" if ranks > 1 else None)


@pytest.mark.parametrize(("visible", "index"), [(8, 3), (1, 0)])
def test_the_device_is_right_whether_a_task_sees_all_gpus_or_one(monkeypatch, visible, index):
    import torch

    from harness.config.compose import compose
    from harness.loading.assembly import choose_device
    from harness.system.placement import Placement

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    assert choose_device(compose([]), Placement(11, 16, 3, 8, 4)).index == index


def test_ranks_that_share_a_gpu_are_refused():
    with pytest.raises(HarnessError, match="Ranks 0 and 2 would share one GPU"):
        require_separate_gpus(["a", "b", "a"])


@pytest.mark.parametrize("fault", ["raises", "is killed", "hangs"])
@pytest.mark.slow
def test_a_fault_in_rank_1(tmp_path, h264, fault):
    env, deadline = planted(tmp_path, fault)
    overrides = f"data.path={h264}", *ENDLESS, "ranks=2", "device=cpu", deadline
    assert_blames_rank_1(run(tmp_path, *overrides, env=env, expect=1).result, fault)


@pytest.mark.slow
def test_a_sweep_under_torchrun_has_one_folder_and_one_result_a_job(tmp_path, h264):
    sweep = "--multirun", "seed=1,2", f"data.path={h264}", *ONE_EPOCH, "device=cpu"
    command = run(tmp_path, *sweep, launcher=torchrun(2), default_folder=True)
    (folder,) = tmp_path.glob("outputs/*/*")
    results = [json.loads(path.read_text()) for path in folder.rglob("result.json")]
    assert [(r["env"]["world_size"], r["audit"]["verdict"]) for r in results] == [(2, "pass")] * 2
    assert command.output.count("pass: 62 of 62") == 2


@pytest.mark.slow
def test_a_task_killed_under_torchrun_is_named(tmp_path, h264):
    env, deadline = planted(tmp_path, "loses its task")
    overrides = f"data.path={h264}", *ENDLESS, "device=cpu", deadline
    command = Command(tmp_path, *overrides, launcher=torchrun(2), env=env).finish()
    assert command.code != 0
    assert_blames_rank_1(command.result, "loses its task")


def test_nodes_without_a_launcher_is_refused(tmp_path):
    assert "launcher=slurm_cpu" in run(tmp_path, "nodes=2", expect=2).output


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a1", "a1"), ("gpu[007-009,012],b", "gpu007"), ("b,a[1-2]", "b"), ("r[1-2]n[3,4]", "r1n3")],
)
def test_the_first_of_slurms_nodes(nodes, first):
    assert first_host(nodes) == first
