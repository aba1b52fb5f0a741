"""Putting the data into the cache state that was asked for, and saying what state it was in."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from harness.loading.data.parallel import in_parallel
from harness.loading.workload import Workload
from harness.results.record import Trial
from harness.storage import page_cache
from harness.storage.listing import file_version
from harness.storage.location import Location
from harness.system.errors import UnsupportedError
from harness.system.notes import Notes
from harness.system.progress import Progress

_PRELOAD_BYTES = 8 * 10**9
_SIZED_FILES = 500
_MOSTLY = 0.9


class CacheState:
    def __init__(self, mode: str, workload: Workload) -> None:
        if mode == "cold" and not page_cache.CAN_EVICT:
            raise UnsupportedError("measure.cache=cold needs Linux. Use measure.cache=warm.")
        files = workload.files()
        self._cold, self._files = mode == "cold", [f for f in files if isinstance(f, Path)]
        self._served = len(self._files) < len(files) or not files  # by S3 or a hub
        room = min(_PRELOAD_BYTES, psutil.virtual_memory().available // 4)
        self.data_bytes: int = workload.notes.details.get("data_bytes") or _estimate(files)
        self.fits_in_memory = self.data_bytes <= room and not self._served

    def establish(self, progress: Progress) -> float | None:
        """Evict or preload the files, and return the share of them that is now resident."""
        if self._served:
            return None
        if self._cold or self.fits_in_memory:
            treat = page_cache.evict if self._cold else page_cache.preload
            activity = f"{'Emptying' if self._cold else 'Warming'} the page cache"
            for done, file in enumerate(self._files, 1):
                with suppress(OSError):  # the loader will name a file that can't be read
                    treat(file)
                progress.update(activity, done, len(self._files))
        return page_cache.resident_share(self._files)

    def notes(self, trials: Sequence[Trial], epoch_steps: int | None) -> Notes:
        shares = [trial.resident_share for trial in trials if trial.resident_share is not None]
        resident = sum(shares) / len(shares) if shares else None
        remote = not self._served and page_cache.is_remote(self._files[0])
        warnings = []
        if self._served:
            warnings.append("The data comes from a server, whose own cache is unverified.")
        elif self._cold:
            if resident is None:
                warnings.append("The system won't say whether the data left the page cache.")
            elif resident > 1 - _MOSTLY:
                warnings.append(
                    f"The cache was not cold: {resident:.0%} of the data stayed in memory. "
                    "It may be on a RAM disk, or in use by another process."
                )
            if epoch_steps and any(t.warmup_steps + t.steps > epoch_steps for t in trials):
                warnings.append(
                    "The data looped, and only its first epoch was cold. To time storage, use "
                    "measure.epochs=1 or more data."
                )
        elif self.fits_in_memory or (resident or 0) > _MOSTLY:
            warnings.append(
                "The data sat in the page cache, so this says nothing about storage. For that, "
                "use measure.cache=cold."
            )
        else:
            warnings.append("The data is too large to warm, so it was read from storage.")
        if remote:
            warnings.append("The data is on a network file system, whose own cache is unverified.")
        cache = {
            "mode": "cold" if self._cold else "warm",
            "resident_share": resident,
            "verified": resident is not None and not remote,
        }
        return Notes({"cache": cache, "data_bytes": self.data_bytes}, warnings)


def _estimate(files: list[Location]) -> int:
    sample = files[:: -(-len(files) // _SIZED_FILES)]
    sizes = (size for size, _ in in_parallel(file_version, sample, str, near=sample[-1]))
    return sum(sizes) * len(files) // len(sample)
