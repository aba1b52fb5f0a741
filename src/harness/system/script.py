"""The user's training command, which follows `--` on the command line.

It may hold secrets, and Hydra saves all that it is given. So the command travels to jobs and
trials in an environment variable, and the config holds only a copy that is safe to show.
"""

import base64
import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from harness.system.errors import InputError

VARIABLE = "HARNESS_COMMAND"
OVERRIDE = "data.command=${harness_command:}"  # puts the safe copy into the config
# As it was before the harness or Hydra set anything, for a command that must run as it is.
STARTING_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != VARIABLE}
_LONGEST_NAME = 200  # a program that looks at a path with a name of over 255 bytes gets an error


class Command(NamedTuple):
    words: list[str]
    folder: str  # that it was typed in


def set_command(words: list[str]) -> None:
    if not words:
        raise InputError("Nothing follows `--`. Put your command there, as in: -- python train.py")
    os.environ[VARIABLE] = json.dumps(Command(words, os.getcwd()))


def given_command() -> Command | None:
    return Command(*json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None


def require_command() -> Command:
    if command := given_command():
        return command
    raise InputError("Put the training command after `--`, as in: -- python train.py")


def attaching_environment(
    module: str, instructions: Mapping[str, Any], is_required: bool
) -> dict[str, str]:
    """Return an environment in which each Python process calls `module.attach(instructions)`.

    The call comes right after the process has imported torch, whichever launcher started it. If
    it fails and `is_required`, the process exits.

    Some launchers, such as DeepSpeed's, pass PYTHONPATH to other nodes but no variable of ours. So
    the instructions are spelled out in one of its entries, in letters that need no quoting.
    """
    startup = Path(__file__).parents[1] / "adapters" / "startup"
    text = json.dumps([module, is_required, instructions])
    code = base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
    names = [code[at : at + _LONGEST_NAME] for at in range(0, len(code), _LONGEST_NAME)]
    carrier = startup.joinpath("instructions", *names)
    paths = filter(None, [str(startup), str(carrier), STARTING_ENVIRONMENT.get("PYTHONPATH")])
    return STARTING_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)}


def start_command(command: Command, **options: Any) -> subprocess.Popen[bytes]:
    """Start the command in the folder where it was typed, with these options of `Popen`."""
    try:
        return subprocess.Popen(command.words, cwd=command.folder, **options)
    except OSError as error:
        program = command.words[0]
        remedy = " Put `python` before it." if program.endswith(".py") else ""
        raise InputError(f"Can't run {program}: {error.strerror}.{remedy}") from None
