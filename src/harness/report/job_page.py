"""The page of one job, whatever its task and however it ended.

It opens with one line of answer, the best cure and the findings. Its sentences are the rows of the
terminal's summary. The template gives some rows a place of their own, and lists the others last.
"""

import re
from pathlib import Path
from typing import NamedTuple

from harness.report import cause_rows, check_rows
from harness.report.cause_rows import Table
from harness.report.formatting import (
    command_of,
    counted,
    figure,
    machine_facts,
    script_words,
    setting_text,
    times,
    title_parts,
    unit_of,
)
from harness.report.html import PAGE_FILE, render, write_html
from harness.report.job_charts import TimeCharts, flame_graph, time_charts
from harness.report.runs import used_settings
from harness.report.shareable import OMITTED, shareable
from harness.report.summary import all_rows
from harness.report.terminal import printable
from harness.results.result import Result
from harness.results.settings import flatten
from harness.storage.outputs import free_path
from harness.system.errors import EXIT_INTERRUPTED

_TUNING_PAGE_FILE = "job.html"  # a tuning run's report.html ranks its trials
_VERDICTS = {
    "pass": "The audit passed",
    "fail": "The audit failed",
    "partial": "The audit passed on part of an epoch",
}

# The page hides most of a script's arguments, so a command is offered only up to its `--`.
_SCRIPT = "YOUR_COMMAND"
_COMMAND = re.compile(rf"(.*?)\b((?:cd|python|harness) .* --) {_SCRIPT}")
_CODE = re.compile(r"[^-+<\d]")  # a shared word that is no option, hidden value or number


class Line(NamedTuple):
    """A line of the summary, with the command that it ends in set apart."""

    text: str
    command: str | None = None


def page_path(result: Result, folder: Path) -> Path:
    """Return where a job's page goes in its folder."""
    return free_path(folder / (_TUNING_PAGE_FILE if result.details.tune else PAGE_FILE))


def write_job_page(result: Result, folder: Path, path: Path) -> None:
    """Write the page of the result that is in `folder`."""
    write_html(render_job_page(result, folder), path)


def render_job_page(result: Result, folder: Path) -> str:
    result = shareable(result)  # a page is made to be passed on
    settings, details = flatten(result.config), result.details
    task, causes = settings.get("task") or "bench", cause_rows.untried_causes(result)
    facts = {
        "Script": settings.get("data.command"),
        "Data": settings.get("data.path") or settings.get("data.target"),
        "Machine": result.env.get("host"),
        "Started": result.started.replace("T", " ").replace("+00:00", " UTC"),
        "Folder": folder.absolute(),
    }
    page = render(
        "job.html.jinja",
        styles=["job.css"],
        scripts=["flame.js"],
        result=result,
        task=task,
        name=_name(result, task),
        facts={name: value for name, value in facts.items() if value},
        headline=headline(result),
        ending=_ending(result),
        rows=_rows(result),
        audit=check_rows.verdict_with_warnings(result),
        causes=causes,
        cause_name=cause_rows.named,
        tables={table.title: table for table in [*cause_rows.tables(result), *_stages(result)]},
        flame=flame_graph(details.call_tree or []),
        charts=_time_charts(result),
        settings={key: setting_text(value) for key, value in used_settings(result).items()},
        machine=machine_facts(result),
        command=command_of(result),
        changes_page=details.changes and Path(details.changes.report or "").name,
        counted=counted,
    )
    return printable(page)


def headline(result: Result) -> str:
    """Answer, in one short line, the question that the job's task asks."""
    details, task = result.details, flatten(result.config).get("task")
    rate, utilization = result.metrics.samples_per_s.mean, result.metrics.utilization
    if details.watch and utilization is not None:
        lost = 1 - utilization
        share = "Under 1%" if lost < 0.01 else "Over 99%" if lost > 0.99 else f"{lost:.0%}"
        return f"{share} of the loop went to waiting for data"
    if task == "watch":
        return "The time lost to waiting is not known"
    if scan := details.scan:
        if scan.bad:
            what = "file or row" if scan.bad == 1 else "files or rows"
            return f"The scan found {scan.bad:,} bad {what}"
        return f"The scan found no bad {'file' if scan.decoded else 'header'}"
    if tune := details.tune:
        if not tune.gain:
            return "No better setting was confirmed"
        if tune.reason == "faster" and tune.speedup:
            return f"The tuned setting is {times(tune.speedup)} as fast"
        return f"{'A cheaper' if tune.reason == 'cheaper' else 'The tuned'} setting feeds the step"
    if rate is not None:
        but = ", but fails its audit" if result.audit.verdict == "fail" else ""
        return f"The loader delivers {figure(rate)} {unit_of(result)}/s{but}"
    if verdict := _VERDICTS.get(result.audit.verdict):
        warnings = check_rows.open_warnings(result)
        return f"{verdict}, with {counted(warnings, 'warning')}" if warnings else verdict
    return f"The {'rate' if task in ('bench', None) else 'outcome'} is not known"


def _name(result: Result, task: str) -> str:
    """Name the task and what it ran. Of a command, only the programs and the script are kept."""
    if words := script_words(result):
        return f"{task} · {' '.join(filter(_CODE.match, words))}"
    return " · ".join([task, *(part for part in title_parts(result) if part not in (task, "None"))])


def _ending(result: Result) -> str | None:
    """Say how the job ended, unless it ended well."""
    if result.status == "failed" and result.exit_code == EXIT_INTERRUPTED:
        return "The job was interrupted."
    return {
        "running": "The job was still running when this page was written.",
        "failed": "The job crashed." if result.details.watch else "The job failed.",
        "timeout": "The job timed out.",
        "unsupported": "The job can't run with these settings.",
    }.get(result.status)


def _rows(result: Result) -> dict[str, list[Line]]:
    data = result.config.get("data")
    if isinstance(data, dict) and data.get("command"):
        config = result.config | {"data": data | {"command": _SCRIPT}}
        result = result.model_copy(update={"config": config})
    return {
        # Of advice in an earlier release's wording, nothing may be left to share.
        label: [_line(text) for text in lines if text.rstrip(".") != OMITTED]
        for label, lines in all_rows(result).items()
    }


def _line(text: str) -> Line:
    return Line(*match.groups()) if (match := _COMMAND.fullmatch(text)) else Line(text)


def _stages(result: Result) -> list[Table]:
    """Return the time by stage, which is known even where no stack was sampled."""
    stage_ms = result.details.diagnosis.stage_ms if result.details.diagnosis else {}
    if (whole_ms := sum(stage_ms.values())) <= 0:
        return []
    rows = [[stage, figure(ms), f"{ms / whole_ms:.0%}", ""] for stage, ms in stage_ms.items()]
    return [Table("Stages", ["stage", "ms a sample", "share", ""], rows)]


def _time_charts(result: Result) -> TimeCharts | None:
    if not result.trials:
        return None
    watch = result.details.watch
    main = [each for each in watch.loaders if each.number == watch.main] if watch else []
    return time_charts(result.trials[0].timeline, main[0].stalls if main else [], unit_of(result))
