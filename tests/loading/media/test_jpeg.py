"""A crop of a JPEG that is decoded only in part is the crop of the whole picture."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageOps

from harness.loading.media import jpeg
from harness.loading.media.image import decode_image, decode_view, probe_image, resize_image
from harness.loading.media.source import MediaError
from harness.loading.media.view import View

KINDS = {
    "4:2:0": {},
    "4:2:2": {"subsampling": 1},
    "4:4:4": {"subsampling": 0},
    "grey": {"mode": "L"},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
}
TOP, WHOLE = View(side=0.2, down=0), View()


def noise(height=101, width=75, mode="RGB", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


def shown(data, view, size=16):
    out = np.zeros((size, size, 3), np.uint8)
    decode_view(data, probe_image(data), view, out, pytest.fail)
    return out


def verdict(data, view):
    try:
        shown(data, view)
    except MediaError as error:
        return str(error)
    return None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("factor", [1, 2, 4, 8])
def test_the_first_rows_are_those_of_the_whole_picture(kind, factor):
    data = noise(**KINDS[kind])
    image = Image.open(io.BytesIO(data))
    image.draft(None, (image.width // factor, image.height // factor))
    whole = np.array(image.convert("RGB"))
    for rows in range(1, len(whole) + 1):
        part = jpeg.decode(data, jpeg.read_frame(data), factor, rows)
        assert np.array_equal(part[..., :3], whole[:rows])


@pytest.mark.parametrize("tag", range(1, 9))
def test_a_crop_is_of_the_upright_picture(tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    data = noise(exif=exif)
    whole = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    for down, across, size in itertools.product((0, 0.9), (0.1, 0.9), (24, 40)):
        view = View(side=0.4, down=down, across=across, flip=True)
        expected = resize_image(view.box(*whole.shape[:2]).cut(whole).copy(), size, size)
        assert np.array_equal(shown(data, view, size), expected[:, ::-1])


@pytest.mark.parametrize("kind", KINDS)
def test_damage_gets_the_same_verdict_whatever_the_crop_and_prints_nothing(kind, capfd):
    data = noise(**KINDS[kind])
    assert "is damaged" in verdict(data[:-200], TOP)
    assert "is damaged" in verdict(data[:-200] + b"\xff\xd8" + data[-198:], TOP)
    rng = np.random.default_rng(0)
    for _ in range(100):
        at = rng.integers(2, len(data) - 4)
        damaged = data[:at] + bytes([0xFF, rng.integers(256)]) + data[at + 2 :]
        assert verdict(damaged, TOP) == verdict(damaged, WHOLE)
    assert capfd.readouterr() == ("", "")


def test_stray_bytes_in_the_header_change_no_pixel():
    data = noise()
    at = data.index(b"\xff\xc0")
    for stray in (b"\xff\xff", b"\0\0\0", b"\xff\xd0"):
        odd = data[:at] + stray + data[at:]
        assert np.array_equal(
            decode_image(odd, probe_image(odd)), decode_image(data, probe_image(data))
        )


def test_a_header_that_declares_too_many_pixels_is_refused():
    data = noise()
    at = jpeg.read_frame(data).height_at
    assert "more than the limit" in verdict(data[:at] + b"\xf0\0\xf0\0" + data[at + 4 :], TOP)
