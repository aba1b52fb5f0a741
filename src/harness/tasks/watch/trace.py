"""Writing trace.json, in the Trace Event format that Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.loading.plan import Ids
from harness.storage.atomic import replacing
from harness.tasks.watch.files import TRACE_COLUMNS, ProcessFigures, read_integers, trace_path

TRACE_FILE = "trace.json"
_MOST_BATCHES = 100_000  # of all ranks together
_ROWS_PER_LOADER = 1000


def write_trace(processes: Sequence[ProcessFigures], folder: Path, path: Path) -> None:
    """Write a row for each rank's waits and steps, and one for each of its workers."""
    tables = []
    for process in processes:
        values = read_integers(trace_path(folder, process.name))
        rows = min(len(values) // TRACE_COLUMNS, _MOST_BATCHES // len(processes))
        tables.append(values[: rows * TRACE_COLUMNS].reshape(rows, TRACE_COLUMNS))
    times = [table[:, 2:][table[:, 2:] > 0] for table in tables if len(table)]
    origin_ns = int(min((each.min() for each in times), default=0))
    events = [
        event
        for number, (process, table) in enumerate(zip(processes, tables, strict=True), 1)
        for event in _events(number, process, table, origin_ns)
    ]
    with replacing(path) as draft:
        draft.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _events(
    pid: int, process: ProcessFigures, table: Ids, origin_ns: int
) -> Iterator[dict[str, Any]]:
    def name_of(kind: str, tid: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}

    def span(name: str, tid: int, began: int, ended: int) -> dict[str, Any]:
        times = {"ts": (began - origin_ns) / 1000, "dur": max(0, ended - began) / 1000}
        return {"ph": "X", "name": name, "pid": pid, "tid": tid, **times}

    yield name_of("process", 0, f"rank {process.rank} on {process.host}")
    rows: dict[int, str] = {}
    last_loader = last_arrival = None
    for loader, worker, asked, arrived, began, finished in table.tolist():
        # Thread ids must differ between processes too.
        main_row = (pid * 100 + loader) * _ROWS_PER_LOADER
        rows[main_row] = f"rank {process.rank}, loader {loader}"
        if loader == last_loader and last_arrival:
            yield span("step", main_row, last_arrival, asked)
        yield span("wait for a batch", main_row, asked, arrived)
        last_loader, last_arrival = loader, arrived
        if worker >= 0:
            rows[main_row + 1 + worker] = f"loader {loader}, worker {worker}"
            yield span("make a batch", main_row + 1 + worker, began, finished)
    for tid, name in rows.items():
        yield name_of("thread", tid, name)
