"""How a running job has fared lately, from two readings of its processes' files."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.tasks.watch.files import ProcessFigures, loaders_of_job


class Progress(NamedTuple):
    """The main loader's figures between two readings."""

    batches: int  # so far, on one rank
    samples_per_s: float | None
    wait_share: float | None  # None if it is not known
    memory_mb: float | None  # of all ranks and their workers


def progress(before: Sequence[ProcessFigures], now: Sequence[ProcessFigures]) -> Progress | None:
    """Return the figures since the earlier reading, which may be empty; None before any batch."""
    if not (loaders := loaders_of_job(now)):
        return None
    ranks = max(loaders, key=lambda ranks: max(loader.batches for _, loader in ranks))
    earlier = {(p.name, loader.number): loader.tally for p in before for loader in p.loaders}
    samples, seconds, wait_s = 0, 0.0, 0.0
    for process, loader in ranks:
        tally, old = loader.tally, earlier.get((process.name, loader.number))
        samples += tally.samples - (old.samples if old else 0)
        seconds = max(seconds, tally.seconds - (old.seconds if old else 0))
        wait_s = max(wait_s, tally.wait_s - (old.wait_s if old else 0))
    return Progress(
        max(loader.batches for _, loader in ranks),
        samples / seconds if seconds else None,
        wait_s / seconds if seconds else None,
        sum(process.memory_bytes or 0 for process in now) / 1e6 or None,
    )
