"""Runs the tuner's trials and audits within its budget and limits, and keeps their results.

A setting is rejected if its audit finds a fault that the starting setting did not have.
"""

import math
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from harness.config.compose import backend_named
from harness.config.schema import Config
from harness.config.secrets import without_secrets
from harness.evidence.profile import read_profile
from harness.loading.backends.config import dali_version
from harness.loading.backends.workers import SHARED_MEMORY
from harness.report.formatting import setting_text
from harness.results.details import TuneTrial
from harness.results.result import Audit, Finding, Result
from harness.system.errors import HarnessError
from harness.system.resources import free_memory
from harness.tasks.audit.task import audit_in_trial
from harness.tasks.bench.meter import TimedTrial
from harness.tasks.bench.task import Benchmark
from harness.tasks.job import Job, prepare
from harness.tasks.tune.search import Score, Setting
from harness.trials.supervisor_group import SupervisorGroup
from harness.verdicts.speed import conclude
from harness.verdicts.time_breakdown import IDLE_SHARE, cores_lost

T = TypeVar("T")

_USABLE_SHARE = 0.8  # of free memory, and of free shared memory
_SATURATED_SHARE = 0.97  # of the cores
_CLOSING_S = 2  # to end a trial that is late, and to write the results
_GOLDEN_RATIO = 0.618  # its multiples, modulo 1, spread evenly however many there are
_HARMLESS_KINDS = ("idle_workers", "memory_growth", "poor_shuffle")  # they change no sample


class SettingAudit(NamedTuple):
    """The short audit of one setting, and how much it was able to see."""

    audit: Audit
    saw_whole_epoch: bool = False
    has_ids: bool = False  # `data.id_key` is set, so repeats show even in part of an epoch
    droppable: int = 0  # samples that drop_last may cost an epoch
    has_state: bool = False  # the loader has a `state_dict` to resume from

    @property
    def is_clean(self) -> bool:
        return self.audit.verdict == "pass" and not self.audit.findings


def reason_to_reject(
    candidate: SettingAudit, start: SettingAudit, is_resharded: bool
) -> str | None:
    """Return what is wrong with the candidate that was not wrong at the start, if anything.

    `is_resharded` is for a stream with another number of workers than at the start. Each worker
    might yield the whole stream, or a fixed quota, so the audit must show that the epoch is intact.
    """
    at_start = {finding.kind: finding for finding in start.audit.findings}
    for finding in candidate.audit.findings:
        if finding.kind not in _HARMLESS_KINDS and _is_worse(finding, at_start.get(finding.kind)):
            return f"{finding.kind}: {finding.message}"
    delivered = candidate.audit.delivered
    if delivered is None:
        return "Its audit did not finish."
    if not is_resharded:
        return None
    if candidate.saw_whole_epoch and start.saw_whole_epoch:
        delivered_at_start = start.audit.delivered or 0
        if abs(delivered - delivered_at_start) > max(candidate.droppable, start.droppable):
            return f"An epoch has {delivered:,} samples, where it had {delivered_at_start:,}."
    elif start.saw_whole_epoch and delivered > (start.audit.delivered or 0) + start.droppable:
        return f"An epoch has over {delivered:,} samples, where it had {start.audit.delivered:,}."
    elif not candidate.has_ids:
        return (
            "An epoch is too long to count here, and other workers may repeat the stream or change "
            "its length. Raise tune.budget_s, or set data.id_key so that repeats show."
        )
    return None


def _is_worse(finding: Finding, before: Finding | None) -> bool:
    """Return whether a finding is new, has become a failure, or fails on more samples."""
    if before is None:
        return True
    if finding.severity != "failure":
        return False
    return before.severity != "failure" or (finding.count or 0) > (before.count or 0)


