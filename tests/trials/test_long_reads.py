"""A rank that can't send heartbeats is alive for as long as it reads what it said it would."""

import os
import sys

import pytest

from harness.trials.blame import LongReads, RankOutcome
from harness.trials.protocol import RankStatus


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes")
@pytest.mark.parametrize("source", [b"a.mp4", b""])
def test_only_a_declared_read_that_goes_on_is_progress(tmp_path, source):
    (tmp_path / "data").write_bytes(bytes(2 * 10**6))
    (tmp_path / "1.reading").write_bytes(source + b"\0")
    outcomes = {tmp_path: RankOutcome(0, tmp_path / "log", RankStatus(os.getpid()))}
    reads = LongReads()
    assert not reads.have_progressed(outcomes)
    (tmp_path / "data").read_bytes()
    assert reads.have_progressed(outcomes) == bool(source)
    assert not reads.have_progressed(outcomes)
