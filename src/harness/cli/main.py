"""The `harness` command: Hydra's command line, with our help, messages and exit statuses."""

import io
import os
import re
import sys
import textwrap
import time
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from harness.cli.config_files import (
    PRIMARY_CONFIG,
    check_config_flags,
    require_our_schema,
    with_joined_config_flags,
)
from harness.config.compose import (
    as_input_errors,
    compose_node,
    quote,
    quote_paths,
    register_launchers,
    resolved,
)
from harness.config.schema import register_schemas
from harness.config.secrets import redact, refuse_literal_secrets, secret_values
from harness.config.settings import SHOWING_TASKS
from harness.report.terminal import print_error
from harness.report.wandb.client import with_agent_overrides
from harness.results.result import RESULT_FILE
from harness.storage.outputs import OUTPUTS_FOLDER, SCRIPT_OUTPUTS_FOLDER, require_replaceable
from harness.system import script
from harness.system.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, HarnessError, InputError
from harness.system.placement import launcher_placement
from harness.system.shipped import shipped_folder

_OVERRIDE = re.compile(r"[+~]*[\w./@]+=|~")
_MAY_START_A_SWEEP = re.compile(r"launcher=|experiment=|hydra\.mode=MULTIRUN")

_HELP = """\
The commonest commands:

  harness task=watch -- python train.py               How long does my job wait for data?
  harness task=tune -- python train.py                Which loader settings end the wait?
  harness task=audit ranks=2 -- python train.py       Does every sample arrive exactly once?
  harness data.path=/videos                           How fast is the built-in loader, and why?
  harness --multirun data.path=/videos data.layout=source,h264     Which of these is faster?

The harness says how fast a data loader is, whether it delivers the right samples, why it is slow,
and what to change. To measure a loader that you can import, pass data=custom data.target=a.py:fn.
The manual is in the project's docs folder.

Choose with group=option:

{groups}

Change any of these with key=value, as in backend.workers=4:

{settings}
Hydra's own flags: --hydra-help"""


