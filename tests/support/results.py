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
    return _write_changed(folder, result, changes)


def _write_changed(folder, result, changes):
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


def write_job(folder, rates, backend="torch_loader", workers=1, **changes):
    """Write one job of a sweep whose jobs took turns. The sweep's folder is the one above it."""
    job = {
        "overrides": ["data.path='/videos'", f"backend={backend}", f"backend.workers={workers}"],
        "config__backend__name": backend,
        "config__backend__workers": workers,
        "details__workers": workers,
        "details__sweep": {"name": "/".join(folder.parts[-3:-1]), "label": ""},
    }
    return write_result(folder, rates=rates, rounds=list(range(len(rates))), **job | changes)


def diagnosed(**stage_ms):
    """Return the changes that give a result these stage times. The longest is its bottleneck."""
    slowest = max(stage_ms, key=stage_ms.get)
    diagnosis = {
        "evidence": f"{slowest} takes {stage_ms[slowest]:.1f} ms of each sample.",
        "advice": "Add workers.",
        "stage_ms": stage_ms,
        "workers_busy": 0.97,
        "cores_used": 1.9,
        "cores_per_gpu": None,
    }
    return {"details__bottleneck": slowest, "details__diagnosis": diagnosis}


def with_causes(folder="/home/ada/project", code="image = Image.open(path).convert('RGB')"):
    """Return the changes that give a result slow lines, transforms and three causes."""
    file = f"{folder}/pictures.py"
    lines = [(31, 60, code), (33, 35, "return self.transform(image)"), (30, 5, "path = paths[i]")]
    transforms = [
        {"name": "decode", "ms": 58, "size_out": "12000×3000"},
        {"name": "Unblur", "ms": 30, "size_in": "12000×3000", "size_out": "float32[3, 224, 224]"},
        {"name": "read", "ms": 2},
    ]
    cure = "Your files may have come from the page cache."  # any wording of ours
    causes = [
        {
            "cause": "large_images",
            "message": f"Unblur ({file}:31): 12000×3000, 60.0 ms, 2.5×. {cure}",
            "gain": 2.5,
            "cure": cure,
            "place": f"{file}:31",
            "code": 'DataLoader(..., num_workers=4, "cpu")',
        },
        {"cause": "few_workers", "message": "num_workers=2", "gain": 1.8, "cure": "num_workers=2"},
        {"cause": "slow_code", "message": "Unblur", "gain": None, "cure": "Unblur"},
    ]
    return diagnosed(decode=60, transform=40) | {
        "details__lines": [
            {"file": file, "line": line, "ms": ms, "function": "__getitem__", "code": text}
            for line, ms, text in lines
        ],
        "details__transforms": transforms,
        "details__causes": causes,
    }


FAILED_AUDIT = {
    "audit__verdict": "fail",
    "audit__findings": [{"kind": "duplicated", "message": "96 deliveries repeated a sample."}],
}


def write_layouts(folder):
    """Write a sweep over three layouts, of which `raw` is the fastest and `h264` the smallest."""
    layouts = [("source", 50, 29e6, 0, None), ("h264", 400, 2e6, 9, 33.7)]
    layouts += [("raw", 800, 600e6, 12, None)]
    for number, (name, rate, size, build_s, psnr_db) in enumerate(layouts):
        layout = {"name": name, "bytes": size, "source_bytes": 29e6, "build_s": build_s}
        write_job(
            folder / str(number),
            [0.99 * rate, rate, 1.01 * rate],
            config__data__layout=name,
            details__layout=layout | {"psnr_db": psnr_db, "folder": "/copy" if build_s else None},
            metrics__peak_pss_mb=500 + 5 * number,
            metrics__cpu_ms_per_sample=10 + number,
        )
    return folder


def write_watched(folder, script, wait_share, **changes):
    """Write the result of a watched job. `changes` replace its top-level keys."""
    result = json.loads((SAMPLE.with_name("watch-v1") / "result.json").read_text("utf-8"))
    result["config"]["data"]["command"] = f"python {script}"
    result["metrics"]["utilization"] = 1 - wait_share
    result["details"]["watch"]["loaders"][0]["wait_share"] = wait_share
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result.json").write_text(json.dumps(result | changes))
    return folder / "result.json"


def write_watched_jobs(folder):
    """Write three watched jobs. The one that waited most crashed."""
    write_watched(folder / "a", "fed.py", 0.01)
    write_watched(folder / "b", "slow.py", 0.4)
    error = "The command exited with status 1."
    write_watched(folder / "c", "crashes.py", 0.78, status="failed", error=error)
    return folder


