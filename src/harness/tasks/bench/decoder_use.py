"""Measures how busy the GPU's video decoders are. No CPU timer can see their work."""

import time
from collections import Counter
from collections.abc import Sequence

from harness.results.result import Trial
from harness.system.gpus import decoder_percent
from harness.system.threads import StoppableThread

_INTERVAL_S = 0.2


class DecoderSampler:
    """Asks NVML at intervals, on a thread of its own, while it is used as a context manager.

    `gpu` is the GPU's UUID. With None, nothing is sampled.
    """

    def __init__(self, gpu: str | None) -> None:
        self._gpu = gpu
        self._readings: list[tuple[float, int]] = []  # when, and what percentage
        self._thread = StoppableThread("harness-nvdec", self._sample)

    def __enter__(self) -> "DecoderSampler":
        if self._gpu:
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.stopping.set()

    def _sample(self) -> None:
        while self._gpu and not self._thread.stopping.wait(_INTERVAL_S):
            if (percent := decoder_percent(self._gpu)) is not None:
                self._readings.append((time.monotonic(), percent))

    def counters(self, last_s: float) -> dict[str, int]:
        """Return the sum and the number of the last seconds' readings, for `Trial.amounts`."""
        since = time.monotonic() - last_s
        percents = [percent for when, percent in self._readings if when >= since]
        return {"nvdec_percent": sum(percents), "nvdec_readings": len(percents)} if percents else {}


def decoders_busy(trials: Sequence[Trial]) -> float | None:
    """Return the share of the time that an average decoder worked, or None if NVML did not say."""
    total: Counter[str] = Counter()
    for trial in trials:
        total.update(trial.amounts)
    readings = total["nvdec_readings"]
    return total["nvdec_percent"] / readings / 100 if readings else None
