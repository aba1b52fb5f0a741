"""What following one sample shows, on real Pillow and OpenCV calls."""

import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from harness.adapters.sample_trace import following_one_sample, note_batch
from harness.evidence.profile import read_profile, split_observed
from harness.system import usage


class Shrink:
    def __call__(self, image):
        return image.resize((40, 30))


class Rows:
    def __init__(self, read):
        self.read = read

    def __getitem__(self, index):
        return self.read()


def seen():
    return read_profile([SimpleNamespace(observed=split_observed(usage.drain())[1])])


def follow(read):
    usage.drain()
    with following_one_sample():
        samples = [Rows(read)[index] for index in range(3)]
    return samples, seen()


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (800, 600), "teal").save(path := tmp_path / "photo.jpg")
    return path


def test_pillows_sizes_are_seen_in_one_sample(photo):
    _, profile = follow(lambda: Shrink()(Image.open(photo)))
    assert profile.sizes == {"Shrink": ("800×600", "40×30")}
    assert profile.decoded == [("Pillow", 800, 600, True, photo.stat().st_size)]
    assert profile.resized == [(800, 600, 40, 30)]


def test_a_box_and_a_crop_are_seen_with_their_own_sizes(photo):
    image = Image.open(photo)
    _, profile = follow(
        lambda: (image.resize((8, 8), box=(5, 5, 25, 15)), image.crop((0, 0, 9, 9)))
    )
    assert (profile.resized, profile.cropped) == ([(20, 10, 8, 8)], [(800, 600, 9, 9)])
    assert profile.kept_pixels == 81


def test_opencvs_sizes_are_seen_and_its_functions_put_back(photo):
    imread = cv2.imread
    samples, profile = follow(lambda: cv2.resize(cv2.imread(str(photo)), (40, 30)))
    assert profile.decoded == [("OpenCV", 800, 600, True, photo.stat().st_size)]
    assert profile.resized == [(800, 600, 40, 30)]
    assert cv2.imread is imread and sys.getprofile() is None
    assert np.array_equal(samples[0], samples[2])


def test_the_users_error_passes_and_ends_the_following():
    with pytest.raises(ZeroDivisionError):
        follow(lambda: 1 / 0)
    assert sys.getprofile() is None


def test_a_batch_is_weighed_as_it_is_and_as_uint8():
    usage.drain()
    note_batch({"image": torch.zeros(2, 3, 10, 10), "label": torch.zeros(2, dtype=torch.int64)})
    assert seen().batches == [(2416, 616, 2, "float32")]
