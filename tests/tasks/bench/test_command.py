"""`task=bench` through the real command."""

import math
import shutil
import statistics
import sys

import pytest

from tests.support.command import ONE_EPOCH, QUICK, run, with_startup_code
from tests.support.videos import damage_frames, write_video


def test_a_window_with_repeats_and_a_paced_consumer(tmp_path, h264):
    window = "measure.seconds=0.3", "measure.repeats=2", "measure.step_ms=5"
    command = run(tmp_path, f"data.path={h264}", *QUICK, *window)
    result = command.result
    assert (result["schema"], result["status"], result["error"]) == (1, "ok", None)
    metrics = result["metrics"]
    rates = [trial["samples"] / trial["seconds"] for trial in result["trials"]]
    assert metrics["samples_per_s"]["mean"] == pytest.approx(sum(rates) / 2)
    # Student's t with one degree of freedom
    factor = math.exp(12.7062 * abs(math.log(rates[0] / rates[1])) / 2)
    bounds = metrics["samples_per_s"]["low"], metrics["samples_per_s"]["high"]
    assert bounds == pytest.approx((sum(rates) / 2 / factor, sum(rates) / 2 * factor), rel=1e-3)
    for trial in result["trials"]:
        assert trial["seconds"] >= 0.3
        assert trial["ranks"][0]["step_s"] >= 0.005 * trial["steps"]
    ranks = [trial["ranks"][0] for trial in result["trials"]]
    shares = [rank["step_s"] / rank["step_slowdown"] / rank["seconds"] for rank in ranks]
    assert metrics["utilization"] == pytest.approx(statistics.median(shares))
    for key in ("init_s", "first_batch_s", "epoch_s", "wait_p99_ms", "cpu_ms_per_sample"):
        assert metrics[key] > 0
    if sys.platform == "linux":
        assert metrics["peak_pss_mb"] > 50
    counts = {"expected": 62, "delivered": 62, "missing": 0, "duplicated": 0, "padded": 2}
    assert "resume_mismatch" in result["audit"].pop("not_checked")
    assert result["audit"] == {"verdict": "pass", **counts, "skipped": 0, "findings": []}
    assert (result["config"]["data"]["path"], result["env"]["world_size"]) == (str(h264), 1)
    for text in ("clips/s (95% interval", "pass: 62 of 62", "says nothing about storage"):
        assert text in command.output


@pytest.mark.dali
@pytest.mark.slow
def test_dali_cpu_on_a_cold_subset(tmp_path, h264):
    overrides = "backend=dali_cpu", "measure.cache=cold", "data.limit=2"
    command = run(tmp_path, f"data.path={h264}", *ONE_EPOCH, *overrides)
    details, metrics = command.result["details"], command.result["metrics"]
    assert (details["decoder"], details["files"], details["limit"]) == ("pyav", 2, 2)
    # Whether eviction works depends on the file system, but the run must say if it did not.
    assert details["cache"]["mode"] == "cold"
    warned = any("was not cold" in text for text in command.result["warnings"])
    assert warned == (details["cache"]["resident_share"] >= 0.1)
    assert (metrics["samples_per_s"]["low"], metrics["utilization"]) == (None, None)
    assert "subset: data.limit=2 of 4 files" in command.output


@pytest.mark.dali
@pytest.mark.slow
def test_the_native_sampler(tmp_path, vp9):
    result = run(
        tmp_path, f"data.path={vp9}", *ONE_EPOCH, "backend=dali_cpu", "sampler=native"
    ).result
    assert (result["details"]["decoder"], result["audit"]["verdict"]) == ("dali", "pass")


@pytest.mark.dali
@pytest.mark.gpu
def test_the_reference_experiment(tmp_path, h264):
    result = run(tmp_path, f"data.path={h264}", "experiment=bdd_reference").result
    assert (result["details"]["decoder"], result["audit"]["verdict"]) == ("nvdec", "pass")


