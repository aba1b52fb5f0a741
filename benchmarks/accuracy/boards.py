"""The kinds of scoreboard: what each runs for a case, and how it scores and prints it."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median, mode

import torch

from benchmarks.accuracy import scoring
from benchmarks.accuracy.running import CaseError
from benchmarks.accuracy.scoring import CauseScore, FedScore, FindingScore, Score, ShareScore

NAME_WIDTH = 32
_MOST_DRIFT = 0.05  # of a true wait share from its design


@dataclass(frozen=True)
class Board:
    """One kind of scoreboard. Every case runs once a round under watch, and then as `variants`."""

    title: str
    columns: str  # the format of a row, after the case's name
    headings: tuple[str, ...]
    variants: tuple[str, ...]  # which run unwatched, in one process and in this order
    score: Callable  # (case, rounds) gives the score, and its rows as tuples of cells
    judge: Callable  # (scores, is_whole) gives each target as (whether it was met, words)
    takes_turns: bool = False  # the watched run comes first only in every other round
    is_timed: bool = True  # so its cases must run one at a time

    def format(self, name, cells):
        return f"{name:<{NAME_WIDTH}}{self.columns.format(*cells)}".rstrip()


def _mark(is_right):
    return "ok" if is_right else "MISS"


def _percent(share):
    return "not known" if share is None else f"{share:.1%}"


def _mean_wait_share(rounds):
    figures = [each.wait_share for each in rounds]
    return None if None in figures else fmean(figures)


def _score_waiting(case, rounds):
    pairs = [(each.unwatched["real"], each.watched) for each in rounds]
    truths = [scoring.true_share(each.unwatched["real"], each.unwatched["free"]) for each in rounds]
    score = Score(
        case.name,
        truth=fmean(truths),
        figure=_mean_wait_share(rounds),
        cost=scoring.cost_of_watching(pairs),
        gpu_waits=sum(each.watched.gpu_waits for each in rounds),
        ranks=case.ranks,
        uses_gpu=case.uses_gpu,
    )
    first_step_s = fmean(watched.steps[0] - real.steps[0] for real, watched in pairs)
    remarks = []
    if abs(score.truth - case.expected) > _MOST_DRIFT:
        remarks.append(f"designed for {case.expected:.0%}: is the machine busy?")
    if case.uses_gpu and 0 < torch.cuda.device_count() < case.ranks:
        remarks.append("its ranks share a GPU")
    row = (
        _percent(score.truth),
        _percent(score.figure),
        "" if score.error is None else f"{100 * score.error:+.1f}",
        _mark(score.is_right),
        str(score.cost),
        score.cost.verdict,
        f"{1000 * first_step_s:+.0f} ms",
        "; ".join(remarks),
    )
    return score, [row]


def _score_cause(case, rounds):
    """Of several rounds, take the commonest first cause and the median gains."""
    firsts = [(each.listed("causes") or [{"cause": None, "gain": None}])[0] for each in rounds]
    first = mode(cause["cause"] for cause in firsts)
    gains = [cause["gain"] for cause in firsts if cause["cause"] == first]
    real, cured = ([each.unwatched[variant] for each in rounds] for variant in ("real", "cured"))
    measured = median(map(scoring.measured_gain, real, cured))
    gain = None if None in gains else median(gains)
    score = CauseScore(case.name, case.expected, first, gain, measured)
    others = [cause["cause"] for cause in rounds[0].listed("causes") or []]
    row = (
        case.expected,
        first or "none",
        _mark(score.is_right),
        "not known" if gain is None else f"{gain:.2f}×",
        f"{measured:.2f}×",
        _mark(score.is_within) if score.is_faster else "NOT FASTER",
        f"{median(sum(timing.steps) for timing in real):.1f} s",
        " ".join(other for other in others if other != first),
    )
    return score, [row]


def _score_fed(case, rounds):
    lists = [each.listed("causes") for each in rounds]
    names = None if None in lists else sorted({cause["cause"] for each in lists for cause in each})
    score = FedScore(case.name, names, _mean_wait_share(rounds))
    words = "not given" if names is None else " ".join(names) or "none"
    return score, [(_percent(score.wait_share), _mark(score.is_right), words)]


def _score_shares(case, rounds):
    """`case.expected` names the list of the details to score: "lines" or "transforms"."""
    timers = [timer for each in rounds for timer in each.timers]
    listed = [row for each in rounds for row in each.listed(case.expected) or []]
    is_lines = case.expected == "lines"
    times = scoring.line_times(listed, timers) if is_lines else scoring.transform_times(listed)
    truths = scoring.shares((timer["name"], timer["seconds"]) for timer in timers)
    score = ShareScore(case.name, truths, scoring.shares(times))
    rows = []
    for part, error in score.errors.items():
        is_right = bool(score.figures) and abs(error) <= scoring.MOST_SHARE_ERROR
        if part in truths or abs(error) >= 0.01:
            figure = _percent(score.figures.get(part, 0) if score.figures else None)
            points = f"{100 * error:+.1f}" if score.figures else ""
            rows.append((part, _percent(truths.get(part, 0)), figure, points, _mark(is_right)))
    return score, rows


def _score_findings(case, rounds):
    """List the kinds that any round found. A miss or a false alarm also gets their messages."""
    if not all((each.listed("watch") or {}).get("loaders") for each in rounds):
        raise CaseError("watch saw no loader, so it checked nothing")
    audits = [each.result["audit"] for each in rounds]
    score = FindingScore(case.name, case.expected, [audit["findings"] for audit in audits])
    messages = {
        f"{finding['kind']} ({finding['severity']})": finding["message"]
        for findings in score.rounds
        for finding in findings
    }
    has_alarm = score.has("failure") or score.has("warning")
    is_right = score.is_found if case.expected else not has_alarm
    verdict = mode(audit["verdict"] for audit in audits)
    rows = [(case.expected or "none", _mark(is_right), verdict, ", ".join(messages) or "none")]
    if not is_right:
        rows += [("", "", "", f"{kind}: {message}") for kind, message in messages.items()]
    return score, rows


def _findings_board(title, judge):
    headings = "expected", "", "verdict", "found"
    return Board(title, "{:<19}{:<6}{:<11}{}", headings, (), _score_findings, judge, is_timed=False)


_WAITING = Board(
    "The time lost to waiting. The cost of watching includes the first step, also shown alone.",
    "{:>7}{:>12}{:>7}  {:<6}{:>16}  {:<11}{:>8}  {}",
    ("truth", "wait_share", "error", "", "cost (95%)", "", "1st step", ""),
    # The real loop is first, as under watch, so that both pay alike for what is done on first use.
    ("real", "free"),
    _score_waiting,
    scoring.judge,
    takes_turns=True,
)

# By group, which is the name of a module in `cases/`.
BOARDS = {
    **dict.fromkeys(("gpu", "libraries", "ranks", "single"), _WAITING),
    "causes": Board(
        "The first cause, and the gain of its cure. These loops are made for two cores.",
        "{:<20}{:<20}{:<5}{:>10}{:>10}  {:<11}{:>6}  {}",
        ("expected", "first", "", "gain", "measured", "", "loop", "also listed"),
        ("real", "cured"),
        _score_cause,
        scoring.judge_causes,
    ),
    "fed": Board(
        "Well-fed loops, which must get no cause.",
        "{:>10}  {:<6}{}",
        ("wait_share", "", "causes"),
        (),
        _score_fed,
        scoring.judge_fed,
    ),
    "lines": Board(
        "The share of a sample's time that each line or transform takes.",
        "{:<36}{:>7}{:>11}{:>7}  {}",
        ("part", "truth", "watch", "error", ""),
        ("timed",),
        _score_shares,
        scoring.judge_shares,
    ),
    "faulty": _findings_board("Loops with a fault that spoils a model.", scoring.judge_faulty),
    "correct": _findings_board("Correct loops, which must get no finding.", scoring.judge_correct),
}
