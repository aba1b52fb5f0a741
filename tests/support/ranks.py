"""Running a task's ranks in real processes, forked from one that has already imported torch."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets  # noqa: F401 (so that no rank waits for it)

from harness.adapters.opening import open_adapter
from harness.config.compose import backend_named, compose
from harness.system import trace
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.tasks.audit import resume_check, resuming
from harness.tasks.audit.rank import audit_rank
from harness.tasks.bench.rank import bench_rank
from harness.tasks.bench.timing import TimedTrial
from harness.trials.protocol import Heartbeat, RankContext
from tests.support.s3 import free_port

LOADERS = Path(__file__).with_name("user_loaders.py")


def custom(name, *overrides, **args):
    target = name if ":" in name else f"{LOADERS}:{name}"
    target_args = [f"+data.args.{key}={value}" for key, value in args.items()]
    return "data=custom", f"data.target={target}", *target_args, *overrides


def audit(*overrides, ranks=1):
    config = compose(["device=cpu", *overrides])
    config.check()
    other = config.audit.against and backend_named("", config.audit.against, config.backend)
    return _on_ranks(audit_rank, (config, config.audit, other), ranks)


def bench(*overrides, ranks=1):
    config = compose(["device=cpu", *overrides])
    config.check()
    spec = TimedTrial(config, config.measure, times_stages=True)
    trial, notes = _on_ranks(bench_rank, (spec,), ranks)
    return SimpleNamespace(trial=trial, notes=notes)


def _on_ranks(work, arguments, ranks):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ProcessPoolExecutor(ranks, context) as pool:
        running = [
            pool.submit(_rank, work, arguments, rank, ranks, dict(env)) for rank in range(ranks)
        ]
        try:
            return running[0].result(timeout=200)
        finally:
            for process in pool._processes.values():
                process.kill()


def _rank(work, arguments, rank, world_size, env):
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.process._parent_process = None  # as in a real rank
    resume_check.resume_elsewhere = _resume_here  # a new process takes seconds; the command has it
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        place = {"RANK": str(rank), "WORLD_SIZE": str(world_size), trace.FOLDER_VARIABLE: folder}
        os.environ.update(env | place)
        placement = Placement(rank, world_size, rank, world_size, 2)
        return work(RankContext(placement, Heartbeat(Path(folder))), *arguments)


def _resume_here(config, placement, *rest):
    return resuming.resume(
        lambda: open_adapter(config, placement, Progress(), inspect_samples=True), *rest
    )
