"""What `task=watch` costs a training loop, how well it measures a wait, and how it scales."""

import gc
import json
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rig import Claim, alternate, in_fresh_process, peak_bytes

STEP_S = 0.02
SHORT_STEP_S = 0.01
RANKS, SAMPLES, BATCH_SIZE = 1024, 10_000_000, 32  # each of two epochs has all the samples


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


def record_ranks(folder, is_sharded):
    """Watch one real rank, and write its files for all ranks, each with its own indices."""
    import numpy as np
    from torch.utils.data import DataLoader, DistributedSampler

    from harness.adapters.observing import observe_new_loaders
    from harness.system import usage
    from harness.tasks.watch import files
    from harness.tasks.watch.sources import Sources
    from harness.tasks.watch.watcher import Watcher

    steps = SAMPLES // RANKS // BATCH_SIZE
    data, own = range(steps * BATCH_SIZE), folder / "one rank"
    own.mkdir()
    sampler = DistributedSampler(data, 1, 0)
    usage.start_timing()
    sources = Sources(files.Instructions(str(own), None, None, None, None))
    observe_new_loaders(Watcher(sources))
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    for _ in range(files.AUDITED_EPOCHS):
        for _ in DataLoader(data, BATCH_SIZE, sampler=sampler, collate_fn=len, **workers):
            time.sleep(0.001)
    sources.recording._finish()
    (process,) = files.read_figures(own, 0)
    others = {
        path.name.removeprefix(process.name): path.read_bytes()
        for path in own.glob(f"{process.name}.*")
        if path.suffix not in (".json", ".indices")
    }
    rng = np.random.default_rng(0)
    orders = [rng.permutation(len(data) * RANKS) for _ in range(files.AUDITED_EPOCHS)]
    for rank in range(RANKS):
        process.name, process.host = f"rank-{rank}", f"node-{rank // 8}"
        process.rank, process.world_size = rank, RANKS
        process.loaders[0].traits |= {
            "size": len(data) * RANKS,
            "replica": (rank * is_sharded, RANKS),
        }
        files.write_figures(folder, process.name, files.as_json(process))
        for ending, content in others.items():
            (folder / f"{process.name}{ending}").write_bytes(content)
        for epoch, order in enumerate(orders):
            indices = order[rank * is_sharded :: RANKS].reshape(steps, BATCH_SIZE)
            rows = np.column_stack([np.arange(steps) % 2, np.full(steps, BATCH_SIZE), indices])
            rows.tofile(files.indices_path(folder, process.name, 0, epoch))


def conclude(folder):
    """Make the result, trace and page. Return the verdict, the seconds and the peak GB."""
    from harness.config.secrets import without_secrets
    from harness.report.job_page import write_job_page
    from harness.results.result import Result
    from harness.tasks.watch.figures import add_figures, write_trace
    from harness.tasks.watch.files import read_figures

    began, result = time.perf_counter(), Result(task="watch")
    processes = read_figures(folder, 0)
    add_figures(result, processes, folder)
    write_trace(processes, folder, folder / "trace.json")
    write_job_page(without_secrets(result), folder, folder / "report.html")
    without_secrets(result).write(folder)
    assert [loader.ranks for loader in result.details.watch.loaders] == [RANKS]
    return result.audit.verdict, time.perf_counter() - began, peak_bytes() / 1e9


def many_ranks():
    for is_sharded, job in ((True, "a sound job"), (False, "ranks that all read one shard")):
        with tempfile.TemporaryDirectory() as folder:
            in_fresh_process(record_ranks, Path(folder), is_sharded)
            verdict, seconds, peak_gb = in_fresh_process(conclude, Path(folder))
        assert verdict == ("pass" if is_sharded else "fail"), verdict
        yield Claim(f"seconds to the result of {RANKS:,} ranks ({job})", seconds, at_most=30)
        yield Claim(f"GB for the result of {RANKS:,} ranks ({job})", peak_gb, at_most=1)


