"""The jobs of a sweep: planning each one, launching it, collecting its result, and ranking all."""

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from harness.cli import slurm
from harness.cli.config_files import arguments_to_repeat
from harness.cli.job import run_job, save_and_show, send_to_wandb, sweep_name, wandb_settings
from harness.config.compose import quote, resolved, without_hydra
from harness.config.hydra_private import expand_sweep, submit_through
from harness.config.secrets import redact, refuse_literal_secrets, secret_values, typed_command
from harness.report.comparison import Comparison, compare
from harness.report.formatting import setting_text
from harness.report.html import PAGE_FILE
from harness.report.summary import print_summary, print_wandb, print_warnings
from harness.report.terminal import console, plain
from harness.report.wandb.publish import publish_ranking
from harness.results.details import SweepJob
from harness.results.reading import read_results
from harness.results.result import RESULT_FILE, Result
from harness.results.rounds import RepeatLimits
from harness.results.settings import (
    JOB_LIMITS,
    default_settings,
    flatten,
    job_key,
    keys_of,
)
from harness.storage.outputs import is_replaceable, is_run_folder
from harness.system.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, InputError
from harness.system.placement import launcher_placement
from harness.tasks.report import show_comparison


@dataclass(frozen=True, eq=False)
class PlannedJob:
    """One job of a sweep, before it runs."""

    number: int  # from 0
    position: str  # "2 of 6"
    sweep: SweepJob  # its label and key, for its result
    task_overrides: list[str]  # all but Hydra's
    overrides: list[str]  # for the launcher, with the job's folder and label
    composed: DictConfig
    config: dict[str, Any]  # resolved and redacted; empty if it can't be resolved
    folder: Path
    earlier: Result | None  # what an earlier sweep left there for the same settings

    @property
    def label(self) -> str:
        return self.sweep.label

    @property
    def heading(self) -> str:
        return f"Job {self.position}: {self.label}" if self.label else f"Job {self.position}"

    @property
    def repeat_limits(self) -> RepeatLimits:
        """The repeats that it takes. A user who set `measure.repeats` alone gets just those."""
        measure = self.config.get("measure", {})
        repeats = measure.get("repeats", 1)
        typed = keys_of(self.task_overrides)
        is_fixed = "measure.repeats" in typed or repeats != default_settings({})["measure.repeats"]
        if is_fixed and "measure.max_repeats" not in typed:
            return RepeatLimits(repeats, repeats)
        return RepeatLimits(repeats, max(repeats, measure.get("max_repeats", 1)))

    @property
    def is_finished(self) -> bool:
        """Whether a resumed sweep has this job's result already, with the repeats it asks for."""
        if not (self.composed.resume and self.earlier and self.earlier.status == "ok"):
            return False
        sweep, limits = self.earlier.details.sweep, self.repeat_limits
        if sweep is None or sweep.most_repeats is None:  # it did not take turns
            return True
        has_enough = limits.least <= len(self.earlier.trials) and limits.most <= sweep.most_repeats
        return has_enough and not sweep.unfinished

    @property
    def continues(self) -> bool:
        """Whether a resumed sweep keeps the repeats that this job took in turns before."""
        if not (self.composed.resume and self.earlier and _took_turns(self.earlier)):
            return False
        sweep = self.earlier.details.sweep
        return self.earlier.status == "ok" or bool(sweep and sweep.unfinished)


