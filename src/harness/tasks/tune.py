"""`task=tune`: find the loader's best settings within a budget, and prove them on fresh runs."""

from typing import Any

from harness.backends.config import dali_version
from harness.config.schema import Config
from harness.contracts.errors import EXIT_AUDIT_FAILED, HarnessError, UnsupportedError
from harness.contracts.part import PartConfig
from harness.contracts.workload import Notes
from harness.report.comparison import compare
from harness.report.page import write_page
from harness.results.reading import read_results
from harness.results.record import Result
from harness.tasks.job import Job
from harness.tasks.report import PAGE_FILE
from harness.tasks.tune_trials import Trials, override_words
from harness.tuning.confirming import ROUNDS, is_confirmed
from harness.tuning.search import Search
from harness.tuning.setting import Score, Setting

_SLACK = 1.2  # a trial may take this much longer than the last


def tune(task: PartConfig, job: Job) -> None:
    trials = Trials(job)
    try:
        winner, shown, account = _Tuning(job, trials).run()
    finally:
        trials.finish()
    result, best = job.result, winner.overrides(trials.rebuilds)
    result.metrics, result.trials, result.audit = shown.metrics, shown.trials, shown.audit
    result.exit_code = EXIT_AUDIT_FAILED if result.audit.verdict == "fail" else 0
    account |= {
        "overrides": " ".join(override_words(best)),
        "dataloader": winner.loader_arguments() if winner.is_torch else None,
        "trials": [_row(setting, own, trials) for setting, own in trials.results],
        "report": str(job.folder / PAGE_FILE),
    }
    details = {key: value for key, value in shown.details.items() if key != "tune_trial"}
    result.add(Notes(details | {"best": best, "tune": account}, shown.warnings))
    if job.crew.leads:
        write_page(compare(read_results([job.folder / "trials"])[0]), job.folder / PAGE_FILE)


