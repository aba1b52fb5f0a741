"""Shards: requests and bytes from S3, 20 ms away, and the cost of 10 million members."""

import os
import random
import tempfile
import time
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.rig import DATA, Claim, in_fresh_process, peak_bytes
from harness import open_loader
from harness.storage.containers import index
from harness.system.processes import memory_bytes, process_tree
from tests.support.images import encoded, picture
from tests.support.packing import pack, write_tar
from tests.support.s3 import point_at, serving, upload
from tests.support.s3_proxy import Proxy

OBJECTS, OBJECT_BYTES = 1024, 100_000
SHARDS, MEMBERS, STEPS = 1000, 10_000, 400
IMAGES = "data=image_folder", "device=cpu", "sampler=chunked"


def traffic(proxy, path, cache):
    """Return the requests and bytes that the proxy serves in a first opening, and in an epoch."""
    options = f"data.path={path}", f"cache_dir={cache}", "data.decode=false"
    marks = [proxy.served()]
    with open_loader(*IMAGES, *options) as loader:
        marks.append(proxy.served())
        samples = sum(len(batch["label"]) for batch in loader)
    assert samples == OBJECTS
    marks.append(proxy.served())
    return np.diff(marks, axis=0).tolist()


def s3_claims():
    rng = random.Random(0)
    files = {f"{n % 4}/{n:04}.jpg": rng.randbytes(OBJECT_BYTES) for n in range(OBJECTS)}
    used = OBJECTS * OBJECT_BYTES
    with tempfile.TemporaryDirectory() as name, serving(folder := Path(name)) as server:
        paths = {"loose files": upload(server, files, "data/")}
        for kind in ("webdataset", "stored_zip", "parquet"):
            pack(folder / kind, kind, files, shards=4, rows_per_group=100)  # as on the Hub
            paths[kind] = upload(server, folder / kind, "data/")
        with Proxy(server, delay_s=0.02) as proxy:
            point_at(proxy.url)
            epochs = {}
            for kind, path in paths.items():
                (requests, size), epochs[kind] = traffic(proxy, path, folder / "cache")
                print(
                    f"        {kind}: {epochs[kind][0]} requests in an epoch; indexing once took "
                    f"{requests} more, and fetched {size / used:.2f} of the data",
                    flush=True,
                )
    loose_requests, _ = epochs.pop("loose files")
    for kind, (requests, size) in epochs.items():
        yield Claim(f"{kind}: requests / loose files'", requests / loose_requests, at_most=0.05)
        yield Claim(f"{kind}: bytes fetched / bytes used", size / used, at_most=1.2)


def write_collection(folder):
    """Write and index 1,000 WebDataset shards, each with 10,000 tiny JPEGs and their labels.

    The shards are hard links to one tar file, which is scanned once, because 1,000 scans would take
    minutes. All else is real: each shard gets its own cache entry, and a loader joins them.
    """
    tiny = encoded(picture(0, 8, 8))
    first = folder / "data/train-0000.tar"
    first.parent.mkdir()
    samples = (((f"{n:09}.cls", b"%d" % (n % 1000)), (f"{n:09}.jpg", tiny)) for n in range(MEMBERS))
    write_tar(first, chain.from_iterable(samples))
    for shard in range(1, SHARDS):
        os.link(first, first.with_name(f"train-{shard:04}.tar"))

    def once(function):
        results = {}

        def first_result(*args):
            if not results:
                results[None] = function(*args)
            return results[None]

        return first_result

    with patch.multiple(index, _scan=once(index._scan), _batch=once(index._batch)):
        open_collection(folder).close()


def open_collection(folder):
    paths = f"data.path={folder / 'data'}", f"cache_dir={folder / 'cache'}"
    return open_loader(*IMAGES, *paths, "data.size=8", "batch_size=256")


def read_collection(folder):
    """Return the seconds and GB to the first batch, and the MB in use in each quarter of a read."""
    import torch  # noqa: F401

    began = time.perf_counter()
    with open_collection(folder) as loader:
        batches = iter(loader)
        next(batches)
        seconds = time.perf_counter() - began
        gigabytes = peak_bytes() / 1e9
        assert loader.workload.catalog.size == SHARDS * MEMBERS
        peaks = [0] * 4
        for step, _ in zip(range(STEPS), batches, strict=False):
            if step % 25 == 0:
                used = memory_bytes(process.pid for process in process_tree(os.getpid()))
                peaks[4 * step // STEPS] = max(peaks[4 * step // STEPS], used // 10**6)
    return seconds, gigabytes, peaks


def scale_claims():
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as name:  # the index is too large to keep
        in_fresh_process(write_collection, Path(name))
        seconds, gigabytes, peaks = in_fresh_process(read_collection, Path(name))
    print(f"        MB in each quarter of {STEPS * 256:,} samples: {peaks}", flush=True)
    yield Claim("seconds to the first batch of 10 million indexed members", seconds, at_most=10)
    yield Claim("peak GB until then", gigabytes, at_most=2)
    yield Claim("memory in the last quarter / in the second", peaks[3] / peaks[1], at_most=1.05)


PARTS = {"s3": s3_claims, "scale": scale_claims}


def claims():
    for part in PARTS.values():
        yield from part()
