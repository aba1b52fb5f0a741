"""Telling the harness's own output files from the user's.

We replace and delete only what we wrote, and never read it as data. An output folder may also be
the user's experiment folder, or even the data folder, so each file is recognised by its content.
"""

import itertools
import json
import os
import re
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from harness.storage.location import Location, stored_in
from harness.system.errors import InputError

# The default output folders. A run that starts a script uses the second, since scripts often
# create or delete an `outputs` of their own.
OUTPUTS_FOLDER, SCRIPT_OUTPUTS_FOLDER = "outputs", "harness-outputs"

# A log and a picture have no content to be known by, so their writers put these in.
LOG_HEADER = "# The output of a trial of the harness\n"
SOFTWARE = "loader-harness"
EXCLUSIONS_HEADER = "# For data.exclude. Each entry follows the reason for it.\n"

_HEAD_BYTES = 1 << 16
_MAX_RESULT_BYTES = 64 * 10**6
_RESULT_KEYS = {"schema", "status", "exit_code", "overrides"}
# How each kind of file begins. Stored files must go on matching when a writer changes.
_BEGINNINGS = {
    ".json": r'\{\s*"schema": \d+,\s*"status": "\w+",\s*"error": '
    r'|\{"traceEvents": \[\{"ph": "M", "name": "process_name", "pid": 1, "tid": 0, '
    r'"args": \{"name": "rank \d+ on '
    rf'|\{{"exporter": "{SOFTWARE}"',
    ".html": r"(?s)\s*<!doctype html>.*?"
    rf'(<meta name="generator" content="{SOFTWARE}">|<title>Loader comparison</title>)',
    ".csv": r"\ufeff(work,)?(place,)?run,label,.*,error,warnings,command\r?\n",
    ".yaml": r"(?s).*_target_: harness\.(tasks|cli)\.",  # Hydra's copies of our config
    ".log": re.escape(LOG_HEADER.strip()),
    ".png": rf"(?s).{{,64}}tEXtSoftware\0{SOFTWARE}",
}
_BEGINNINGS[".htm"] = _BEGINNINGS[".html"]

_DEFAULT_NAMES = (
    r"result\.json"
    r"|(report|job|changes|trace|profile\.speedscope|exclude|preview|contact_sheet)(-\d+)?\.(csv|html|json|txt|xlsx|png)"
    r"|samples(-\d+)?\.png"
)
# These are taken for ours by their place in a run's folder. W&B's client writes most of them.
_IN_RUN_FOLDER = (
    r"logs/(trial-\d|script)[^/]*\.log|contact_sheet\.png"
    r"|wandb/((offline-)?run-\d{8}_[^/]+/.+|(latest-run|artifacts)/.+|debug[^/]*\.log)"
)
_MAY_BE_OURS = re.compile(rf"(?:^|/)(?:(?P<placed>{_IN_RUN_FOLDER})|{_DEFAULT_NAMES})$")
_MOST_LOOSE_FILES = 100


def is_ours(path: Location) -> bool:
    """Say whether the harness wrote this file. A missing or unreadable one is not ours."""
    suffix = os.path.splitext(path.name)[1].lower()
    try:
        if isinstance(path, Path) and not path.is_file():  # opening a pipe would block
            return False
        with path.open("rb") as file:
            if suffix == ".xlsx":
                with zipfile.ZipFile(file) as book:
                    return _is_preview(book)
            head = file.read(_HEAD_BYTES).decode(errors="replace")
        if head.startswith(EXCLUSIONS_HEADER.strip()):  # scan.out may have any suffix
            return True
        if suffix in _BEGINNINGS and re.match(_BEGINNINGS[suffix], head):
            return True
        if path.name != "result.json" or path.stat().st_size > _MAX_RESULT_BYTES:
            return False
        stored = json.loads(path.read_bytes())  # an editor may have saved it in another form
        return isinstance(stored, dict) and stored.keys() >= _RESULT_KEYS
    except (OSError, ValueError, KeyError, RecursionError, zipfile.BadZipFile):
        return False


def _is_preview(book: zipfile.ZipFile) -> bool:
    """Say whether `task=preview` wrote this workbook, and nobody has saved it since."""
    with book.open("xl/workbook.xml") as sheets, book.open("xl/sharedStrings.xml") as texts:
        is_untouched = re.search(rb'lastEdited="4".*<sheet name="Mix"', sheets.read(_HEAD_BYTES))
        return bool(is_untouched) and b">rows available<" in texts.read(_HEAD_BYTES)


def is_replaceable(path: Path) -> bool:
    """Say whether nothing of the user's is lost by writing a file at this path."""
    if not os.path.lexists(path):
        return True
    # Ours is tested first, since another rank may be truncating it to write it again.
    is_empty_or_ours = is_ours(path) or (path.is_file() and path.stat().st_size == 0)
    return is_empty_or_ours and not path.is_symlink()


def require_replaceable(path: Path, remedy: str) -> None:
    """Raise an InputError that ends with the remedy, if a file of the user's is at this path."""
    if not is_replaceable(path):
        raise InputError(f"{path} is in the way, and the harness did not write it. {remedy}")


def free_path(path: Path) -> Path:
    """Return this path or, if a file of the user's is there, one such as `report-2.csv`."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(filter(is_replaceable, itertools.chain([path], numbered)))


def remove_if_ours(path: Path) -> None:
    if is_ours(path) and not path.is_symlink():
        path.unlink(missing_ok=True)


def is_run_folder(folder: Location) -> bool:
    """Say whether a job has written to this folder. It may hold the user's files too."""
    names = (".hydra/hydra.yaml", ".hydra/config.yaml", "result.json")
    return any(is_ours(folder / name) for name in names)


def outputs_among(root: Location, names: Iterable[str]) -> set[str]:
    """Return those of these files under `root` that the harness wrote.

    Only files with one of our names are opened. `scan.out` and `report.out` can give any name, so
    the text files at the top of a local folder are opened too, unless there are very many.
    """
    matches, loose = [], []
    for name in names:
        if match := _MAY_BE_OURS.search(name):
            matches.append(match)
        elif "/" not in name and name.endswith((".txt", ".csv")):
            loose.append(name)
    has_run = cache(lambda folder: is_run_folder(root / folder if folder else root))

    def is_output(match: re.Match[str]) -> bool:
        is_in_place = match["placed"] and has_run(match.string[: match.start()])
        return bool(is_in_place) or is_ours(root / match.string)

    root = stored_in(root)
    if isinstance(root, Path):
        found = {match.string for match in matches if is_output(match)}
        few = loose if len(loose) <= _MOST_LOOSE_FILES else []
        return found | {name for name in few if is_ours(root / name)}
    with ThreadPoolExecutor(root.access.concurrency) as pool:
        answers = pool.map(is_output, matches)
        return {match.string for match in itertools.compress(matches, answers)}
