"""The course of a tuning run: find a sound start, search from it, and confirm the winner."""

from typing import Any

from harness.config.schema import Config
from harness.loading.backends.config import dali_version
from harness.results.record import Result
from harness.system.errors import HarnessError, UnsupportedError
from harness.tasks.job import Job
from harness.tasks.tune.search import ROUNDS, Search, is_confirmed
from harness.tasks.tune.setting import Score, Setting
from harness.tasks.tune.trials import Trials

_SLACK = 1.2  # a trial may take this much longer than the last


class Tuning:
    def __init__(self, job: Job, trials: Trials) -> None:
        self._config, self._trials, self._result = job.config, trials, job.result
        self._target = job.config.tune.utilization if job.config.measure.is_paced else None
        self._is_users = job.config.runs_user_code
        self._is_cut_short = False
        self._by_setting: dict[Setting, Result] = {}

    def run(self) -> tuple[Setting, Result, dict[str, Any]]:
        """The setting to use, the result that shows it, and what came of the search."""
        trials = self._trials
        start, score, origin = self._start()
        first = self._by_setting[start]
        is_stream, has_gpu = bool(first.details.get("is_stream")), first.details["device"] == "cuda"
        if is_stream and origin is None and (mended := self._mend(start)):
            start, score = mended
            origin = start

        def is_sound(setting: Setting) -> bool:
            return trials.is_sound(
                setting, origin, is_stream and setting.workers > max(1, start.workers)
            )

        search: Search = Search(
            lambda setting: self._measure(setting, has_winner=bool(search.leaders)),
            # More workers make a stream that repeats itself look faster, so it is asked each time.
            lambda setting: not is_stream or is_sound(setting),
            start,
            {start: score},
            first.trials[0].ranks[0].cores,
            self._target,
            _backends(self._config, has_gpu),
            has_gpu,
        )
        sound = (own for own in search.run() if own == start or not self._is_users or is_sound(own))
        return self._confirm(next(sound), start, origin)

    def _start(self) -> tuple[Setting, Score, Setting | None]:
        """The user's setting, or one worker if that crashes; its score; and how to run it again."""
        trials, origin = self._trials, None
        first = given = trials.new_result(None, "start")
        score = trials.run(None, given, trials.time_left())
        if score is None and given.status != "timeout" and "traceback" not in given.details:
            trials.rebuilds, origin = self._is_users, _setting_of(self._config, {"workers": 1})
            first = trials.new_result(origin, "start")
            score = trials.run(origin, first, trials.time_left())
            self._result.warnings += [
                "Your settings failed, so tuning started from 1 worker."
            ] * bool(score)
        if score is None:
            raise _as_error(given)
        if "workers" not in first.details:
            raise UnsupportedError(
                f"task=tune needs a dataset or a torch DataLoader, and not a "
                f"{first.details['loader']}. Sweep its own settings instead, as in --multirun "
                "+data.args.threads=2,4."
            )
        trials.rebuilds = bool(first.details.get("as_is"))
        start = origin or _setting_of(self._config, first.details)
        self._by_setting[start] = first
        return start, score, origin

    def _mend(self, start: Setting) -> tuple[Setting, Score] | None:
        """A start that already repeats itself is no fair rival. One worker may be."""
        trials, alone = self._trials, start._replace(workers=1)
        audit = trials.audited(None).audit
        repeats = [
            own for own in audit.findings if (own.kind, own.severity) == ("duplicated", "failure")
        ]
        if not repeats or start.workers < 2 or trials.audited(alone).audit.verdict == "fail":
            return None
        trials.rejected[None] = trials.rejected[start] = f"duplicated: {repeats[0].message}"
        self._result.warnings.append(
            f"With its {start.workers} workers the stream repeats itself, so tuning started from 1."
        )
        if (score := self._timed(alone, trials.time_left())) is None:
            raise _as_error(self._by_setting[alone])
        return alone, score

    def _measure(self, setting: Setting, has_winner: bool) -> Score | None:
        """Within what the budget leaves after confirming, which gets up to half of it."""
        trials = self._trials
        pair_s = 2 * _SLACK * trials.trial_s
        reserve_s = min((ROUNDS + self._is_users / 2) * pair_s, self._config.tune.budget_s / 2)
        reserve_s = max(pair_s, reserve_s) if has_winner else 0
        within_s = trials.time_left() - reserve_s
        if setting in trials.rejected:
            return None
        if within_s < trials.trial_s:
            self._is_cut_short = True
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
        if self._is_cut_short or (rivals and len(ours) < ROUNDS and not failed):
            self._is_cut_short = True
            self._result.warnings.append(
                "Time ran out before tuning was over. Raise tune.budget_s."
            )
        chosen, fresh = (winner, results[winner]) if confirmed else (start, results.get(origin))
        account = {
            "gain": confirmed,
            "finished": not self._is_cut_short,
            "speedup": _mean_rate(ours) / _mean_rate(theirs) if ours and theirs else None,
            "rounds": min(len(ours), len(theirs)),
            "start": start.overrides(trials.rebuilds),
            "target": self._target,
        }
        return chosen, fresh if fresh and not fresh.error else self._by_setting[chosen], account


def _mean_rate(scores: list[Score]) -> float:
    return sum(score.rate for score in scores) / len(scores)


def _as_error(failed: Result) -> HarnessError:
    late = "The first trial did not end in time. Raise tune.budget_s, or run task=bench to see why."
    error = HarnessError(late if failed.status == "timeout" else failed.error)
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
    if config.runs_user_code or not dali_version():
        return []
    dali = ["dali_gpu", "dali_cpu"] if has_gpu else ["dali_cpu"]
    return dali if config.sampler.name == "native" else ["torch_loader", *dali]
