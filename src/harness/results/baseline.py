"""Judging a run against a stored result."""

from dataclasses import dataclass
from pathlib import Path

from harness.results.changes import changes_between, is_loader_slower
from harness.results.details import BaselineVerdict
from harness.results.ratios import compare_unpaired
from harness.results.reading import read_result
from harness.results.result import RESULT_FILE, Result
from harness.results.settings import HARDWARE, shape_change, works_of
from harness.system.errors import InputError
from harness.system.notes import Notes


@dataclass(frozen=True)
class Baseline:
    """The result of an earlier run, and the file that it came from."""

    path: Path
    result: Result

    def require_same_work(self, result: Result) -> None:
        """Raise an InputError if this run's rate can't be compared with the baseline's."""
        then, now = works_of([self.result, result], any_version=True)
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

        It is slower if the whole interval of its rate over the baseline's is below 1 - tolerance.
        """
        ratio = compare_unpaired(result, self.result)
        verdict = BaselineVerdict(
            path=str(self.path),
            samples_per_s=self.result.metrics.samples_per_s.mean or 0,
            ratio=ratio.value,
            ratio_low=ratio.low,
            ratio_high=ratio.high,
            verdict=ratio.verdict,
            slower=(ratio.high or ratio.value) < 1 - tolerance,
        )
        notes = Notes({"baseline": verdict})
        if ratio.high is None:
            notes.warnings.append(
                "One repeat gives no interval, so noise counts against the baseline's tolerance. "
                "Use measure.repeats=3 or more on both runs."
            )
        elif not verdict.slower and ratio.value < 1 - tolerance:
            repeats = 2 * max(3, len(result.trials))
            notes.warnings.append(
                "The rate is below the baseline's, but the runs are too noisy to be sure of a loss "
                f"beyond the tolerance. Run both again with measure.repeats={repeats}."
            )
        then, now = works_of([self.result, result])
        change = shape_change(self.result, result, "the baseline", "this run")
        if then != now and change:
            notes.warnings.append(change)
        if any(result.env.get(k) != self.result.env.get(k) for k in HARDWARE):
            notes.warnings.append("The baseline was measured on other hardware.")
        return notes

    def judge_watch(self, result: Result, tolerance: float) -> Notes:
        """Say what changed in a watched run, and whether its loader surely made it slower."""
        changes = changes_between(self.result, result)
        notes = Notes({"changes": changes})
        if changes.ratio:
            notes.details["baseline"] = BaselineVerdict(
                path=str(self.path),
                samples_per_s=changes.samples_per_s[0] or 0,
                ratio=changes.ratio,
                ratio_low=changes.ratio_low,
                ratio_high=changes.ratio_high,
                verdict=changes.verdict,
                slower=is_loader_slower(changes, tolerance),
            )
        return notes


def load_baseline(location: str, for_watch: bool = False) -> Baseline:
    """Read a result.json, or the one in a folder.

    A benchmark's baseline must have passed. A watch's may have failed, since it is what the user
    has set out to repair.
    """
    path = Path(location).expanduser()
    path = path / RESULT_FILE if path.is_dir() else path
    try:
        result = read_result(path)
    except InputError as error:
        raise InputError(f"baseline: {error} Give the result.json of one earlier run.") from None
    if result.status == "running":
        raise InputError(f"baseline: {path} is of a run that has not ended. Give one that passed.")
    if for_watch:
        if not result.details.watch:
            raise InputError(
                f"baseline: {path} holds no watched loader. Give an earlier result of task=watch."
            )
    elif result.details.watch:
        raise InputError(
            f"baseline: {path} is of a watched job, whose rate includes its training step. Use "
            "task=watch, or give a benchmark's result."
        )
    elif (
        result.status != "ok"
        or result.audit.verdict == "fail"
        or not result.metrics.samples_per_s.mean
    ):
        raise InputError(f"baseline: {path} is of a run that failed. Give one that passed.")
    return Baseline(path, result)
