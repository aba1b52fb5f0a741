"""What a reader should know before trusting a run's figures."""

from collections.abc import Sequence

from harness.results.record import Trial
from harness.results.statistics import spread
from harness.system.notes import Notes
from harness.tasks.bench.meter import QUEUE_LENGTHS

_NOTABLE = 0.1
_BRIEF_S = 0.001


def caveats(trials: Sequence[Trial]) -> Notes:
    notes, first = Notes(), trials[0]
    if (gap := spread([trial.samples_per_s for trial in trials])) > _NOTABLE:
        notes.warnings.append(
            f"The repeats differ by {gap:.0%}. Stop other work on the machine, or raise "
            "measure.seconds."
        )
    short = [t for t in trials if not t.epochs and t.steps < QUEUE_LENGTHS * t.queue_depth]
    if short:
        notes.warnings.append(
            f"The window held {short[0].steps} batches, and the loader reads up to "
            f"{short[0].queue_depth} ahead, so the rate is rough. Raise measure.seconds."
        )
    if first.epochs > 1 and (first.turnover_s or 0) > _NOTABLE * first.seconds / first.epochs:
        notes.warnings.append(
            f"An epoch lasts only {first.seconds / first.epochs:.2g} s, so the rate includes many "
            "epoch turnovers. More data may run faster."
        )
    if (first.audit.padded or 0) > (first.audit.delivered or float("inf")) and first.steps > 2:
        notes.warnings.append(
            "Most slots were padding, which takes time and counts for nothing. Use more data, "
            "fewer ranks or a lower data.max_samples."
        )
    is_probed = "collate_ns" in first.amounts
    if first.seconds / first.steps < _BRIEF_S * (10 if is_probed else 1):
        notes.warnings.append(
            f"A batch takes only {1000 * first.seconds / first.steps:.2g} ms, and watching it up "
            f"to {0.2 if is_probed else 0.05} ms, so the rate is understated."
        )
    if shrunk := first.amounts.get("shrunk_rows"):
        notes.warnings.append(
            f"In the first trial's window, {shrunk:,} rows got fewer tiles to fit data.max_length."
        )
    if reread := sum(trial.amounts.get("reread_after_dali", 0) for trial in trials):
        notes.warnings.append(
            f"DALI's reader failed on some batches, so ours read those {reread:,} samples."
        )
    if min(rank.cores for rank in first.ranks) == 1:
        notes.warnings.append(
            "A rank has only one usable core. If the machine has more, ask for them (Slurm: "
            "--cpus-per-task) or run fewer ranks."
        )
    if len(first.ranks) > 1:
        notes |= _straggler(trials)
    return notes


def _straggler(trials: Sequence[Trial]) -> Notes:
    """The rank that waited longest for its own data, and so kept the others waiting."""
    seconds = sum(trial.seconds for trial in trials)
    by_rank = zip(*(trial.ranks for trial in trials), strict=True)
    shares = [sum(figures.wait_s for figures in repeats) / seconds for repeats in by_rank]
    slowest = shares.index(max(shares))
    others = (sum(shares) - shares[slowest]) / (len(shares) - 1)
    host = trials[0].ranks[slowest].host
    straggler = {
        "rank": slowest,
        "host": host,
        "wait_share": shares[slowest],
        "others_wait_share": others,
    }
    return Notes({"straggler": straggler})
