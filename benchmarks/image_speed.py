"""Image speed: JPEGs to 224² from folders and tar shards, and 100 kB objects from S3 20 ms away."""

import io
import os
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import boto3
import numpy as np
from botocore.config import Config
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks import image_peers
from benchmarks.rig import DATA, Claim, alternate, in_fresh_process, ratio
from harness import open_loader
from harness.loading.data.image_folder.index import photograph
from harness.system.resources import usable_cores
from tests.support.s3 import point_at, serving, upload
from tests.support.s3_proxy import Proxy

BATCH, OBJECTS, EPOCHS = 32, 320, 6
LARGE, CAMERA, SMALL = (1920, 1440), (1600, 1200), (500, 375)
PHOTOS = {LARGE: 1024, SMALL: 4096}
PACKED = {SMALL: 2048, CAMERA: 512}  # the number of JPEGs of each size in the shards
THREADS = (4, 16, 64)
RATIOS = ("torch_loader", "Pillow", 1.2), ("raw", "Pillow", 10), ("torch_loader", "DALI alone", 1)


def photos(size):
    """Return a folder of JPEGs of this width and height. The small ones are like ImageNet's."""
    folder = DATA / f"photos-{size[0]}"
    if not folder.exists():
        folder.mkdir(parents=True)
        scenes = [photograph(seed) for seed in range(16)]
        if size != LARGE:
            scenes = [shrunk(data, size) for data in scenes]
        for number in range(PHOTOS[size]):
            (folder / f"{number}.jpg").write_bytes(scenes[number % 16])
    return folder


def shrunk(data, size, quality=96, subsampling="4:4:4"):
    file = io.BytesIO()
    image = Image.open(io.BytesIO(data)).resize(size)
    image.save(file, "JPEG", quality=quality, subsampling=subsampling)
    return file.getvalue()


def shards(size, count):
    """Return a folder of so many WebDataset shards, which share the JPEGs of this size equally."""
    folder = DATA / f"shards-{size[0]}-{count}"
    if not folder.exists():
        DATA.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=DATA))
        scenes = [shrunk(photograph(seed), size, 94, "4:2:0") for seed in range(16)]
        for shard, numbers in enumerate(np.array_split(range(PACKED[size]), count)):
            with tarfile.open(unfinished / f"{shard:04}.tar", "w") as tar:
                for number in numbers:
                    for kind, data in ("cls", b"%d" % (number % 16)), ("jpg", scenes[number % 16]):
                        member = tarfile.TarInfo(f"{number:06}.{kind}")
                        member.size = len(data)
                        tar.addfile(member, io.BytesIO(data))
        unfinished.rename(folder)
    return folder


class LoadEach(Dataset):
    def __init__(self, load, names):
        self.load, self.names = load, names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self.load(self.names[index])


def ordinary(load, names, kind=LoadEach):
    """Return the samples/s of a plain DataLoader that calls `load` on each name."""
    options = {"num_workers": usable_cores(), "multiprocessing_context": "fork"}
    batches = iter(DataLoader(kind(load, names), BATCH, shuffle=True, **options))
    began = time.perf_counter()
    return sum(map(len, batches)) / (time.perf_counter() - began)


def by_pillow(path):
    image = Image.open(path)
    image.draft("RGB", (224, 224))
    return np.array(image.convert("RGB").resize((224, 224), Image.BILINEAR))


class LoadTogether(LoadEach):
    """Loads a batch's samples on as many threads as the harness has requests in flight."""

    def __getitems__(self, indices):
        s3_client()
        return list(thread_pool().map(self.__getitem__, indices))


@cache
def thread_pool():
    return ThreadPoolExecutor(BATCH)


@cache
def s3_client():
    """Return this worker's client. Only workers call this, so none is shared across a fork."""
    return boto3.client("s3", config=Config(max_pool_connections=BATCH))


def by_boto(url):
    bucket, key = url.removeprefix("s3://").split("/", 1)
    data = s3_client().get_object(Bucket=bucket, Key=key)["Body"].read()
    return np.frombuffer(bytearray(data), np.uint8)


def built_in(path, epochs, *overrides):
    """Return the harness's samples/s over these epochs."""
    with open_loader("data=image_folder", f"data.path={path}", "device=cpu", *overrides) as loader:
        began = time.perf_counter()
        samples = sum(len(batch["label"]) for _ in range(epochs) for batch in loader)
        return samples / (time.perf_counter() - began)


def by_dali(names, threads, decode, root=None):
    """Return the samples/s of DALI's own pipeline, with nothing of the harness in it."""
    from nvidia.dali import Pipeline, fn

    with Pipeline(BATCH, threads, None) as pipeline:
        data, _ = fn.readers.file(**{"file_root": root} if root else {"files": names})
        data = fn.resize(fn.decoders.image(data), size=[224, 224]) if decode else data
        pipeline.set_outputs(data)
    pipeline.build()
    began = time.perf_counter()
    return sum(len(pipeline.run()[0]) for _ in names[::BATCH]) / (time.perf_counter() - began)


