"""Running a task's ranks in real processes, forked from one that has already imported torch."""

import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch

from harness.config.compose import compose
from harness.system import trace
from harness.system.placement import Placement
from harness.tasks.audit import resume
from harness.tasks.audit.rank import audit_rank
from harness.tasks.audit.task import loader_to_compare_with
from harness.tasks.bench.meter import TimedTrial
from harness.tasks.bench.rank import bench_rank
from harness.trials.protocol import Heartbeat, RankContext
from tests.support.command import free_port

LOADERS = Path(__file__).with_name("user_loaders.py")
_PRELOADED = [__name__, "av", "cv2", "datasets", "torchdata.stateful_dataloader"]


def custom(name, *overrides, **args):
    """Return the overrides that name a loader of user_loaders.py, or any "file:name"."""
    target = name if ":" in name else f"{LOADERS}:{name}"
    target_args = [f"+data.args.{key}={value}" for key, value in args.items()]
    return "data=custom", f"data.target={target}", *target_args, *overrides


def audit(*overrides, ranks=1, new_process=False):
    """Run an audit without the command around it, and return its `AuditReport`.

    Spawning a process takes seconds, so the scenario that resumes in one does so only if
    `new_process`. Otherwise it resumes in the rank itself.
    """
    config = compose(["device=cpu", *overrides])
    config.check()
    other = loader_to_compare_with(config)
    work = audit_rank if new_process else _audit_without_spawning
    return _on_ranks(work, (config, config.audit, other), ranks)


def _audit_without_spawning(*arguments):
    resume.resume_in_new_process = resume.resume_here
    return audit_rank(*arguments)


def bench(*overrides, ranks=1):
    config = compose(["device=cpu", *overrides])
    config.check()
    spec = TimedTrial(config, config.measure, times_stages=True)
    trial, notes = _on_ranks(bench_rank, (spec,), ranks)
    return SimpleNamespace(trial=trial, notes=notes)


def _on_ranks(work, arguments, ranks):
    """Call `work(rank_context, *arguments)` on every rank, and return what rank 0 returned."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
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
    torch.seed()  # forked ranks would otherwise share their generator's state
    gc.freeze()  # or the first collection would copy all of the server's pages
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        place = {"RANK": str(rank), "WORLD_SIZE": str(world_size), trace.FOLDER_VARIABLE: folder}
        os.environ.update(env | place)
        placement = Placement(rank, world_size, rank, world_size, 2)
        return work(RankContext(placement, Heartbeat(Path(folder))), *arguments)
