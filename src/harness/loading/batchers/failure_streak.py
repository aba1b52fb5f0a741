"""Telling a stretch of bad data from a fault of the machine, under `data.on_error=skip`.

Both make every sample fail, and an error's text does not always say which it is. So after many
failures in a row, two chunks are read again in this process, on the CPU. The data is to blame only
if the latest chunk that failed fails again, and the latest that was read can still be read.
"""

from harness.loading.plan import Chunk
from harness.loading.workload import LEFT_OUT, Block, Workload
from harness.system.errors import HarnessError

# Files or rows, and not samples, since one damaged video may hold thousands of clips.
LONG_STREAK = 32


class FailureStreak:
    """The files or rows that have failed since a sample was last read."""

    def __init__(self) -> None:
        self._places: set[str] = set()
        self._good: Chunk | None = None
        self._suspects: tuple[Chunk, str, Chunk | None] | None = None  # failed, why, and good

    @property
    def is_long(self) -> bool:
        return self._suspects is not None

    def add(self, chunk: Chunk, block: Block, workload: Workload) -> None:
        if _has_samples(block):
            self._good = chunk
            self._places.clear()
        elif failures := _failures(block, workload):
            self._places.update(failures)
            if len(self._places) >= LONG_STREAK:
                self._suspects = chunk, ": ".join(failures.popitem()), self._good
                self._places.clear()

    def check(self, workload: Workload) -> None:
        """Raise unless the data is to blame for the latest long streak."""
        assert self._suspects
        (failed, why, good), self._suspects = self._suspects, None
        start = f"{LONG_STREAK} files or rows in a row could not be read, and"
        if not _failures(workload.read(failed), workload):
            raise HarnessError(
                f"{start} the last of them can be read on the CPU now. So the decoder or the "
                "machine is at fault, and data.on_error=skip would leave out good data. Check the "
                f"GPU and the storage, or use backend=torch_loader. The error was: {why}"
            )
        if good is not None and not _has_samples(workload.read(good)):
            raise HarnessError(
                f"{start} neither can {workload.source(int(good.ids[0]))}, which was read before "
                f"them. Check that the data is still in place and mounted. The error was: {why}"
            )


def _has_samples(block: Block) -> bool:
    return any(id_ not in block.failures for id_ in block.ids)


def _failures(block: Block, workload: Workload) -> dict[str, str]:
    return {workload.source(id_): why for id_, why in block.failures.items() if why != LEFT_OUT}
