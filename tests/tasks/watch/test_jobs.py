"""Replicas, restarts and several jobs. This process plays each rank in turn, on real loaders."""

import itertools
import time
from itertools import islice
from unittest.mock import patch

import pytest
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from harness.adapters.observing import observe_new_loaders
from harness.results.result import Result
from harness.tasks.watch import files, recording
from harness.tasks.watch.figures import add_figures
from harness.tasks.watch.sources import Sources
from harness.tasks.watch.watcher import Watcher

DATA = range(256)


class Command:
    """The files of a watched command, and their result."""

    def __init__(self, folder):
        self.folder = folder

    def rank(self, rank, world_size, loader, *, steps=(None,), during=(0, 50), host="a", **launch):
        """Run a loader for these steps of each epoch, as a process that lived `during` a time."""
        name = f"{host}-{len(list(self.folder.glob('*.json')))}"
        process = files.ProcessFigures(name, rank, world_size, host, cores=2)
        launch = {"run": "", "restarts": 0, "parent": 1, "began": during[0]} | launch
        process.launch = files.Launch(**launch)
        watcher = Watcher(Sources(files.Instructions(str(self.folder), None, None, None, None)))
        with patch.object(recording, "_this_process", lambda: process):
            assert watcher.recording._process is process
        observe_new_loaders(watcher)
        for epoch, most in enumerate(steps):
            if hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
            for _ in islice(loader, most):
                pass
        observe_new_loaders(None)
        watcher.recording._finish()
        watcher.recording._writer.stopping.set()
        process.written_at = during[1]
        files.write_figures(self.folder, process.name, files.as_json(process))

    def job(self, world_size, **options):
        for rank in range(world_size):
            self.rank(rank, world_size, sharded(rank, world_size), **options)

    def result(self):
        result = Result()
        add_figures(result, files.read_figures(self.folder, 0), self.folder)
        return result


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "perf_counter_ns", itertools.count(1, 10**6).__next__)
    return Command(tmp_path)


def sharded(rank, replicas, seed=0):
    return DataLoader(DATA, 8, sampler=DistributedSampler(DATA, replicas, rank, seed=seed))


class Megatron:
    def __init__(self, rank, replicas):
        self.data_parallel_rank, self._step = rank, replicas

    def __iter__(self):
        return iter(DATA[self.data_parallel_rank :: self._step])


def megatron(rank, replicas):
    return DataLoader(DATA, 8, sampler=Megatron(rank, replicas))


