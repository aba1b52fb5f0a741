"""Whether resumed loaders go on as the uninterrupted one did."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.adapters.opening import open_adapter
from harness.loading.config import LoaderConfig
from harness.loading.plan import Ids
from harness.results.record import Finding
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.tasks.audit.findings import EXAMPLES, finding
from harness.tasks.audit.keys import among, counted, without
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.recording import Clock
from harness.tasks.audit.repeats import named
from harness.tasks.audit.resuming import (
    HEAD_SAMPLES,
    Checkpoint,
    Resumed,
    head_of,
    resume,
    resume_elsewhere,
    take_checkpoint,
)

_EARLY_STEP = 3
_PLANNED_STEPS = 6  # our own state is a position in a plan, so a few steps show all
_LEAST_TO_REPLAY = 6
_WHEN = {
    "mid_epoch": "in mid-epoch",
    "boundary": "between epochs",
    "last_batch": "after an epoch's last batch",
    "twice": "twice running",
    "new_process": "in a new process",
}


class Outcome(NamedTuple):
    scenario: str
    rank: int
    seconds: float
    trouble: str | None = None
    samples: int = 0
    examples: Sequence[str] = ()
    fails: bool = True
    by_key: bool = True  # False where the numbers of samples alone show it


class ResumeCheck:
    """Takes checkpoints while one rank's epochs are recorded, and then tries each."""

    def __init__(self, adapter: LoaderAdapter) -> None:
        self._adapter, self._exact = adapter, adapter.traits.is_builtin
        self._checkpoints: dict[str, Checkpoint] = {}
        self._heads: list[Ids] = []
        self.ledgers: list[EpochLog] = []

    def after_step(self, step: int) -> None:
        epoch = len(self.ledgers)
        length = self.ledgers[0].steps if epoch else None
        # An early one serves if time runs out before the second epoch is half over.
        if step == (max(1, length // 2) if length else _EARLY_STEP):
            self._checkpoints["mid_epoch"] = take_checkpoint(self._adapter, epoch, step)
        if step == length:
            self._checkpoints["last_batch"] = take_checkpoint(self._adapter, epoch, step)

    def after_epoch(self, ledger: EpochLog, all_whole: bool) -> None:
        self.ledgers.append(ledger)
        self._heads.append(ledger.keys.load(HEAD_SAMPLES))
        if all_whole and len(self.ledgers) == 1:
            self._checkpoints["boundary"] = take_checkpoint(self._adapter, 1, 0)
        elif all_whole:
            self._heads.append(head_of(self._adapter, 2))

    def run(
        self, config: LoaderConfig, placement: Placement, clock: Clock
    ) -> tuple[list[Outcome], bool]:
        """What came of each scenario, and whether there was time for all."""
        opener = partial(open_adapter, config, placement, Progress(), inspect_samples=True)
        outcomes: list[Outcome] = []
        for number, scenario in enumerate(_WHEN):
            checkpoint = self._checkpoints.get(
                scenario if scenario in ("boundary", "last_batch") else "mid_epoch"
            )
            if checkpoint is None or checkpoint.epoch >= len(self.ledgers):
                continue
            if clock.is_up():
                return outcomes, False
            ledger, own = self.ledgers[checkpoint.epoch], clock.share(1 / (len(_WHEN) - number))
            most = 2 * ledger.steps + 2 if ledger.whole else ledger.steps - checkpoint.step
            most = min(most, _PLANNED_STEPS) if self._exact else most
            if scenario == "new_process":
                resumed = resume_elsewhere(config, placement, checkpoint, most, own)
            else:
                twice = scenario == "twice" and checkpoint.step + 1 < ledger.steps
                resumed = resume(opener, checkpoint, most, own, twice)
            outcomes.append(
                self._judge(Outcome(scenario, placement.rank, resumed.seconds), checkpoint, resumed)
            )
        return outcomes, True

    def _judge(self, fine: Outcome, checkpoint: Checkpoint, resumed: Resumed) -> Outcome:
        ledger = self.ledgers[checkpoint.epoch]
        keys, got = ledger.keys.load(), resumed.keys.load()
        taken = int(ledger.counts.load(checkpoint.step).sum())
        due, at_the_end = keys[taken:], ledger.whole and checkpoint.step == ledger.steps
        if at_the_end and len(got) and not self._exact:  # it went straight on to the next epoch
            told = self._adapter.sets_epoch  # and we named the last one
            return (
                fine if told else self._judge_head(fine, got[:HEAD_SAMPLES], checkpoint.epoch + 1)
            )
        complete = resumed.ended and ledger.whole
        if not complete:
            due, got = due[: len(got)], got if ledger.whole and not self._exact else got[: len(due)]
        if resumed.ended and not len(got) and len(keys) > taken:
            return fine._replace(
                trouble="gave an empty epoch", samples=len(keys) - taken, by_key=False
            )
        if not np.array_equal(due, got):
            if checkpoint.step == 0 and len(due) == len(got) and not self._exact:
                return self._judge_head(
                    fine, got[:HEAD_SAMPLES], checkpoint.epoch
                )  # any fresh order
            return self._difference(fine, keys[:taken], due, got, complete, ledger)
        if resumed.following is None:
            return fine
        return self._judge_head(fine, resumed.following, checkpoint.epoch + 1)

    def _judge_head(self, fine: Outcome, head: Ids, epoch: int) -> Outcome:
        """A new epoch may come in any order but an old one."""
        if epoch >= len(self._heads) or np.array_equal(head, self._heads[epoch]):
            return fine
        if not len(head):
            return fine._replace(trouble=f"lost epoch {epoch}, which came out empty", by_key=False)
        for earlier, old in enumerate(self._heads[:epoch]):
            if len(head) >= _LEAST_TO_REPLAY and np.array_equal(head, old):
                return fine._replace(
                    trouble=f"forgot the epoch: {epoch} came in the order of {earlier}"
                )
        return fine

    def _difference(
        self, fine: Outcome, before: Ids, due: Ids, got: Ids, complete: bool, ledger: EpochLog
    ) -> Outcome:
        arrived, rightful = counted(got.copy()), counted(due.copy())
        lost = without(due if complete else due[: len(due) // 2], arrived.distinct)
        before.sort()
        again = without(got[among(got, before)], rightful.distinct)
        repeated = len(again) + max(0, len(arrived.extra) - len(rightful.extra))
        if not len(lost) and not repeated:
            return fine._replace(trouble="gave its samples in another order", fails=self._exact)
        if complete and len(due) != len(got) and not among(got, np.sort(ledger.keys.load())).all():
            trouble = f"gave {len(got):,} samples where {len(due):,} were left"
            return fine._replace(trouble=trouble, samples=abs(len(due) - len(got)), by_key=False)
        return fine._replace(
            trouble=f"lost {len(lost):,} samples and repeated {repeated:,}",
            samples=len(lost) + repeated,
            examples=named(np.concatenate([lost[:EXAMPLES], again[:EXAMPLES]]), [ledger]),
        )


def resume_findings(outcomes: Sequence[Outcome], stable: bool) -> list[Finding]:
    """One for all scenarios. Where keys aren't `stable`, only the numbers of samples count."""
    troubled = [own for own in outcomes if own.trouble and (stable or not own.by_key)]
    if not troubled:
        return []
    first = {own.scenario: own for own in reversed(troubled)}
    worst = max(troubled, key=lambda own: own.fails)
    accounts = dict[str, list[str]]()
    for scenario, when in _WHEN.items():
        if scenario in first:
            accounts.setdefault(str(first[scenario].trouble), []).append(when)
    what = "; ".join(
        f"resumed {' or '.join(whens)}, it {trouble}" for trouble, whens in accounts.items()
    )
    return [
        finding(
            "resume_mismatch",
            what[0].upper() + what[1:],
            "Save the epoch, the position consumed, the generator and any shuffle buffer in the "
            "state, and reset the position when an epoch ends.",
            fails=worst.fails,
            count=worst.samples,
            examples=worst.examples,
            ranks=[own.rank for own in troubled],
        )
    ]
