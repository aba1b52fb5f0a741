"""Finding results on disk, and reading them with a clear error for each kind of damage."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from harness.results.migrations import migrate
from harness.results.result import RESULT_FILE, SCHEMA, Result
from harness.results.settings import flatten
from harness.system.errors import InputError

MAX_BYTES = 64 * 10**6
MAX_DEPTH = 32
_MAX_RATE = 1e15
_MAX_INTEGER = 2**128  # no count comes near it, and a float holds any product of a few


def read_results(paths: Iterable[Path]) -> tuple[dict[Path, Result], list[str]]:
    """Read every result at or below these paths. A bad one is passed over.

    Return the results by file, and a message for each file that was passed over.
    """
    files: dict[Path, Path] = {}  # by real path, since the paths may overlap
    for path in paths:
        for file in _result_files(path):
            files.setdefault(file.resolve(), file)

    results, problems = {}, []
    for file in files.values():
        try:
            results[file] = read_result(file)
        except InputError as error:
            problems.append(str(error))
    return results, problems


def _result_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, subfolders, files in os.walk(path):
        # By length first, so that job 10 comes after job 9.
        subfolders[:] = sorted(subfolders, key=lambda name: (len(name), name))
        if RESULT_FILE in files:
            yield Path(folder, RESULT_FILE)


def read_result(path: Path) -> Result:
    """Read, validate and migrate one result.json, or raise an InputError that names the file."""
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a file.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is not a result: it is over {MAX_BYTES // 10**6} MB.")
        stored = json.loads(path.read_bytes())  # from bytes, json sees a BOM or UTF-16 itself
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Run that job again.") from None
    if not isinstance(stored, dict) or not {"schema", "status"} <= stored.keys():
        raise InputError(f"{path} is not a result of the harness.")
    if stored["schema"] != SCHEMA:
        raise InputError(
            f"{path} has schema {str(stored['schema'])[:20]}, and this release reads schema "
            f"{SCHEMA}. Upgrade the harness."
        )
    if _too_deep(stored):
        raise InputError(f"{path} is damaged: it nests more than {MAX_DEPTH} deep.")
    try:
        result = Result.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(
            f"{path} is damaged: {where}: {first['msg']}. Run that job again."
        ) from None
    if fault := next(_faults(stored, result), None):
        raise InputError(f"{path} is damaged: {fault}. Run that job again.")
    migrate(result)
    return result


def _faults(stored: dict[str, Any], result: Result) -> Iterator[str]:
    """Yield the key and the fault of each value that has the right type, but that no run writes."""
    for key, value in stored.items():
        if key != "config":  # whose numbers are the user's own
            yield from _huge_integers(value, key)
    try:
        shlex.split(str(flatten(result.config).get("data.command")))
    except ValueError as error:
        yield f"config.data.command: {error}"
    rates = {f"trials.{n}.samples_per_s": t.samples_per_s for n, t in enumerate(result.trials)}
    rates["metrics.samples_per_s.mean"] = result.metrics.samples_per_s.mean or 0
    for key, rate in rates.items():
        if rate and not 1 / _MAX_RATE < rate < _MAX_RATE:
            yield f"{key}: {rate:g} is not a possible rate"
    watch = result.details.watch
    if watch and all(loader.number != watch.main for loader in watch.loaders):
        yield "details.watch.loaders: none has the number in details.watch.main"


def _huge_integers(node: Any, key: str) -> Iterator[str]:
    if isinstance(node, int) and abs(node) > _MAX_INTEGER:
        yield f"{key}: the number is too large"
    elif isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _huge_integers(child, f"{key}.{name}")


def _too_deep(stored: dict[str, Any] | list[Any], levels_left: int = MAX_DEPTH) -> bool:
    """Say whether the JSON nests so deep that code which walks it might overflow the stack."""
    if levels_left == 0:
        return True
    children = stored.values() if isinstance(stored, dict) else stored
    containers = [child for child in children if isinstance(child, (dict, list))]
    return any(_too_deep(child, levels_left - 1) for child in containers)
