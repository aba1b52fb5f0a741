"""The jobs of a sweep: their configs, and the folder that each one writes to."""

import itertools
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from harness.config.compose import compose_node, resolved, without_hydra
from harness.config.quoting import quote
from harness.config.secrets import redact, refuse_literal_secrets, secret_values
from harness.results.reading import read_results
from harness.results.record import Result
from harness.results.settings import flatten, measured_settings
from harness.system.errors import InputError


@dataclass(frozen=True)
class SweepJob:
    number: int
    position: str  # "2 of 6"
    label: str  # the overrides that set it apart from the others
    own_overrides: list[str]
    overrides: list[str]  # those, and its folder and label
    composed: DictConfig
    config: dict[str, Any]
    folder: Path
    earlier: Result | None  # what an earlier sweep left there for the same settings


def plan_jobs(
    context: HydraContext, master: DictConfig, arguments: list[str], folder: Path
) -> list[SweepJob]:
    """A job never takes the folder of another's result, even if the sweep has grown since."""
    parsed = OverridesParser.create(context.config_loader).parse_overrides(arguments)
    (grid,) = BasicSweeper.split_arguments(parsed, None)
    common = set.intersection(*map(set, grid))
    earlier = {path.parent: result for path, result in read_results([folder])[0].items()}
    taken = set(earlier)

    jobs = []
    for number, overrides in enumerate(grid):
        composed = context.config_loader.load_sweep_config(master, overrides)
        composed.hydra.job.num = composed.hydra.job.id = number
        refuse_literal_secrets(OmegaConf.to_container(composed))
        try:
            config = resolved(without_hydra(composed))
            config = redact(config, secret_values(config))
        except InputError:
            config = {}  # the job itself will record why
        label = " ".join(override for override in overrides if override not in common)
        same = (path for path, old in earlier.items() if _is_same_job(old.config, config, label))
        own = next(same, None) or _free_folder(folder, str(composed.hydra.sweep.subdir), taken)
        taken.add(own)
        # Fixed now, since a job on another node would work out another time and process id.
        place = [
            f"hydra.sweep.dir={quote(str(folder))}",
            f"hydra.sweep.subdir={quote(str(own.relative_to(folder)))}",
            f"hydra.job.name={quote(label)}",
        ]
        composed.hydra.sweep.dir = str(folder)
        job = SweepJob(
            number=number,
            position=f"{number + 1} of {len(grid)}",
            label=label,
            own_overrides=[o for o in overrides if not o.lstrip("+").startswith("hydra")],
            overrides=overrides + place,
            composed=composed,
            config=config,
            folder=own,
            earlier=earlier.pop(own, None),
        )
        jobs.append(job)
    return jobs


def _is_same_job(stored: dict[str, Any], config: dict[str, Any], label: str) -> bool:
    """Say whether a stored result has this job's settings.

    A result from an earlier release lacks the keys that were added since. It still matches if the
    job leaves those keys at their defaults.
    """
    then, now = _identity(stored, label), _identity(config, label)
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


def _identity(config: dict[str, Any], label: str) -> dict[str, Any]:
    """A user who resumes with a longer time limit wants to keep the jobs that met the old one."""
    limits = [key for key in ("measure.timeout_s", "slurm.minutes") if f"{key}=" not in label]
    return {key: value for key, value in measured_settings(config).items() if key not in limits}


def _free_folder(parent: Path, name: str, taken: set[Path]) -> Path:
    others = (str(n) if name.isdigit() else f"{name}-{n}" for n in itertools.count())
    return next(parent / n for n in itertools.chain([name], others) if parent / n not in taken)
