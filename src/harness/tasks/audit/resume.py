"""Taking checkpoints of a running loader, and resuming new loaders from them in several ways.

verdicts/resuming.py compares what they deliver with the uninterrupted run.
"""

import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from itertools import islice
from types import ModuleType
from typing import NamedTuple

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.adapters.opening import open_adapter
from harness.evidence.epoch_log import Column, EpochLog, all_whole
from harness.evidence.epoch_recorder import sample_keys
from harness.evidence.samples import RESUME_SCENARIOS, Resumed, ResumeOutcome
from harness.loading.config import LoaderConfig
from harness.loading.global_generators import global_states, restore_global_states
from harness.loading.plan import Ids
from harness.system.placement import Placement
from harness.system.processes import kill, process_tree
from harness.system.progress import Progress
from harness.system.torch_internals import fake_process_group
from harness.system.user_code import UserCodeError, user_code
from harness.tasks.audit.recording import TimeBudget
from harness.verdicts.resuming import FIRST_KEYS, UninterruptedRun, compare_resized

_EARLY_STEP = 3
_BUILTIN_STEPS = 6  # the built-in loader's state is a position in a plan, so a few steps show all
_MAX_FIRST_STEPS = 16
_ANSWER_S = 5  # that a spawned process has to answer once its time has run out


class Checkpoint(NamedTuple):
    """A loader's state after `step` batches of an epoch."""

    epoch: int
    step: int
    pickled: bytes  # with the global generators' states, which a careful trainer saves too


class ResumeTester:
    """Takes checkpoints while one rank's epochs are recorded, and then resumes from each."""

    def __init__(self, adapter: LoaderAdapter) -> None:
        self.refusal: str | None = None  # why the loader gave no state, though it has a state_dict
        self._adapter = adapter
        self._checkpoints: dict[str, Checkpoint] = {}
        self._original = UninterruptedRun(adapter.plan is not None, sets_epoch=False)

    def after_step(self, step: int) -> None:
        epoch = len(self._original.logs)
        epoch_steps = self._original.logs[0].steps if epoch else None
        # The early checkpoint serves if time runs out before the second epoch is half over.
        mid_step = max(1, epoch_steps // 2) if epoch_steps else _EARLY_STEP
        if step == mid_step:
            self._take("mid_epoch", epoch, step)
        if step == epoch_steps:
            self._take("last_batch", epoch, step)

    def _take(self, scenario: str, epoch: int, step: int) -> None:
        try:
            self._checkpoints[scenario] = take_checkpoint(self._adapter, epoch, step)
        except UserCodeError as error:
            # A wrapper offers the method even if the loader inside it has none.
            is_absent = isinstance(error.__context__, AttributeError | NotImplementedError)
            if self._checkpoints or not is_absent:
                raise
            self.refusal = f"raised {error.__context__!r}."

    def after_epoch(self, log: EpochLog, ended_everywhere: bool) -> None:
        self._original.sets_epoch = self._adapter.traits.sets_epoch  # known only after running
        self._original.logs.append(log)
        self._original.first_keys.append(log.keys.load(FIRST_KEYS))
        if not ended_everywhere:
            return
        if len(self._original.logs) == 1:
            self._take("boundary", 1, 0)
        elif self._checkpoints:
            self._original.first_keys.append(read_first_keys(self._adapter, 2))

    def run(
        self, config: LoaderConfig, placement: Placement, budget: TimeBudget
    ) -> tuple[list[ResumeOutcome], bool]:
        """Return the outcome of each scenario, and whether there was time for all of them."""
        outcomes: list[ResumeOutcome] = []
        for number, scenario in enumerate(RESUME_SCENARIOS):
            starts_mid_epoch = scenario in ("twice", "new_process")
            checkpoint = self._checkpoints.get("mid_epoch" if starts_mid_epoch else scenario)
            if checkpoint is None or checkpoint.epoch >= len(self._original.logs):
                continue
            if scenario == "new_process" and config.runs_script:  # it starts only once
                continue
            if budget.is_spent():
                return outcomes, False
            budget.report(f"resuming {RESUME_SCENARIOS[scenario]}")
            portion = budget.portion(1 / (len(RESUME_SCENARIOS) - number))
            log = self._original.logs[checkpoint.epoch]
            # Leave room for a loader that starts over, or goes straight on to the next epoch.
            max_steps = 2 * log.steps + 2 if log.ended else log.steps - checkpoint.step
            if self._original.is_exact:
                max_steps = min(max_steps, _BUILTIN_STEPS)
            if scenario == "new_process":
                resumed = resume_in_new_process(config, placement, checkpoint, max_steps, portion)
            else:
                twice = scenario == "twice" and checkpoint.step + 1 < log.steps
                resumed = resume_here(config, placement, checkpoint, max_steps, portion, twice)
            if resumed is None:
                return outcomes, False
            divergence = self._original.compare(checkpoint.epoch, checkpoint.step, resumed)
            outcomes.append(ResumeOutcome(scenario, placement.rank, resumed.seconds, divergence))
        return outcomes, True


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


def resume_resized(adapter: LoaderAdapter, logs: Sequence[EpochLog]) -> list[ResumeOutcome]:
    """Compare the second half of the first epoch, as delivered, with its plan after resizing."""
    step, began = logs[0].steps // 2, time.perf_counter()
    if adapter.plan is None or not step or not all_whole(logs) or any(log.skipped for log in logs):
        return []
    world_size = 3 if len(logs) == 2 else 2
    resized = adapter.plan.resized_ids(0, step, world_size, (adapter.traits.batch_size or 0) + 1)
    if resized is None:
        return []
    divergence = compare_resized(logs, step, resized)
    return [ResumeOutcome("resized", 0, time.perf_counter() - began, divergence)]
