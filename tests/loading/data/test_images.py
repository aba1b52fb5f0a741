import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from harness import HarnessError
from tests.support.images import by_path, encoded, images, photos, picture, write_files
from tests.support.loading import real_ids

DALI = pytest.mark.dali
WAYS = [
    "backend=torch_loader",
    pytest.param("backend=dali_cpu", marks=DALI),
    pytest.param("backend=dali_cpu data.dali_reader=external", marks=DALI),
    pytest.param("backend=dali_cpu sampler=native", marks=[DALI, pytest.mark.slow]),
    pytest.param("backend=dali_gpu", marks=[DALI, pytest.mark.gpu]),
]


def assert_like_pillow(pixels, size, levels):
    for path, image in pixels.items():
        upright = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        expected = np.asarray(upright.resize((size, size), Image.BILINEAR), float)
        assert np.abs(image - expected).mean() < levels, path


@pytest.mark.parametrize("way", WAYS)
def test_every_kind_of_image_comes_upright_and_rgb(tmp_path, way):
    image = picture(200)
    files = {f"turned-{tag}.jpg": encoded(image, orientation=tag) for tag in (3, 6, 8)}
    files |= {f"{mode}.jpg": encoded(image.convert(mode)) for mode in ("L", "CMYK")}
    files |= {f"{mode}.png": encoded(image.convert(mode), "PNG") for mode in ("RGB", "RGBA", "P")}
    files |= {
        f"a.{kind}": encoded(image, kind) for kind in ("GIF", "WEBP", "BMP", "PPM", "TGA", "PCX")
    }
    files["a.jp2"] = encoded(image, "JPEG2000")
    if "AVIF" in Image.registered_extensions().values():
        files["a.avif"] = encoded(image, "AVIF")
    write_files(tmp_path, files | {"._a.jpg": b"", "README": b""})
    with images(tmp_path, *way.split()) as loader:
        pixels = by_path(loader)
    assert len(pixels) == len(files)
    assert_like_pillow(pixels, 16, 3)


@pytest.mark.parametrize("way", WAYS[:2])
def test_real_images(real_samples, way):
    with images(real_samples / "images", "data.size=224", way) as loader:
        pixels = by_path(loader)
    assert len(pixels) == 7
    assert_like_pillow(pixels, 224, 2.5)


def test_a_picture_that_pillow_cannot_read_is_a_bad_file_and_keeps_its_class(tmp_path):
    deep_grey = b"P5 1 1 65535 \x80\x00"
    write_files(tmp_path, {"ant/a.HEIC": b"\0\0\0\x18ftypheic" + bytes(20), "bee/a.pgm": deep_grey})
    with images(tmp_path, "data.on_error=skip", "backend.workers=0") as loader:
        (pixels,) = by_path(loader).values()
        assert (pixels == 128).all() and loader.classes == ["ant", "bee"]
        assert "save it as JPEG or PNG" in loader.skipped[str(tmp_path / "ant/a.HEIC")]


def bomb():
    """Return a PNG whose header claims ten billion pixels."""
    png = encoded(picture(0), "PNG")
    header = b"IHDR" + struct.pack(">IIBBBBB", 10**5, 10**5, 8, 2, 0, 0, 0)
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize("way", WAYS)
def test_a_bad_image_is_named_or_skipped(tmp_path, way):
    whole = encoded(picture(0))
    bad = {
        "dog/cut.jpg": whole[:-900],
        "dog/bomb.png": bomb(),
        "dog/text.jpg": b"no",
        "dog/0.jpg": b"",
    }
    write_files(tmp_path, photos() | bad)
    with pytest.raises(HarnessError, match=r"dog/(cut|bomb|text|0)\.\w+: "):
        with images(tmp_path, *way.split()) as loader:
            list(loader)
    with images(tmp_path, "data.on_error=skip", *way.split()) as loader:
        batches = list(loader)
        assert (len(batches), len(set(real_ids(batches)))) == (7, 21)
        assert set(loader.skipped) == {str(tmp_path / name) for name in bad}
        assert "limit of 80,000,000 pixels" in loader.skipped[str(tmp_path / "dog/bomb.png")]
    for batch in batches:
        padding = batch["sample_id"] < 0
        assert (
            not batch["image"].cpu()[padding].any()
            and (batch["label"].cpu()[padding] == -100).all()
        )


@pytest.mark.parametrize("way", WAYS[:3])
def test_damage_that_no_header_shows_costs_one_image(tmp_path, way):
    png = encoded(picture(0), "PNG")
    write_files(
        tmp_path, photos() | {"dog/hollow.png": png[:60] + bytes(len(png) - 80) + png[-20:]}
    )
    with images(tmp_path, "data.on_error=skip", *way.split()) as loader:
        assert len(by_path(loader)) == 21
        assert list(loader.skipped) == [str(tmp_path / "dog/hollow.png")]


@pytest.mark.parametrize("way", WAYS)
def test_labels_and_raw_bytes(tmp_path, way):
    write_files(tmp_path, photos())
    options = "data.decode=false", "data.read_ahead=true", "data.dont_use_mmap=true"
    with images(tmp_path, *options, "data.prefetch_queue_depth=2", *way.split()) as loader:
        seen = {}
        for batch in loader:
            parts = batch["bytes"].split(batch["size"].tolist())
            for id_, label, part in zip(batch["sample_id"], batch["label"], parts, strict=True):
                if id_ >= 0:
                    name = loader.describe(id_)["path"].removeprefix(f"{tmp_path}/")
                    assert label == loader.describe(id_)["label"] == name.startswith("猫")
                    seen[name] = part.cpu().numpy().tobytes()
    assert seen == photos()


def test_a_subset_keeps_its_labels(tmp_path):
    write_files(tmp_path, {f"{n:02}/a.jpg": encoded(picture(n)) for n in range(30)})
    with images(tmp_path, "data.limit=3") as loader:
        sources = [loader.describe(id_) for id_ in real_ids(loader)]
    folders = [int(Path(source["path"]).parent.name) for source in sources]
    assert [source["label"] for source in sources] == folders
    assert len(sources) == 3


def test_a_few_good_images_among_thousands_of_bad_ones_are_all_delivered(tmp_path):
    good = [0, 2500]
    files = {f"a/{n:04}.jpg": encoded(picture(0)) if n in good else b"junk" for n in range(2501)}
    options = "backend.workers=0", "batch_size=64", "sampler=sequential", "data.on_error=skip"
    with images(write_files(tmp_path, files), *options) as loader:
        ids = [id_ for batch in loader for id_ in batch["sample_id"].tolist()]
        assert sorted(set(ids) - {-1}) == good
