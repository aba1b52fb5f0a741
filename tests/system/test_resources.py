import os
import subprocess
import sys

import pytest

from harness.storage import page_cache
from harness.system.processes import memory_bytes, tree_cpu_seconds
from harness.system.resources import cgroup_quota

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's accounting")
MB = 1 << 20


def test_memory_counts_shared_pages_once_and_unmapped_shared_memory_too():
    code = """if True:
        import os, sys
        private = b"x" * (100 << 20)
        os.write(os.memfd_create("block"), b"x" * (50 << 20))
        child = os.fork()
        if child:
            print(child, flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as parent:
        used = memory_bytes([parent.pid, int(parent.stdout.readline())])
    assert 150 * MB < used < 190 * MB


def test_memory_is_unknown_without_proc(tmp_path):
    assert memory_bytes([os.getpid()], proc=tmp_path) is None


def test_cpu_time_includes_workers_that_have_ended():
    before = tree_cpu_seconds()
    spin = "import time\nwhile time.process_time() < 0.3: pass"
    subprocess.run([sys.executable, "-c", spin], check=True)
    assert tree_cpu_seconds() - before >= 0.28


def test_eviction_is_checked(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(os.urandom(MB))
    page_cache.evict(path)
    if (
        page_cache.resident_share([path]) == 1
        and "tmpfs" in os.popen(f"stat -fc %T {tmp_path}").read()
    ):
        pytest.skip("a RAM disk can't be evicted")
    assert page_cache.resident_share([path]) < 0.1
    page_cache.preload(path)
    assert page_cache.resident_share([path]) > 0.9


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, float("inf")),
        ("3:cpu:/a", {"cpu/cpu.cfs_quota_us": "400\n", "cpu/cpu.cfs_period_us": "100\n"}, 4),
    ],
)
def test_the_cgroup_quota(tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quota(tmp_path, tmp_path / "membership") == quota
