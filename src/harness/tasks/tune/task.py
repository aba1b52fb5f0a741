"""`task=tune`: find the loader's best settings within a budget, and prove them on fresh runs."""

from dataclasses import dataclass, replace
from typing import Any

from harness.config.schema import Config
from harness.loading.backends.config import OUT_OF_ORDER_WARNING, TorchConfig
from harness.loading.component import ComponentConfig
from harness.report.comparison import compare
from harness.report.formatting import counted
from harness.report.html import PAGE_FILE
from harness.report.page import write_page
from harness.results.details import Details, TuneDetails
from harness.results.reading import read_results
from harness.results.result import Result
from harness.storage.outputs import free_path
from harness.system.errors import EXIT_AUDIT_FAILED, HarnessError, UnsupportedError
from harness.system.notes import Notes
from harness.tasks.job import Job
from harness.tasks.tune.confirmation import Confirmation, Contender
from harness.tasks.tune.search import AS_GIVEN, Score, Search, Setting
from harness.tasks.tune.trials import TrialRunner

_TORCH_PREFETCH = 2  # a DataLoader's default
_TIME_MARGIN = 1.2  # a trial may take this much longer than the last
_RESERVED_ROUNDS = 5  # with 10% noise, three rounds confirm only a twofold gain, and five a third


@dataclass(frozen=True)
class _Start:
    """The setting that the search begins with, and that its winner has to beat."""

    setting: Setting
    rerun_as: Setting | None  # AS_GIVEN, unless the user's setting had to be replaced by this one
    score: Score
    # What the first trial showed of the loader and the machine.
    is_stream: bool
    has_gpu: bool
    has_in_order: bool  # it is a DataLoader that takes that argument
    cores: int


def tune(task: ComponentConfig, job: Job) -> None:
    """Find a start, search from it, confirm the winner, and report the setting to use."""
    runner = TrialRunner(job)
    tuner = _Tuner(job, runner)
    try:
        start = tuner.find_start()
        winner = tuner.search(start)
        confirmation = Confirmation(
            Contender(winner),
            Contender(start.rerun_as),
            tuner.target,
            is_cheaper=winner.cost < start.setting.cost,
        )
        if winner != start.setting:
            confirmation.run(runner, job.config.measure.max_repeats)
    finally:
        runner.write_results()

    finished = not tuner.ran_out_of_time and not confirmation.lacked_time
    if not finished:
        job.result.warnings.append("Time ran out before tuning was over. Raise tune.budget_s.")
    if disturbed := runner.count_disturbed():
        job.result.warnings.append(
            f"Other programs took cores during {counted(disturbed, 'trial')}, which counts against "
            "settings with more workers. Stop those programs, and tune again."
        )

    decision, ratio = confirmation.decision, confirmation.ratio
    chosen = winner if decision.reason else start.setting
    side = confirmation.winner if decision.reason else confirmation.start
    # Fresh trials give unbiased figures. Without them, those of the search must do.
    _adopt(job.result, side.result if side.result and not side.has_error else tuner.results[chosen])
    is_resharded = start.is_stream and _reshards(start.setting, chosen)
    if is_resharded and not runner.audit(chosen).saw_whole_epoch:
        job.result.warnings.append(
            "The stream's epoch was too long to count. If each worker yields a fixed number "
            "of samples, divide that number among the new workers."
        )
    job.result.details.best = chosen.overrides(runner.rebuilds)
    page = free_path(job.folder / PAGE_FILE)
    job.result.details.tune = TuneDetails(
        gain=decision.is_confirmed,
        finished=finished,
        speedup=ratio.value if ratio else None,
        speedup_low=ratio.low if ratio else None,
        speedup_high=ratio.high if ratio else None,
        verdict=ratio.verdict if ratio else None,
        reason=decision.reason,
        rounds=confirmation.rounds,
        start=start.setting.overrides(runner.rebuilds),
        target=tuner.target,
        overrides=" ".join(runner.override_words(chosen)),
        dataloader=chosen.dataloader_arguments() if chosen.is_torch else None,
        trials=runner.table(),
        report=str(page),
    )
    if job.supervisors.is_leader:
        write_page(compare(read_results([runner.results_folder])[0]), page)


