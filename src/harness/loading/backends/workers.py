"""What all backends do for their worker processes: start them, read in them, and name failures."""

import shutil
import sys
from pathlib import Path

from harness.loading.backends.interface import Resources
from harness.loading.plan import Chunk
from harness.loading.workload import Block, Reader
from harness.system import usage
from harness.system.errors import HarnessError, UnsupportedError
from harness.system.resources import limit_all_threads, limit_threads
from harness.system.trace import in_trial, trace_reading

SHARED_MEMORY = Path("/dev/shm")


def prepare_worker(reader: Reader, threads: int | None = None, worker_id: int = 0) -> None:
    """Limit a worker's thread pools, since the parallelism comes from the number of workers.

    Without `threads`, a user's dataset gets what torch's DataLoader would give it: one thread for
    torch, and no limit on other libraries.
    """
    if threads and reader.runs_user_code:
        limit_all_threads(threads)
    else:
        limit_threads(threads or 1, limits_opencv=not reader.runs_user_code)


def read_chunk(reader: Reader, chunk: Chunk) -> Block:
    """Read a chunk in a worker, and add to its block what that took.

    A HarnessError is returned in the block, since each backend would bury it in a traceback.
    """
    if in_trial():
        trace_reading(reader.source(int(chunk.ids[0])))
    try:
        with usage.working(reader.main_stage):
            block = reader.read(chunk)
    except HarnessError as error:
        block = Block.ragged({}, {})._replace(error=error)
    trace_reading("")
    return block._replace(usage=usage.drain())


def start_method(configured: str, may_fork: bool = True) -> str:
    """Return the way to start workers. "auto" forks on Linux, if it may, and else spawns."""
    if configured != "auto":
        return configured
    return "fork" if sys.platform == "linux" and may_fork else "spawn"


def require_shared_memory(resources: Resources) -> int:
    """Return the shared memory that the blocks in flight leave free, or raise if they don't fit.

    Blocks come from the workers through it, and when it runs out the workers die of SIGBUS.
    """
    if not resources.workers or not SHARED_MEMORY.is_dir():
        return 0
    chunks = resources.workers * (resources.prefetch + 1)
    needed = chunks * resources.chunk_samples * resources.sample_bytes
    free = shutil.disk_usage(SHARED_MEMORY).free
    if needed > free:
        raise UnsupportedError(
            f"{resources.workers} workers with {resources.prefetch} chunks in flight each need "
            f"{needed / 1e6:,.0f} MB of {SHARED_MEMORY}, which has {free / 1e6:,.0f} MB free. "
            "Lower backend.workers or backend.prefetch, or enlarge it (Docker: --shm-size)."
        )
    return free - needed


def is_worker_death(error: BaseException) -> bool:
    """Say whether this is torch's report that a DataLoader worker died.

    torch raises it from a signal handler, so it can surface anywhere in the main thread.
    """
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker")


def worker_died(cause: object) -> HarnessError:
    """Return the error that tells the user of a dead worker, and what to try."""
    return HarnessError(
        f"A loader worker died ({str(cause).strip().rstrip('.')}). If it ran out of memory, "
        "lower backend.workers or backend.prefetch."
    )