def train_and_validate(kind, steps):
    """The script: a few steps on 10 million samples, of which 1,000 are also for validation."""
    import torch
    from torch.utils.data import DataLoader, Subset

    class Files:
        def __init__(self, numbers):
            self.files = [f"/data/{number}.jpg" for number in numbers]

        def __len__(self):
            return len(self.files)

        def __getitem__(self, index):
            return len(self.files[index])

    parts = range(SAMPLES), range(SAMPLES - 1000, SAMPLES + 1000)
    whole = range(SAMPLES + 1000)
    training, validation = (Files(p) if kind == "files" else Subset(whole, list(p)) for p in parts)
    gc.collect()  # or the first allocations would walk the new lists
    batches = iter(DataLoader(training, BATCH_SIZE))
    next(batches)
    began = time.perf_counter()
    for _ in zip(range(steps), batches, strict=False):
        time.sleep(STEP_S)
    ms = 1000 * (time.perf_counter() - began) / steps
    with torch.no_grad():
        for _ in DataLoader(validation, BATCH_SIZE):
            pass
    print(json.dumps({"ms": ms, "mb": peak_bytes() / 1e6, "ended": time.time()}))


def overlap_of(folder):
    """Return the shared samples in a job's files, and the peak MB of the process that judged."""
    from harness.results.result import Result
    from harness.tasks.watch.figures import add_figures
    from harness.tasks.watch.files import read_figures

    files, result = next(folder.rglob("*.keys")).parent, Result(task="watch")
    add_figures(result, read_figures(files, 0), files)
    counts = [each.count for each in result.audit.findings if each.kind == "split_overlap"]
    return counts, peak_bytes() / 1e6


def overlap(steps=1000):
    for kind in ("indices", "files"):
        plain, _ = run((kind, steps), watched=False)
        with tempfile.TemporaryDirectory() as folder:
            script = (
                f"from benchmarks.watch import watch_in; watch_in({folder!r}, {kind!r}, {steps})"
            )
            done = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
            watched = json.loads(done.stdout)
            exit_s = time.time() - watched["ended"]
            counts, judging_mb = in_fresh_process(overlap_of, Path(folder))
        assert counts == [1000], counts
        what = f"overlap in {SAMPLES:,} samples (by {kind})"
        mb = judging_mb + max(0, watched["mb"] - plain["mb"])
        yield Claim(f"MB to find {what}, in the job and the judge together", mb, at_most=500)
        share = watched["ms"] / plain["ms"] - 1
        yield Claim(f"share of a 20 ms step that watching adds, with {what}", share, at_most=0.01)
        yield Claim(f"seconds for the job to exit, with {what}", exit_s, at_most=15)


def watch_in(folder, kind, steps):
    """Run the script under a watcher that leaves its files in the folder."""
    from harness.adapters.observing import observe_new_loaders
    from harness.system import usage
    from harness.tasks.watch.files import Instructions
    from harness.tasks.watch.sources import Sources
    from harness.tasks.watch.watcher import Watcher

    usage.start_timing()
    observe_new_loaders(Watcher(Sources(Instructions(folder, None, None, None, None))))
    train_and_validate(kind, steps)


def cost():
    for workers in (0, 1):
        added = added_ms(workers, 10_000, 0, 0)
        yield Claim(f"ms that watching adds to a batch ({workers} workers)", added, at_most=0.15)
    share = added_ms(2, 400, SHORT_STEP_S, 0) / (1000 * SHORT_STEP_S)
    yield Claim("share of a 10 ms step that watching adds, in the first epoch", share, at_most=0.01)


def accuracy():
    for workers, read_s in ((0, 0.002), (2, 0.008)):
        printed, result = run((workers, 150, STEP_S, read_s), watched=True)
        error = abs(1 - result["metrics"]["utilization"] - printed["wait_share"])
        what = f"error in a wait of {printed['wait_share']:.0%} ({workers} workers), in points"
        yield Claim(what, 100 * error, at_most=3)


PARTS = {"cost": cost, "accuracy": accuracy, "many_ranks": many_ranks, "overlap": overlap}


def claims():
    for part in PARTS.values():
        yield from part()


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    (train_and_validate if isinstance(given[0], str) else train)(*given)