def plan_jobs(
    context: HydraContext, sweep_config: DictConfig, arguments: list[str], folder: Path
) -> list[PlannedJob]:
    """Return a job for each combination of the swept values.

    A job gets the folder where an earlier sweep ran the same settings, or else a free one. So it
    never overwrites another job's result or a user's file, even if the sweep has grown since.
    """
    parsed = OverridesParser.create(context.config_loader).parse_overrides(arguments)
    grid = expand_sweep(parsed)
    common = set.intersection(*map(set, grid))
    earlier = {path.parent: result for path, result in read_results([folder])[0].items()}
    taken = set(earlier)

    def composed_with(overrides: list[str], number: int) -> DictConfig:
        composed = context.config_loader.load_sweep_config(sweep_config, overrides)
        composed.hydra.job.num = composed.hydra.job.id = number
        return composed

    jobs = []
    for number, overrides in enumerate(grid):
        composed = composed_with(overrides, number)
        refuse_literal_secrets(OmegaConf.to_container(composed))
        config = _storable_config(composed)
        label = " ".join(override for override in overrides if override not in common)
        swept = keys_of(override for override in overrides if override not in common)
        subdir = str(composed.hydra.sweep.subdir)
        typed = [*overrides, *composed.hydra.overrides.hydra]
        matches = (
            path
            for path, old in earlier.items()
            # A result at another depth is a tuner's trial, or belongs to another sweep.
            if len(path.relative_to(folder).parts) == len(Path(subdir).parts)
            and _is_same_job(old, config, typed, swept)
        )
        job_folder, former = next(matches, None), {}
        if job_folder is None:
            job_folder = _free_folder(folder, subdir, taken)
        elif former := _kept_defaults(earlier[job_folder], config, typed):
            overrides = [*overrides, *(f"{k}={setting_text(v)}" for k, v in former.items())]
            composed = composed_with(overrides, number)
            config = _storable_config(composed)
        taken.add(job_folder)
        # Fixed now, since a job on another node would work out another time and process id.
        place = [
            f"hydra.sweep.dir={quote(str(folder))}",
            f"hydra.sweep.subdir={quote(str(job_folder.relative_to(folder)))}",
            f"hydra.job.name={quote(label)}",
        ]
        composed.hydra.sweep.dir = str(folder)
        key = job_key(flatten(config), typed, launcher_placement().world_size)
        sweep = SweepJob(name=sweep_name(folder), label=label, job_key=key)
        if former:
            sweep.former_defaults = former
        job = PlannedJob(
            number=number,
            position=f"{number + 1} of {len(grid)}",
            sweep=sweep,
            task_overrides=[o for o in overrides if not o.lstrip("+").startswith("hydra")],
            overrides=overrides + place,
            composed=composed,
            config=config,
            folder=job_folder,
            earlier=earlier.pop(job_folder, None),
        )
        jobs.append(job)
    return jobs


def _storable_config(composed: DictConfig) -> dict[str, Any]:
    """Return the config as the job's result will hold it."""
    try:
        config = resolved(without_hydra(composed))
    except InputError:
        return {}  # the job itself will record why
    redacted: dict[str, Any] = redact(config, secret_values(config))
    return redacted


def launch(
    context: HydraContext, job: PlannedJob, function: Callable[[DictConfig], Any] | None = None
) -> Any:
    """Run a job through Hydra's launcher, and return its exit status.

    With a `function`, call that as the job instead and return its value. Each job has a launcher
    of its own, so that its resources can be swept too.
    """
    function = function or partial(run_job, sweep=job.sweep)
    launcher = Plugins.instance().instantiate_launcher(context, function, job.composed)
    return launcher.launch([job.overrides], initial_job_idx=job.number)[0].return_value


def submit(context: HydraContext, job: PlannedJob, settings: dict[str, Any]) -> str:
    """Queue a job in Slurm with these launcher settings, and return its id."""
    function = partial(run_job, sweep=job.sweep)
    launcher = Plugins.instance().instantiate_launcher(context, function, job.composed)
    with slurm.outside_this_job():
        return submit_through(launcher, settings, job.overrides, job.number)


def compare_jobs(jobs: Sequence[PlannedJob]) -> Comparison:
    """Rank the results in the jobs' folders. A tuning job also has one for each trial."""
    return compare(read_results([job.folder for job in jobs if job.folder.exists()])[0])


def _took_turns(result: Result) -> bool:
    return result.details.sweep is not None and result.details.sweep.most_repeats is not None


def _is_same_job(stored: Result, config: dict[str, Any], typed: list[str], swept: set[str]) -> bool:
    """Say whether a stored result has this job's key, and limits that the job can accept."""
    sweep = stored.details.sweep
    if sweep is None:
        return False
    if not stored.config or not config:  # a config that can't be resolved has no true key
        return stored.config == config
    then, now = flatten(stored.config), flatten(config) | _kept_defaults(stored, config, typed)
    if sweep.job_key != job_key(now, typed, launcher_placement().world_size):
        return False

    # A user who resumes with a longer time limit wants to keep the jobs that met the old one, and
    # one who asks for more repeats wants them added.
    fixed = set(JOB_LIMITS)
    if config["resume"] or stored.status != "ok":
        fixed = set() if config["resume"] and _took_turns(stored) else {"measure.repeats"}
    # A setting that is swept always counts, since it is all that tells two jobs apart.
    fixed |= swept | keys_of(sweep.label.split())
    return all(then[key] == now[key] for key in fixed & then.keys() & now.keys())


