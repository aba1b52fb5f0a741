"""What `task=watch` costs a training loop, and how well it measures a known wait."""

import json
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rig import Claim, alternate

STEP_S = 0.02


def train(workers, batches, step_s, read_s):
    """The script: print the milliseconds of a loop, and the share of them that it waited."""
    import numpy as np
    from torch.utils.data import DataLoader

    class Numbers:
        def __len__(self):
            return 8 * (batches + 1)

        def __getitem__(self, index):
            if read_s:
                time.sleep(read_s)
            return index

    loader = iter(DataLoader(Numbers(), 8, num_workers=workers, collate_fn=np.array))
    next(loader)
    began, stepping = time.perf_counter(), 0
    for _ in loader:
        arrived = time.perf_counter()
        if step_s:
            time.sleep(step_s)
        stepping += time.perf_counter() - arrived
    total = time.perf_counter() - began
    print(json.dumps({"ms": 1000 * total / batches, "wait_share": 1 - stepping / total}))


def run(arguments, watched):
    """Return what the script printed and, if it was watched, the result."""
    command = [sys.executable, "-m", "benchmarks.watch", json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as folder:
        if watched:
            harness = [sys.executable, "-m", "harness", "task=watch", f"hydra.run.dir={folder}"]
            command = [*harness, "--", *command]
        printed = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        return printed, json.loads(Path(folder, "result.json").read_text()) if watched else None


def loop_ms(arguments, watched):
    return run(arguments, watched)[0]["ms"]


def added_ms(*arguments):
    contenders = {"plain": (loop_ms, arguments, False), "watched": (loop_ms, arguments, True)}
    figures = alternate(contenders, "ms a batch", rounds=5)
    return statistics.median(map(operator.sub, figures["watched"], figures["plain"]))


def claims():
    for workers in (0, 1):
        added = added_ms(workers, 10_000, 0, 0)
        yield Claim(f"ms that watching adds to a batch ({workers} workers)", added, at_most=0.15)
    share = added_ms(2, 200, STEP_S, 0) / (1000 * STEP_S)
    yield Claim("share of a 20 ms step that watching adds", share, at_most=0.01)
    for workers, read_s in ((0, 0.002), (2, 0.008)):
        printed, result = run((workers, 150, STEP_S, read_s), watched=True)
        error = abs(1 - result["metrics"]["utilization"] - printed["wait_share"])
        what = f"error in a wait of {printed['wait_share']:.0%} ({workers} workers), in points"
        yield Claim(what, 100 * error, at_most=3)


if __name__ == "__main__":
    train(*json.loads(sys.argv[1]))
