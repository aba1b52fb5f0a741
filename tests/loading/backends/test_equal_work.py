"""Every backend delivers the same ids in the same order, with the right frames."""

import numpy as np
import pytest
import torch

from harness import HarnessError
from tests.support.loading import CPU_BACKENDS, ids_of, real_ids, small_loader
from tests.support.videos import COLOUR, damage_frames, read_marks, write_video

ALL_BACKENDS = [*CPU_BACKENDS, pytest.param("dali_gpu", marks=[pytest.mark.dali, pytest.mark.gpu])]
DECODERS = {"torch_loader": "pyav", "dali_gpu": "nvdec"}


def assert_true_frames(loader, batches):
    """Assert that each clip shows the frames that its id stands for, and that padding is blank."""
    tags = {str(path): tag for tag, path in enumerate(loader.workload.files())}
    for batch in batches:
        for id_, clip in zip(batch["sample_id"], batch["video"].cpu(), strict=True):
            if id_ < 0:
                assert not clip.any()
            else:
                source = loader.describe(id_)
                expected = [(tags[source["path"]], number) for number in source["frames"]]
                assert [read_marks(frame) for frame in clip] == expected


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("codec", ["h264", "vp9"])
@pytest.mark.parametrize(
    "overrides",
    [
        ["sampler=chunked", "data.stride=2", "data.step=3"],
        pytest.param(["sampler=distributed", "data.dtype=float32"], marks=pytest.mark.slow),
        pytest.param(["sampler=sequential", "backend.workers=1"], marks=pytest.mark.slow),
    ],
    ids=lambda overrides: overrides[0],
)
def test_backends_agree(request, backend, codec, overrides):
    folder = request.getfixturevalue(codec)
    with small_loader(folder, *overrides, "backend.workers=0") as loader:
        expected = list(loader)
    with small_loader(folder, f"backend={backend}", *overrides) as loader:
        batches = list(loader)
        assert_true_frames(loader, batches)
        decoder = DECODERS.get(backend, "dali" if codec == "vp9" else "pyav")
        assert loader.notes.details["decoder"] == decoder
    assert ids_of(batches) == ids_of(expected)
    dtype = torch.float32 if "data.dtype=float32" in overrides else torch.uint8
    for batch, reference in zip(batches, expected, strict=True):
        assert batch["video"].shape == (len(batch["sample_id"]), 4, 32, 32, 3)
        assert batch["video"].dtype == dtype
        difference = (batch["video"].cpu().float() - reference["video"].float()).abs().mean()
        assert difference <= (0 if decoder == "pyav" else 3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_spawned_workers_deliver_the_same(h264, backend):
    spawned = f"backend={backend}", "backend.start_method=spawn", "backend.workers=1"
    with small_loader(h264, *spawned) as loader:
        batches = list(loader)
        assert_true_frames(loader, batches)
    assert sorted(real_ids(batches)) == list(range(62))


@pytest.mark.dali
@pytest.mark.parametrize(
    ("layout", "decoder"),
    [
        ({"times": [number * number // 9 + number for number in range(40)]}, "dali"),
        ({"times": list(range(250, 290))}, "dali"),
        ({"rotation": 90, "mirror": True}, "dali"),
        ({"codec": "mjpeg"}, "dali"),
        ({"colorspace": "bt709"}, "pyav"),
        ({"full_range": True}, "pyav"),
    ],
    ids=str,
)
def test_dali_cpu_decodes_only_what_it_gets_right(tmp_path, layout, decoder):
    write_video(tmp_path / "a.mp4", 40, **{"codec": "libvpx-vp9"} | layout)
    with small_loader(tmp_path, "backend=dali_cpu") as loader:
        batches = list(loader)
        assert loader.notes.details["decoder"] == decoder
        assert_true_frames(loader, batches)
    assert np.abs(batches[0]["video"][0, 0, 20, 16].numpy().astype(int) - COLOUR).max() <= 4


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9"])
def test_damage_found_while_reading_is_named_or_becomes_padding(tmp_path, backend, codec):
    write_video(tmp_path / "a.mp4", 120, codec=codec)
    damage_frames(write_video(tmp_path / "b.mp4", 120, tag=1, codec=codec), 82, 4)
    with small_loader(tmp_path, f"backend={backend}") as loader:
        with pytest.raises(HarnessError, match=r"(?s)b\.mp4.*on_error=skip"):
            list(loader)
    with small_loader(tmp_path, f"backend={backend}", "data.on_error=skip") as loader:
        batches = list(loader)
        assert_true_frames(loader, batches)
        assert len(batches) == len(loader) == 8
        assert list(loader.skipped) == [str(tmp_path / "b.mp4")]
        assert sorted([*real_ids(batches), *loader.batcher.failed]) == list(range(60))
        assert 0 < len(loader.batcher.failed) <= 15


@pytest.mark.dali
def test_dalis_reader_follows_a_plan_through_many_pipelines(vp9):
    overrides = "backend=dali_cpu", "backend.workers=1", "sampler=distributed", "data.step=2"
    with small_loader(vp9, *overrides) as loader:
        batches = list(loader)
        assert ids_of(batches) == [ids[ids >= 0].tolist() for ids in loader.batcher.planned(0, 0)]
        assert_true_frames(loader, batches)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["backend=dali_cpu"], marks=pytest.mark.dali),
        pytest.param(
            ["backend=dali_cpu", "data.stride=3", "data.step=2"],
            marks=[pytest.mark.dali, pytest.mark.slow],
        ),
        pytest.param(["backend=dali_gpu"], marks=[pytest.mark.dali, pytest.mark.gpu]),
        pytest.param(
            ["backend=dali_gpu", "data.dali_reader=video_resize"],
            marks=[pytest.mark.dali, pytest.mark.gpu],
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("stick", [False, True])
def test_native_shards_cover_each_epoch_once(vp9, overrides, stick):
    epochs = [[], []]
    for rank in range(3):
        native = "sampler=native", f"sampler.stick_to_shard={stick}", "batch_size=7", "padding=mask"
        with small_loader(vp9, *native, *overrides, rank=rank, world_size=3) as loader:
            for ids in epochs:
                batches = list(loader)
                assert len(batches) == len(loader)
                assert_true_frames(loader, batches)
                ids += real_ids(batches)
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(loader.workload.catalog.size))
    assert epochs[0] != epochs[1]
