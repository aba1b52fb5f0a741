"""Which lines count as a rank's own work, and which as meeting the other ranks."""

import time

import pytest

from harness.tasks.watch.step_sampler import StepSampler


def work(pause):
    pause(0.2)


def meet(backward):
    backward(0.2)


@pytest.mark.parametrize(
    ("step", "seen", "unseen"),
    [
        (work, "working_ns", "meeting_ns"),
        (meet, "meeting_ns", "working_ns"),
        (eval("lambda pause: pause(0.2)"), "meeting_ns", "working_ns"),
    ],
    ids=["work", "backward", "no source"],
)
def test_a_steps_time_goes_to_the_line_that_it_is_on(step, seen, unseen):
    sampler = StepSampler()
    assert sampler.take(0, time.perf_counter_ns()) == {}
    sampler.start()
    began = time.perf_counter_ns()
    step(time.sleep)
    ended = time.perf_counter_ns()
    sampler.stop()
    counters = sampler.take(began, ended)
    assert counters[seen] > counters[unseen]
    assert sampler.take(began, ended) == {"sampled_steps": 1, "working_ns": 0, "meeting_ns": 0}
