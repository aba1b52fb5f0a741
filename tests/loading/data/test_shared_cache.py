import subprocess
import sys

import pytest

from tests.support.videos import write_video

PROGRAM = """
import sys
from pathlib import Path
from harness.system.progress import Progress
from harness.loading.workload import IndexContext
from harness.loading.data import indexing
from harness.loading.data.bdd_video import index
from harness.loading.data.bdd_video import samples

def logged(work, name):
    return lambda path, *rest: print(name, path.name, flush=True) or work(path, *rest)

index.probe_video = logged(index.probe_video, "probed")
video = Path(sys.argv[2]).read_bytes()
samples.write_drive = logged(lambda path, *_: path.write_bytes(video), "made")
samples.usable_cores = lambda: 1
indexing.in_parallel = lambda work, items, *more, **options: map(work, items)
print("ready", flush=True)
sys.stdin.read()
context = IndexContext(Path(sys.argv[1]), Progress(), refresh=True, seed=0)
print("rows", len(index.index_videos(samples.sample_videos(context), None, context)[1]))
"""


@pytest.mark.slow
def test_processes_that_start_together_build_the_samples_and_the_index_once(tmp_path):
    command = [
        sys.executable,
        "-c",
        PROGRAM,
        tmp_path / "cache",
        write_video(tmp_path / "a.mov", 8),
    ]
    jobs = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    assert [job.stdout.readline() for job in jobs] == ["ready\n"] * 4
    for job in jobs:
        job.stdin.close()
    lines = [line for job in jobs for line in job.stdout.read().splitlines()]
    assert [job.wait() for job in jobs] == [0] * 4
    work = [line for line in lines if line != "rows 16"]
    assert len(set(work)) == len(work) == len(lines) - 4 == 2 * 16
