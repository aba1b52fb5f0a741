"""Taking checkpoints of a running loader, and running new loaders from them."""

import multiprocessing
import pickle
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.adapters.opening import open_adapter
from harness.adapters.random_states import global_states, restore_global_states
from harness.loading.config import LoaderConfig
from harness.loading.plan import Ids
from harness.system.fake_process_group import fake_process_group
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.system.user_code import user_code
from harness.tasks.audit.column import Column
from harness.tasks.audit.ledger import identify
from harness.tasks.audit.recording import Clock

HEAD_STEPS, HEAD_SAMPLES = 16, 64


class Checkpoint(NamedTuple):
    epoch: int
    step: int
    stored: bytes  # the loader's state, and the global generators', as a careful trainer saves


class Resumed(NamedTuple):
    keys: Column  # of the rest of that epoch
    ended: bool
    following: Ids | None  # the head of the next epoch
    seconds: float  # from loading the state to the first batch


def take_checkpoint(adapter: LoaderAdapter, epoch: int, step: int) -> Checkpoint:
    with user_code():
        return Checkpoint(
            epoch, step, pickle.dumps((adapter.stateful.state_dict(), global_states()))
        )


def head_of(adapter: LoaderAdapter, epoch: int) -> Ids:
    keys = np.empty(0, np.int64)
    with closing(adapter.epoch(epoch)) as records:
        for record in islice(records, HEAD_STEPS):
            if len(keys := np.append(keys, identify(record, True)[1])) >= HEAD_SAMPLES:
                break
    return keys[:HEAD_SAMPLES]


def resume(
    opener: Callable[[], LoaderAdapter],
    checkpoint: Checkpoint,
    most_steps: int,
    clock: Clock,
    twice: bool = False,
) -> Resumed:
    """`twice` stops again after one batch, and goes on in yet another loader."""
    keys, seconds, steps = Column(), None, 0
    with closing(opener()) as adapter:
        began = time.perf_counter()
        with user_code():
            state, generators = pickle.loads(checkpoint.stored)
            adapter.stateful.load_state_dict(state)
        restore_global_states(generators)
        with closing(adapter.epoch(checkpoint.epoch)) as records:
            for steps, record in enumerate(records, 1):
                seconds = seconds or time.perf_counter() - began
                keys.extend(identify(record, True)[1])
                if twice:
                    checkpoint = take_checkpoint(adapter, checkpoint.epoch, checkpoint.step + 1)
                    break
                if steps >= most_steps or clock.is_up():
                    return Resumed(keys, False, None, seconds)
        if not (twice and steps):
            seconds = seconds or time.perf_counter() - began
            return Resumed(keys, True, head_of(adapter, checkpoint.epoch + 1), seconds)
    rest = resume(opener, checkpoint, most_steps, clock)
    keys.extend(rest.keys.load())
    return rest._replace(keys=keys)


def resume_elsewhere(
    config: LoaderConfig,
    placement: Placement,
    checkpoint: Checkpoint,
    most_steps: int,
    clock: Clock,
) -> Resumed:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        running = pool.submit(
            _in_new_process, config, placement, checkpoint, most_steps, clock.deadline
        )
        while wait([running], 1).not_done and not clock.is_up():
            pass
        return running.result()


def _in_new_process(
    config: LoaderConfig,
    placement: Placement,
    checkpoint: Checkpoint,
    most_steps: int,
    deadline: float,
) -> Resumed:
    multiprocessing.set_start_method(None, force=True)  # being spawned made that its default
    with fake_process_group(placement.rank, placement.world_size, placement.cores):
        return resume(
            lambda: open_adapter(config, placement, Progress(), inspect_samples=True),
            checkpoint,
            most_steps,
            Clock(deadline),
        )
