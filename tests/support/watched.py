"""Results of watched runs, made from the stored sample with a timeline, lines and findings."""

import json

from harness.results.reading import read_result
from tests.support.results import SAMPLE

STORED = SAMPLE.with_name("watch-v1") / "result.json"
BATCH, STEPS = 32, 400
DECODE, FLIP = "image = decode(path, key='hunter2')", "image = flip(image)"


def write_watched(
    folder,
    wait_ms=30.0,
    step_ms=20.0,
    *,
    hour=1,
    command="python train.py",
    paces=(1,) * 60,
    lines=((19, 8.0, DECODE), (20, 1.0, FLIP)),
    findings=(),
    edit=None,
    **loader,
):
    """Write a run of two epochs whose steps take this long, and return its path.

    `paces` scales the rate in each slice of its timeline, `loader` changes its main loader, and
    `edit` is a function that changes the whole result.
    """
    result = json.loads(STORED.read_text("utf-8"))
    rate, share = 1000 * BATCH / (wait_ms + step_ms), wait_ms / (wait_ms + step_ms)
    seconds = STEPS * BATCH / rate
    result |= {"started": f"2026-12-31T{hour:02}:00:00+00:00", "cwd": "/project"}
    result["config"]["data"]["command"] = command
    result["metrics"] |= {"samples_per_s": {"mean": rate}, "utilization": 1 - share}
    trial = result["trials"][0]
    trial |= {"samples": STEPS * BATCH, "steps": STEPS, "seconds": seconds, "samples_per_s": rate}
    trial["ranks"][0] |= {"seconds": seconds, "lost_cpu_s": 0}
    trial["timeline"] = {
        "seconds": [seconds * (n + 1) / len(paces) for n in range(len(paces))],
        "samples_per_s": [rate * pace for pace in paces],
        "wait_ms": [wait_ms] * len(paces),
    }
    result["audit"]["not_checked"] = ["resume_mismatch"]
    result["audit"]["findings"] = [
        {"kind": kind, "message": "Shuffle with another seed in each epoch.", "severity": "warning"}
        for kind in findings
    ]
    result["details"]["batch_size"] = BATCH
    file = command.split()[1]
    result["details"]["watch"]["loaders"][0] |= {
        "samples_per_s": rate,
        "seconds": seconds,
        "wait_share": share,
        "step_ms": step_ms,
        "workers": 2,
        "lines": [
            {"file": file, "line": line, "ms": ms, "function": "__getitem__", "code": code}
            for line, ms, code in lines
        ],
        "transforms": [{"name": "decode", "ms": ms} for _, ms, _ in lines[:1]],
        "fields": [{"name": "0", "shape": [BATCH, 3], "dtype": "float32", "samples": 20}],
        **loader,
    }
    if edit:
        edit(result)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result.json").write_text(json.dumps(result))
    return folder / "result.json"


def watched(folder, *times, **changes):
    return read_result(write_watched(folder, *times, **changes))
