"""The stack sampler on real code, and the names that it gives to transforms."""

import ctypes
import gc
import json
import signal
import socket
import sys
import time
import weakref
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness.evidence.profile import read_profile, split_observed, thin_observations
from harness.system import profile
from harness.system.stack_sampler import frames_below
from harness.system.transform_names import transform_in
from harness.verdicts.profile import CodeTimes


@pytest.fixture
def sampled():
    """Return a function that runs work until it has been seen often, and gives its shares."""

    def run(work, looks=100, idle_ms=0):
        counters = Counter()
        while sum(counters[profile.observation("looks", fair)] for fair in (True, False)) < looks:
            profile.begin(sys._getframe())
            work()
            profile.end(lambda name, amount: counters.update({name: amount}))
        rank = SimpleNamespace(observed=split_observed(counters)[1])
        return CodeTimes(read_profile([rank]), sample_ms=100, idle_ms=idle_ms, blocked_ms=idle_ms)

    profile.start_profiling(is_dense=True)
    yield run
    profile.stop_profiling()


def test_a_python_loop_is_not_charged_to_the_cheap_call_that_releases_the_gil(sampled):
    def work():
        total = sum([k * k for k in range(20_000)])
        return np.full(8000, total % 7)

    code = sampled(work)
    if not code.profile.is_fair:
        pytest.skip("this system has no safe CPU timer")
    slowest = code.lines[0]
    assert "k * k" in slowest.code and slowest.ms > 75


def test_time_in_a_library_counts_for_the_users_line(sampled):
    text = json.dumps([[1.5] * 100] * 200)
    code = sampled(lambda: json.loads(text), looks=30)
    assert {(line.file, "json.loads" in line.code) for line in code.lines} == {
        ("tests/system/test_profile.py", True)
    }
    assert "json/decoder.py" in code.functions[0].function


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says whether a thread is blocked")
def test_a_wait_is_reading_unless_a_transform_waits(sampled):
    class Remote:
        def __call__(self):
            time.sleep(0.01)

    code = sampled(lambda: (time.sleep(0.01), Remote()()), looks=60, idle_ms=100)
    assert {row.name for row in code.transforms} == {"read", "Remote"}


def test_long_collections_are_a_row_of_their_own(sampled):
    rows = [[number] for number in range(300_000)]
    assert rows and sampled(gc.collect, looks=20).transforms[0].name == "garbage collection"


def test_sampling_keeps_no_tensor_alive(sampled):
    tiles = []

    def work():
        tile = torch.zeros(2)
        tiles.append(weakref.ref(tile))
        time.sleep(0.005)

    gc.disable()
    try:
        sampled(work, looks=20)
        assert not any(tile() is not None for tile in tiles[:-1])
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="it calls the C library")
def test_no_system_call_is_interrupted(sampled):
    poll, results = ctypes.CDLL(None).poll, set()
    sampled(lambda: (sum(range(30_000)), results.add(poll(None, 0, 1))))
    assert results == {0}


@pytest.mark.parametrize("is_taken", [False, True])
def test_the_scripts_wake_up_descriptor_is_left_as_it_was(sampled, is_taken):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        descriptor = theirs.fileno() if is_taken else -1
        signal.set_wakeup_fd(descriptor)
        code = sampled(lambda: time.sleep(0.01), looks=5)
        assert signal.set_wakeup_fd(-1) == descriptor
    assert not (is_taken and code.profile.is_fair)


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, names):
        for transform in self.transforms:
            transform(names)
        return names


def say(names):
    frames = frames_below(names.root, sys._getframe())
    names.append(transform_in(frames)[0])
    return names


class Blur:
    def __call__(self, names):
        return say(names)


class Layer(torch.nn.Module):
    def forward(self, names):
        return say(names)


class TwoViews:
    def __init__(self, view):
        self.view = view

    def __call__(self, names):
        return self.view(say(names))


class Names(list):
    root = None


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [
        (Blur(), ["Blur"]),
        (say, [None]),
        (Compose(Blur(), say, Blur()), ["Blur", "say", "Blur #2"]),
        (Compose(partial(say), lambda names: say(names)), ["say", "<lambda>"]),
        (Compose(Compose(Blur()), Layer()), ["Blur", "Layer"]),
        (torch.nn.Sequential(Layer(), torch.nn.Sequential(Layer())), ["Layer", "Layer"]),
        (TwoViews(Compose(Blur())), ["TwoViews", "Blur"]),
        (TwoViews(Blur()), ["TwoViews", "TwoViews"]),
    ],
)
def test_a_container_is_named_by_the_transform_that_runs(pipeline, expected):
    names = Names()
    names.root = sys._getframe()
    assert pipeline(names) == expected


def test_a_rank_keeps_few_stacks_and_all_their_time():
    counters = {"busy_ns": 5}
    for depth in range(3000):
        frames = [["train.py", 7, "read", "user"], ["lib.py", depth, "inner", "library"]]
        counters[profile.observation("stack", frames, None, None, "running", False, "usual")] = 10
        thin_observations(counters)
    assert len(counters) <= 400 and sum(counters.values()) == 30_005