def _adopt(result: Result, measured: Result) -> None:
    """Give the job's result the figures, audit, details and warnings of one setting's."""
    result.metrics = measured.metrics
    # Its rounds were shared with the other contender, and not with the other jobs of a sweep.
    result.trials = [trial.model_copy(update={"round": None}) for trial in measured.trials]
    result.audit = measured.audit
    result.exit_code = EXIT_AUDIT_FAILED if result.audit.verdict == "fail" else 0
    # The recommendation itself carries that warning.
    warnings = [each for each in measured.warnings if each != OUT_OF_ORDER_WARNING]
    result.add(Notes(measured.details.model_dump(exclude={"tune_trial"}), warnings))


class _Tuner:
    """Finds the start, and drives the search from it with real trials and audits."""

    def __init__(self, job: Job, runner: TrialRunner) -> None:
        self.target = job.config.tune.utilization if job.config.measure.is_paced else None
        self.results: dict[Setting, Result] = {}  # of the start, and of each setting searched
        self.ran_out_of_time = False
        self._job = job
        self._config = job.config
        self._runner = runner

    def find_start(self) -> _Start:
        """Time the user's setting. If it crashes or repeats samples, start from one worker."""
        runner = self._runner
        rerun_as: Setting | None = AS_GIVEN
        result = as_given = runner.new_result(AS_GIVEN, "start")
        score = runner.run(AS_GIVEN, result, runner.time_left())
        # Fewer workers can't cure an exception, which leaves a traceback, or a lack of time.
        if score is None and result.status != "timeout" and result.details.traceback is None:
            runner.rebuilds = self._config.runs_user_code
            rerun_as = _setting_in_config(self._config, workers=1)
            result = runner.new_result(rerun_as, "start")
            score = runner.run(rerun_as, result, runner.time_left())
            if score is not None:
                self._job.result.warnings.append(
                    "Your settings failed, so tuning started from 1 worker."
                )
        if score is None:
            raise _error_of(as_given)

        details = result.details
        if details.workers is None:
            raise UnsupportedError(
                f"task=tune needs a dataset or a torch DataLoader, and this {details.loader} "
                "runs none. Sweep its own settings instead, as in --multirun "
                "+data.args.threads=2,4."
            )
        runner.rebuilds = bool(details.as_is)
        workers_of_each = details.workers // (details.data_loaders or 1)
        start = _Start(
            setting=rerun_as or _setting_as_given(self._config, details, workers_of_each),
            rerun_as=rerun_as,
            score=score,
            is_stream=bool(details.is_stream),
            has_gpu=details.device == "cuda",
            has_in_order=details.in_order is not None,
            cores=result.trials[0].ranks[0].cores,
        )
        self.results[start.setting] = result
        if start.is_stream and rerun_as is AS_GIVEN:
            return self._without_repeats(start)
        return start

    def _without_repeats(self, start: _Start) -> _Start:
        """Return a start with one worker, if the stream repeats itself and one worker cures that.

        Repeats count as samples, so no correct setting could beat the rate of such a start.
        """
        runner, workers = self._runner, start.setting.workers
        one_worker = start.setting._replace(workers=1)
        repeats = [
            finding
            for finding in runner.audit(AS_GIVEN).audit.findings
            if finding.kind == "duplicated" and finding.severity == "failure"
        ]
        if not repeats or workers < 2 or runner.audit(one_worker).audit.verdict == "fail":
            return start
        for setting in (AS_GIVEN, start.setting):
            runner.rejected[setting] = f"duplicated: {repeats[0].message}"
        self._job.result.warnings.append(
            f"With its {workers} workers the stream repeats itself, so tuning started from 1."
        )
        score = self._run_trial(one_worker, runner.time_left())
        if score is None:
            raise _error_of(self.results[one_worker])
        return replace(start, setting=one_worker, rerun_as=one_worker, score=score)

    def search(self, start: _Start) -> Setting:
        """Return the best setting that is safe to use, which may be the start."""

        def passes_audit(setting: Setting) -> bool:
            is_resharded = start.is_stream and _reshards(start.setting, setting)
            is_reordered = setting.in_order != start.setting.in_order
            return self._runner.passes_audit(setting, start.rerun_as, is_resharded, is_reordered)

        search: Search = Search(
            measure=lambda setting: self._measure(setting, has_winner=bool(search.former_bests)),
            # More workers make a stream that repeats itself look faster, so it is audited at
            # every gain. Any other loader of the user's is audited once the search is over.
            is_safe=lambda setting: not start.is_stream or passes_audit(setting),
            best=start.setting,
            best_score=start.score,
            cores=start.cores,
            target=self.target,
            backends=self._backends_to_try(start.has_gpu),
            has_gpu=start.has_gpu,
            # The harness runs any other data itself, and promises to keep its order.
            may_reorder=self._runner.rebuilds and start.has_in_order,
        )
        leaders = search.run()
        if self._runner.rebuilds and not start.has_in_order and search.calls_for_reordering:
            self._job.result.warnings.append(
                "Slow samples hold up batches that are ready. in_order=False may cure that, but "
                "was not tried, since it needs torch 2.6 or later."
            )
        for setting in leaders[:-1]:  # the last is the start
            if not self._config.runs_user_code or passes_audit(setting):
                return setting
        return start.setting

    def _backends_to_try(self, has_gpu: bool) -> list[str]:
        if self._config.runs_user_code or not self._runner.supervisors.all_have_dali():
            return []
        dali = ["dali_gpu", "dali_cpu"] if has_gpu else ["dali_cpu"]
        return dali if self._config.sampler.name == "native" else ["torch_loader", *dali]

    def _measure(self, setting: Setting, has_winner: bool) -> Score | None:
        """Score a setting for the search. Return None if it fails, is rejected or gets no time."""
        runner = self._runner
        if setting in runner.rejected:
            return None
        within_s = runner.time_left() - (self._confirmation_s() if has_winner else 0)
        if within_s < runner.last_trial_s:
            self.ran_out_of_time = True
            return None
        # A setting that hangs must not use up the budget.
        score = self._run_trial(setting, min(within_s, 4 * runner.last_trial_s + 30))
        if score is None or self._config.runs_user_code:
            return score
        # A built-in loader gets no further audit, so that of its trial decides.
        if self.results[setting].trials[0].audit.verdict == "fail":
            runner.rejected[setting] = "It failed the audit of its trial."
            return None
        return score

    def _confirmation_s(self) -> float:
        """Return the time to keep for confirming: up to half the budget, but at least a round."""
        round_s = 2 * _TIME_MARGIN * self._runner.last_trial_s
        rounds = _RESERVED_ROUNDS + (0.5 if self._config.runs_user_code else 0)  # for the audit
        return max(round_s, min(rounds * round_s, self._config.tune.budget_s / 2))

    def _run_trial(self, setting: Setting, within_s: float) -> Score | None:
        self.results[setting] = self._runner.new_result(setting, "search")
        return self._runner.run(setting, self.results[setting], within_s)