def main() -> int:
    """Run the command that `sys.argv` holds, and return its exit status."""
    arguments, command = sys.argv[1:], None
    if "--" in arguments:
        at = arguments.index("--")
        arguments, command = arguments[:at], arguments[at + 1 :]
    arguments = with_joined_config_flags(with_agent_overrides(arguments))
    if "--version" in arguments:  # Hydra would answer with its own
        print(f"harness {version('loader-harness')}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII locale must not cost the summary
        sys.stdout.reconfigure(errors="backslashreplace")
    # Hydra's parser wants the overrides side by side, with no flag among them.
    overrides = [argument for argument in arguments if _OVERRIDE.match(argument)]
    flags = [argument for argument in arguments if not _OVERRIDE.match(argument)]
    if any(override.startswith("hydra/launcher=submitit") for override in overrides):
        overrides.append("hydra.mode=MULTIRUN")  # or Hydra would silently run the job here
    is_multirun = "-m" in flags or "--multirun" in flags
    sweeping = is_multirun or any(map(_MAY_START_A_SWEEP.match, overrides))
    register_schemas()
    register_launchers()
    try:
        refuse_literal_secrets(arguments)  # before any message can repeat one
        check_config_flags(flags)
        if command is not None:
            overrides += _overrides_for_command(command, overrides)
        if "--help" in flags or "-h" in flags:
            print(_help_text(overrides))
        else:
            if command is None and "task=watch" in overrides:
                script.require_command()
            _run_hydra([*quote_paths(overrides, sweeping), *flags])
    except HarnessError as error:
        print_error(str(error))
        return error.exit_code
    except OSError as error:
        print_error(f"{error}. If that is the output folder, set hydra.run.dir to a writable one.")
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print_error("Interrupted by Ctrl-C.")
        return EXIT_INTERRUPTED
    return 0


def _overrides_for_command(words: list[str], overrides: list[str]) -> list[str]:
    """Keep the training command for the job, and return the overrides that it implies."""
    script.set_command(words)
    given = dict(override.partition("=")[::2] for override in overrides)
    if given.get("data", "custom") != "custom":
        raise InputError(f"A script brings its own data. Leave data={given['data']} out.")
    if given.get("task", "bench") in ("scan", *SHOWING_TASKS):
        raise InputError(f"task={given['task']} takes no command. Leave out `--` and what follows.")
    return [script.OVERRIDE] if "data" in given else ["data=custom", script.OVERRIDE]


def _run_hydra(arguments: list[str]) -> None:
    """Hand over to Hydra, which calls `_single_run`, or our sweeper for a sweep."""
    OmegaConf.register_new_resolver("harness_run_name", _run_name, replace=True)
    outputs = SCRIPT_OUTPUTS_FOLDER if script.given_command() else OUTPUTS_FOLDER
    OmegaConf.register_new_resolver("harness_outputs", lambda: outputs, replace=True)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, where it would print and exit 1
    sys.argv = ["python -m harness", *arguments]
    with as_input_errors():
        hydra.main(str(shipped_folder("conf")), PRIMARY_CONFIG, version_base="1.3")(_single_run)()


def _single_run(composed: DictConfig) -> None:
    from harness.cli.job import run_job  # --help and a mistyped key don't wait for this

    require_our_schema(composed, HydraConfig.get())
    if exit_code := run_job(composed):
        raise SystemExit(exit_code)


@cache
def _run_name() -> str:
    """Return the name of the output folder, which is the same on every rank.

    The process id keeps apart runs that start in the same second.
    """
    name = f"{time.strftime('%Y-%m-%d/%H-%M-%S')}-{os.getpid()}"
    if launcher_placement().world_size == 1:
        return name
    if "task=watch" in sys.argv:  # the script needs the port through which ranks would agree
        if "SLURM_STEP_ID" not in os.environ:
            raise InputError(
                "Put the launcher after `--`, as in: harness task=watch -- torchrun train.py. Or "
                "give all ranks one hydra.run.dir."
            )
        return f"slurm-{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    from harness.trials.distributed_group import agreed  # brings in torch

    return agreed("run-name", name)


class StartGuard(Callback):
    """A Hydra callback that ends a run that would save a secret or overwrite a user's file.

    conf/config.yaml names it. It is the only hook between composing a config and saving it.
    """

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        try:
            refuse_literal_secrets(OmegaConf.to_container(config))
            with as_input_errors():
                _require_fixed_names_free(config)
        except HarnessError as error:
            print_error(str(error))
            raise SystemExit(error.exit_code) from None  # Hydra would turn an error into a warning


def _require_fixed_names_free(config: DictConfig) -> None:
    """Refuse an output folder in which the user has a file whose name we can't do without.

    Other files, such as the report and the logs, take another name if theirs is in use.
    """
    HydraConfig.instance().set_config(config)  # the folder's name may refer to ${hydra:...}
    folder, task = Path(str(config.hydra.run.dir)).absolute(), config.task.name
    paths = [] if task in SHOWING_TASKS else [folder / RESULT_FILE]
    if task == "tune":
        paths += folder.glob(f"trials/[0-9]*/{RESULT_FILE}")
    if (subfolder := config.hydra.output_subdir) is not None:
        paths += [folder / subfolder / name for name in ("config.yaml", "hydra.yaml")]
    own_folder = f"hydra.run.dir={quote(str(folder / 'harness'))}"
    for path in paths:
        require_replaceable(path, f"Give the run a folder of its own, such as {own_folder}")


def _help_text(overrides: Sequence[str]) -> str:
    """Return the help, with the values that the settings have under these overrides.

    Hydra's own help takes seconds, because it copies its whole store for every group that it lists.
    """
    return _HELP.format(groups=_list_groups(), settings=_list_settings(overrides))


def _list_groups() -> str:
    folders = {path.name: path for path in shipped_folder("conf").iterdir() if path.is_dir()}
    folders["launcher"] = shipped_folder("launchers")
    return "\n".join(
        f"  {group}: {', '.join(sorted(option.stem for option in folder.glob('*.yaml')))}"
        for group, folder in sorted(folders.items())
        if group != "hydra"
    )


def _list_settings(overrides: Sequence[str]) -> str:
    config = resolved(compose_node(overrides))
    text = OmegaConf.to_yaml(redact(config, secret_values(config)))
    text = re.sub(r"(?m)^ +(_target_|name):.*\n", "", text)  # choosing a group sets these
    text = re.sub(r"(?m)^\w+:\n(?! )", "", text)  # sections that are now empty
    return textwrap.indent(text, "  ")
