"""Tells when the GPU got to a point of the script, without ever waiting for the GPU.

A script queues its kernels and goes on, so the GPU may be busy all through a long `next()`. A timed
event on the script's stream ends when the work before it has. So the time from an event before
`next()` to one after it is the time that the GPU sat idle.

Only the main thread records and reads events. A query from another thread would break a graph
capture on the main one, and could make a context on GPU 0.
"""

import sys
import time
from collections import defaultdict, deque
from typing import Any

_MOST_PENDING = 2048  # events; CUDA's own queue holds about half as many launches
_READ_EVERY_NS = 100_000_000
_CHOOSE_EVERY_NS = 2_000_000_000


class Mark:
    """A moment of the script, and how much later the GPU got there."""

    __slots__ = ("is_ready", "lag_ns", "ns")

    def __init__(self) -> None:
        self.ns = time.perf_counter_ns()
        self.lag_ns: int | None = None  # only its changes mean anything; None without an event
        self.is_ready = True  # false until its event has been read

    def since(self, earlier: "Mark") -> int:
        """Return the nanoseconds between two marks, on the GPU's clock if both have events."""
        if self.lag_ns is None or earlier.lag_ns is None:
            return self.ns - earlier.ns
        return max(0, self.ns + self.lag_ns - earlier.ns - earlier.lag_ns)


class DeviceClock:
    """Makes marks, with CUDA events once the script has started CUDA."""

    def __init__(self) -> None:
        self._device: int | None = None
        self._pending: deque[tuple[Mark, Any, int]] = deque()  # with its event, and its GPU
        self._last_read: tuple[Mark, Any, int] | None = None
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)  # an event stays with its GPU
        self._read_at = self._choose_at = 0

    def mark(self, may_read: bool) -> Mark:
        """Mark this moment. Reading earlier events takes time, which must not pass for a wait."""
        cuda = sys.modules.get("torch.cuda")
        if cuda is None or not cuda.is_initialized() or cuda.is_current_stream_capturing():
            return Mark()
        if may_read and (now := time.perf_counter_ns()) >= self._read_at:
            self._read_at = now + _READ_EVERY_NS
            self.read()
            if self._device is None or now >= self._choose_at:
                self._device, self._choose_at = _busiest_device(cuda), now + _CHOOSE_EVERY_NS
        mark = Mark()
        if (device := self._device) is None:
            return mark
        mark.is_ready = False
        if len(self._pending) < _MOST_PENDING:  # or else the mark is never ready
            spare = self._spare[device]
            event = spare.pop() if spare else cuda.Event(enable_timing=True)
            event.record(cuda.current_stream(device))
            self._pending.append((mark, event, device))
        return mark

    def read(self) -> None:
        """Give their times to the marks that the GPU has passed."""
        pending = self._pending
        while pending and pending[0][1].query():
            previous = self._last_read
            mark, event, device = self._last_read = pending.popleft()
            lag_ns = 0
            if previous:
                before, its_event, its_device = previous
                lag_ns = before.lag_ns or 0
                if its_device == device:
                    lag_ns += round(1e6 * its_event.elapsed_time(event)) - (mark.ns - before.ns)
                self._spare[its_device].append(its_event)
            mark.lag_ns, mark.is_ready = lag_ns, True


def _busiest_device(cuda: Any) -> int | None:
    """Return the GPU on which this process holds most memory, or None if it has used none yet.

    A script that says `to("cuda:3")` leaves GPU 0 current, and an event would take memory there.
    """
    current: int = cuda.current_device()
    has_context = getattr(sys.modules.get("torch._C"), "_cuda_hasPrimaryContext", None)
    if has_context is None or not cuda.device_count():
        return current
    used = [device for device in range(cuda.device_count()) if has_context(device)]
    if len(used) > 1:
        return max(used, key=lambda device: (cuda.memory_reserved(device), device == current))
    return used[0] if used else None


def unseen_accelerator() -> str | None:
    """Return the name of a framework in use that also queues its work, where we can't see it."""
    modules = sys.modules
    if "jax" in modules and getattr(modules.get("jax._src.xla_bridge"), "_backends", True):
        return "JAX"
    if "tensorflow" in modules:  # which many jobs import only for TensorBoard
        eager = modules.get("tensorflow.python.eager.context")
        if eager is None or getattr(eager._context, "_num_gpus", None):
            return "TensorFlow"
    if "torch_xla" in modules:
        runtime = getattr(modules["torch_xla"], "_XLAC", None)
        if getattr(runtime, "_xla_runtime_is_initialized", lambda: True)():
            return "XLA"
    if getattr(modules.get("torch.xpu"), "is_initialized", bool)():
        return "XPU"
    has_mps = getattr(modules.get("torch.backends.mps"), "is_available", bool)()
    return "MPS" if has_mps and modules["torch.mps"].current_allocated_memory() else None
