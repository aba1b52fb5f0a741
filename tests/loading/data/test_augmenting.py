"""Random clips, crops, flips and transforms follow from the seed, the epoch and the sample."""

import av
import numpy as np
import pytest
import torch
from PIL import Image

from harness import HarnessError
from harness.loading.media.view import write_display_matrix
from tests.support.images import photos, write_files
from tests.support.loading import CPU_BACKENDS, small_loader
from tests.support.ranks import LOADERS
from tests.support.videos import read_marks, write_video

TRAINING = LOADERS.with_name("training.py")
INLINE = "backend.workers=0"


def by_id(loader, field):
    return {
        id_: value
        for batch in loader
        for id_, value in zip(batch["sample_id"].tolist(), batch[field], strict=True)
        if id_ >= 0
    }


def shown_and_described(loader):
    for id_, clip in by_id(loader, "video").items():
        yield [read_marks(frame)[1] for frame in clip], loader.describe(id_)["frames"]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_random_clips_are_the_frames_that_describe_names(vp9, backend):
    options = "data.clips_per_video=3", "data.stride=2", f"backend={backend}"
    with small_loader(vp9, *options) as loader:
        assert loader.notes.details["decoder"] == ("dali" if backend == "dali_cpu" else "pyav")
        epochs = [sorted(shown_and_described(loader)) for _ in range(2)]
    assert len(epochs[0]) == 12 and epochs[0] != epochs[1]
    assert all(shown == described for epoch in epochs for shown, described in epoch)


@pytest.mark.parametrize(
    ("frames", "times", "expected"),
    [
        (30, None, [[0, 3, 6, 9], [12, 15, 18, 21]]),
        (5, None, [[0, 3, 4, 4]]),
        (8, [0, 1, 2, 3, 4, 8, 9, 12], [[0, 3, 4, 6]]),
    ],
    ids=["constant rate", "too short", "variable rate"],
)
def test_frames_are_taken_by_time(tmp_path, frames, times, expected):
    write_video(tmp_path / "a.mp4", frames, times=times)
    with small_loader(tmp_path, "data.fps=10", "sampler=sequential", INLINE) as loader:
        assert list(shown_and_described(loader)) == [(clip, clip) for clip in expected]
        assert loader.notes.details["files_too_short"] == (frames == 5)


def disc(height, width):
    """Draw a white disc on a picture whose red rises to the right, and whose green rises down."""
    rows, columns = np.indices((height, width))
    picture = np.dstack([columns * 160 // width, rows * 160 // height, 0 * rows]).astype(np.uint8)
    picture[np.hypot(rows - height / 2, columns - width / 2) < min(height, width) / 8] = 255
    return picture


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    folder, picture = tmp_path_factory.mktemp("discs"), disc(480, 720)
    for turns in range(4):
        path, stored = folder / f"{turns}.mp4", np.ascontiguousarray(np.rot90(picture, -turns))
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libvpx-vp9", 30, options={"deadline": "realtime"})
            stream.height, stream.width = stored.shape[:2]
            for _ in range(8):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(stored, "rgb24")))
            container.mux(stream.encode())
        write_display_matrix(path, 90 * turns)
    for number in range(8):
        exif = Image.Exif()
        exif[0x0112] = 6 if number % 2 else 1
        stored = np.rot90(picture) if number % 2 else picture
        Image.fromarray(stored).save(folder / f"{number}.jpg", exif=exif, quality=95)
    return folder


def pictures(discs, data, *overrides):
    with small_loader(discs, f"data={data}", "data.size=64", *overrides) as loader:
        loader.set_epoch(1)
        return by_id(loader, "video" if data == "bdd_video" else "image")


FITS = {
    "center_crop": ["data.short_side=80"],
    "random_crop": ["data.short_side=80"],
    "random_resized_crop": [],
}


@pytest.mark.parametrize("data", ["bdd_video", "image_folder"])
@pytest.mark.parametrize("fit", FITS)
def test_a_circle_stays_round_and_one_draw_serves_a_clip(discs, data, fit):
    samples = pictures(discs, data, f"data.fit={fit}", *FITS[fit], "data.flip=0.5", INLINE)
    widths, flips = [], set()
    for sample in samples.values():
        frames = sample.reshape(-1, 64, 64, 3).float()
        assert (frames - frames[0]).abs().mean() < 2
        rows, columns = torch.where(frames[0, :, :, 2] > 128)
        if len(rows) and 0 < min(rows.min(), columns.min()) <= max(rows.max(), columns.max()) < 63:
            widths.append(int(columns.max() - columns.min()) + 1)
            assert abs(int(rows.max() - rows.min()) + 1 - widths[-1]) <= 1
        flips.add(bool(frames[0, 0, 0, 0] > frames[0, 0, -1, 0]))
    assert flips == {False, True} and len(widths) >= 2
    assert fit == "random_resized_crop" or all(abs(width - 20) <= 1 for width in widths)


@pytest.mark.dali
@pytest.mark.parametrize("fit", ["stretch", "random_resized_crop"])
@pytest.mark.parametrize(
    ("data", "reader"),
    [("bdd_video", "experimental"), ("image_folder", "file"), ("image_folder", "external")],
)
def test_dali_crops_and_flips_alike_in_its_graph(discs, data, reader, fit):
    options = f"data.fit={fit}", "data.flip=0.5", f"data.dali_reader={reader}"
    ours, dalis = (pictures(discs, data, *options, each) for each in (INLINE, "backend=dali_cpu"))
    assert ours.keys() == dalis.keys()
    gaps = [float((ours[id_].float() - dalis[id_]).abs().mean()) for id_ in ours]
    assert 0 < max(gaps) < 4


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("data", ["bdd_video", "image_folder"])
def test_a_transform_draws_alike_whatever_reads(discs, data, backend):
    transform, before = f"data.transform={TRAINING}:jitter", torch.get_rng_state()
    inline = pictures(discs, data, transform, INLINE)
    assert torch.equal(before, torch.get_rng_state())
    in_workers = pictures(discs, data, transform, f"backend={backend}", "sampler=distributed")
    assert all(torch.equal(inline[id_], in_workers[id_]) for id_ in inline)
    assert inline[0].shape[0] == 3 and len({float(each.min()) for each in inline.values()}) == 8


def test_a_transforms_fields_are_padded(tmp_path):
    options = "data=image_folder", f"data.transform={TRAINING}:jitter", INLINE
    with small_loader(write_files(tmp_path, photos()), *options, "padding=mask") as loader:
        *_, last = loader
    assert last["weight"].tolist() == [0.5] * 5 + [0] * 3 and last["label"][-1] == -100


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.fit=crop"], "not a choice"),
        (["data.flip=2"], "probability"),
        (["data.fit=center_crop", "data.short_side=8"], "no room"),
        (["data.short_side=64"], "needs data.fit"),
        (["data.clips_per_video=2", "data.step=1"], "Leave data.step out"),
        pytest.param(
            ["data.flip=1", "sampler=native", "backend=dali_cpu"],
            "needs a sampler with a plan",
            marks=pytest.mark.dali,
        ),
        ([f"data.transform={TRAINING}:forgets_to_return"], "must return the sample's dict"),
    ],
)
def test_settings_that_cannot_work_are_refused(h264, overrides, message):
    with pytest.raises(HarnessError, match=message):
        small_loader(h264, *overrides)
