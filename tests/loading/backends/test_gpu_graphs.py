"""Checks of DALI's GPU graphs that need no GPU."""

import re

import av
import numpy as np
import pytest
import torch

from harness.config.compose import compose
from harness.loading.media.video_scale import plane_pixels
from harness.system.errors import UnsupportedError
from harness.system.progress import Progress
from tests.support.images import photos, write_files
from tests.support.mixes import chat, write_lines
from tests.support.videos import COLOUR, write_video

pytestmark = pytest.mark.dali
SHARDING = {"shard_id": 1, "num_shards": 2, "stick_to_shard": True, "pad_last_batch": True}


def graphs_for(folder, *overrides, sharded):
    config = compose([f"data.path={folder}", *overrides])
    return config.open_workload(Progress(), refresh=True).dali_graphs("gpu", sharded)


def checked_operators(define):
    """Return a graph's operators, asserting that it serializes and each exists on its device."""
    from nvidia.dali import backend

    from harness.loading.backends.dali.pipeline import define_pipeline

    registry = {
        "cpu": backend.RegisteredCPUOps(),
        "gpu": backend.RegisteredGPUOps(),
        "mixed": backend.RegisteredMixedOps(),
    }
    pipeline = define_pipeline(define, batch_size=4, num_threads=1, enable_checkpointing=True)
    assert pipeline.serialize()
    operators = {(op._op.schema.Name(), op._op.device) for op in pipeline._ops}
    for name, device in operators:
        assert name in registry[device], f"{name} has no {device} version"
    return operators


def test_the_check_catches_an_operator_on_the_wrong_device():
    from nvidia.dali import fn

    with pytest.raises(AssertionError, match="no gpu version"):
        checked_operators(lambda: fn.readers.file(files=["a"], device="gpu"))


def test_the_planned_graph(h264, tmp_path):
    graphs = graphs_for(h264, sharded=False)
    graph = graphs.planned([np.array([0, 1, 5]), np.array([13])], tmp_path)
    expected = {("experimental__readers__Video", "gpu"), ("Resize", "gpu")}
    assert checked_operators(graph.define) == expected
    assert (graph.samples, graphs.notes.details["decoder"]) == (4, "nvdec")
    assert not graphs.notes.warnings


@pytest.mark.parametrize(
    ("override", "operators"),
    [
        ("sampler=native", {"experimental__readers__Video", "Resize"}),
        ("experiment=bdd_reference", {"readers__VideoResize"}),
    ],
)
def test_the_sharded_graphs(h264, override, operators):
    graph = graphs_for(h264, override, sharded=True).sharded(SHARDING)
    assert checked_operators(graph.define) == {(name, "gpu") for name in operators}


@pytest.mark.parametrize("odd", [{"full_range": True}, {"times": list(range(-2, 6))}], ids=str)
def test_what_nvdec_may_get_wrong_is_left_to_pyav(tmp_path, odd):
    write_video(tmp_path / "odd.mp4", 8, **odd)
    assert "odd.mp4" in graphs_for(tmp_path, sharded=False)


def test_bt709_is_read_as_ycbcr_and_converted_by_its_own_matrix(tmp_path, monkeypatch):
    from nvidia.dali import fn, types

    planes = []
    for name, colorspace in (("a.mp4", None), ("b.mp4", "bt709")):
        with av.open(str(write_video(tmp_path / name, 4, colorspace=colorspace))) as container:
            frame = next(container.decode(video=0)).reformat(format="yuv444p")
        planes.append(np.dstack([plane_pixels(plane) for plane in frame.planes]))
    graphs, asked, reader = graphs_for(tmp_path, sharded=True), [], fn.experimental.readers.video
    monkeypatch.setattr(
        fn.experimental.readers, "video", lambda **given: asked.append(given) or reader(**given)
    )
    checked_operators(graphs.sharded(SHARDING).define)
    assert asked[0]["image_type"] == types.YCbCr
    video = torch.from_numpy(np.stack(planes)[:, None])
    block = graphs.block([video, torch.arange(2), torch.zeros(2, dtype=torch.int64)])
    assert np.abs(block.arrays["video"][:, 0, 40, 64].numpy().astype(int) - COLOUR).max() <= 3


def test_what_the_fused_reader_may_get_wrong_is_a_warning(tmp_path):
    write_video(tmp_path / "colour.mp4", 8, colorspace="bt709")
    write_video(tmp_path / "uneven.mp4", 8, times=[0, 1, 2, 7, 8, 9, 15, 16])
    write_video(tmp_path / "edited.mp4", 8, times=list(range(-2, 6)))
    warnings = graphs_for(tmp_path, "experiment=bdd_reference", sharded=True).notes.warnings
    for pattern in (r"colour\.mp4.*colours", r"uneven\.mp4.*variable", r"edited\.mp4.*hidden"):
        assert re.search(pattern, "\n".join(warnings))


def test_the_fused_reader_follows_no_plan(h264):
    with pytest.raises(UnsupportedError, match="sampler=native"):
        graphs_for(h264, "data.dali_reader=video_resize", sharded=False)


@pytest.mark.parametrize(("dtype", "expected"), [("float32", "FLOAT"), ("uint8", "UINT8")])
def test_the_fused_reader_gives_the_batchs_type(h264, monkeypatch, dtype, expected):
    from nvidia.dali import fn

    asked = []
    monkeypatch.setattr(fn.readers, "video_resize", lambda **given: asked.append(given) or ())
    graphs = graphs_for(h264, "experiment=bdd_reference", f"data.dtype={dtype}", sharded=True)
    graphs.sharded(SHARDING).define()
    assert asked[0]["dtype"].name == expected


def test_only_the_fused_reader_takes_mjpeg_on_a_gpu(tmp_path):
    write_video(tmp_path / "a.mp4", 8, codec="mjpeg")
    assert graphs_for(tmp_path, "experiment=bdd_reference", sharded=True).notes
    with pytest.raises(UnsupportedError, match=r"a\.mp4, are mjpeg.*torch_loader"):
        graphs_for(tmp_path, sharded=False)


def test_the_image_graph(tmp_path):
    config = compose(["data=zoe_mix", f"data.path={write_lines(tmp_path / 'a', [chat('a')])}"])
    stage = config.open_workload(Progress(), refresh=True).dali_stage("gpu")
    on_gpu = {(name, "gpu") for name in ("Resize", "Slice", "CropMirrorNormalize")}
    assert checked_operators(stage.define) >= {("decoders__Image", "mixed"), *on_gpu}


def test_the_image_folders_graphs(tmp_path):
    graphs = graphs_for(write_files(tmp_path, photos(4)), "data=image_folder", sharded=True)
    expected = {("readers__File", "cpu"), ("decoders__Image", "mixed"), ("Resize", "gpu")}
    assert checked_operators(graphs.planned([np.arange(3)], tmp_path).define) == expected
    assert checked_operators(graphs.sharded(SHARDING).define) == expected
