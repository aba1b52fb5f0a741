"""`data.rebuild` changes only the keys that were given, and says what that may do to a stream."""

import pytest
from torch.utils.data import DataLoader, IterableDataset

from harness.adapters.loader_settings import apply_settings, settings_of, worker_settings
from harness.config.compose import compose


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


def rebuild(loader, *overrides):
    config = compose(["data=custom", "data.target=a:b", "data.rebuild=true", *overrides])
    return apply_settings(loader, worker_settings(config), has_gpu=True)


@pytest.mark.parametrize(
    ("key", "value"), [("workers", 2), ("prefetch", 7), ("persistent", True), ("pin_memory", True)]
)
def test_only_the_given_key_changes(key, value):
    loader = DataLoader(range(8), num_workers=1, prefetch_factor=5)
    before = settings_of(loader)
    assert bool(rebuild(loader, f"backend.{key}={value}")) == (key == "persistent")
    assert settings_of(loader) == before | {key: value}


@pytest.mark.parametrize(("had", "gets", "warns"), [(2, 4, 1), (2, 1, 1), (0, 1, 0), (2, 2, 0)])
def test_a_change_to_a_streams_workers_is_announced(had, gets, warns):
    loader = DataLoader(Stream(), num_workers=had)
    assert len(rebuild(loader, f"backend.workers={gets}")) == warns
