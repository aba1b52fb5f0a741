import io

import numpy as np
import pytest
from PIL import Image

from harness.results.record import Result
from harness.results.statistics import summarise
from harness.tasks.bench.caveats import caveats
from harness.tasks.bench.diagnosis import diagnose
from tests.support.command import run
from tests.support.images import write_files
from tests.support.ranks import LOADERS, bench, custom

SLOW = LOADERS.with_name("slow_loaders.py")


def diagnosed(*overrides, ranks=1):
    report = bench(*overrides, "measure.seconds=0.5", ranks=ranks)
    name = "custom" if "data=custom" in overrides else "built in"
    result = Result(
        config={"data": {"name": name}}, trials=[report.trial], metrics=summarise([report.trial])
    )
    result.add(report.notes | caveats(result.trials))
    return diagnose(result).details


@pytest.mark.parametrize(
    ("target", "ranks", "expected"),
    [
        (custom(f"{SLOW}:loader", wait_s=0.01), 1, "read"),
        (custom(f"{SLOW}:loader", spin_s=0.005, workers=6), 1, "transform"),
        (custom(f"{SLOW}:loader", spin_s=0.005, workers=0), 1, "transform"),
        (custom(f"{SLOW}:loader", collate_s=0.05), 1, "collate"),
        (custom(f"{SLOW}:loader", start_s=0.5, size=16), 1, "startup"),
        (custom(f"{SLOW}:loader", wait_s=0.01, collate_s=0.04), 1, "unknown"),
        (custom(f"{SLOW}:loader", f"measure.step={SLOW}:step", workers=0), 1, "none"),
        (custom(f"{SLOW}:loader", wait_s=0.01), 2, "read"),
        (custom(f"{SLOW}:stalling"), 1, "read"),
        (custom(f"{SLOW}:one_slow_rank"), 2, "straggler"),
        (custom(f"{SLOW}:Slow", "batch_size=4", wait_s=0.01), 1, "read"),
        (custom(f"{SLOW}:opaque", wait_s=0.02), 1, "read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_planted_bottleneck_is_named(target, ranks, expected):
    details = diagnosed(*target, ranks=ranks)
    assert details["bottleneck"] == expected, details
    assert details["diagnosis"]["evidence"] and details["diagnosis"]["advice"]


@pytest.mark.parametrize(
    "way",
    [
        "backend=torch_loader",
        pytest.param("backend=dali_cpu", marks=pytest.mark.dali),
        pytest.param("backend=dali_cpu data.dali_reader=external", marks=pytest.mark.dali),
    ],
)
def test_a_costly_decode_is_named(tmp_path, way):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8))
    noise.save(file := io.BytesIO(), "JPEG", quality=100, subsampling=0)
    write_files(tmp_path, {f"{number}.jpg": file.getvalue() for number in range(120)})
    options = "data=image_folder", f"data.path={tmp_path}", "data.size=32", "batch_size=2"
    details = diagnosed(*options, *way.split(), "measure.epochs=1")
    assert details["bottleneck"] == "decode", details
    assert {"read", "decode", "collate"} <= details["diagnosis"]["stage_ms"].keys()


def test_the_command_profiles_and_counts_the_cores_for_a_step(tmp_path):
    options = "profile=true", "measure.step_ms=20", "measure.seconds=0.5", "measure.repeats=1"
    command = run(tmp_path, *custom(f"{SLOW}:loader", *options, spin_s=0.02, workers=1))
    details = command.result["details"]
    assert (details["bottleneck"], len(command.result["trials"])) == ("transform", 1)
    assert details["profile"][0]["function"].startswith("spin (support/slow_loaders.py")
    assert "cores for each GPU" in command.output and "spin (" in command.output
    rank = command.result["trials"][0]["ranks"][0]
    assert details["diagnosis"]["cores_per_gpu"] == pytest.approx(rank["cpu_s"] / rank["step_s"])
