"""The queue and events of a stand-in GPU, which follow `time.perf_counter_ns`."""

import threading
import time


class GpuQueue:
    def __init__(self, sleep=time.sleep):
        self._sleep, self._done_at = sleep, 0
        self.synchronisations = 0  # through torch.cuda, which the scripts themselves never use
        self.device_synchronisations = 0  # those of them that wait for every stream
        self.is_capturing = False
        self.events_made = 0
        self.threads = set()  # that touched an event

    def launch(self, ms):
        """Queue work that takes this long, and return at once."""
        self._done_at = self.next_free() + round(ms * 1e6)

    def wait(self):
        """Wait for the queued work, as `loss.item()` does."""
        self._sleep(max(0, self._done_at - time.perf_counter_ns()) / 1e9)

    def next_free(self):
        return max(self._done_at, time.perf_counter_ns())

    def synchronize(self, *_):
        self.synchronisations += 1
        self.wait()

    def synchronize_device(self, *_):
        self.device_synchronisations += 1
        self.synchronize()

    def touch(self):
        assert not self.is_capturing, "An event was used during a graph capture."
        self.threads.add(threading.get_ident())

    def stand_ins(self):
        """Return what to set in torch.cuda."""
        return {
            "Event": lambda enable_timing=False: _Event(self, enable_timing),
            "synchronize": self.synchronize_device,
            "is_initialized": lambda: True,
            "current_device": lambda: 0,
            "current_stream": lambda *_: self,
            "is_current_stream_capturing": lambda: self.is_capturing,
        }


class _Event:
    def __init__(self, gpu, is_timed):
        self._gpu, self._is_timed, self._at = gpu, is_timed, 0
        self.synchronize = gpu.synchronize
        gpu.events_made += 1

    def record(self, stream=None):
        self._gpu.touch()
        self._at = self._gpu.next_free()

    def query(self):
        self._gpu.touch()
        return self._at <= time.perf_counter_ns()

    def elapsed_time(self, later):
        assert self._is_timed and self.query() and later.query()
        return (later._at - self._at) / 1e6
