"""The W&B workspace for comparing runs, and the script that saves it in a child process."""

import json
import sys
from pathlib import Path

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from harness.report.wandb.publish import (
    CAUSES_TABLE,
    FINDINGS_TABLE,
    LINES_TABLE,
    RANKING_TABLE,
    RANKS_TABLE,
    TIME_AXIS,
)


def comparison_workspace(entity: str, project: str) -> workspaces.Workspace:
    def bars(title: str, *metrics: str) -> panels.BarPlot:
        return panels.BarPlot(title=title, metrics=list(metrics))

    def rate_against(title: str, metric: str) -> panels.ScatterPlot:
        x, y = panels.SummaryMetric(metric), panels.SummaryMetric("samples_per_s")
        return panels.ScatterPlot(title=f"Samples/s against {title}", x=x, y=y)

    def over_time(title: str, metric: str) -> panels.LinePlot:
        return panels.LinePlot(title=title, x=TIME_AXIS, y=[metric])

    sections = {
        "Which is fastest": [
            bars("Samples/s", "samples_per_s"),
            panels.WeavePanelSummaryTable(table_name=RANKING_TABLE),
            bars("Its 95% interval", "samples_per_s_low", "samples_per_s_high"),
            bars("Share of the time that the step is fed", "utilization"),
        ],
        "Why it is slow": [
            panels.WeavePanelSummaryTable(table_name=CAUSES_TABLE),
            panels.WeavePanelSummaryTable(table_name=LINES_TABLE),
        ],
        "Is it right": [
            bars("Samples", "audit/missing", "audit/duplicated", "audit/skipped"),
            panels.WeavePanelSummaryTable(table_name=FINDINGS_TABLE),
        ],
        "Scaling and cost": [
            rate_against("workers", "workers"),
            rate_against("ranks", "world_size"),
            rate_against("CPU ms a sample", "cpu_ms_per_sample"),
            rate_against("memory in MB", "peak_pss_mb"),
        ],
        "Waiting": [
            bars("Wait for a batch, ms", "wait_p50_ms", "wait_p99_ms"),
            over_time("Samples/s", "timeline/samples_per_s"),
            over_time("Wait for a batch, ms", "timeline/wait_ms"),
            panels.WeavePanelSummaryTable(table_name=RANKS_TABLE),
        ],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Loader comparison",
        sections=[
            workspaces.Section(name=name, panels=contents, is_open=True)
            for name, contents in sections.items()
        ],
        runset_settings=workspaces.RunsetSettings(
            order=[workspaces.Ordering(workspaces.Summary("samples_per_s"), ascending=False)],
            pinned_columns=["summary:samples_per_s", "summary:audit/verdict", "summary:status"],
        ),
    )


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    owner = request["entity"] or str(wandb.Api().default_entity)
    saved = comparison_workspace(owner, request["project"]).save()
    Path(sys.argv[2]).write_text(json.dumps(saved.url))
