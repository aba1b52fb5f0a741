"""Planning a sweep: the config of each job, its folder, and any result that it has there."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from harness.cli.rounds import RepeatLimits
from harness.cli.slurm import outside_this_job
from harness.config.compose import compose_node, resolved, without_hydra
from harness.config.hydra_private import expand_sweep, submit_through
from harness.config.quoting import quote
from harness.config.secrets import redact, refuse_literal_secrets, secret_values
from harness.report.comparison import Comparison, compare
from harness.results.reading import read_results
from harness.results.result import Result
from harness.results.settings import flatten, measured_settings
from harness.system.errors import InputError


@dataclass(frozen=True, eq=False)
class PlannedJob:
    """One job of a sweep, before it runs."""

    number: int  # from 0
    position: str  # "2 of 6"
    label: str  # the overrides that set it apart from the others
    task_overrides: list[str]  # all but Hydra's, for the result
    overrides: list[str]  # for the launcher, with the job's folder and label
    composed: DictConfig
    config: dict[str, Any]  # resolved and redacted; empty if it can't be resolved
    folder: Path
    earlier: Result | None  # what an earlier sweep left there for the same settings

    @property
    def heading(self) -> str:
        return f"Job {self.position}: {self.label}" if self.label else f"Job {self.position}"

    @property
    def repeat_limits(self) -> RepeatLimits:
        """The repeats that it takes. A user who set `measure.repeats` alone gets just those."""
        measure = self.config.get("measure", {})
        repeats = measure.get("repeats", 1)
        typed = {override.lstrip("+").partition("=")[0] for override in self.task_overrides}
        is_fixed = "measure.repeats" in typed or repeats != _defaults(())["measure.repeats"]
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
    never overwrites another job's result, even if the sweep has grown since.
    """
    parsed = OverridesParser.create(context.config_loader).parse_overrides(arguments)
    grid = expand_sweep(parsed)
    common = set.intersection(*map(set, grid))
    earlier = {path.parent: result for path, result in read_results([folder])[0].items()}
    taken = set(earlier)

    jobs = []
    for number, overrides in enumerate(grid):
        composed = context.config_loader.load_sweep_config(sweep_config, overrides)
        composed.hydra.job.num = composed.hydra.job.id = number
        refuse_literal_secrets(OmegaConf.to_container(composed))
        config = _storable_config(composed)
        label = " ".join(override for override in overrides if override not in common)
        matches = (path for path, old in earlier.items() if _is_same_job(old, config, label))
        job_folder = next(matches, None)
        if job_folder is None:
            job_folder = _free_folder(folder, str(composed.hydra.sweep.subdir), taken)
        taken.add(job_folder)
        # Fixed now, since a job on another node would work out another time and process id.
        place = [
            f"hydra.sweep.dir={quote(str(folder))}",
            f"hydra.sweep.subdir={quote(str(job_folder.relative_to(folder)))}",
            f"hydra.job.name={quote(label)}",
        ]
        composed.hydra.sweep.dir = str(folder)
        job = PlannedJob(
            number=number,
            position=f"{number + 1} of {len(grid)}",
            label=label,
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


def launch(context: HydraContext, job: PlannedJob, function: Callable[[DictConfig], Any]) -> Any:
    """Call a function as this job, through Hydra's launcher, and return what it returned.

    Each job has a launcher of its own, so that its resources can be swept too.
    """
    launcher = Plugins.instance().instantiate_launcher(context, function, job.composed)
    return launcher.launch([job.overrides], initial_job_idx=job.number)[0].return_value


def submit(
    context: HydraContext,
    job: PlannedJob,
    function: Callable[[DictConfig], Any],
    settings: dict[str, Any],
) -> str:
    """Queue a function as this job in Slurm, with these launcher settings. Return the job's id."""
    launcher = Plugins.instance().instantiate_launcher(context, function, job.composed)
    with outside_this_job():
        return submit_through(launcher, settings, job.overrides, job.number)


def compare_jobs(jobs: Sequence[PlannedJob]) -> Comparison:
    """Rank the results in the jobs' folders. A tuning job also has one for each trial."""
    return compare(read_results([job.folder for job in jobs if job.folder.exists()])[0])


def _took_turns(result: Result) -> bool:
    return result.details.sweep is not None and result.details.sweep.most_repeats is not None


def _is_same_job(stored: Result, config: dict[str, Any], label: str) -> bool:
    """Say whether a stored result has this job's settings.

    A result from an earlier release lacks the keys that were added since. It still matches if the
    job leaves those keys at their defaults.
    """
    # A user who resumes with a longer time limit wants to keep the jobs that met the old one, and
    # one who asks for more repeats wants them added. A setting that is swept always counts.
    changeable = ["measure.timeout_s", "slurm.minutes"]
    if config.get("resume") and _took_turns(stored):
        changeable.append("measure.repeats")
    ignored = [key for key in changeable if f"{key}=" not in label]
    then, now = (
        {key: value for key, value in measured_settings(each).items() if key not in ignored}
        for each in (stored.config, config)
    )
    if not then or any(key not in now or now[key] != value for key, value in then.items()):
        return then == now
    return all(
        (key, now[key]) in _defaults(_group_choices(config)).items() for key in now.keys() - then
    )


def _group_choices(config: dict[str, Any]) -> tuple[str, ...]:
    """Return the overrides that choose this config's groups, and change nothing else."""
    settings = flatten(config)
    choices = [f"{group}={settings[group]}" for group in ("task", "data", "sampler", "backend")]
    if config.get("slurm"):
        choices.append(f"launcher=slurm_{'gpu' if settings['slurm.gpus_per_node'] else 'cpu'}")
    return tuple(choices)


@cache
def _defaults(group_choices: tuple[str, ...]) -> dict[str, Any]:
    try:
        return flatten(resolved(compose_node(group_choices)))
    except InputError:  # an option from the user's --config-dir, under a name of its own
        return {}


def _free_folder(parent: Path, name: str, taken: set[Path]) -> Path:
    """Return the folder of this name, or the first numbered one that is not taken."""
    numbered = (str(n) if name.isdigit() else f"{name}-{n}" for n in itertools.count())
    candidates = (parent / candidate for candidate in itertools.chain([name], numbered))
    return next(path for path in candidates if path not in taken)