class Stream(IterableDataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __iter__(self):
        return iter(DATA)


def kinds(result):
    return {finding.kind for finding in result.audit.findings}


def listed(result):
    loaders = result.details.watch.loaders
    return [(each.number, each.job, each.ranks, each.batches, each.verdict) for each in loaders]


@pytest.mark.parametrize("make", [sharded, megatron])
@pytest.mark.parametrize(("world_size", "replicas"), [(2, 1), (4, 2)])
def test_ranks_that_share_a_model_count_once(command, make, world_size, replicas):
    for rank in range(world_size):
        command.rank(rank, world_size, make(rank % replicas, replicas))
    result = command.result()
    audit, (trial,) = result.audit, result.trials
    assert (audit.verdict, audit.delivered, audit.findings) == ("pass", 256, [])
    assert len(trial.ranks) == world_size
    assert trial.samples == trial.ranks[0].samples * replicas


@pytest.mark.parametrize(
    ("world_size", "make", "expected"),
    [
        (2, lambda rank: DataLoader(DATA, 8), {"duplicated"}),
        (2, lambda rank: sharded(0, 2), {"duplicated", "missing"}),
        (4, lambda rank: sharded(0, 2), {"duplicated", "missing"}),
        (2, lambda rank: megatron(0, 2), {"missing"}),
        (2, lambda rank: sharded(0, 1, seed=rank), {"duplicated"}),
        (2, lambda rank: DataLoader(Stream(rank=0, world_size=1), 8), {"duplicated"}),
    ],
    ids=["no sampler", "rank 0", "rank 0 of four", "one dp rank", "own orders", "unsplit stream"],
)
def test_ranks_that_only_repeat_each_other_fail(command, world_size, make, expected):
    for rank in range(world_size):
        command.rank(rank, world_size, make(rank))
    result = command.result()
    assert (result.audit.verdict, kinds(result)) == ("fail", expected)


class ThreeViews(Megatron):
    def __iter__(self):
        views = [index for index in DATA for _ in range(3)][: len(DATA)]
        return iter(views[self.data_parallel_rank :: self._step])


def test_repeated_augmentation_on_several_ranks_is_only_described(command):
    for rank in range(2):
        command.rank(rank, 2, DataLoader(DATA, 8, sampler=ThreeViews(rank, 2)))
    audit = command.result().audit
    assert audit.verdict == "pass" and "repeated augmentation" in audit.findings[0].message


def test_a_stream_may_name_its_replica(command):
    for rank in range(2):
        command.rank(rank, 2, DataLoader(Stream(dp_rank=0, dp_world_size=1), 8))
    audit = command.result().audit
    assert (audit.delivered, audit.findings) == (256, [])


@pytest.mark.parametrize(
    ("readers", "are_others_present", "verdict", "warns"),
    [
        ({0: lambda: DataLoader(DATA, 8)}, False, "pass", False),
        ({0: lambda: sharded(0, 2), 2: lambda: sharded(1, 2)}, False, "pass", False),
        ({0: lambda: DataLoader(Stream(), 8)}, True, "unchecked", False),
        ({0: lambda: sharded(0, 4)}, True, "partial", False),
        ({0: lambda: sharded(0, 4)}, False, "partial", True),
    ],
    ids=["one for all", "one for each replica", "a stream", "others crashed", "another node"],
)
def test_some_ranks_may_never_read(
    command, monkeypatch, readers, are_others_present, verdict, warns
):
    for rank, make in readers.items():
        command.rank(rank, 4, make())
    monkeypatch.setenv("WORLD_SIZE", "4")
    for rank in range(4) if are_others_present else ():
        monkeypatch.setenv("RANK", str(rank))
        files.mark_present(command.folder)
    result = command.result()
    assert (result.audit.verdict, result.audit.findings) == (verdict, [])
    assert any("nodes share" in warning for warning in result.warnings) == warns


def test_a_restart_with_fewer_ranks_is_another_job(command):
    command.job(4, steps=[5])
    command.job(2, during=(51, 90), restarts=1)
    result = command.result()
    assert listed(result) == [(0, 0, 4, 5, "partial"), (1, 1, 2, 16, "pass")]
    assert [each.restarts for each in result.details.watch.loaders] == [0, 1]
    assert (result.details.watch.main, result.env["world_size"]) == (1, 2)
    assert (result.audit.delivered, result.audit.findings) == (256, [])


@pytest.mark.parametrize(
    "second",
    [{"during": (51, 90)}, {"during": (1, 50), "run": "other"}, {"during": (1, 50), "restarts": 1}],
    ids=["later", "another run id", "restarted"],
)
def test_a_job_is_not_completed_with_the_rank_of_another(command, second):
    command.rank(0, 2, sharded(0, 2))
    command.rank(1, 2, sharded(1, 2, seed=1), **second)
    assert listed(command.result()) == [(0, 0, 1, 16, "partial"), (1, 1, 1, 16, "partial")]


def test_jobs_side_by_side_are_told_apart_by_their_parents(command):
    for began, (parent, rank) in enumerate([(1, 0), (2, 0), (1, 1), (2, 1)]):
        command.rank(rank, 2, sharded(rank, 2, seed=parent), during=(began, 50), parent=parent)
    assert listed(command.result()) == [(0, 0, 2, 16, "pass"), (1, 1, 2, 16, "pass")]


def test_nodes_may_count_restarts_differently(command):
    command.rank(0, 2, sharded(0, 2), restarts=1)
    command.rank(1, 2, sharded(1, 2), host="b", parent=7, during=(3, 50))
    assert listed(command.result()) == [(0, 0, 2, 16, "pass")]


def test_a_fault_in_a_second_job_fails_the_command(command):
    command.job(2, steps=[None, None])
    for rank in range(2):
        command.rank(rank, 2, sharded(0, 2), during=(51, 90))
    result = command.result()
    assert listed(result) == [(0, 0, 2, 32, "pass"), (1, 1, 2, 16, "fail")]
    assert result.audit.verdict == "fail"


class Resuming:
    """A sampler that skips the first samples of each epoch in turn, and may say so."""

    def __init__(self, *skips, **attributes):
        self._left = list(skips)
        vars(self).update(attributes)

    def __iter__(self):
        return iter(DATA[self._left.pop(0) :])


@pytest.mark.parametrize(
    ("skips", "attributes", "restarts", "expected"),
    [
        ([80], {"start_index": 80}, 0, set()),
        ([80], {}, 1, set()),
        ([80, 0], {}, 0, set()),
        ([80], {"start_index": 0}, 0, {"missing"}),
        ([80, 80], {"start_index": 80}, 1, {"missing"}),
    ],
    ids=["an offset", "a restart", "a whole epoch follows", "no sign", "every epoch"],
)
def test_an_epoch_resumed_in_its_middle_misses_nothing(
    command, skips, attributes, restarts, expected
):
    loader = DataLoader(DATA, 8, sampler=Resuming(*skips, **attributes))
    command.rank(0, 1, loader, steps=[None] * len(skips), restarts=restarts)
    assert kinds(command.result()) - {"same_order_every_epoch"} == expected


def test_batches_of_any_size_are_read_back(command):
    edges = [0, 8, 16, 19, 100, 108, 256]
    batches = [list(range(*pair)) for pair in itertools.pairwise(edges)]
    command.rank(0, 1, DataLoader(DATA, batch_sampler=batches))
    audit = command.result().audit
    assert (audit.verdict, audit.delivered, audit.missing) == ("pass", 256, 0)
