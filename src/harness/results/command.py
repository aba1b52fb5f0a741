"""Which script a user's command runs, whatever its launcher and its arguments."""

import os
import re
import shlex
from pathlib import PurePath

from harness.results.result import Result

_PLAIN_PATH = re.compile(r"[\w./~][\w./~+ -]*")
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")
# Options of Python and torchrun that take no value, so that a script may follow.
_FLAGS = ("-u", "-B", "-O", "-OO", "-I", "-E", "-s", "--standalone", "--use-env", "--")


def script_of(result: Result) -> str:
    """Return the path of a run's script, or its module. If it has neither, return the command."""
    data = result.config.get("data")
    command = str(data.get("command") if isinstance(data, dict) else None)
    words = shlex.split(command)
    last = max(program_and_script(words), default=None)
    if last is None or not (words[last].endswith((".py", ".sh")) or words[last - 1] == "-m"):
        return command
    return os.path.normpath(os.path.join(result.cwd or "", words[last]))


def is_one_script(first: Result, second: Result) -> bool:
    """Say whether two runs had the same script. A result may lack the folder that it ran in."""
    cwd = first.cwd or second.cwd
    scripts = {script_of(run.model_copy(update={"cwd": run.cwd or cwd})) for run in (first, second)}
    return len(scripts) == 1


def program_and_script(words: list[str]) -> set[int]:
    """Return the positions of the words that name code: programs, a script, or -m and a module.

    The search ends wherever the next word might be an argument of the script's.
    """
    positions: set[int] = set()
    in_python = in_torchrun = False
    for number, word in enumerate(words):
        before, name = words[number - 1] if number else "", PurePath(word).name
        is_value = before.startswith("-") and "=" not in before and before not in _FLAGS
        is_path = bool(_PLAIN_PATH.fullmatch(word))
        if before == "-m" and is_path and (in_python or in_torchrun):
            positions |= {number - 1, number}
            if word not in _TORCHRUN_MODULES:
                break
            in_python, in_torchrun = False, True
        elif in_python:
            if word in (*_FLAGS, "-m", "-W", "-X") or before in ("-W", "-X"):
                continue
            return positions | {number} if is_path else positions
        elif is_path and not is_value:
            if word.endswith((".py", ".sh")):
                return positions | {number}
            in_python = bool(_PYTHON.fullmatch(name))
            in_torchrun |= name == "torchrun"
            is_program = all("=" in earlier for earlier in words[:number])
            if is_program or in_python or name == "torchrun":
                positions.add(number)
    return positions
