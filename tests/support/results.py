"""Results for reports to read: the stored sample of schema 1, with changes."""

import itertools
import json
from pathlib import Path

from harness.results.statistics import mean_interval

SAMPLE = Path(__file__).parents[1] / "formats/result-v1.json"


def write_result(folder, rate=100.0, margin=0.02, rates=None, rounds=None, **changes):
    """Write the sample with these changes, and return its path.

    It has three repeats whose interval is about `rate` ± `margin`, or one if `margin` is None.
    `rates` gives the repeats instead, and `rounds` their rounds in a sweep. A change's key is a
    path into the result, with `__` for each step down.
    """
    result = json.loads(SAMPLE.read_text("utf-8"))
    if rates is None:
        rates = [rate] if margin is None else [rate * (1 + n * margin / 2.5) for n in (-1, 0, 1)]
    result["metrics"]["samples_per_s"] = mean_interval(rates).model_dump()
    result["trials"] = [
        result["trials"][0] | {"repeat": n, "samples_per_s": value, "round": rounds and rounds[n]}
        for n, value in enumerate(rates)
    ]
    if changes.get("status", "ok") != "ok":
        result |= {"metrics": {}, "trials": [], "audit": {}, "details": {}, "warnings": []}
    for path, value in changes.items():
        *parents, key = path.split("__")
        node = result
        for parent in parents:
            node = node[parent]
        node[key] = value
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result.json").write_text(json.dumps(result))
    return folder / "result.json"


def write_sweep(folder, backends=("torch_loader", "dali_cpu"), workers=(1, 2, 4), ranks=(1, 2)):
    """Write a result for each combination. More workers and ranks are faster."""
    grid = itertools.product(backends, workers, ranks)
    for number, (backend, count, world) in enumerate(grid):
        write_result(
            folder / str(number),
            rate=50 * (count * world) ** 0.9 * (1 - 0.2 * backends.index(backend)),
            config__backend__name=backend,
            config__backend__workers=count,
            config__ranks=world,
            details__workers=count,
            env__world_size=world,
            metrics__peak_pss_mb=world * (300 + 120 * count),
        )
    return folder
