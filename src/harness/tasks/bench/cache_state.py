"""Puts the data into the page cache or out of it, and reports what state it was really in."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.loading.workload import Workload
from harness.results.details import CacheDetails
from harness.results.result import Trial
from harness.storage import page_cache
from harness.storage.listing import file_version
from harness.storage.location import Location
from harness.storage.parallel import in_parallel
from harness.system.errors import UnsupportedError
from harness.system.notes import Notes
from harness.system.progress import Progress
from harness.system.resources import free_memory

_MOST_PRELOADED_BYTES = 8 * 10**9
_MOST_SIZED_FILES = 500  # to estimate the size of the data from
_MOSTLY = 0.9  # of the data must be in memory to call it warm, or out of it to call it cold


class CacheState:
    """One node's page cache, for a workload's files. `mode` is `measure.cache`."""

    def __init__(self, mode: str, workload: Workload) -> None:
        if mode == "cold" and not page_cache.CAN_EVICT:
            raise UnsupportedError("measure.cache=cold needs Linux. Use measure.cache=warm.")
        files = workload.files()
        self._mode = mode
        self._local_files = [file for file in files if isinstance(file, Path)]
        self._is_on_server = len(self._local_files) < len(files) or not files  # S3 or a hub
        room = min(_MOST_PRELOADED_BYTES, free_memory() // 4)
        self._data_bytes: int = workload.data_bytes or _estimate_bytes(files)
        self.fits_in_memory = self._data_bytes <= room and not self._is_on_server

    def establish(self, progress: Progress) -> float | None:
        """Evict or preload the files, and return the share of them that is now resident."""
        if self._is_on_server:
            return None
        is_cold = self._mode == "cold"
        if is_cold or self.fits_in_memory:
            evict_or_preload = page_cache.evict if is_cold else page_cache.preload
            activity = "Emptying the page cache" if is_cold else "Warming the page cache"
            for done, file in enumerate(self._local_files, 1):
                with suppress(OSError):  # the loader will name a file that can't be read
                    evict_or_preload(file)
                progress.update(activity, done, len(self._local_files))
        return page_cache.resident_share(self._local_files)

    def notes(self, trials: Sequence[Trial], epoch_steps: int | None) -> Notes:
        """Return the cache's state in these trials, and what that means for their figures."""
        shares = [trial.resident_share for trial in trials if trial.resident_share is not None]
        resident = sum(shares) / len(shares) if shares else None
        if self._is_on_server:
            warnings = ["The data comes from a server, whose own cache is unverified."]
        elif self._mode == "cold":
            warnings = _cold_warnings(resident, trials, epoch_steps)
        elif self.fits_in_memory or (resident or 0) > _MOSTLY:
            warnings = [
                "The data sat in the page cache, so this says nothing about storage. For that, "
                "use measure.cache=cold."
            ]
        else:
            warnings = ["The data is too large to warm, so it was read from storage."]
        is_on_network = not self._is_on_server and page_cache.is_remote(self._local_files[0])
        if is_on_network:
            warnings.append("The data is on a network file system, whose own cache is unverified.")
        verified = resident is not None and not is_on_network
        cache = CacheDetails(mode=self._mode, resident_share=resident, verified=verified)
        return Notes({"cache": cache, "data_bytes": self._data_bytes}, warnings)


def _cold_warnings(
    resident: float | None, trials: Sequence[Trial], epoch_steps: int | None
) -> list[str]:
    """Return the ways in which trials that were meant to be cold may not have been."""
    warnings = []
    if resident is None:
        warnings.append("The system won't say whether the data left the page cache.")
    elif resident > 1 - _MOSTLY:
        warnings.append(
            f"The cache was not cold: {resident:.0%} of the data stayed in memory. "
            "It may be on a RAM disk, or in use by another process."
        )
    if epoch_steps and any(trial.warmup_steps + trial.steps > epoch_steps for trial in trials):
        warnings.append(
            "The data looped, and only its first epoch was cold. To time storage, use "
            "measure.epochs=1 or more data."
        )
    return warnings


def _estimate_bytes(files: list[Location]) -> int:
    """Estimate the files' total size from an evenly spaced sample of them."""
    sample = files[:: math.ceil(len(files) / _MOST_SIZED_FILES)]
    sizes = (size for size, _ in in_parallel(file_version, sample, str, near=sample[-1]))
    return sum(sizes) * len(files) // len(sample)
