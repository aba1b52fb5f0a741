"""The tuner against an exhaustive grid of the same knobs, with the same window for each trial."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pinyin_speed import corpus
from benchmarks.rig import Claim, alternate, command_rate, ratio, run_command
from harness.system.resources import usable_cores

SLOW = Path(__file__).parents[1] / "tests/support/slow_loaders.py"
CORES = usable_cores()
WINDOW_S = 1
WORKERS = f"backend.workers=1,{CORES},{2 * CORES},{4 * CORES}"
KNOBS = "backend.prefetch=1,2,4", "backend.persistent=true,false", "backend.threads=1,2"


def slow_loader(name, **args):
    """Return the overrides that name one of the tests' slow loaders."""
    return (
        "data=custom",
        f"data.target={SLOW}:{name}",
        *(f"+data.args.{key}={value}" for key, value in args.items()),
    )


def grid(work, *sweeps):
    """Run the sweeps, and return the fastest job's overrides and the seconds that all took."""
    began = time.perf_counter()
    results = []
    for sweep in sweeps:
        with tempfile.TemporaryDirectory() as folder:
            options = (
                f"hydra.sweep.dir={folder}",
                f"measure.seconds={WINDOW_S}",
                "measure.repeats=1",
            )
            command = [sys.executable, "-m", "harness", "--multirun", *work, *sweep, *options]
            subprocess.run(command, check=True, capture_output=True)
            results += [json.loads(path.read_text()) for path in Path(folder).glob("*/result.json")]
    best = max(results, key=lambda result: result["metrics"]["samples_per_s"]["mean"])
    overrides = [word for word in best["overrides"] if word.startswith(("backend", "data.rebuild"))]
    return overrides, time.perf_counter() - began


def tuned(work):
    """Run the tuner, and return its result's details and the seconds that it took."""
    began = time.perf_counter()
    result = run_command("task=tune", *work, f"tune.seconds={WINDOW_S}", "audit.budget_s=2")
    details = result["details"]
    tune = details["tune"]
    print(f"        tuned in {len(tune['trials'])} trials: {tune['overrides']}")
    return details, time.perf_counter() - began


def against_grid(name, work, *sweeps):
    """Yield the claims that the tuner does as well as a grid, sooner. Return its details."""
    details, tuner_s = tuned(work)
    grid_best, grid_s = grid(work, *sweeps)
    print(
        f"        {tuner_s:.0f} s; the grid took {grid_s:.0f} s: {' '.join(grid_best)}", flush=True
    )
    chosen = {"tuner": details["tune"]["overrides"].split(), "grid": grid_best}
    contenders = {
        key: (command_rate, *work, *overrides, "measure.seconds=3")
        for key, overrides in chosen.items()
    }
    yield Claim(
        f"{name}: tuner's rate / grid's",
        ratio(alternate(contenders, "samples/s"), "tuner", "grid"),
        0.9,
    )
    yield Claim(f"{name}: tuner's time / grid's", tuner_s / grid_s, at_most=1 / 3)
    return details


def waiting_claims():
    waiting = *slow_loader("Slow", wait_s=0.006, spin_s=0.002), "batch_size=4"
    details = yield from against_grid("waits on I/O", waiting, (WORKERS, *KNOBS))
    yield Claim("its workers / cores", details["best"]["backend.workers"] / CORES, 2)


def computing_claims():
    computing = slow_loader("loader", spin_s=0.004, workers=0)
    yield from against_grid("computes", computing, ("data.rebuild=true", WORKERS, *KNOBS))


def pinyin_claims():
    text = "data=pinyin_stream", f"data.path={corpus(200)}"
    yield from against_grid("pinyin_stream", text, (WORKERS, *KNOBS), ("backend=dali_cpu", WORKERS))


def trap_claims():
    details = tuned(slow_loader("loader", spin_s=0.004, workers=CORES, prefetch=64, start_s=2))[0]
    rate = details["tune"]["trials"][0]["samples_per_s"]
    yield Claim(
        "a deep queue's rate / the most that the cores allow", rate * 0.004 / CORES, at_most=1
    )
    yield Claim(
        "workers for a stream that repeats itself",
        tuned(slow_loader("repeating"))[0]["best"]["backend.workers"],
        at_most=1,
    )


PARTS = {
    "waits": waiting_claims,
    "computes": computing_claims,
    "pinyin_stream": pinyin_claims,
    "traps": trap_claims,
}


def claims():
    for part in PARTS.values():
        yield from part()
