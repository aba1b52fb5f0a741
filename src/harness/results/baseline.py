"""Judging a run against a stored result."""

from dataclasses import dataclass
from pathlib import Path

from harness.results.details import BaselineVerdict
from harness.results.reading import read_result
from harness.results.result import RESULT_FILE, Result
from harness.results.settings import HARDWARE, work_of
from harness.results.statistics import bounds
from harness.system.errors import InputError
from harness.system.notes import Notes


@dataclass(frozen=True)
class Baseline:
    """The result of an earlier run that passed, and the file that it came from."""

    path: Path
    result: Result

    def require_same_work(self, result: Result) -> None:
        """Raise an InputError if this run's rate can't be compared with the baseline's."""
        then, now = work_of(self.result), work_of(result)
        changed = [
            f"{key} ({then.get(key)} then, {value} now)"
            for key, value in now.items()
            if then.get(key) != value
        ]
        if changed:
            raise InputError(
                f"baseline: {self.path} measured other work: {', '.join(changed)}. "
                "Use its data settings, or record a new baseline."
            )

    def judge(self, result: Result, tolerance: float) -> Notes:
        """Say whether this run is slower than the baseline, and what weakens that verdict.

        It is slower if even its high end is below the baseline's low end, less the tolerance.
        """
        then, now = self.result.metrics.samples_per_s, result.metrics.samples_per_s
        verdict = BaselineVerdict(
            path=str(self.path),
            samples_per_s=then.mean or 0,
            ratio=(now.mean or 0) / (then.mean or 1),
            slower=bounds(now)[1] < bounds(then)[0] * (1 - tolerance),
        )
        notes = Notes({"baseline": verdict})
        if then.low is None or now.low is None:
            notes.warnings.append(
                "One repeat gives no interval, so noise counts against the baseline's tolerance. "
                "Use measure.repeats=3 or more on both runs."
            )
        elif not verdict.slower and (now.mean or 0) < (then.mean or 0) * (1 - tolerance):
            notes.warnings.append(
                "The mean is below the baseline's, but the runs are too noisy to tell. Raise "
                "measure.repeats on both."
            )
        if any(result.env.get(k) != self.result.env.get(k) for k in HARDWARE):
            notes.warnings.append("The baseline was measured on other hardware.")
        return notes


def load_baseline(location: str) -> Baseline:
    """Read a result.json, or the one in a folder, and refuse that of a run that failed."""
    path = Path(location).expanduser()
    path = path / RESULT_FILE if path.is_dir() else path
    try:
        result = read_result(path)
    except InputError as error:
        raise InputError(f"baseline: {error} Give the result.json of one earlier run.") from None
    if (
        result.status != "ok"
        or result.audit.verdict == "fail"
        or not result.metrics.samples_per_s.mean
    ):
        raise InputError(f"baseline: {path} is of a run that failed. Give one that passed.")
    return Baseline(path, result)