@pytest.mark.slow
def test_generated_samples_are_marked_as_such(tmp_path):
    command = run(tmp_path, *ONE_EPOCH, "data.limit=1")
    assert command.result["details"]["sample_data"] is True
    assert command.result["audit"]["delivered"] == 30
    assert "generated sample data" in command.output


@pytest.mark.slow
def test_a_window_in_a_long_epoch_is_a_partial_audit(tmp_path):
    first = write_video(tmp_path / "videos/0.mov", 250)
    for number in range(1, 40):
        shutil.copy(first, first.with_name(f"{number}.mov"))
    overrides = "data.step=1", "measure.seconds=0.01", "sampler.interleave=1"
    result = run(tmp_path, f"data.path={first.parent}", *QUICK, *overrides).result
    assert (result["audit"]["verdict"], result["audit"]["missing"]) == ("partial", 0)
    assert result["metrics"]["epoch_s"] is None


@pytest.mark.slow
def test_a_sampler_that_repeats_samples_fails_the_audit(tmp_path, h264):
    code = """
from harness.loading.samplers import chunked
chunked.Chunked._chunk_order = lambda self, sources, epoch: 0 * sources
"""
    env = with_startup_code(tmp_path, code)
    overrides = *ONE_EPOCH, "sampler.interleave=1", "batch_size=1", "data.step=40"
    command = run(tmp_path, f"data.path={h264}", *overrides, env=env, expect=3)
    assert command.result["audit"]["duplicated"] > 0
    assert "FAIL" in command.output


@pytest.mark.slow
def test_bad_files_are_named_or_skipped_and_listed(tmp_path, h264):
    videos = shutil.copytree(h264, tmp_path / "videos")
    cut = videos / "[red]cut\x1b[2J.mov"
    cut.write_bytes((videos / "a.mov").read_bytes()[:1500])
    damage_frames(videos / "deep/c.mov", 82, 4)
    command = run(tmp_path, f"data.path={videos}", *ONE_EPOCH, expect=2)
    assert command.result["status"] == "failed"
    assert r"[red]cut\x1b[2J.mov: is cut short" in command.output
    assert "data.on_error=skip" in command.output

    command = run(tmp_path, f"data.path={videos}", *ONE_EPOCH, "data.on_error=skip")
    assert set(command.result["details"]["skipped_files"]) == {str(cut), str(videos / "deep/c.mov")}
    audit = command.result["audit"]
    assert (audit["verdict"], audit["delivered"], audit["skipped"]) == ("pass", 54, 8)
    assert "deep/c.mov" in command.output


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing", "No such file"), pytest.param("empty", "holds no .mov", marks=pytest.mark.slow)],
)
def test_a_folder_without_videos(tmp_path, name, cause):
    (tmp_path / "empty").mkdir()
    command = run(tmp_path, f"data.path={tmp_path / name}", expect=2)
    assert f"{tmp_path / name}" in command.result["error"]
    assert cause in command.output


@pytest.mark.parametrize(
    "override",
    ["backend=dali_gpu", pytest.param("experiment=bdd_reference", marks=pytest.mark.slow)],
)
def test_dali_gpu_without_a_gpu(tmp_path, override):
    command = run(
        tmp_path,
        override,
        f"cache_dir={tmp_path / 'cache'}",
        expect=2,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    assert command.result["status"] == "unsupported"
    if sys.platform == "linux":
        assert "backend=dali_cpu" in command.output
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_without_the_calls_that_only_linux_has(tmp_path, h264):
    code = """
import os, faulthandler, psutil
del os.sched_getaffinity, os.posix_fadvise, os.memfd_create, os.killpg, faulthandler.register
from harness.system import processes
processes.memory_bytes.__defaults__ = (processes.Path("/no/proc"),)
"""
    overrides = *ONE_EPOCH, "backend.start_method=spawn"
    result = run(
        tmp_path, f"data.path={h264}", *overrides, env=with_startup_code(tmp_path, code), fresh=True
    ).result
    assert (result["audit"]["verdict"], result["metrics"]["peak_pss_mb"]) == ("pass", None)
