"""How long `task=report` takes to compare many runs."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.rig import Claim
from tests.support.results import write_sweep


def claims():
    with tempfile.TemporaryDirectory() as folder:
        write_sweep(Path(folder), workers=range(1, 51), ranks=range(1, 11))
        command = [sys.executable, "-m", "harness", "task=report", "report.runs=."]
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        yield Claim("seconds to report on 1,000 results", time.perf_counter() - began, at_most=10)
