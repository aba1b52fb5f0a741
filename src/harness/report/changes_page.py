"""The page that shows two watched runs as a before and an after."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.report import change_rows
from harness.report.formatting import counted, figure
from harness.report.html import render, write_html
from harness.report.shareable import shareable
from harness.results.details import Changes, FindingChange, Pair, TimeChange
from harness.results.result import Result
from harness.results.settings import flatten

CHANGES_FILE = "changes.html"

_TONES = {"gone": "good", "new": "bad", "found": "bad", "stays": "warn", "faster": "good"}


class _Bars(NamedTuple):
    """One figure of both runs: its text, and the length of its bar in percent."""

    name: str
    note: str
    values: list[tuple[str, float]]
    is_faint: bool = False


class _FindingRow(NamedTuple):
    state: str
    tone: str
    kind: str
    message: str
    doubt: str


def write_changes_page(before: Result, after: Result, changes: Changes, path: Path) -> None:
    """Write the page, from only what may be shared of the two runs and of their changes."""
    after = after.model_copy(update={"details": after.details.merged({"changes": changes})})
    numbering: dict[str, int] = {}
    before, after = shareable(before, numbering), shareable(after, numbering)
    shared = after.details.changes
    assert shared
    page = render(
        "changes.html.jinja",
        styles=["changes.css"],
        headline=change_rows.headline(shared),
        tone="bad" if shared.verdict == "slower" else _TONES.get(shared.verdict, ""),
        certainty=change_rows.certainty(shared),
        cautions=shared.cautions,
        figures=[
            _bars("Samples a second", shared.samples_per_s, figure),
            _bars("Time lost to waiting", shared.wait_share, change_rows.percent, full=1),
            _bars("Training step, ms", shared.step_ms, figure),
        ],
        findings=[_finding_row(change, before, after) for change in shared.findings],
        times={"Lines": _times(shared.lines), "Transforms": _times(shared.transforms)},
        runs=[_facts(before), _facts(after)],
    )
    write_html(page, path)


def _bars(
    name: str, pair: Pair, write: Callable[[float], str], full: float = 0, absent: str = "not known"
) -> _Bars:
    full = full or max(value or 0 for value in pair) or 1
    values = [(absent, 0.0) if n is None else (write(n), round(100 * n / full, 1)) for n in pair]
    return _Bars(name, "", values)


def _times(changes: Sequence[TimeChange]) -> list[_Bars]:
    longest = max((ms or 0 for change in changes for ms in change.ms), default=0)
    rows = []
    for change in changes:
        old, new = change.names
        notes = [change.function, f"was {old}" if old and new and old != new else None]
        bars = _bars(change_rows.name_of(change), change.ms, figure, longest, change_rows.NOT_SEEN)
        note = " · ".join(filter(None, notes))
        rows.append(bars._replace(note=note, is_faint=not change.is_clear))
    return rows


def _finding_row(change: FindingChange, before: Result, after: Result) -> _FindingRow:
    run = before if change.state in ("gone", "unchecked") else after
    state, doubt = change_rows.state_of(change), change_rows.doubt_of(change)
    message = run.audit.findings[change.number].message
    return _FindingRow(state, _TONES.get(change.state, ""), change.kind, message, doubt)


def _facts(result: Result) -> dict[str, str]:
    """Describe what ran, where and when."""
    loader, env = result.main_loader, result.env
    assert loader
    gpus = env.get("gpus")
    machine = [env.get("host"), env.get("cpu"), f"{env.get('usable_cores')} cores"]
    machine += dict.fromkeys(map(str, gpus)) if isinstance(gpus, list) else []
    facts = {
        "Command": flatten(result.config).get("data.command"),
        "Started": result.started.replace("T", " ").replace("+00:00", " UTC"),
        "Loader": f"{loader.dataset} at {loader.place}",
        "Batch size": result.details.batch_size,
        "Workers": loader.workers,
        "Ranks": result.world_size,
        "Watched": f"{figure(loader.seconds)} s in {counted(max(1, loader.epochs), 'epoch')}",
        "Audit": result.audit.verdict,
        "Machine": ", ".join(map(str, filter(None, machine))),
    }
    return {name: "not known" if value is None else str(value) for name, value in facts.items()}
