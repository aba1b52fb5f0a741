"""Supervisors on several nodes: their places, their caches and their silences."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from harness import HarnessError, open_loader
from harness.config.compose import compose
from harness.results.result import Result
from harness.system import placement
from harness.system.placement import Placement, launcher_placement
from harness.system.progress import Progress
from harness.tasks import job as job_module
from harness.tasks.job import Job, prepare
from harness.trials import distributed_group, protocol
from harness.trials.distributed_group import DistributedSupervisorGroup
from harness.trials.rank_group import RankGroup
from tests.support.command import free_port
from tests.support.videos import write_video

STEP = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_NODES": "2"}


@pytest.fixture
def nodes(monkeypatch):
    """The supervisors of two nodes. Each is driven by a thread."""
    store = dist.HashStore()
    monkeypatch.setattr(distributed_group, "job_store", lambda: store)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "9")
    groups = []
    for rank in range(2):
        monkeypatch.setattr(distributed_group, "_jobs", iter([0]))
        groups.append(DistributedSupervisorGroup(Placement(rank, 2, 0, 1, 1)))
    yield groups
    for group in groups:
        group._heartbeat.stopping.set()


def prepare_on(nodes, folder, paths, caches):
    """Index the data on both nodes, and return the samples that each finds."""
    jobs = [
        Job(
            compose([f"data.path={path}", f"cache_dir={cache}"]), folder, node, Progress(), Result()
        )
        for node, path, cache in zip(nodes, paths, caches, strict=True)
    ]
    with ThreadPoolExecutor(2) as pool:
        return [workload.catalog.size for workload in pool.map(prepare, jobs)]


@pytest.mark.slow
def test_a_node_with_a_cache_of_its_own_checks_its_index(nodes, tmp_path):
    data, caches = tmp_path / "data", (tmp_path / "cache-0", tmp_path / "cache-1")
    write_video(data / "a.mp4", 20)
    before, _ = prepare_on(nodes, tmp_path, [data, data], caches)
    shutil.copy(data / "a.mp4", data / "b.mp4")
    assert prepare_on(nodes, tmp_path, [data, data], caches) == [2 * before] * 2


@pytest.mark.slow
def test_a_node_that_shares_the_cache_does_not_check_again(nodes, tmp_path, monkeypatch):
    write_video(tmp_path / "data/a.mp4", 20)
    index, checks = job_module._index, []

    def counting(job, config, refresh, scanning):
        checks.append(refresh)
        return index(job, config, refresh, scanning)

    monkeypatch.setattr(job_module, "_index", counting)
    prepare_on(nodes, tmp_path, [tmp_path / "data"] * 2, [tmp_path / "cache"] * 2)
    assert checks == [True, False]
    assert not list((tmp_path / "cache").glob(".shared-*"))


@pytest.mark.slow
def test_nodes_with_different_files_are_refused(nodes, tmp_path):
    write_video(tmp_path / "one/a.mp4", 20)
    write_video(tmp_path / "two/b.mp4", 30)
    with pytest.raises(HarnessError, match="Ranks 0 and 1 find different files"):
        prepare_on(nodes, tmp_path, [tmp_path / "one", tmp_path / "two"], [tmp_path / "cache"] * 2)


def test_a_silent_supervisor_is_lost_at_once_only_after_a_trial(nodes, monkeypatch):
    monkeypatch.setattr(distributed_group, "_SILENT_S", 0.01)
    leader, follower = nodes
    follower._store.add("beats/1", 1)
    follower._heartbeat.stopping.set()  # as happens while native code holds the GIL
    with ThreadPoolExecutor(1) as pool:
        gathered = pool.submit(leader.all_gather, "a")
        time.sleep(0.3)
        follower._put("round-1/1", "b")
        assert gathered.result() == ["a", "b"]
    leader.next_store()
    with pytest.raises(HarnessError, match="Rank 1: its task stopped answering"):
        leader.all_gather("a")


def test_a_suspension_does_not_count_towards_a_deadline(monkeypatch):
    readings = iter([100, 101, 3701, 3702])
    monkeypatch.setattr(protocol, "time", SimpleNamespace(monotonic=lambda: next(readings)))
    awake = protocol.AwakeClock()
    assert [awake.now() for _ in range(3)] == [101, 106, 107]


@pytest.mark.parametrize(
    "env",
    [
        {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"},
        {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"},
        STEP | {"SLURM_STEP_NUM_TASKS": "4"},
    ],
    ids=["torchrun", "mpirun", "srun"],
)
def test_ranks_on_one_node_share_its_cores(monkeypatch, env):
    monkeypatch.setattr(placement, "usable_cores", lambda: 16)
    for name, value in (env | {"RANK": "3", "WORLD_SIZE": "4"}).items():
        monkeypatch.setenv(name, value)
    assert launcher_placement() == Placement(3, 4, 1, 2, 8)
    assert not placement.is_local_size_unknown()


def test_open_loader_says_when_it_cannot_know_its_share_of_the_cores(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with open_loader("device=cpu", dataset=list(range(8))) as loader:
        assert "LOCAL_WORLD_SIZE is not set" in " ".join(loader.warnings)


@pytest.mark.slow
def test_ranks_count_their_neighbours_if_the_launcher_did_not():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    code = """
from types import SimpleNamespace
from harness.cli.job import _supervisor_group, launcher_placement
group = _supervisor_group(SimpleNamespace(task=SimpleNamespace(name="bench"), ranks=1))
print(launcher_placement().local_rank, launcher_placement().local_size, flush=True)
from harness.results.result import Result
group.leave(Result())
"""
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | meeting | {"RANK": rank, "WORLD_SIZE": "2"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        assert [rank.communicate(timeout=120)[0] for rank in ranks] == ["0 2\n", "1 2\n"]
    finally:
        for rank in ranks:
            rank.kill()


def test_ranks_that_cannot_connect_are_told_to_name_an_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-card")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = SimpleNamespace(
        placement=Placement(0, 2, 0, 1, 1),
        heartbeat=SimpleNamespace(beat=lambda **_: None),
        store=SimpleNamespace(host="127.0.0.1", port=store.port, prefix="trial"),
    )
    with pytest.raises(HarnessError, match="GLOO_SOCKET_IFNAME"):
        RankGroup(context, torch.device("cpu"), group_when_alone=False)
