"""The user's training command, which follows `--` on the command line.

It may hold secrets, and Hydra saves all that it is given. So the command travels to jobs and
trials in an environment variable, and the config holds only a copy that is safe to show.
"""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from harness.system.errors import InputError, UnsupportedError

VARIABLE = "HARNESS_COMMAND"
OVERRIDE = "data.command=${harness_command:}"  # puts the safe copy into the config
# As it was before the harness or Hydra set anything, for a command that must run as it is.
STARTING_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != VARIABLE}

_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_TORCHRUN_FLAGS = ("--standalone", "-m", "--module", "--no-python", "--run-path", "--use-env")
_OPTIONS_WITH_VALUES = ("-W", "-X")


class Command(NamedTuple):
    words: list[str]
    folder: str  # that it was typed in


class PythonScript(NamedTuple):
    """The Python code that a command runs in each rank."""

    name: str  # a file or a module
    is_module: bool
    arguments: list[str]
    torchrun_ranks: int | None = None
    interpreter: str | None = None  # as the command names it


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


def python_script(command: Command) -> PythonScript:
    """Return the script that the command runs, for a task that starts the ranks itself."""
    program, *rest = command.words
    if _PYTHON.fullmatch(Path(program).name):
        script = _after_interpreter(rest)._replace(interpreter=program)
        if script.is_module and script.name in _TORCHRUN_MODULES:
            script = _after_torchrun(script.arguments)._replace(interpreter=program)
    elif Path(program).name == "torchrun":
        script = _after_torchrun(rest)
    elif program.endswith(".py"):
        script = PythonScript(program, False, rest)
    else:
        raise _not_a_script(program)
    if not script.is_module and not Path(command.folder, script.name).exists():
        raise InputError(f"There is no file {Path(command.folder, script.name)}.")
    return script


def is_another_environment(interpreter: str | None) -> bool:
    """Say whether a command's `python` is not the one that runs the harness."""
    found = shutil.which(interpreter) if interpreter else None
    return found is not None and not Path(found).parent.samefile(Path(sys.executable).parent)


def _after_interpreter(words: list[str]) -> PythonScript:
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c", "-"):
        words = words[2 if words[0] in _OPTIONS_WITH_VALUES else 1 :]
    if len(words) > 1 and words[0] == "-m":
        return PythonScript(words[1], True, words[2:])
    if not words or words[0].startswith("-"):
        raise _not_a_script(shlex.join(["python", *words[:1]]))
    return PythonScript(words[0], False, words[1:])


def _after_torchrun(words: list[str]) -> PythonScript:
    options: dict[str, str] = {}
    while words and words[0].startswith("-"):
        name, equals, value = words[0].replace("_", "-").partition("=")
        has_next_word = not equals and name not in _TORCHRUN_FLAGS and len(words) > 1
        options[name] = words[1] if has_next_word else value
        words = words[1 + has_next_word :]
    ranks = options.get("--nproc-per-node", options.get("--nproc", "1"))
    is_one_node = options.get("--nnodes", "1") in ("1", "1:1")
    if not words or not ranks.isdecimal() or not is_one_node or "--no-python" in options:
        raise _not_a_script("torchrun with these options")
    return PythonScript(words[0], "-m" in options or "--module" in options, words[1:], int(ranks))


def _not_a_script(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"This task starts the ranks itself, so it can't run {what}. Give the script alone, and "
        "the number of ranks, as in: ranks=8 -- python train.py. task=watch runs any command."
    )
