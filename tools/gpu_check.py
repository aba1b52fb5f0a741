"""`make gpu-check`: tries the GPU path on this machine, and prints a report for a bug report.

It exits 0 if every check passes, 1 if one fails, and 2 if there is no GPU to check. Without DALI,
it runs the other checks and names those that it left out.
"""

import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path

from benchmarks.accuracy.cases import CASES
from benchmarks.accuracy.running import run_round
from benchmarks.accuracy.scoring import MOST_ERROR, true_share
from harness import HarnessError, open_loader
from harness.config.compose import compose
from harness.loading.assembly import choose_device
from harness.loading.backends.config import dali_version
from harness.system.gpus import driver_cuda_version, gpu_names
from harness.system.placement import launcher_placement

ROOT = Path(__file__).parents[1]
TOLERANCE = 3  # the mean difference between two decoders' frames, in levels of 255
COMPARED_BATCHES = 4
LIMIT_S = 600  # for each check, so that a hang still ends in a report
# Several ranks on one GPU would slow each other's kernels, so their steps would not be known.
WATCHED_LOOPS = [case for case in CASES.values() if case.group == "gpu" and case.ranks == 1]


def require_gpu():
    """Raise the error that a run with device=cuda would, if it can't start here."""
    config = compose(["device=cuda"])
    config.check()
    choose_device(config, launcher_placement())


def describe_machine():
    driver = ".".join(map(str, driver_cuda_version() or ["unknown"]))
    return (
        f"GPUs: {', '.join(gpu_names())}; the driver supports CUDA {driver}\n"
        f"harness {version('loader-harness')}, torch {version('torch')}, "
        f"DALI {dali_version() or 'not installed'}, "
        f"Python {platform.python_version()}, {platform.platform()}"
    )


def python(*arguments):
    """Run Python in the repository, and return whether it succeeded and its lines of output."""
    env = os.environ | {"HARNESS_TEST_GPU": "1", "WANDB_MODE": "disabled"}
    try:
        ended = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=LIMIT_S,
        )
    except subprocess.TimeoutExpired:
        return False, [f"It did not end within {LIMIT_S} s."]
    return ended.returncode == 0, ended.stdout.strip().splitlines() or ["It printed nothing."]


# Each check returns whether it passed, and what to say of it.


def run_gpu_tests():
    passed, lines = python("-m", "pytest", "-q", "-m", "gpu", "--tb=line", "-rfE")
    failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    return passed and " passed" in lines[-1], "\n      ".join([lines[-1], *failures[:10]])


def compare_frames(backend, *overrides):
    """Compare a backend's first batches with torch_loader's, in a process that may crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_compare_frames, backend, overrides).result(LIMIT_S)
        except Exception as error:
            for process in multiprocessing.active_children():
                process.kill()
            return False, f"{type(error).__name__}: {error}"


def _compare_frames(backend, overrides):
    def first_batches(*settings):
        with open_loader("data.generated=true", *settings, *overrides) as loader:
            batches = islice(loader, COMPARED_BATCHES)
            return [(each["sample_id"].tolist(), each["video"].cpu()) for each in batches]

    expected = first_batches("backend=torch_loader", "device=cpu")
    found = first_batches(f"backend={backend}")
    if [ids for ids, _ in found] != [ids for ids, _ in expected]:
        return False, "The two deliver different samples."
    worst = max(
        (ours.float() - theirs.float()).abs().flatten(1).mean(1).max().item()
        for (_, ours), (_, theirs) in zip(found, expected, strict=True)
    )
    return (
        worst <= TOLERANCE,
        f"the worst clip differs by {worst:.2f} levels, of {TOLERANCE} allowed",
    )


def benchmark(backend, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        settings = f"backend={backend}", "measure.repeats=1", "measure.seconds=10", *overrides
        passed, lines = python("-m", "harness", f"hydra.run.dir={folder}", *settings)
        if not passed:
            return False, "\n      ".join(lines[-5:])
        result = json.loads(Path(folder, "result.json").read_text("utf-8"))
    rate, details = result["metrics"]["samples_per_s"]["mean"], result["details"]
    return True, (
        f"{rate:,.0f} clips/s by {details['decoder']} to {details['device']}; "
        f"{details['diagnosis']['evidence']}"
    )


def watch_loop(case):
    """Compare `task=watch`'s figure with the share of the loop's time that a free loader saves."""
    measured = run_round(case, ("real", "free"))
    truth = true_share(measured.unwatched["real"], measured.unwatched["free"])
    figure, waits = measured.wait_share, measured.watched.gpu_waits
    said = "gives no figure" if figure is None else f"says {figure:.1%}"
    remarks = f"watch {said}, and the truth is {truth:.1%} ({case.expected:.0%} by design)"
    if waits:
        remarks += f"; watching waited for the GPU {waits} times, and never should"
    return figure is not None and abs(figure - truth) <= MOST_ERROR and not waits, remarks


def choose_checks():
    """Return the checks that can run here, by name, and the names of those that can't."""
    checks = {
        "the gpu tests": run_gpu_tests,
        "frames on the GPU against the CPU's": partial(compare_frames, "torch_loader"),
        "torch_loader": partial(benchmark, "torch_loader"),
        **{f"time lost in {case.name}": partial(watch_loop, case) for case in WATCHED_LOOPS},
    }
    with_dali = {
        "dali_gpu's frames against torch_loader's": partial(compare_frames, "dali_gpu"),
        "dali_gpu": partial(benchmark, "dali_gpu"),
    }
    if dali_version():
        return checks | with_dali, []
    return checks, ["the gpu tests that need DALI", *with_dali]


def main():
    try:
        require_gpu()
    except HarnessError as error:
        print(f"There is no GPU to check. {error}", file=sys.stderr)
        return 2
    checks, left_out = choose_checks()
    outcomes = {}
    for name, check in checks.items():
        print(f"Checking {name}...", file=sys.stderr, flush=True)
        try:
            outcomes[name] = check()
        except Exception as error:  # the other checks still belong in the report
            outcomes[name] = False, f"{type(error).__name__}: {error}"
    print(f"\n{describe_machine()}")
    for name, (passed, remarks) in outcomes.items():
        print(f"{'ok  ' if passed else 'FAIL'}  {name}: {remarks}")
    for name in left_out:
        print(f"skip  {name}: left out, because DALI is not installed")
    return 0 if all(passed for passed, _ in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
