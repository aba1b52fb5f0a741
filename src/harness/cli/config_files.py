"""Hydra's flags that name the user's config files, and the arguments that repeat a run."""

import os
import re
from contextlib import suppress
from pathlib import Path

from hydra.conf import HydraConf
from omegaconf import DictConfig, OmegaConf

from harness.config.schema import Config
from harness.report.formatting import command_of
from harness.results.reading import read_result
from harness.results.result import RESULT_FILE
from harness.system.errors import InputError
from harness.system.shipped import shipped_folder

PRIMARY_CONFIG = "config"
_FLAGS = {"-cd": "--config-dir", "-cp": "--config-path", "-cn": "--config-name"}
# Hydra's settings that change what a job reads or where it runs. The rest only place its output.
_REPEATED = re.compile(r"[+~]*hydra([./]launcher|\.searchpath|\.job\.(env_set|env_copy|chdir))")


def with_joined_config_flags(arguments: list[str]) -> list[str]:
    """Write each config flag as one word, `--config-dir=VALUE`, so no value passes for an override.

    Hydra would look for a relative `--config-path` inside our package, so it is made absolute.
    """
    joined, words = [], iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        name = _FLAGS.get(name, name)
        if name in _FLAGS.values() and (value := value if equals else next(words, "")):
            if name != "--config-name" and "://" not in value:
                value = os.path.abspath(os.path.expanduser(value))
            word = f"{name}={value}"
        joined.append(word)
    return joined


def check_config_flags(flags: list[str]) -> None:
    """Refuse a run's saved config, and a config that Hydra would pass over for ours."""
    given = dict(flag.partition("=")[::2] for flag in flags)
    for flag in ("--config-dir", "--config-path"):
        if (folder := Path(given.get(flag, ""))).name == ".hydra":
            remedy = "Pass the arguments in its overrides.yaml instead."
            with suppress(InputError):
                command = command_of(read_result(folder.parent / RESULT_FILE))
                remedy = f"To repeat that run:\n  {command}"
            raise InputError(f"{folder} is the record of a run, and no config to run. {remedy}")
    names_ours = given.get("--config-name", "").removesuffix(".yaml") == PRIMARY_CONFIG
    theirs = Path(given.get("--config-dir", ""), f"{PRIMARY_CONFIG}.yaml")
    if names_ours and "--config-dir" in given and "--config-path" not in given and theirs.exists():
        raise InputError(
            f"{theirs} has the name of the harness's own config, which Hydra would read in its "
            "place. Rename it, and pass the new name to --config-name."
        )


def require_our_schema(composed: DictConfig, hydra: HydraConf) -> None:
    """Refuse a primary config that does not build on ours, and so has no types or checks."""
    if OmegaConf.get_type(composed) is not Config:
        raise InputError(
            f"--config-name={hydra.job.config_name} does not build on the harness's config. Start "
            "that file with `defaults: [config, _self_]`, keep only the settings that you change, "
            "and pass its folder as --config-dir."
        )


def arguments_to_repeat(hydra: HydraConf) -> list[str]:
    """Return the arguments that run this job again from `hydra.runtime.cwd`, with a new output."""
    flags = []
    for source in hydra.runtime.config_sources:
        place = source.path if source.schema == "file" else f"{source.schema}://{source.path}"
        if source.provider == "command-line":
            flags.append(f"--config-dir={place}")
        elif source.provider == "main" and Path(place) != shipped_folder("conf"):
            flags.append(f"--config-path={place}")
    if hydra.job.config_name != PRIMARY_CONFIG:
        flags.append(f"--config-name={hydra.job.config_name}")
    return [*flags, *hydra.overrides.task, *filter(_REPEATED.match, hydra.overrides.hydra)]
