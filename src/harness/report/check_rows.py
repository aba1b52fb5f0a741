"""The summary's lines on what an audit or a scan found."""

import shlex
from collections.abc import Callable

from harness.report.figures import abridged, counted, figure, unit_of
from harness.results.record import Result


def _audit(result: Result) -> list[str]:
    audit, task = result.audit, result.config["task"]["name"]
    findings = [f"{own.kind} ({own.severity}): {own.message}" for own in audit.findings]
    if audit.delivered is None:
        return [] if task == "scan" else [audit.verdict, *findings]
    whole = "" if audit.expected is None else f" of {audit.expected:,}"
    counts = f"{audit.delivered:,}{whole} {unit_of(result)}"
    counts += f", {audit.skipped:,} skipped" if audit.skipped else ""
    faults = [(audit.missing, "missing"), (audit.duplicated, "repeated")]
    counts += "".join(f", {count:,} {word}" for count, word in faults if count)
    more = "raise audit.budget_s to check" if task == "audit" else "task=audit checks"
    verdicts = {
        "pass": f"pass: {counts}{'' if audit.missing or audit.duplicated else ', each once'}",
        "partial": f"partial: no fault in {counts}; {more} the rest",
        "fail": f"FAIL: {counts}",
        "unchecked": f"unchecked: {counts}{'' if task == 'audit' else '; task=audit checks them'}",
    }
    return [verdicts[audit.verdict], *findings]


def _checked(result: Result) -> list[str]:
    details = result.details
    ranks = details.get("simulation", {}).get("ranks") or result.env["world_size"]
    parts = [f"{counted(details['epochs_seen'], 'whole epoch')} on {counted(ranks, 'rank')}"]
    parts += [f"samples told apart by {details['told_apart_by']}"] * bool(details["told_apart_by"])
    parts += ["the whole plan"] * details.get("plan_checked", False)
    parts += ["not the workers, which can't be seen"] * ("unchecked" in details)
    return ["; ".join(parts)]


def _resume(result: Result) -> list[str]:
    if not (seconds := result.details["resume_s"]):
        return [
            f"not tested: {'time ran out' if result.details['has_state'] else 'it has no state'}"
        ]
    sound = not any(own.kind == "resume_mismatch" for own in result.audit.findings)
    ways = f"{'no fault' if sound else 'tried'} in {counted(len(seconds), 'way')}"
    return [f"{ways}; up to {figure(max(seconds.values()))} s to the first batch"]


def _simulation(result: Result) -> list[str]:
    own = result.details["simulation"]
    parts = [counted(own["ranks"], "rank")]
    if own["steps"]:
        parts.append(f"{' to '.join(f'{n:,}' for n in dict.fromkeys(own['steps']))} steps each")
    if own["idle_share"] is not None:
        parts.append(f"uneven work would idle them {own['idle_share']:.1%} of the time")
    return [", ".join(parts)]


def _against(result: Result) -> list[str]:
    own = result.details["against"]
    line = f"{own['backend']}, over {counted(own['steps'], 'step')}"
    if own["greatest_pixel_gap"] is None:
        return [line]
    return [
        f"{line}; pictures differ by up to {own['greatest_pixel_gap']:.1%}",
        own["contact_sheet"],
    ]


def _scan(result: Result) -> list[str]:
    details, own = result.details, result.details["scan"]
    read = "read whole" if own["decoded"] else "headers only"
    lines = [
        f"{counted(details['files'], 'usable file')}, {read}; {own['bad']:,} bad files or rows"
    ]
    lines += abridged([f"{path}: {why}" for path, why in details["bad_files"].items()], "bad_files")
    return lines + [
        f"To go on without them: {shlex.quote('data.exclude=' + own['exclude'])}"
    ] * bool(own["bad"])


def _remarks(result: Result) -> list[str]:
    remarks = result.details["scan"]["remarks"].values()
    return [f"{own['count']:,} {own['what']}, such as {own['examples'][0]}" for own in remarks]


CHECK_ROWS: dict[str, Callable[[Result], list[str]]] = {
    "Audit": _audit,
    "Checked": _checked,
    "Resume": _resume,
    "Simulated": _simulation,
    "Against": _against,
    "Scan": _scan,
    "Remarks": _remarks,
}
