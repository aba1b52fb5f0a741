"""Runs the tuner's trials and audits within its budget and limits, and keeps their results."""

import math
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from harness.config.compose import backend_named
from harness.config.schema import Config
from harness.config.secrets import without_secrets
from harness.loading.backends.workers import SHARED_MEMORY
from harness.report.formatting import setting_text
from harness.results.details import TuneTrial
from harness.results.result import Audit, Result
from harness.system.errors import HarnessError
from harness.tasks.audit.task import audit_in_trial
from harness.tasks.bench.shared_cores import cores_lost
from harness.tasks.bench.timing import Benchmark, TimedTrial
from harness.tasks.job import Job, prepare
from harness.tasks.tune.agreement import Agreement
from harness.tasks.tune.safety import SettingAudit, reason_to_reject
from harness.tasks.tune.setting import Score, Setting

_USABLE_SHARE = 0.8  # of free memory, and of free shared memory
_SATURATED_SHARE = 0.97  # of the cores
_IDLE_SHARE = 0.5  # of the time, that idle workers are busy at most
_CLOSING_S = 2  # to end a trial that is late, and to write the results
_GOLDEN_RATIO = 0.618  # its multiples, modulo 1, spread evenly however many there are


class TrialRunner:
    """Times and audits settings. Wherever it takes a setting, None means `AS_GIVEN`.

    Each setting's trials go into a result of their own, as if `task=bench` had run them.
    """

    def __init__(self, job: Job) -> None:
        self.last_trial_s = 0.0  # how long the last timed trial took, start-up included
        self.rebuilds = False  # a setting takes effect only if the user's DataLoader is rebuilt
        self.rejected: dict[Setting | None, str] = {}  # the reason, by setting
        self.results_folder = job.folder / "trials"
        self.supervisors = Agreement(job.supervisors)
        self._job = job
        self._benchmark = Benchmark(job)
        self._blank_result = job.result.model_copy(deep=True)  # all that is known of the data
        self._deadline = time.monotonic() + job.config.tune.budget_s  # start-up is not counted
        usable_mb = _USABLE_SHARE * self.supervisors.free_memory_mb()
        self._memory_mb = job.config.tune.memory_mb or usable_mb
        self._prepared_backends = {job.config.backend.name}
        self._results: list[tuple[Setting | None, Result]] = []
        self._audits: dict[Setting | None, SettingAudit] = {}
        self._trial_number = 0  # audits count too
        self._batch_bytes: float = 0
        self._ranks_per_node = 1

    def time_left(self) -> float:
        """Return the seconds left by the leader's clock, so that all supervisors decide alike."""
        return self.supervisors.by_leaders_clock(self._deadline - time.monotonic() - _CLOSING_S)

    def override_words(self, setting: Setting) -> list[str]:
        """Return the setting as command-line overrides."""
        overrides = setting.overrides(self.rebuilds)
        return [f"{key}={setting_text(value)}" for key, value in overrides.items()]

    def new_result(self, setting: Setting | None, role: str) -> Result:
        """Start a result for trials of this setting. `role` is its `details.tune_trial`."""
        config = self._config_of(setting)
        result = self._blank_result.model_copy(deep=True)
        result.details.tune_trial = role
        result.config["task"] = {"name": "bench"}
        result.config["backend"] = vars(config.backend)
        result.config["measure"]["seconds"] = config.measure.seconds
        result.overrides = _without(result.overrides, "task=", "tune.")
        if setting is not None:
            result.overrides = _without(result.overrides, "backend=", "backend.")
            result.overrides += self.override_words(setting)
            if self.rebuilds:
                result.config["data"]["rebuild"] = True
        self._results.append((setting, result))
        return result

    def run(self, setting: Setting | None, result: Result, within_s: float) -> Score | None:
        """Add a timed trial to the result and score it. If it fails, note why and return None."""
        left_before_s = self.time_left()
        config = self._config_of(setting)
        timeout_s = min(config.measure.timeout_s or math.inf, max(1, round(within_s)))
        self._trial_number += 1
        spec = TimedTrial(
            config,
            replace(config.measure, timeout_s=timeout_s),
            repeat=self._trial_number,
            start_share=self._benchmark.start_share(self._trial_number * _GOLDEN_RATIO % 1),
            memory_mb=self._memory_mb,
        )
        try:
            self._require_shared_memory(setting)
            if config.backend.name not in self._prepared_backends:  # each may need its own index
                self._prepared_backends.add(config.backend.name)
                prepare(replace(self._job, supervisors=self.supervisors, result=Result()), config)
            self._benchmark.add_trial(result, spec, f"Trial {self._trial_number}")
            self.last_trial_s = left_before_s - self.time_left()
            return self._score_last_trial(result)
        except HarnessError as error:
            result.fail(error)
            return None

    def _require_shared_memory(self, setting: Setting | None) -> None:
        """Refuse a setting whose batches would fill shared memory.

        Workers that run out of it die, and may take those of a neighbouring job with them.
        """
        config = self._job.config
        if setting is None or not config.runs_user_code:  # a built-in backend checks for itself
            return
        free = self.supervisors.free_shared_bytes()
        batches = self._ranks_per_node * setting.workers * (setting.prefetch + 1)
        needed = batches * self._batch_bytes
        if needed > _USABLE_SHARE * free:
            raise HarnessError(
                f"Its batches in flight need {needed / 1e6:,.0f} MB of {SHARED_MEMORY}, which "
                f"has {free / 1e6:,.0f} MB free."
            )

    def _score_last_trial(self, result: Result) -> Score:
        """Score the result's last trial by itself. Raise if it took more than `tune.memory_mb`."""
        trial = result.trials[-1]
        single = result.model_copy(deep=True, update={"trials": [trial]})
        self._benchmark.conclude(single)
        self._ranks_per_node = max(Counter(rank.host for rank in trial.ranks).values())
        self._batch_bytes = single.details.batch_bytes or 0
        peak_mb = single.metrics.peak_pss_mb or 0
        if peak_mb > (self._job.config.tune.memory_mb or math.inf):
            raise HarnessError(f"It took {peak_mb:,.0f} MB, over tune.memory_mb.")
        diagnosis = single.details.diagnosis
        assert diagnosis
        return Score(
            rate=trial.samples_per_s,
            utilization=single.metrics.utilization,
            is_saturated=diagnosis.cores_used > _SATURATED_SHARE * trial.ranks[0].cores,
            is_idle=diagnosis.workers_busy is not None and diagnosis.workers_busy < _IDLE_SHARE,
        )

    def audit(self, setting: Setting | None) -> SettingAudit:
        """Return the setting's short audit, which runs the first time that it is asked for."""
        if setting not in self._audits:
            self._audits[setting] = self._run_audit(setting)
        return self._audits[setting]

    def _run_audit(self, setting: Setting | None) -> SettingAudit:
        limits, left_s = self._job.config, self.time_left()
        budget_s = min(limits.audit.budget_s, max(3, limits.tune.budget_s / 20), left_s / 4)
        options = replace(
            limits.audit, budget_s=max(0.1, budget_s), simulate_ranks=None, against=None
        )
        self._trial_number += 1
        try:
            config = self._config_of(setting)
            report = audit_in_trial(
                self._job, config, options, None, self._trial_number, max(1, left_s)
            )
        except HarnessError:
            return SettingAudit(Audit())  # it counted nothing, and so clears no setting
        return SettingAudit(
            report.audit,
            saw_whole_epoch=bool(report.notes.details["epochs_seen"]),
            has_ids=bool(getattr(config.data, "id_key", None)),
            droppable=report.droppable,
        )

    def passes_audit(self, setting: Setting, start: Setting | None, is_resharded: bool) -> bool:
        """Audit the setting, and reject it if that finds anything new or worse than at `start`."""
        audit = self.audit(setting)
        if is_resharded or not audit.is_clean:  # only then is the start's audit worth its time
            reason = reason_to_reject(audit, self.audit(start), is_resharded)
            if reason:
                self.rejected[setting] = reason
        return setting not in self.rejected

    def write_results(self) -> None:
        """Conclude every result, and write each where a report will find it."""
        for number, (setting, result) in enumerate(self._results):
            if result.status == "ok" and result.trials:
                self._benchmark.conclude(result)
                audit = self._audits[setting].audit if setting in self._audits else result.audit
                result.audit = audit.model_copy()  # a copy, since its verdict may change here
                if setting in self.rejected:
                    result.audit.verdict = "fail"
                    result.warnings.append(f"The tuner rejected this. {self.rejected[setting]}")
            if self._job.supervisors.is_leader:
                folder = self.results_folder / str(number)
                folder.mkdir(parents=True, exist_ok=True)
                without_secrets(result).write(folder)

    def count_disturbed(self) -> int:
        """Return how many of the timed trials lost cores to other programs."""
        trials = (trial for _, result in self._results for trial in result.trials)
        return sum(bool(cores_lost([trial])) for trial in trials)

    def table(self) -> list[TuneTrial]:
        """Return a row for each result, once `write_results` has concluded them."""
        return [
            TuneTrial(
                role=result.details.tune_trial or "",
                setting=" ".join(self.override_words(setting)) if setting else "as given",
                samples_per_s=result.metrics.samples_per_s.mean,
                utilization=result.metrics.utilization,
                peak_pss_mb=result.metrics.peak_pss_mb,
                outcome=result.error or self.rejected.get(setting, "ok"),
            )
            for setting, result in self._results
        ]

    def _config_of(self, setting: Setting | None) -> Config:
        """Return the job's config with this setting applied, and with the tuner's short window."""
        config = self._job.config
        config = replace(config, measure=replace(config.measure, seconds=config.tune.window_s))
        if setting is None:
            return config
        backend = config.backend
        if setting.backend != backend.name:
            backend = backend_named("backend", setting.backend, like=backend)
        data_changes: dict[str, Any] = {"rebuild": True} if self.rebuilds else {}
        return replace(
            config,
            backend=replace(backend, **setting.knobs()),
            data=replace(config.data, **data_changes),
        )


def _without(overrides: list[str], *prefixes: str) -> list[str]:
    return [word for word in overrides if not word.startswith(prefixes)]
