"""Resuming a loader in several ways, and comparing each with the uninterrupted run.

Each rank makes its comparisons itself, so that only their outcomes travel to rank 0.
"""

from dataclasses import dataclass, field

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.loading.config import LoaderConfig
from harness.loading.plan import Ids
from harness.system.placement import Placement
from harness.system.user_code import UserCodeError
from harness.tasks.audit.epoch_log import EpochLog
from harness.tasks.audit.evidence import RESUME_SCENARIOS, Divergence, ResumeOutcome
from harness.tasks.audit.findings import MAX_EXAMPLES, describe_keys
from harness.tasks.audit.gather.checkpoints import (
    FIRST_KEYS,
    Checkpoint,
    Resumed,
    read_first_keys,
    resume_here,
    resume_in_new_process,
    take_checkpoint,
)
from harness.tasks.audit.gather.recording import TimeBudget
from harness.tasks.audit.keys import is_in, split_repeats, without

_EARLY_STEP = 3
_BUILTIN_STEPS = 6  # the built-in loader's state is a position in a plan, so a few steps show all
_MIN_KEYS_FOR_REPLAY = 6  # fewer may come in an old order by chance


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
            divergence = self._original.compare(checkpoint, resumed)
            outcomes.append(ResumeOutcome(scenario, placement.rank, resumed.seconds, divergence))
        return outcomes, True


@dataclass
class UninterruptedRun:
    """What one rank's loader delivered without being resumed."""

    is_exact: bool  # the loader promises the very same order after resuming, as the built-in does
    sets_epoch: bool  # the audit tells the loader which epoch to run
    logs: list[EpochLog] = field(default_factory=list)  # by epoch
    first_keys: list[Ids] = field(default_factory=list)  # by epoch; may have one more than `logs`

    def compare(self, checkpoint: Checkpoint, resumed: Resumed) -> Divergence | None:
        """Return how a resumed loader departed from this run, or None if it did not."""
        epoch, log = checkpoint.epoch, self.logs[checkpoint.epoch]
        keys, delivered = log.keys.load(), resumed.keys.load()
        consumed = int(log.step_sizes.load(checkpoint.step).sum())
        due = keys[consumed:]

        was_at_end = log.ended and checkpoint.step == log.steps
        if was_at_end and len(delivered) and not self.is_exact:
            # It went straight on to a new epoch. If it was told the old number, any order is right.
            return None if self.sets_epoch else self._compare_start(delivered, epoch + 1)
        if resumed.ended and not len(delivered) and len(due):
            return Divergence("gave an empty epoch", len(due), needs_stable_keys=False)

        both_ended = resumed.ended and log.ended
        if not both_ended:  # compare only as far as both got
            if self.is_exact or not log.ended:
                delivered = delivered[: len(due)]
            due = due[: len(delivered)]
        if np.array_equal(due, delivered):
            if resumed.next_first_keys is None:
                return None
            return self._compare_start(resumed.next_first_keys, epoch + 1)
        if checkpoint.step == 0 and len(due) == len(delivered) and not self.is_exact:
            return self._compare_start(delivered, epoch)
        return self._describe_difference(log, keys[:consumed], due, delivered, both_ended)

    def _compare_start(self, keys: Ids, epoch: int) -> Divergence | None:
        """Check how a new epoch begins. It may come in any order but an earlier epoch's."""
        keys = keys[:FIRST_KEYS]
        if epoch >= len(self.first_keys) or np.array_equal(keys, self.first_keys[epoch]):
            return None
        if not len(keys):
            return Divergence(f"lost epoch {epoch}, which came out empty", needs_stable_keys=False)
        for earlier, earlier_keys in enumerate(self.first_keys[:epoch]):
            if len(keys) >= _MIN_KEYS_FOR_REPLAY and np.array_equal(keys, earlier_keys):
                return Divergence(f"forgot the epoch: {epoch} came in the order of {earlier}")
        return None

    def _describe_difference(
        self, log: EpochLog, consumed: Ids, due: Ids, delivered: Ids, both_ended: bool
    ) -> Divergence:
        """Say how `delivered` differs from `due`. `consumed` came before the checkpoint."""
        delivered_counts, due_counts = split_repeats(delivered.copy()), split_repeats(due.copy())
        # If a run was cut short, the later samples may merely have been yet to come.
        lost = without(due if both_ended else due[: len(due) // 2], delivered_counts.distinct)
        consumed.sort()
        replayed = without(delivered[is_in(delivered, consumed)], due_counts.distinct)
        repeated = len(replayed) + max(0, len(delivered_counts.repeats) - len(due_counts.repeats))
        if not len(lost) and not repeated:
            return Divergence("gave its samples in another order", fails=self.is_exact)
        # Keys that the log has never seen can't be matched, but their number still counts.
        count_differs = both_ended and len(due) != len(delivered)
        if count_differs and not is_in(delivered, np.sort(log.keys.load())).all():
            what = f"gave {len(delivered):,} samples where {len(due):,} were left"
            return Divergence(what, abs(len(due) - len(delivered)), needs_stable_keys=False)
        examples = np.concatenate([lost[:MAX_EXAMPLES], replayed[:MAX_EXAMPLES]])
        what = f"lost {len(lost):,} samples and repeated {repeated:,}"
        return Divergence(what, len(lost) + repeated, describe_keys(examples, [log]))
