"""Print `task=watch`'s wait_share beside the measured truth, and exit 1 if a target is missed."""

import argparse
import statistics
import sys
from importlib.machinery import PathFinder

import torch

from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.running import CaseError, run_round
from benchmarks.accuracy.scoring import Score, cost_of_watching, judge, true_share

_ROW = "{:<24}{:>7}{:>12}{:>7}  {:<6}{:>16}  {:<11}{:>8}  {}"
_HEADINGS = "case", "truth", "wait_share", "error", "", "cost (95%)", "", "1st step", ""
_MOST_DRIFT = 0.05  # of a truth from its design


def parse_arguments():
    groups = list(dict.fromkeys(case.group for case in CASES.values()))
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("only", nargs="*", help=f"cases, or groups: {', '.join(groups)}")
    parser.add_argument("--rounds", type=int, default=1, help="5 or more narrow a cost's interval")
    arguments = parser.parse_args()
    names = {name for word in arguments.only for name in word.split(",") if name}
    if unknown := names - {*CASES, *groups}:
        choices = ", ".join([*groups, *CASES])
        parser.error(f"No case named {', '.join(sorted(unknown))}. Choose from {choices}.")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    chosen = [case for case in CASES.values() if not names or names & {case.name, case.group}]
    return chosen, arguments.rounds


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


def score_of(case, rounds):
    figures = [each.wait_share for each in rounds]
    return Score(
        case.name,
        truth=statistics.fmean(true_share(each.real, each.free) for each in rounds),
        figure=None if None in figures else statistics.fmean(figures),
        cost=cost_of_watching([(each.real, each.watched) for each in rounds]),
        gpu_waits=sum(each.watched.gpu_waits for each in rounds),
        ranks=case.ranks,
        uses_gpu=case.uses_gpu,
    )


def row_of(case, score, rounds):
    first_step_s = statistics.fmean(each.watched.steps[0] - each.real.steps[0] for each in rounds)
    remarks = []
    if abs(score.truth - case.designed) > _MOST_DRIFT:
        remarks.append(f"designed for {case.designed:.0%}: is the machine busy?")
    if case.uses_gpu and 0 < torch.cuda.device_count() < case.ranks:
        remarks.append("its ranks share a GPU")
    is_known = score.figure is not None
    return _ROW.format(
        case.name,
        f"{score.truth:.1%}",
        f"{score.figure:.1%}" if is_known else "not known",
        f"{100 * score.error:+.1f}" if is_known else "",
        "ok" if score.is_right else "MISS",
        str(score.cost),
        score.cost.verdict,
        f"{1000 * first_step_s:+.0f} ms",
        "; ".join(remarks),
    ).rstrip()


def main():
    chosen, count = parse_arguments()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "a stand-in"
    print(f"torch {torch.__version__}. The GPU is {gpu}. Errors are in points.")
    print("The cost includes the first step, whose added time is also shown alone.\n")
    print(_ROW.format(*_HEADINGS).rstrip(), flush=True)
    scores, failed, skipped = [], [], []
    for case in chosen:
        if module := missing_module(case):
            skipped.append(case.name)
            print(f"{case.name:<24}skipped: it needs {module}, which `make accuracy` installs")
            continue
        try:
            rounds = [run_round(case, watched_first=number % 2 == 1) for number in range(count)]
        except CaseError as error:
            failed.append(case.name)
            print(f"{case.name:<24}FAILED: {error}", flush=True)
            continue
        scores.append(score_of(case, rounds))
        print(row_of(case, scores[-1], rounds), flush=True)

    targets = judge(scores, is_whole=len(chosen) == len(CASES)) if scores else []
    print()
    for is_met, text in targets:
        print("met " if is_met else "MISS", text)
    all_met = bool(scores) and not failed and all(is_met for is_met, _ in targets)
    counts = f"{len(scores)} cases ran, {len(failed)} failed and {len(skipped)} were skipped"
    print(f"{counts}. The targets were {'met' if all_met else 'NOT met'}.")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
