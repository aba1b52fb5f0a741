"""Supervisors whose nodes differ must still decide alike. Each is a thread here."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.system.errors import UnsupportedError
from harness.tasks.tune import trials
from harness.tasks.tune.trials import Agreement
from harness.trials.supervisor_group import SupervisorGroup

NODES, RANKS_PER_NODE = 2, 2
WORLD_SIZE = NODES * RANKS_PER_NODE
here = threading.local()


class ThreadSupervisor(SupervisorGroup):
    def __init__(self, rank, values, barrier):
        self.ranks, self.world_size = [rank], WORLD_SIZE
        self.is_leader, self.is_node_leader = rank == 0, rank % RANKS_PER_NODE == 0
        self.values, self.barrier = values, barrier

    def all_gather(self, value):
        self.values[self.ranks[0]] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values


def on_every_supervisor(work):
    values, barrier = [None] * WORLD_SIZE, threading.Barrier(WORLD_SIZE, timeout=20)

    def supervise(rank):
        here.node = rank // RANKS_PER_NODE
        return work(Agreement(ThreadSupervisor(rank, values, barrier)))

    with ThreadPoolExecutor(WORLD_SIZE) as pool:
        return list(pool.map(supervise, range(WORLD_SIZE)))


def test_clocks_memory_and_libraries_are_the_same_for_all(monkeypatch):
    monkeypatch.setattr(trials, "free_memory", lambda: (8e9, 4e9)[here.node])
    monkeypatch.setattr(trials, "dali_version", lambda: ("2.0", None)[here.node])

    def ask(group):
        seconds = group.by_leaders_clock(100 + here.node)
        return seconds, group.free_memory_mb(), group.all_have_dali(), group.ranks_per_node

    assert on_every_supervisor(ask) == [(100, 2000, False, 2)] * WORLD_SIZE


@pytest.mark.parametrize("failing_node", range(NODES))
def test_a_failure_on_one_node_is_raised_on_all_and_they_stay_in_step(failing_node):
    def index():
        if here.node == failing_node:
            raise UnsupportedError("No index.")

    def try_backend(group):
        with pytest.raises(UnsupportedError, match="No index"):
            group.run_together(index)
        return group.all_gather("next")

    assert on_every_supervisor(try_backend) == [["next"] * WORLD_SIZE] * WORLD_SIZE
