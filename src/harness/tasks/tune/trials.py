"""The tuner's trials: each within the budget and the limits, and each a result of its own."""

import math
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil

from harness.config.compose import backend_named
from harness.config.schema import Config
from harness.config.secrets import without_secrets
from harness.config.settings import AuditConfig
from harness.loading.backends.workers import SHARED_MEMORY
from harness.report.comparison import setting_text
from harness.results.record import Audit, Result
from harness.system.errors import HarnessError
from harness.tasks.audit.task import audit_in_trial
from harness.tasks.bench.timing import TimedTrial, Timing
from harness.tasks.job import Job, prepare
from harness.tasks.tune.safety import Audited, new_harm
from harness.tasks.tune.setting import Score, Setting

_HEADROOM = 0.8
_SATURATED = 0.97  # of the cores
_CLOSING_S = 2  # to end a trial that is late, and to write the results


class Trials:
    """A setting of None is the user's own, untouched."""

    def __init__(self, job: Job) -> None:
        self._job, self._timing = job, Timing(job)
        self._blank = job.result.model_copy(deep=True)  # all that is known of the data
        self._deadline = time.monotonic() + job.config.tune.budget_s
        free_mb = _HEADROOM * psutil.virtual_memory().available / 1e6
        self._memory_mb = job.config.tune.memory_mb or free_mb
        self._prepared = {job.config.backend.name}
        self._audits: dict[Setting | None, Audited] = {}
        self._started, self._batch_bytes = 0, 0
        self.trial_s = 0.0  # what one has taken, lately
        self.rebuilds = False
        self.results: list[tuple[Setting | None, Result]] = []
        self.rejected: dict[Setting | None, str] = {}

    def time_left(self) -> float:
        """By one clock, since all supervisors must decide alike."""
        return float(
            self._job.supervisors.all_gather(self._deadline - time.monotonic() - _CLOSING_S)[0]
        )

    def new_result(self, setting: Setting | None, role: str) -> Result:
        result, config = self._blank.model_copy(deep=True), self._config(setting)
        result.config["task"] = {"name": "bench"}
        result.config["backend"] = vars(config.backend)
        result.config["data"] |= {"rebuild": True} if setting and self.rebuilds else {}
        result.config["measure"]["seconds"] = config.measure.seconds
        own = setting.overrides(self.rebuilds) if setting else {}
        replaced = ("task=", "tune.", *(("backend=", "backend.") if setting else ()))
        result.overrides = [word for word in result.overrides if not word.startswith(replaced)]
        result.overrides += override_words(own)
        result.details["tune_trial"] = role
        self.results.append((setting, result))
        return result

    def run(self, setting: Setting | None, result: Result, within_s: float) -> Score | None:
        """Add a trial to the result, or else the reason why it failed."""
        began, config = self.time_left(), self._config(setting)
        timeout_s = min(config.measure.timeout_s or math.inf, max(1, round(within_s)))
        self._started += 1
        spec = TimedTrial(
            config,
            replace(config.measure, timeout_s=timeout_s),
            self._started,
            self._timing.start_share(self._started * 0.618 % 1),
            memory_mb=self._memory_mb,
        )
        try:
            self._require_room(setting)
            if config.backend.name not in self._prepared:
                self._prepared.add(config.backend.name)
                prepare(replace(self._job, result=Result()), config)
            self._timing.add_trial(result, spec, f"Trial {self._started}")
            self.trial_s = began - self.time_left()
            return self._score(result)
        except HarnessError as error:
            result.fail(error)
            return None

    def _require_room(self, setting: Setting | None) -> None:
        """Workers that run out of shared memory die, and may take a neighbour's with them."""
        free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else math.inf
        free, config = min(self._job.supervisors.all_gather(free)), self._job.config
        if setting and config.runs_user_code:  # a built-in backend knows its own needs
            needed = config.ranks * self._batch_bytes * setting.workers * (setting.prefetch + 1)
            if needed > _HEADROOM * free:
                raise HarnessError(
                    f"Its batches in flight need {needed / 1e6:,.0f} MB of {SHARED_MEMORY}, which "
                    f"has {free / 1e6:,.0f} MB free."
                )

    def _score(self, result: Result) -> Score:
        alone = result.model_copy(deep=True, update={"trials": result.trials[-1:]})
        self._timing.conclude(alone)
        self._batch_bytes, metrics = alone.details["batch_bytes"], alone.metrics
        if (metrics.peak_pss_mb or 0) > (self._job.config.tune.memory_mb or math.inf):
            raise HarnessError(f"It took {metrics.peak_pss_mb:,.0f} MB, over tune.memory_mb.")
        diagnosis, cores = alone.details["diagnosis"], alone.trials[0].ranks[0].cores
        return Score(
            rate=alone.trials[0].samples_per_s,
            utilization=metrics.utilization,
            is_saturated=diagnosis["cores_used"] > _SATURATED * cores,
            is_idle=(diagnosis["workers_busy"] or 1) < 0.5,
        )

    def audited(self, setting: Setting | None) -> Audited:
        if setting not in self._audits:
            config, left = self._job.config, self.time_left()
            budget_s = min(config.audit.budget_s, max(3, config.tune.budget_s / 20), left / 4)
            options = AuditConfig(max(0.1, budget_s), config.audit.strict, None, None)
            self._started += 1
            self._audits[setting] = Audited(Audit())
            with suppress(HarnessError):  # an audit that counted nothing clears no setting
                own = self._config(setting)
                report = audit_in_trial(self._job, own, options, None, self._started, max(1, left))
                is_counted, has_ids = (
                    report.notes.details["epochs_seen"],
                    getattr(own.data, "id_key", None),
                )
                self._audits[setting] = Audited(
                    report.audit or Audit(), bool(is_counted), bool(has_ids)
                )
        return self._audits[setting]

    def is_sound(self, setting: Setting, start: Setting | None, may_multiply: bool) -> bool:
        """Whether the audit finds nothing in it that it doesn't find at the start."""
        own = self.audited(setting)
        if not own.is_clean and (harm := new_harm(own, self.audited(start), may_multiply)):
            self.rejected[setting] = harm
        return setting not in self.rejected

    def finish(self) -> None:
        """Complete each trial's result, and write it where a report will find it."""
        for number, (setting, result) in enumerate(self.results):
            if result.status == "ok" and result.trials:
                self._timing.conclude(result)
                result.audit = self._audits.get(setting, Audited(result.audit)).audit.model_copy()
                if setting in self.rejected:
                    result.audit.verdict = "fail"
                    result.warnings.append(f"The tuner rejected this. {self.rejected[setting]}")
            if self._job.supervisors.is_leader:
                (folder := self._job.folder / "trials" / str(number)).mkdir(
                    parents=True, exist_ok=True
                )
                without_secrets(result).write(folder)

    def _config(self, setting: Setting | None) -> Config:
        config = self._job.config
        config = replace(config, measure=replace(config.measure, seconds=config.tune.window_s))
        if setting is None:
            return config
        backend = config.backend
        if setting.backend != backend.name:
            backend = backend_named("backend", setting.backend, like=backend)
        rebuild: dict[str, Any] = {"rebuild": True} if self.rebuilds else {}
        return replace(
            config,
            backend=replace(backend, **setting.backend_keys()),
            data=replace(config.data, **rebuild),
        )


def override_words(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={setting_text(value)}" for key, value in settings.items()]