def _kept_defaults(stored: Result, config: dict[str, Any], typed: list[str]) -> dict[str, Any]:
    """Return the defaults of an earlier release that a resumed job keeps."""
    sweep, now, chosen = stored.details.sweep, flatten(config), keys_of(typed)
    former = sweep.former_defaults if sweep and config.get("resume") else {}
    return {k: v for k, v in former.items() if k not in chosen and now.get(k, v) != v}


def _free_folder(parent: Path, name: str, taken: set[Path]) -> Path:
    """Return the folder of this name, or the first numbered one that is free."""
    numbered = (str(n) if name.isdigit() else f"{name}-{n}" for n in itertools.count())
    candidates = (parent / candidate for candidate in itertools.chain([name], numbered))
    return next(path for path in candidates if path not in taken and _is_free(path))


def _is_free(folder: Path) -> bool:
    """Say whether a folder is new or empty, or was left by a job that wrote no result."""
    if not folder.is_dir():
        return not os.path.lexists(folder)
    configs = [folder / ".hydra" / name for name in ("config.yaml", "hydra.yaml")]
    if os.path.lexists(folder / RESULT_FILE) or not all(map(is_replaceable, configs)):
        return False
    return all(name.startswith(".") for name in os.listdir(folder)) or is_run_folder(folder)


def collect_result(
    job: PlannedJob, launch_error: Exception | None = None, slurm_state: str | None = None
) -> Result:
    """Return the result of a job that has ended, after writing a failed one if it left none."""
    ended_by_slurm = slurm.explain_state(slurm_state)
    result = read_results([job.folder])[0].get(job.folder / RESULT_FILE)
    if result is None:
        hydra = job.composed.hydra
        arguments = arguments_to_repeat(hydra)
        result = Result(overrides=arguments, cwd=hydra.runtime.cwd, config=job.config)
        result.details.sweep = job.sweep.model_copy()
        result.fail(ended_by_slurm or slurm.explain_lost_job(launch_error, job.folder))
        job.folder.mkdir(parents=True, exist_ok=True)
        result = save_and_show(result, job.folder)
    elif result.status == "running":  # it was killed while it watched a script
        result.fail(ended_by_slurm or slurm.explain_lost_job(launch_error, job.folder))
        result = save_and_show(result, job.folder)
    elif ended_by_slurm and result.exit_code == EXIT_INTERRUPTED:  # the job saw only a signal
        result.fail(ended_by_slurm)
        result = save_and_show(result, job.folder)
    elif slurm.is_submitted(job.composed):  # its own summary went to its log
        print_summary(result, job.folder, typed_command(result))
    if result.details.wandb is None:  # the job was ended before it got that far
        send_to_wandb(result, job.folder)
    return result


def conclude(jobs: Sequence[PlannedJob], folder: Path, has_news: bool) -> int:
    """Show and write the ranking, and return the sweep's exit status.

    `has_news` says that some job ran this time, so that W&B lacks this ranking.
    """
    comparison = show_ranking(jobs, folder)
    if has_news and len(jobs) > 1 and comparison.groups:
        _send_ranking_to_wandb(comparison, folder)
    job_folders = {job.folder for job in jobs}
    return _exit_code([run.result for run in comparison.runs if run.folder in job_folders])


def show_ranking(jobs: Sequence[PlannedJob], folder: Path) -> Comparison:
    comparison = compare_jobs(jobs)
    if comparison.runs:
        show_comparison(comparison, folder / PAGE_FILE)
    return comparison


def _send_ranking_to_wandb(comparison: Comparison, folder: Path) -> None:
    """Log the ranking as one more W&B run, in the group of the sweep's jobs."""
    with suppress(KeyboardInterrupt):  # the user won't wait
        settings = wandb_settings(comparison.groups[0].runs[0].result)
        notes = publish_ranking(settings, folder, sweep_name(folder), comparison)
        print_warnings(redact(notes.warnings, secret_values({})))
        print_wandb(notes.details["wandb"])


def _exit_code(results: Sequence[Result]) -> int:
    """Return the status that the failed jobs share, or the general one if they differ.

    A job that this machine can't run is no failure, unless none could run.
    """
    codes = {result.exit_code for result in results if result.status != "unsupported"}
    if not codes:
        return EXIT_BAD_INPUT
    if len(codes - {0}) > 1 or EXIT_INTERRUPTED in codes:
        return EXIT_FAILED
    return max(codes)


def say(text: str) -> None:
    """Print a line about the sweep itself, which stands out from its jobs' output."""
    console().print(plain(text, "bold"))