class Agreement(SupervisorGroup):
    """A job's supervisors, with answers that are the same for all. Each must ask in turn.

    Under torchrun or srun each supervisor runs the whole search, so all must decide by the same
    facts. Trials give them all the same figures. Whatever else one learns from its own node goes
    through here.
    """

    def __init__(self, supervisors: SupervisorGroup) -> None:
        self.ranks, self.world_size = supervisors.ranks, supervisors.world_size
        self.is_leader, self.is_node_leader = supervisors.is_leader, supervisors.is_node_leader
        self._supervisors = supervisors
        nodes = sum(self.all_gather(self.is_node_leader))
        self.ranks_per_node = math.ceil(self.world_size / nodes)

    def all_gather(self, value: Any) -> list[Any]:
        return self._supervisors.all_gather(value)

    def run_together(self, work: Callable[[], T]) -> T:
        """Do this supervisor's work, and raise on all of them if it failed on any.

        Elsewhere, the others hear of a failure when that supervisor leaves. But the tuner goes on.
        """
        try:
            done = work()
        except HarnessError as error:
            raise next(filter(None, self.all_gather(error))) from None
        if errors := list(filter(None, self.all_gather(None))):
            raise errors[0]
        return done

    def by_leaders_clock(self, seconds: float) -> float:
        """Return the leader's reading of a clock."""
        return float(self.all_gather(seconds)[0])

    def free_memory_mb(self) -> float:
        """Return one supervisor's share of the free memory, on the node that has least."""
        free_mb: float = min(self.all_gather(free_memory() / 1e6))
        return free_mb * len(self.ranks) / self.ranks_per_node

    def free_shared_bytes(self) -> float:
        """Return the free shared memory of the node that has least."""
        free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else math.inf
        return float(min(self.all_gather(free)))

    def all_have_dali(self) -> bool:
        return all(self.all_gather(dali_version()))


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
        return [f"{key}={setting_text(to)}" for key, to in overrides.items() if to is not None]

    def new_result(self, setting: Setting | None, role: str) -> Result:
        """Start a result for trials of this setting. `role` is its `details.tune_trial`."""
        config = self._config_of(setting)
        result = self._blank_result.model_copy(deep=True)
        result.details.tune_trial = role
        result.config["task"] = {"name": "bench"}
        result.config["backend"] = vars(config.backend)
        result.config["measure"]["seconds"] = config.measure.seconds
        is_typed = "task=tune" in result.overrides  # or a config file of the user's chose it
        result.overrides = _without(result.overrides, "task=", "tune.")
        result.overrides += [] if is_typed else ["task=bench"]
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
        single = conclude([trial], self._benchmark.settings_of(result), read_profile)
        self._ranks_per_node = max(Counter(rank.host for rank in trial.ranks).values())
        self._batch_bytes = result.details.batch_bytes or 0
        peak_mb = single.metrics.peak_pss_mb or 0
        if peak_mb > (self._job.config.tune.memory_mb or math.inf):
            raise HarnessError(f"It took {peak_mb:,.0f} MB, over tune.memory_mb.")
        diagnosis = single.diagnosis
        return Score(
            rate=trial.samples_per_s,
            utilization=single.metrics.utilization,
            is_saturated=diagnosis.cores_used > _SATURATED_SHARE * trial.ranks[0].cores,
            is_idle=diagnosis.workers_busy is not None and diagnosis.workers_busy < IDLE_SHARE,
            causes=tuple(cause.cause for cause in single.causes),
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
            saw_whole_epoch=report.epochs_seen > 0,
            has_ids=bool(getattr(config.data, "id_key", None)),
            droppable=report.droppable,
            has_state=bool(report.notes.details.get("has_state")),
        )

    def passes_audit(
        self, setting: Setting, start: Setting | None, is_resharded: bool, is_reordered: bool
    ) -> bool:
        """Audit the setting, and reject it if that finds anything new or worse than at `start`.

        `is_reordered` is for a setting that gives up the order which the start kept.
        """
        audit = self.audit(setting)
        if is_reordered and audit.has_state:
            # A resume that passed would prove nothing: its batches may have been in order by luck.
            self.rejected[setting] = (
                "The loader has a state_dict, and resuming from that may repeat or skip samples "
                "once batches are out of order."
            )
        elif is_resharded or not audit.is_clean:  # only then is the start's audit worth its time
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