def _reshards(before: Setting, after: Setting) -> bool:
    """Return whether a stream would be divided among another number of workers."""
    return max(1, before.workers) != max(1, after.workers)


def _setting_in_config(config: Config, workers: int) -> Setting:
    """Return the config's backend and knobs, with this many workers."""
    backend = config.backend
    setting = Setting(backend.name, workers, backend.prefetch or _TORCH_PREFETCH)
    if not isinstance(backend, TorchConfig):
        return setting
    return setting._replace(
        persistent=bool(backend.persistent),
        pin_memory=backend.pin_memory is not False,
        threads=backend.threads,
        in_order=backend.in_order,
    )


def _setting_as_given(config: Config, details: Details, workers: int) -> Setting:
    """Return the setting that ran as given. A ready DataLoader has knobs that the config lacks."""
    setting = _setting_in_config(config, workers)
    if not details.as_is:
        return setting
    knobs: dict[str, Any] = {
        "prefetch": details.prefetch or _TORCH_PREFETCH,  # it is None without workers
        "persistent": details.persistent,
        "pin_memory": details.pin_memory,
        "in_order": False if details.in_order is False else setting.in_order or None,
    }
    if not getattr(config.data, "rebuild", False):  # the config's limit was not applied
        knobs["threads"] = None
    return setting._replace(backend="torch_loader", **knobs)


def _error_of(failed: Result) -> HarnessError:
    """Return the error with which to end the job, since its start could not be timed."""
    message = failed.error
    if failed.status == "timeout":
        message = (
            "The first trial did not end in time. Raise tune.budget_s, or run task=bench to see "
            "why."
        )
    error = HarnessError(message)
    error.exit_code = failed.exit_code
    error.status = "unsupported" if failed.status == "unsupported" else "failed"
    return error
