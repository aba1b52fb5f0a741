"""What DALI's reader reads when it follows a plan, on which threads, and who is blamed."""

from pathlib import Path

import numpy as np
import pytest
import torch

from harness import HarnessError
from harness.config.compose import compose
from harness.loading.backends.interface import Resources
from harness.loading.plan import Chunk
from harness.system.errors import UnsupportedError
from harness.system.progress import Progress
from tests.support.loading import small_loader
from tests.support.videos import damage_frames, write_long_video, write_video

pytestmark = pytest.mark.dali
CPU = torch.device("cpu")


def bytes_read(by="self"):
    return int(Path(f"/proc/{by}/io").read_text().split()[1])


def workload_of(folder):
    return compose([f"data.path={folder}", "data.size=32"]).open_workload(Progress(), refresh=True)


def gpu_reader(folder, *overrides):
    """Return dali_gpu's backend, which needs no GPU until it is asked for a block."""
    from harness.loading.backends.dali.planned_reader import PlannedReader

    config, workload = compose(["backend=dali_gpu", *overrides]).backend, workload_of(folder)
    resources = Resources(torch.device("cuda", 0), config.workers or 16, 1, 4, 1)
    return PlannedReader(config, workload.dali_graphs("gpu", False), workload, resources)


@pytest.mark.slow
def test_each_file_is_indexed_only_once(tmp_path):
    size = sum(write_long_video(tmp_path / f"{n}.mp4", 10, 15_000).stat().st_size for n in range(2))
    with small_loader(tmp_path, "backend=dali_cpu", "backend.workers=1") as loader:
        for limit in (3, 2):
            before = bytes_read()
            list(loader)
            assert size <= bytes_read() - before <= limit * size


def test_no_thread_of_pythons_reads_the_files(tmp_path):
    from harness.loading.backends.dali.planned_reader import Lane

    size = write_long_video(tmp_path / "data/a.mp4", 4, 15_000).stat().st_size
    graph = (
        workload_of(tmp_path / "data").dali_graphs("cpu", False).planned([np.arange(6)], tmp_path)
    )
    by_process, by_thread = bytes_read(), bytes_read("thread-self")
    lane = Lane(graph, None, output_size=4, threads=1, ahead=3)
    assert [lane.next_tensors(CPU, False)[2][0].item() for _ in range(2)] == [0, 16]
    assert bytes_read("thread-self") - by_thread < size / 2
    assert bytes_read() - by_process >= size
    with pytest.raises(StopIteration):  # it does not go round to its first samples again
        lane.next_tensors(CPU, False)


@pytest.mark.parametrize(("workers", "pipelines"), [("null", 7), ("12", 12)])
def test_only_the_default_number_of_pipelines_is_capped(h264, workers, pipelines):
    reader = gpu_reader(h264, f"backend.workers={workers}")
    assert reader.notes.details["dali_pipelines"] == pipelines


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="this machine has a driver")
def test_a_missing_driver_is_no_bad_file(h264):
    with pytest.raises(UnsupportedError, match="driver is missing"):
        next(gpu_reader(h264).blocks(iter([Chunk(np.arange(2))])))


def failing_with(monkeypatch, error):
    from harness.loading.backends.dali import planned_reader

    def fail(*arguments):
        raise error

    monkeypatch.setattr(planned_reader, "Lane", fail)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (RuntimeError("dlopen libnvcuvid.so failed!"), "NVIDIA_DRIVER_CAPABILITIES"),
        (RuntimeError("CUDA driver API error CUDA_ERROR_OUT_OF_MEMORY (2)"), "Lower batch_size"),
        (MemoryError("Can't allocate 4096 bytes on device 0."), "Lower batch_size"),
    ],
)
def test_a_fault_of_the_machine_is_never_skipped(vp9, monkeypatch, error, remedy):
    failing_with(monkeypatch, error)
    with small_loader(vp9, "backend=dali_cpu", "data.on_error=skip") as loader:
        with pytest.raises(HarnessError, match=remedy):
            list(loader)
        assert not loader.skipped


def test_a_gpu_blames_only_a_file_that_the_cpu_cannot_decode_either(tmp_path, monkeypatch):
    damage_frames(write_video(tmp_path / "a.mp4", 120), 82, 4)
    failing_with(monkeypatch, RuntimeError("no decoder"))
    reader = gpu_reader(tmp_path)
    assert list(next(reader.blocks(iter([Chunk(np.arange(20, 22))]))).failures) == [20, 21]
    with pytest.raises(UnsupportedError, match=r"This GPU can't decode .*a\.mp4, though the CPU"):
        next(reader.blocks(iter([Chunk(np.arange(2))])))
