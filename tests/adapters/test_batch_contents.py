import numpy as np
import pytest
import torch
from PIL import Image

from harness.adapters.batch_contents import content_hash, row_fingerprints
from harness.adapters.batch_size import count_samples

X, Y = torch.rand(8, 3, 4), torch.arange(8)


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        (X, 8),
        ([X, Y], 8),
        ((X, X + 1), 8),
        ({"a": {"b": X}, "paths": list("abcdefgh"), "epoch": 3}, 8),
        ((tuple(X), tuple({"boxes": torch.rand(n, 4)} for n in range(8))), 8),
        ({"views": [X, X]}, 8),
        (({"ids": X}, {"ids": X}), 8),
        (([X] * 6, Y), 8),
        ([torch.rand(n + 1) for n in range(8)], 8),
        ([{"x": row, "y": 1} for row in X], 8),
        ([(row, 1) for row in X], 8),
        ([X[:2], Y[:2]], 2),
        ((X[0], 7), 1),
        (7, 1),
    ],
    ids=lambda _: "",
)
def test_samples_are_counted_and_told_apart(batch, samples):
    assert count_samples(batch) == samples
    assert len(set(row_fingerprints(batch, samples).tolist())) == samples


class Node:
    def __init__(self, parent, depth, label):
        self.parent, self.label = parent, label
        self.children = [Node(self, depth - 1, label) for _ in range(4 if depth else 0)]


def test_samples_with_parent_links_are_counted_and_hashed():
    batch = [Node(None, 3, label) for label in (0, 1, 2, 3, 4, 0)]
    assert count_samples({"trees": batch, "y": torch.arange(6)}) == 6
    hashes = [content_hash(tree) for tree in batch]
    assert len(set(hashes)) == 5
    assert hashes[0] == hashes[-1]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_a_lazy_image_is_hashed_by_its_pixels_and_stays_lazy(tmp_path, name):
    Image.new("RGB", (800, 800), "red").save(tmp_path / name)
    with Image.open(tmp_path / name) as lazy, Image.open(tmp_path / name) as loaded:
        loaded.load()
        assert content_hash({"image": lazy}) == content_hash({"image": loaded})
        assert lazy.fp is not None  # loading closes the file
        lazy.draft("RGB", (100, 100))
        assert np.asarray(lazy).shape[0] == (100 if name == "a.jpg" else 800)