def write_mixed(folder):
    """Write a folder as an engineer might have after a week.

    `sweep` is a sweep in turns over videos, with a failed audit and a failed run. `loaders` sweeps
    over two loaders of a user's, and `nightly` repeats one setting on images on four days.
    """
    jobs = [
        ("torch_loader", 1, [61, 64, 58]),
        ("torch_loader", 2, [118, 121, 110]),
        ("torch_loader", 4, [205, 224, 196]),
        ("dali_cpu", 1, [74, 79, 72]),
        ("dali_cpu", 2, [141, 152, 135]),
        ("dali_cpu", 4, [221, 226, 208]),
    ]
    for number, (backend, workers, rates) in enumerate(jobs):
        decode_ms = 11.0 if backend == "torch_loader" else 8.0
        write_job(
            folder / "sweep" / str(number),
            rates,
            backend,
            workers,
            metrics__peak_pss_mb=300 + 120 * workers + 900 / decode_ms,
            metrics__cpu_ms_per_sample=decode_ms + 5 + workers,
            metrics__wait_p50_ms=32_000 / rates[0],
            metrics__wait_p99_ms=70_000 / rates[1],
            **diagnosed(read=0.8 * workers, decode=decode_ms, transform=2.5, collate=0.6),
        )
    write_job(folder / "sweep/6", [880, 910, 905], workers=8, **FAILED_AUDIT)
    error = "backend=dali_gpu needs a GPU, and this machine has none. Use backend=dali_cpu."
    write_job(folder / "sweep/7", [1], "dali_gpu", status="unsupported", error=error)

    for number, (name, rates) in enumerate(
        {"waits": [259, 200, 379], "spins": [51, 50, 46]}.items()
    ):
        target = f"/home/ada/projects/a-long-name-for-a-project/experiments/loaders/a.py:{name}"
        write_job(
            folder / "loaders" / str(number),
            rates,
            overrides=["data=custom", f"data.target={target}"],
            config__data={"name": "custom", "target": target},
            config__backend__workers=None,
            details__as_is=True,
            details__loader="DataLoader",
            details__batch_size=4,
            details__sample_unit="samples",
            details__data_fingerprint=None,
        )

    for day, rate in enumerate([1480, 1510, 1495, 1120], 21):
        write_result(
            folder / "nightly" / f"12-{day}",
            rate=rate,
            margin=0.05,
            started=f"2026-12-{day}T02:00:00+00:00",
            overrides=["data=image_folder", "data.path='/images'"],
            config__data={"name": "image_folder", "path": "/images"},
            details__sweep=None,
            details__sample_unit="images",
            details__data_fingerprint="images",
            **diagnosed(read=1000 / rate - 0.3, decode=0.2, transform=0.1),
        )
    return folder


def write_slow_job(folder, **changes):
    """Write a watched job on two ranks that has slow code, a stall and two findings."""
    result = json.loads(SAMPLE.with_name("watch-v1").joinpath("result.json").read_text("utf-8"))
    watch, trial = result["details"]["watch"], result["trials"][0]
    (main,) = (loader for loader in watch["loaders"] if loader["number"] == watch["main"])
    stall = {"at_s": 20, "time": "", "seconds": 10, "lost_s": 9, "rank": 1, "ranks": 1}
    main |= {"wait_share": 0.78, "step_ms": 20, "stalls": [stall]}
    trial["timeline"] = {
        "seconds": [10, 20, 30, 40],
        "samples_per_s": [100, 100, 10, 100],
        "wait_ms": [5, 5, 300, 5],
        "rank_waits": [
            {"first_rank": rank, "last_rank": rank, "shares": [0, 0, rank, 0]} for rank in (0, 1)
        ],
    }
    calls = [(0, "__getitem__", 31, 60), (1, "convert", None, 45), (0, "__getitem__", 33, 40)]
    fix = "Your files may have come from the page cache."  # any wording of ours
    changes = {
        **with_causes(),
        "metrics__utilization": 0.22,
        "config__data__command": "python train.py --name first",
        "audit__verdict": "pass",
        "audit__findings": [
            {"kind": kind, "severity": "warning", "message": fix}
            for kind in ("same_order_every_epoch", "same_random_across_workers")
        ],
        "details__call_tree": [
            {"depth": depth, "function": function, "file": "pictures.py", "line": line, "ms": ms}
            for depth, function, line, ms in calls
        ],
        "details__fields": [
            {"name": "image", "shape": [4, 3, 8, 8], "dtype": "uint8", "samples": 4}
        ],
    } | changes
    return _write_changed(folder, result, changes)
