"""Comparing a resumed loader with the uninterrupted one, and the `resume_mismatch` check.

Each rank makes its own comparisons, so that only their outcomes travel to rank 0.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.evidence.epoch_log import EpochLog, is_in, split_repeats, without
from harness.evidence.samples import RESIZED_SCENARIO, RESUME_SCENARIOS, Divergence, Resumed
from harness.loading.plan import Ids
from harness.results.result import Finding
from harness.verdicts.assessment import Assessment
from harness.verdicts.findings import MAX_EXAMPLES, describe_keys, make_finding

FIRST_KEYS = 64  # are enough to recognise an epoch's order
_MIN_KEYS_FOR_REPLAY = 6  # fewer may come in an old order by chance


@dataclass
class UninterruptedRun:
    """What one rank's loader delivered without being resumed."""

    is_exact: bool  # the loader promises the very same order after resuming, as the built-in does
    sets_epoch: bool  # the audit tells the loader which epoch to run
    logs: list[EpochLog] = field(default_factory=list)  # by epoch
    first_keys: list[Ids] = field(default_factory=list)  # by epoch; may have one more than `logs`

    def compare(self, epoch: int, step: int, resumed: Resumed) -> Divergence | None:
        """Return how a loader that resumed after this step departed from this run, if it did."""
        log = self.logs[epoch]
        keys, delivered = log.keys.load(), resumed.keys.load()
        consumed = int(log.step_sizes.load(step).sum())
        due = keys[consumed:]

        was_at_end = log.ended and step == log.steps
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
        if step == 0 and len(due) == len(delivered) and not self.is_exact:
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


def compare_resized(logs: Sequence[EpochLog], step: int, resized: Ids) -> Divergence | None:
    """Compare what all ranks delivered after a step with the ids that a resized job would."""
    rest = [log.keys.load()[int(log.step_sizes.load(step).sum()) :] for log in logs]
    due, resized = np.sort(np.concatenate(rest)), np.sort(resized)
    if np.array_equal(due, resized):
        return None
    lost = without(due, resized)
    repeated = len(resized) - (len(due) - len(lost))
    what = f"lost {len(lost):,} samples and repeated {repeated:,}"
    return Divergence(what, len(lost) + repeated, describe_keys(lost[:MAX_EXAMPLES], logs))


def check_resume_mismatch(evidence: Assessment) -> list[Finding]:
    """`resume_mismatch`: a resumed loader does not go on as the uninterrupted one did."""
    divergences: list[Divergence] = []
    what_by_scenario: dict[str, str] = {}  # on the first rank that diverged
    ranks = []
    for scenario, rank, _, divergence in evidence.resumes:
        if divergence and (evidence.expected.keys_are_stable or not divergence.needs_stable_keys):
            divergences.append(divergence)
            what_by_scenario.setdefault(scenario, divergence.what)
            ranks.append(rank)
    if not divergences:
        return []
    worst = max(divergences, key=lambda divergence: divergence.fails)
    finding = make_finding(
        "resume_mismatch",
        _describe(what_by_scenario),
        "Save the epoch, the position consumed, the generator and any shuffle buffer in the "
        "state, and reset the position when an epoch ends.",
        fails=worst.fails,
        count=worst.samples,
        examples=worst.examples,
        ranks=ranks,
    )
    return [finding]


def _describe(what_by_scenario: dict[str, str]) -> str:
    """Return one sentence, in which scenarios that went wrong alike are named together."""
    whens_by_what = defaultdict(list)
    for scenario, when in (RESUME_SCENARIOS | RESIZED_SCENARIO).items():
        if scenario in what_by_scenario:
            whens_by_what[what_by_scenario[scenario]].append(when)
    clauses = (f"{' or '.join(whens)}, it {what}" for what, whens in whens_by_what.items())
    return "Resumed " + "; resumed ".join(clauses)
