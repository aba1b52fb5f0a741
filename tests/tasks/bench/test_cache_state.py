"""What a run says of the page cache, given the share of the data that was resident."""

from types import SimpleNamespace

import pytest

from harness.storage import page_cache
from harness.tasks.bench.cache_state import CacheState
from tests.verdicts.fixed_figures import fixed_trial


@pytest.mark.parametrize(
    ("mode", "data_bytes", "resident", "epoch_steps", "warning"),
    [
        ("cold", 10, 0.05, 1000, None),
        ("cold", 10, 0.5, 1000, "was not cold: 50%"),
        ("cold", 10, None, 1000, "won't say"),
        ("cold", 10, 0.05, 10, "only its first epoch was cold"),
        ("warm", 10, 1, 1000, "says nothing about storage"),
        ("warm", 10**15, 0.95, 1000, "says nothing about storage"),
        ("warm", 10**15, 0.2, 1000, "too large to warm"),
    ],
)
def test_the_cache_state_is_named(
    tmp_path, monkeypatch, mode, data_bytes, resident, epoch_steps, warning
):
    monkeypatch.setattr(page_cache, "CAN_EVICT", True)
    monkeypatch.setattr(page_cache, "is_remote", lambda file: False)
    workload = SimpleNamespace(files=lambda: [tmp_path / "a"], data_bytes=data_bytes)
    notes = CacheState(mode, workload).notes([fixed_trial(resident_share=resident)], epoch_steps)
    assert [warning in text for text in notes.warnings] == ([True] if warning else [])
    assert notes.details["cache"].verified == (resident is not None)
