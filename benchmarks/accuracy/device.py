"""The GPU of a case: a real one if there is one, and otherwise the tests' stand-in."""

import time

import torch

_CALIBRATION_CYCLES = 100_000_000


def open_gpu(rank):
    return RealGpu(rank) if torch.cuda.is_available() else StandInGpu()


class Gpu:
    """A queue of kernels, and a clock that is read in that queue.

    Subclasses give `launch(ms)`, which returns at once, `wait()`, which is the loop's own
    synchronisation, and `synchronisations`, the count of anyone else's.
    """

    def start_clock(self):
        self.wait()
        self._origin, self._began = self.mark(), time.perf_counter()
        self._earlier = self.synchronisations

    def mark(self):
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def times_of(self, marks):
        """Wait for the queue, and return when it reached each mark, on the host's clock."""
        self.wait()
        return [self._began + self._origin.elapsed_time(mark) / 1000 for mark in marks]

    @property
    def waits_by_others(self):
        return self.synchronisations - self._earlier


class StandInGpu(Gpu):
    def __init__(self):
        from tests.support import fake_gpu

        self._fake, self.launch, self.wait = fake_gpu, fake_gpu.launch, fake_gpu.wait

    @property
    def synchronisations(self):
        return self._fake.synchronisations


class RealGpu(Gpu):
    def __init__(self, rank):
        torch.cuda.set_device(rank % torch.cuda.device_count())
        self.wait, self.synchronisations = torch.cuda.synchronize, 0
        self._cycles_per_ms = self._calibrate()
        for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream):
            owner.synchronize = self._counting(owner.synchronize)

    def launch(self, ms):
        torch.cuda._sleep(round(ms * self._cycles_per_ms))

    def _calibrate(self):
        """Return the spin kernel's speed. The fastest try is the one at the GPU's full clock."""
        marks = [self.mark()]
        for _ in range(6):
            torch.cuda._sleep(_CALIBRATION_CYCLES)
            marks.append(self.mark())
        self.wait()
        return _CALIBRATION_CYCLES / min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))

    def _counting(self, synchronize):
        def counted(*arguments, **options):
            self.synchronisations += 1
            return synchronize(*arguments, **options)

        return counted
