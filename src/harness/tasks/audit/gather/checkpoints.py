"""Taking checkpoints of a running loader, and running new loaders from them."""

import multiprocessing
import os
import pickle
import sys
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from itertools import islice
from types import ModuleType
from typing import NamedTuple

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.adapters.opening import open_adapter
from harness.loading.config import LoaderConfig
from harness.loading.global_generators import global_states, restore_global_states
from harness.loading.plan import Ids
from harness.system.fake_process_group import fake_process_group
from harness.system.placement import Placement
from harness.system.processes import kill, process_tree
from harness.system.progress import Progress
from harness.system.user_code import user_code
from harness.tasks.audit.column import Column
from harness.tasks.audit.epoch_log import sample_keys
from harness.tasks.audit.gather.recording import TimeBudget

FIRST_KEYS = 64  # are enough to recognise an epoch's order
_MAX_FIRST_STEPS = 16
_ANSWER_S = 5  # that a spawned process has to answer once its time has run out


class Checkpoint(NamedTuple):
    """A loader's state after `step` batches of an epoch."""

    epoch: int
    step: int
    pickled: bytes  # with the global generators' states, which a careful trainer saves too


class Resumed(NamedTuple):
    """What a new loader delivered after it had loaded a checkpoint."""

    keys: Column  # of the rest of the checkpoint's epoch
    ended: bool  # that epoch ran to its end
    next_first_keys: Ids | None  # of the epoch after it, if it ended
    seconds: float  # from loading the state to the first batch


def take_checkpoint(adapter: LoaderAdapter, epoch: int, step: int) -> Checkpoint:
    with user_code():
        pickled = pickle.dumps((adapter.stateful.state_dict(), global_states()))
    return Checkpoint(epoch, step, pickled)


def read_first_keys(adapter: LoaderAdapter, epoch: int) -> Ids:
    """Start an epoch, and return the keys of its first few samples."""
    keys = np.empty(0, np.int64)
    with closing(adapter.epoch(epoch)) as records:
        for record in islice(records, _MAX_FIRST_STEPS):
            keys = np.append(keys, sample_keys(record, inspect_samples=True)[1])
            if len(keys) >= FIRST_KEYS:
                break
    return keys[:FIRST_KEYS]


def resume_here(
    config: LoaderConfig,
    placement: Placement,
    checkpoint: Checkpoint,
    max_steps: int,
    budget: TimeBudget,
    twice: bool = False,
) -> Resumed:
    """Open a new loader in this process, load the checkpoint, and run the rest of its epoch.

    `twice` takes another checkpoint after one batch, and goes on from it in yet another loader.
    """
    keys = Column()
    seconds = None
    second_checkpoint = None
    with closing(open_adapter(config, placement, Progress(), inspect_samples=True)) as adapter:
        began = time.perf_counter()
        with user_code():
            state, generators = pickle.loads(checkpoint.pickled)
            adapter.stateful.load_state_dict(state)
        restore_global_states(generators)
        with closing(adapter.epoch(checkpoint.epoch)) as records:
            for steps, record in enumerate(records, 1):
                seconds = seconds or time.perf_counter() - began
                keys.extend(sample_keys(record, inspect_samples=True)[1])
                if twice:
                    step = checkpoint.step + 1
                    second_checkpoint = take_checkpoint(adapter, checkpoint.epoch, step)
                    break
                if steps >= max_steps or budget.is_spent():
                    return Resumed(keys, False, None, seconds)
        if second_checkpoint is None:
            seconds = seconds or time.perf_counter() - began
            return Resumed(keys, True, read_first_keys(adapter, checkpoint.epoch + 1), seconds)
    rest = resume_here(config, placement, second_checkpoint, max_steps, budget)
    keys.extend(rest.keys.load())
    return rest._replace(keys=keys)


def resume_in_new_process(
    config: LoaderConfig,
    placement: Placement,
    checkpoint: Checkpoint,
    max_steps: int,
    budget: TimeBudget,
) -> Resumed | None:
    """Resume in a spawned process, where nothing but the checkpoint can carry state over.

    Return None if time runs out before that process answers.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # The new process would import `__main__` first, which may by now be the user's script.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            pid = pool.submit(os.getpid)
        finally:
            sys.modules["__main__"] = main
        running = pool.submit(
            _resume_as_spawned, config, placement, checkpoint, max_steps, budget.deadline
        )
        while wait([running], timeout=1).not_done:
            # Asking the budget each second also keeps this rank's heartbeat going.
            if budget.is_spent() and time.time() > budget.deadline + _ANSWER_S and pid.done():
                kill(process_tree(pid.result()))
                return None
        return running.result()


def _resume_as_spawned(
    config: LoaderConfig,
    placement: Placement,
    checkpoint: Checkpoint,
    max_steps: int,
    deadline: float,
) -> Resumed:
    # Being spawned made "spawn" the default here, which would change how workers start.
    multiprocessing.set_start_method(None, force=True)
    with fake_process_group(placement.rank, placement.world_size, placement.cores):
        return resume_here(config, placement, checkpoint, max_steps, TimeBudget(deadline))