def gap_to_pillow(folder):
    """Return the mean difference between a batch's pixels and the baseline's."""
    with open_loader("data=image_folder", f"data.path={folder}", "device=cpu") as loader:
        batch = next(iter(loader))
        theirs = [by_pillow(loader.describe(id_)["path"]) for id_ in batch["sample_id"].tolist()]
    return np.abs(batch["image"].numpy().astype(int) - theirs).mean()


def local_claims():
    for size in PHOTOS:
        folder, name = photos(size), "{}×{}".format(*size)
        gap = in_fresh_process(gap_to_pillow, folder)
        yield Claim(f"{name}: mean difference from Pillow, in levels", gap, at_most=1)
        files = sorted(map(str, folder.iterdir()))
        contenders = {
            "Pillow": (ordinary, by_pillow, files),
            "torch_loader": (built_in, folder, 1),
            "jpeg": (built_in, folder, 2, "data.layout=jpeg"),
            "raw": (built_in, folder, 8, "data.layout=raw"),
            "dali_cpu": (built_in, folder, 1, "backend=dali_cpu"),
            "DALI alone": (by_dali, files, usable_cores(), True),
        }
        rates = alternate(contenders, "images/s")
        for ours, rival, times in RATIOS:
            yield Claim(f"{name}: {ours} / {rival}", ratio(rates, ours, rival), times)


def cropped(path):
    """Return the harness's samples/s with a random resized crop and a flip."""
    crop = "data.fit=random_resized_crop", "data.flip=0.5"
    with open_loader("data=image_folder", f"data.path={path}", "device=cpu", *crop) as loader:
        return image_peers.warm_rate(lambda epoch: (batch["image"] for batch in loader))


def turboloader_claims(size, target):
    tar = shards(size, 1) / "0000.tar"  # TurboLoader reads only one
    contenders = {"torch_loader": (cropped, tar), "TurboLoader": (image_peers.by_turboloader, tar)}
    rates = alternate(contenders, "images/s")
    what = "{}×{}: torch_loader / TurboLoader".format(*size)
    yield Claim(what, ratio(rates, *contenders), target)


def webdataset_claims(size):
    folder = shards(size, 2 * usable_cores())  # webdataset gives each worker whole shards
    rivals = {
        "webdataset": (image_peers.by_webdataset, folder, False),
        "webdataset with draft()": (image_peers.by_webdataset, folder, True),
    }
    rates = alternate({"torch_loader": (cropped, folder)} | rivals, "images/s")
    for rival in rivals:
        what = "{}×{}: torch_loader / {}".format(*size, rival)
        yield Claim(what, ratio(rates, "torch_loader", rival), 2)


def s3_claims(path, names):
    urls = [path + name for name in names]
    raw = "data.decode=false"
    torch_loader = built_in, path, EPOCHS, raw
    # Given a list of files, DALI asks for each one's size in turn. Given a root, it lists them.
    dali = {
        f"DALI, {n} threads": (by_dali, urls * EPOCHS, n, False, path.rstrip("/")) for n in THREADS
    }
    dali["DALI, from a list of files"] = by_dali, urls, 32, False
    alternate(
        {"filling the proxy": torch_loader, "its HEADs": (by_dali, urls, 32, False)}, "objects/s", 1
    )
    contenders = {
        "boto3 on threads": (ordinary, by_boto, urls * EPOCHS, LoadTogether),
        "torch_loader": torch_loader,
        "dali_cpu": (*torch_loader, "backend=dali_cpu"),
    }
    rates = alternate(contenders | dali, "objects/s")
    best = max(dali, key=lambda name: np.median(rates[name]))
    for rival in ("boto3 on threads", best):
        yield Claim(f"torch_loader / {rival}", ratio(rates, "torch_loader", rival), 1)
    yield Claim("dali_cpu / torch_loader", ratio(rates, "dali_cpu", "torch_loader"), 0.5)


def remote_claims():
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as server:
        objects = {f"a/{number}.jpg": os.urandom(100_000) for number in range(OBJECTS)}
        point_at(server)
        path = upload(server, objects, "objects/")
        with Proxy(server, delay_s=0.02) as proxy:
            point_at(proxy.url)
            yield from s3_claims(path, objects)


PARTS = {
    "local": local_claims,
    "turboloader_small": partial(turboloader_claims, SMALL, 1.2),
    "turboloader_large": partial(turboloader_claims, CAMERA, 1),
    "webdataset_small": partial(webdataset_claims, SMALL),
    "webdataset_large": partial(webdataset_claims, CAMERA),
    "s3": remote_claims,
}


def claims():
    for part in PARTS.values():
        yield from part()
