"""Print `task=watch`'s figures beside the measured truth, and exit 1 if a target is missed."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path

import torch

from benchmarks.accuracy.boards import BOARDS, NAME_WIDTH
from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.running import CaseError, run_round

_MOST_AT_ONCE = 4  # cases, of which each may need 1 GB


def words_for(case):
    """Return the words that choose a case: its name, its group, and what it expects."""
    return {case.name, case.group, *([case.expected] if isinstance(case.expected, str) else [])}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help=f"cases, causes, findings, or groups: {', '.join(BOARDS)}"
    )
    parser.add_argument("--rounds", type=int, default=1, help="5 or more narrow a cost's interval")
    parser.add_argument("--keep", type=Path, help="a folder for each case's result, as CASE.json")
    arguments = parser.parse_args()
    names = {name for word in arguments.only for name in word.split(",") if name}
    known = {word for case in CASES.values() for word in words_for(case)}
    if unknown := names - known:
        choices = ", ".join([*BOARDS, *sorted(known - {*BOARDS})])
        parser.error(f"No case named {', '.join(sorted(unknown))}. Choose from {choices}.")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    chosen = [case for case in CASES.values() if not names or names & words_for(case)]
    return chosen, arguments


def missing_module(case):
    """Return a module that the case needs and that is not installed, without importing any.

    Only the jobs have the libraries' telemetry off, and `find_spec` would import parent packages.
    """
    for module in case.needs:
        folders = None
        for name in module.split("."):
            if (spec := PathFinder.find_spec(name, folders)) is None:
                return module
            folders = spec.submodule_search_locations
    return None


def run_rounds(case, board, count):
    return [
        run_round(case, board.variants, watched_first=not board.takes_turns or number % 2 == 1)
        for number in range(count)
    ]


@contextmanager
def started(cases, board, count):
    """Give each case's name a function that returns its rounds.

    An untimed case spends most of its time on imports, so several of those run at once.
    """
    runs = {case.name: partial(run_rounds, case, board, count) for case in cases}
    if board.is_timed:
        yield runs
        return
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE))
    try:
        yield {name: pool.submit(run).result for name, run in runs.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def report_case(case, rounds, board, arguments):
    """Print a case's rows, and return its score."""
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
        (arguments.keep / f"{case.name}.json").write_text(json.dumps(rounds[-1].result, indent=2))
    score, rows = board.score(case, rounds)
    for number, cells in enumerate(rows):
        print(board.format("" if number else case.name, cells), flush=True)
    return score


def main():
    chosen, arguments = parse_arguments()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "a stand-in"
    print(f"torch {torch.__version__}. The GPU is {gpu}. Errors are in points.")
    targets, ran, failed, skipped = [], 0, 0, 0
    for board in dict.fromkeys(BOARDS.values()):
        cases = [case for case in CASES.values() if BOARDS[case.group] is board]
        picked = [case for case in cases if case in chosen]
        if picked:
            print(f"\n{board.title}\n{board.format('case', board.headings)}", flush=True)
        scores, runnable = [], [case for case in picked if not missing_module(case)]
        with started(runnable, board, arguments.rounds) as rounds_of:
            for case in picked:
                name = case.name.ljust(NAME_WIDTH)
                if module := missing_module(case):
                    skipped += 1
                    print(f"{name}skipped: it needs {module}, which `make accuracy` installs")
                    continue
                try:
                    scores.append(report_case(case, rounds_of[case.name](), board, arguments))
                except CaseError as error:
                    failed += 1
                    print(f"{name}FAILED: {error}", flush=True)
        if scores:
            ran += len(scores)
            targets += board.judge(scores, is_whole=picked == cases)

    print()
    for is_met, text in targets:
        print("met " if is_met else "MISS", text)
    all_met = ran > 0 and not failed and all(is_met for is_met, _ in targets)
    counts = f"{ran} cases ran, {failed} failed and {skipped} were skipped"
    print(f"{counts}. The targets were {'met' if all_met else 'NOT met'}.")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
