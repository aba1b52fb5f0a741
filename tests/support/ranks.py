"""Running a task's ranks in real processes, forked from one that has already imported torch."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import datasets  # noqa: F401 (so that no rank waits for it)

from harness.adapters.opening import open_adapter
from harness.config.compose import backend_named, compose
from harness.system import trace
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.tasks.audit import resume_check, resuming
from harness.tasks.audit.rank import audit_rank
from harness.tasks.bench.rank import bench_rank
from harness.trials.protocol import Heartbeat, TrialSpec
from tests.support.s3 import free_port

LOADERS = Path(__file__).with_name("user_loaders.py")


def custom(name, *overrides, **args):
    target = name if ":" in name else f"{LOADERS}:{name}"
    own = [f"+data.args.{key}={value}" for key, value in args.items()]
    return "data=custom", f"data.target={target}", *own, *overrides


def audit(*overrides, ranks=1):
    config = compose(["device=cpu", *overrides])
    config.check()
    other = config.audit.against and backend_named("", config.audit.against, config.backend)
    spec = TrialSpec(config, config.measure, options=(config.audit, other))
    return _on_ranks(audit_rank, spec, ranks)


def bench(*overrides, ranks=1):
    config = compose(["device=cpu", *overrides])
    config.check()
    return _on_ranks(bench_rank, TrialSpec(config, config.measure, times_stages=True), ranks)


def _on_ranks(work, spec, ranks):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ProcessPoolExecutor(ranks, context) as pool:
        running = [pool.submit(_rank, work, spec, rank, ranks, dict(env)) for rank in range(ranks)]
        try:
            return running[0].result(timeout=200)
        finally:
            for process in pool._processes.values():
                process.kill()


def _rank(work, spec, rank, world_size, env):
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.process._parent_process = None  # as in a real rank
    resume_check.resume_elsewhere = _resume_here  # a new process takes seconds; the command has it
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        place = {"RANK": str(rank), "WORLD_SIZE": str(world_size), trace.FOLDER_VARIABLE: folder}
        os.environ.update(env | place)
        return work(spec, Placement(rank, world_size, rank, world_size, 2), Heartbeat(Path(folder)))


def _resume_here(config, placement, *rest):
    return resuming.resume(lambda: open_adapter(config, placement, Progress(), deep=True), *rest)
