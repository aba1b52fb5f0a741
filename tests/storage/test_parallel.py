"""The parallel map over files."""

import subprocess
import sys

import pytest

SLOW_SECOND_WORKER = """
import os, signal, time
from harness.storage.parallel import in_parallel

forks = []
os.register_at_fork(before=lambda: forks.append(1))
os.register_at_fork(after_in_child=lambda: time.sleep(len(forks) // 2))
signal.signal(signal.SIGTERM, signal.default_int_handler)
print(list(in_parallel(abs, [-1, -2], str, holds_gil=True)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_worker_that_is_still_starting_ends_without_a_traceback():
    command = [sys.executable, "-c", SLOW_SECOND_WORKER]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert (done.stdout, done.stderr) == ("[1, 2]\n", "")
