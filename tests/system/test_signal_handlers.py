"""A signal handler's exception is told from a fault of the code that it interrupted."""

import signal
from functools import partial

import pytest

from harness.system.signal_handlers import suppress_ours
from harness.tasks.watch.files import Instructions
from harness.tasks.watch.probe import WatchProbe
from harness.tasks.watch.recording import Recording


def uninstalls_itself(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


def deletes_its_arguments(label, number, frame):
    del number, frame
    raise TimeoutError


@pytest.fixture(params=[uninstalls_itself, partial(deletes_its_arguments, "late")])
def interrupt(request):
    previous = signal.signal(signal.SIGUSR1, request.param)
    yield partial(signal.raise_signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def test_only_our_own_errors_are_suppressed(interrupt):
    with suppress_ours(OSError):
        raise TimeoutError
    with pytest.raises(TimeoutError), suppress_ours(OSError):
        interrupt()


def test_it_passes_through_the_recording_which_goes_on(interrupt, tmp_path):
    recording = Recording(Instructions(str(tmp_path), None, None, None, None), 0, may_train=bool)
    with pytest.raises(TimeoutError):
        recording.safely(interrupt)
    assert recording.safely(int, "3") == 3


def test_it_passes_through_the_hashing_of_a_sample(interrupt):
    class Sample:
        __slots__ = ()

        def __repr__(self):
            interrupt()
            return "sample"

    probe = WatchProbe(list, is_audited=True, is_stream=True, hash_every=0)
    probe.begin_epoch()
    with pytest.raises(TimeoutError):
        probe([Sample()])