class _Tuning:
    def __init__(self, job: Job, trials: Trials) -> None:
        self._config, self._trials, self._result = job.config, trials, job.result
        self._target = job.config.tune.utilization if job.config.measure.is_paced else None
        self._is_users = job.config.data.name == "custom"
        self._by_setting: dict[Setting, Result] = {}

    def run(self) -> tuple[Setting, Result, dict[str, Any]]:
        """The setting to use, the result that shows it, and what came of the search."""
        trials, first = self._trials, self._trials.new_result(None, "start")
        if (score := trials.run(None, first, trials.time_left())) is None:
            raise _as_error(first)
        details = first.details
        if "workers" not in details:
            raise UnsupportedError(
                f"task=tune needs a dataset or a torch DataLoader, and not a {details['loader']}. "
                "Sweep its own settings instead, as in --multirun +data.args.threads=2,4."
            )
        trials.rebuilds, is_stream = bool(details.get("as_is")), bool(details.get("is_stream"))
        start = _setting_of(self._config, details)
        self._by_setting[start], origin = first, None
        if is_stream and (mended := self._mend(start)):
            start, score = mended
            origin = start

        search = Search(
            self._measure,
            # More workers make a stream that repeats itself look faster, so it is asked each time.
            lambda setting: not is_stream or trials.is_sound(setting, origin),
            start,
            {start: score},
            first.trials[0].ranks[0].cores,
            self._target,
            _backends(self._config, details["device"] == "cuda"),
            details["device"] == "cuda",
        )
        sound = (
            s
            for s in search.run()
            if s == start or not self._is_users or trials.is_sound(s, origin)
        )
        return self._confirm(next(sound), start, origin)

    def _mend(self, start: Setting) -> tuple[Setting, Score] | None:
        """A start that already repeats itself is no fair rival. One worker may be."""
        trials, alone = self._trials, start._replace(workers=1)
        audit = trials.audit(None)
        repeats = [
            own for own in audit.findings if (own.kind, own.severity) == ("duplicated", "failure")
        ]
        if not repeats or start.workers < 2 or trials.audit(alone).verdict == "fail":
            return None
        trials.rejected[None] = trials.rejected[start] = f"duplicated: {repeats[0].message}"
        self._result.warnings.append(
            f"With its {start.workers} workers the stream repeats itself, so tuning started from 1."
        )
        if (score := self._timed(alone, trials.time_left())) is None:
            raise _as_error(self._by_setting[alone])
        return alone, score

    def _measure(self, setting: Setting) -> Score | None:
        """Within what the budget leaves after confirming, which gets up to half of it."""
        trials = self._trials
        reserve_s = min(
            (2 * ROUNDS + self._is_users) * _SLACK * trials.trial_s, self._config.tune.budget_s / 2
        )
        within_s = trials.time_left() - reserve_s
        if setting in trials.rejected:
            return None
        if within_s < trials.trial_s:
            self._result.add(Notes(warnings=["tune.budget_s ran out before the search was over."]))
            return None
        score = self._timed(setting, min(within_s, 4 * trials.trial_s + 30))
        if (
            score
            and not self._is_users
            and self._by_setting[setting].trials[0].audit.verdict == "fail"
        ):
            trials.rejected[setting] = "It failed the audit of its trial."
            return None
        return score

    def _timed(self, setting: Setting, within_s: float) -> Score | None:
        self._by_setting[setting] = self._trials.new_result(setting, "search")
        return self._trials.run(setting, self._by_setting[setting], within_s)

    def _confirm(
        self, winner: Setting, start: Setting, origin: Setting | None
    ) -> tuple[Setting, Result, dict[str, Any]]:
        trials = self._trials
        rivals = [winner, origin] if winner != start else []
        results: dict[Setting | None, Result] = {}
        scores: dict[Setting | None, list[Score]] = {rival: [] for rival in rivals}
        for number in range(ROUNDS if rivals else 0):
            if trials.time_left() < 2 * trials.trial_s or any(r.error for r in results.values()):
                break
            for rival in rivals[:: -1 if number % 2 else 1]:
                if rival not in results:
                    results[rival] = trials.new_result(rival, "confirmation")
                score = trials.run(rival, results[rival], trials.time_left())
                scores[rival] += filter(None, [score])
        ours, theirs = (scores.get(rival, []) for rival in (winner, origin))
        failed = winner in results and results[winner].status == "failed"
        confirmed = not failed and is_confirmed(
            ours, theirs, self._target, winner.cost < start.cost
        )
        if rivals and not (ours and theirs) and not failed:
            self._result.warnings.append(
                "No time was left to confirm a winner, so none is named. Raise tune.budget_s."
            )
        chosen, fresh = (winner, results[winner]) if confirmed else (start, results.get(origin))
        account = {
            "gain": confirmed,
            "speedup": _mean_rate(ours) / _mean_rate(theirs) if ours and theirs else None,
            "rounds": min(len(ours), len(theirs)),
            "start": start.overrides(trials.rebuilds),
            "target": self._target,
        }
        return chosen, fresh if fresh and not fresh.error else self._by_setting[chosen], account


def _mean_rate(scores: list[Score]) -> float:
    return sum(score.rate for score in scores) / len(scores)


def _as_error(failed: Result) -> HarnessError:
    late = " Under task=tune, raise tune.budget_s." * (failed.status == "timeout")
    error = HarnessError(f"{failed.error}{late}")
    error.exit_code, error.status = (
        failed.exit_code,
        "failed" if failed.status == "ok" else failed.status,
    )
    return error


def _setting_of(config: Config, details: dict[str, Any]) -> Setting:
    """A ready DataLoader's are its own, and not the config's."""
    own: dict[str, Any] = {
        key: getattr(config.backend, key)
        for key in Setting._fields[2:]
        if hasattr(config.backend, key)
    }
    if details.get("as_is") and not getattr(config.data, "rebuild", False):
        own |= {key: details[key] for key in ("persistent", "pin_memory")}
        own["prefetch"] = details["prefetch"] or 2
        return Setting("torch_loader", details["workers"], **own)
    return Setting(config.backend.name, details["workers"], **own)


def _backends(config: Config, has_gpu: bool) -> list[str]:
    if config.data.name == "custom" or not dali_version():
        return []
    dali = ["dali_gpu", "dali_cpu"] if has_gpu else ["dali_cpu"]
    return dali if config.sampler.name == "native" else ["torch_loader", *dali]


def _row(setting: Setting | None, result: Result, trials: Trials) -> dict[str, Any]:
    return {
        "role": result.details["tune_trial"],
        "setting": " ".join(override_words(setting.overrides(trials.rebuilds)))
        if setting
        else "as given",
        "samples_per_s": result.metrics.samples_per_s.mean,
        "utilization": result.metrics.utilization,
        "peak_pss_mb": result.metrics.peak_pss_mb,
        "outcome": result.error or trials.rejected.get(setting, "ok"),
    }
