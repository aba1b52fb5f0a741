"""Tells a rank's own work from its waits for the other ranks, in a job that trains on the CPU.

Both lie in the training step. A thread notes which line the main thread is on, and a line that may
block on another rank counts as meeting. Nothing is patched, so the job's collectives are untouched.

On a GPU the host's line says nothing, since collectives are queued and any later line may wait.
"""

import linecache
import random
import re
import sys
import threading
import time
from collections import deque
from types import FrameType

from harness.evidence.timing import STEP_SAMPLE_S
from harness.system.threads import StoppableThread, frame_of

_MOST_QUEUED = 4096
# DDP waits for its gradients inside `backward`. The other names cover mpi4py and Horovod too.
_MAY_BLOCK = re.compile(
    r"backward|wait|barrier|reduce|gather|scatter|broadcast|bcast|all_?to_?all|send|recv|sync"
    r"|acquire|dist\.|distributed",
    re.IGNORECASE,
)


class StepSampler:
    """Samples the main thread's line, and keeps the samples until their step is counted."""

    def __init__(self) -> None:
        self._samples: deque[tuple[int, int, bool]] = deque(maxlen=_MOST_QUEUED)
        self._thread = StoppableThread("harness-steps", self._keep_sampling)

    def start(self) -> None:
        """Start sampling, unless that has been done."""
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        self._thread.stopping.set()

    def take(self, began_ns: int, ended_ns: int) -> dict[str, int]:
        """Return a step's counters for `StepTally`, and forget its samples and earlier ones."""
        if self._thread.ident is None or _uses_cuda():
            return {}
        counters = {"sampled_steps": 1, "working_ns": 0, "meeting_ns": 0}
        while self._samples and self._samples[0][0] <= ended_ns:
            at_ns, weight_ns, is_meeting = self._samples.popleft()
            if at_ns >= began_ns:
                counters["meeting_ns" if is_meeting else "working_ns"] += weight_ns
        return counters

    def _keep_sampling(self) -> None:
        main, last_ns = threading.main_thread().ident or 0, time.perf_counter_ns()
        # A fixed interval could fall in with the loop's rhythm. The script's own random number
        # generator must not advance.
        jitter, stopping = random.Random(), self._thread.stopping
        while not stopping.wait(STEP_SAMPLE_S * jitter.uniform(0.5, 1.5)) and not _uses_cuda():
            now_ns = time.perf_counter_ns()
            is_meeting = _may_be_meeting(frame_of(main))
            self._samples.append((now_ns, now_ns - last_ns, is_meeting))
            last_ns = now_ns


def _uses_cuda() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())


def _may_be_meeting(frame: FrameType | None) -> bool:
    """Say whether this line may be waiting for another rank. A line without source may be."""
    if frame is None or str(frame.f_globals.get("__name__")).startswith("torch.distributed"):
        return True
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    return not line or bool(_MAY_BLOCK.search(line))
