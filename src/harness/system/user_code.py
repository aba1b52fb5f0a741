"""Finding a user's object by its name, and telling them when their code raises."""

import importlib
import importlib.util
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.system.errors import HarnessError, InputError
from harness.system.signal_handlers import suppress_ours

_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep
_PYTHONS_FOLDER = os.path.dirname(os.__file__) + os.sep
_PACKAGE_FOLDERS = [f"{os.sep}{kind}-packages{os.sep}" for kind in ("site", "dist")]


class UserCodeError(HarnessError):
    pass


class user_code:  # a class, since a generator takes several times as long to enter
    """A context that turns an exception into an error that shows the user's part of it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, SystemExit):
            raise InputError(
                f"Your code called sys.exit({error.code!r}). If it parses the command line, it is "
                "given no arguments: give them defaults, or take them from +data.args.NAME=VALUE."
            ) from None
        if not isinstance(error, Exception) or isinstance(error, HarnessError):
            return
        if str(error).startswith("DataLoader worker"):  # it died, and left no traceback
            return
        text = _users_part("".join(traceback.format_exception(error)))
        explained = UserCodeError(f"Your code raised {type(error).__name__}.\n{text}")
        explained.details = {"traceback": text}
        raise explained from None


@contextmanager
def without_our_arguments(reference: str) -> Iterator[None]:
    """Hide our command line, which would confuse code that parses its own."""
    arguments, sys.argv = sys.argv, [reference.rpartition(":")[0]]
    try:
        yield
    finally:
        sys.argv = arguments


def _users_part(text: str) -> str:
    """Remove from a traceback our frames, and the libraries' frames before the user's first."""
    in_worker = text.partition("\nOriginal ")[2]  # a DataLoader's words for a worker's traceback
    kept, reached = [], False
    for part in re.split(r"(?m)^(?=\S|  File )", in_worker or text):
        if frame := re.match(r'  File "(.*?)"', part):
            reached |= not is_library(frame[1])
            if not reached or _is_plumbing(frame[1]):
                continue
        kept.append(part)
    return "".join(kept).strip() if reached else text.strip()


def _is_plumbing(filename: str) -> bool:
    return filename.startswith((_OWN_FOLDER, "<frozen")) or filename.endswith("contextlib.py")


def is_library(filename: str) -> bool:
    """Say whether a file is Python's, ours or an installed package's, and so not the user's."""
    is_installed = any(folder in filename for folder in _PACKAGE_FOLDERS)
    is_known = is_installed or filename.startswith(_PYTHONS_FOLDER) or _is_plumbing(filename)
    return is_known or _is_installed_elsewhere(filename)


@lru_cache(maxsize=1024)
def _is_installed_elsewhere(filename: str) -> bool:
    """Say whether a file is in a package that `pip install --target` put on Python's path."""
    path, roots = Path(os.path.abspath(filename)), set(map(os.path.abspath, sys.path))
    return any(
        path.relative_to(folder).parts[0] in _installed_in(folder)
        for folder in path.parents
        if str(folder) in roots
    )


@cache
def _installed_in(folder: Path) -> set[str]:
    """Return the names in a folder that pip has recorded as its own."""
    names: set[str] = set()
    with suppress_ours(OSError, ValueError):
        for record in folder.glob("*.dist-info/RECORD"):
            names.update(re.findall(r"(?m)^[^/,\n]+", record.read_text()))
    return names


def user_lines() -> tuple[str, ...]:
    """Return each of the user's lines on this thread's stack as `file.py:12`, innermost first."""
    frames = traceback.walk_stack(sys._getframe())
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return tuple(
        f"{os.path.basename(file)}:{line}" for file, line in places if not is_library(file)
    )


def user_statement() -> str:
    """Return the text of the user's innermost line on this thread's stack, without a comment."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not is_library(frame.f_code.co_filename):
            return linecache.getline(frame.f_code.co_filename, line).partition("#")[0]
    return ""


def place_of(lines: tuple[str, ...]) -> str:
    return lines[0] if lines else "a library"


def check_reference(key: str, reference: str) -> tuple[str, str]:
    """Split `module:name` or `file.py:name` and check its form, without running any of its code."""
    place, _, name = reference.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{key}={reference} must be pkg.module:name or file.py:name.")
    if is_file_reference(place) and not Path(place).expanduser().is_file():
        raise InputError(f"{key}: there is no file {Path(place).expanduser().absolute()}.")
    return place, name


def is_file_reference(place: str) -> bool:
    return place.lower().endswith(".py") or "/" in place


def find(key: str, reference: str, afresh: bool = False) -> Any:
    """Return the object that a reference names. `afresh` runs its module again."""
    place, name = check_reference(key, reference)
    with without_our_arguments(reference), user_code():
        found: Any = (
            _from_file(place, afresh) if is_file_reference(place) else _imported(key, place, afresh)
        )
    for part in name.split("."):
        if not hasattr(found, part):
            names = [
                attribute
                for attribute, value in getattr(found, "__dict__", {}).items()
                if not attribute.startswith("_") and not isinstance(value, ModuleType)
            ]
            raise InputError(f"{key}: {place} has no `{name}`. It has: {', '.join(names)[:400]}.")
        found = getattr(found, part)
    return found


def _imported(key: str, name: str, afresh: bool) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if afresh and not is_library(getattr(sys.modules.get(name), "__file__", None) or "<frozen"):
        del sys.modules[name]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one that it imports
        raise InputError(
            f"{key}: there is no module {name} in {os.getcwd()} or on Python's path. Set "
            "PYTHONPATH, or give file.py:name."
        ) from None


def _from_file(place: str, afresh: bool) -> ModuleType:
    path = Path(place).expanduser().absolute()
    if str(path.parent) not in sys.path:  # for its neighbours, and for spawned workers
        sys.path.insert(0, str(path.parent))
    name = path.stem
    if getattr(sys.modules.get(name), "__file__", str(path)) != str(path):
        name = f"{name}_of_the_user"  # a file named like a library must not replace it
    if afresh or getattr(sys.modules.get(name), "__file__", None) != str(path):
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise InputError(f"{path} is no Python file: its name must end in .py.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
