import pytest
import torch

from harness.adapters.batch_contents import count_samples, row_fingerprints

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
