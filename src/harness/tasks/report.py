"""`task=report`: compare any set of results, in the terminal, on a page and in a CSV file."""

from collections.abc import Sequence
from pathlib import Path

from harness.config.schema import Config
from harness.loading.component import ComponentConfig
from harness.report.changes_page import write_changes_page
from harness.report.comparison import Comparison, compare
from harness.report.html import PAGE_FILE
from harness.report.job_page import render_job_page, write_job_page
from harness.report.page import render_page, write_page
from harness.report.summary import print_changes, print_warnings
from harness.report.table import print_comparison, ranking_rows, write_csv
from harness.report.terminal import console, plain
from harness.results.changes import changes_between
from harness.results.command import is_one_script
from harness.results.reading import read_results
from harness.results.result import Result
from harness.storage.outputs import (
    OUTPUTS_FOLDER,
    SCRIPT_OUTPUTS_FOLDER,
    free_path,
    require_replaceable,
)
from harness.system.errors import InputError


def report(task: ComponentConfig, config: Config, folder: Path) -> None:
    """Read the results under `report.runs`, and show how they compare."""
    runs = config.report.runs
    if runs is None:
        defaults = OUTPUTS_FOLDER, SCRIPT_OUTPUTS_FOLDER
        runs = [name for name in defaults if Path(name).exists()] or [OUTPUTS_FOLDER]
    elif not isinstance(runs, list):
        runs = [runs]
    paths = [Path(str(run)).expanduser() for run in runs]
    for path in paths:
        if not path.exists():
            raise InputError(f"report.runs: {path} does not exist. Give a folder of results.")
    page = Path(config.report.out or folder / PAGE_FILE).expanduser().absolute()
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"report.out={page} must end in .html. The CSV file is written beside it.")
    if config.report.out:
        require_replaceable(page, "Move it, or set another report.out.")
    results, problems = read_results(paths)
    if not results:
        searched = ", ".join(map(str, paths))
        message = f"No result.json can be read under {searched}. Check report.runs."
        raise InputError("\n  ".join([message, *problems]))
    try:
        pair = _before_and_after(results, are_named=len(paths) == 2)
        show_comparison(compare(results, problems), page, pair)
    except InputError:
        raise
    except Exception:  # edited fields can contradict each other in more ways than reading checks
        faults = {path: fault for path in results if (fault := _why_not_shown(path, results[path]))}
        if not faults:
            raise
        problems += faults.values()
        if not (others := {path: each for path, each in results.items() if path not in faults}):
            raise InputError("\n  ".join(problems)) from None
        show_comparison(compare(others, problems), page)


def _before_and_after(results: dict[Path, Result], are_named: bool) -> list[Path]:
    """Return the files of two watched runs to compare, the earlier first, or else none.

    Runs of two scripts are compared only if the user named both. A sweep's jobs stay a ranking.
    """
    if len(results) != 2 or not all(result.details.watch for result in results.values()):
        return []
    first, second = results.values()
    sweeps = first.details.sweep, second.details.sweep
    is_sweep = sweeps[0] and sweeps[1] and sweeps[0].name == sweeps[1].name
    if not are_named and (is_sweep or not is_one_script(first, second)):
        return []
    return sorted(results, key=lambda path: (results[path].started, path))


def _why_not_shown(path: Path, result: Result) -> str | None:
    """Return a message if a report on this result alone fails."""
    try:
        alone = compare({path: result})
        ranking_rows(alone)
        render_page(alone)
        render_job_page(result, path.parent)
    except Exception as error:
        return f"{path} can't be shown ({error!r:.200}). If it was edited, run that job again."
    return None


def show_comparison(comparison: Comparison, page: Path, pair: Sequence[Path] = ()) -> None:
    """Print the comparison, and write it as a page with a CSV file beside it.

    Each takes a numbered name if the user has a file of its usual one. With a `pair` of its
    results, the terminal and the page show those two as a before and an after.
    """
    if pair:
        before, after = (comparison.results[path] for path in pair)
        changes = changes_between(before, after)
        print_changes((pair[0], before), (pair[1], after), changes)
        print_warnings(comparison.problems)
    else:
        print_comparison(comparison)
    usual_paths = page, page.with_suffix(".csv")
    try:
        page, table = paths = [free_path(path) for path in usual_paths]
        page.parent.mkdir(parents=True, exist_ok=True)
        if pair:
            write_changes_page(before, after, changes, page)
        elif len(comparison.results) == 1:
            ((path, result),) = comparison.results.items()
            write_job_page(result, path.parent, page)
        else:
            write_page(comparison, page)
        write_csv(comparison, table)
    except OSError as error:
        raise InputError(f"Can't write {page}: {error.strerror}. Set another report.out.") from None
    for usual in (path for path in usual_paths if path not in paths):
        console().print(plain(f"{usual} was kept, since the harness did not write it.", "yellow"))
    console().print(plain(f"Report: {page}, and {table.name} beside it", "dim"))
