"""Reading from S3, against moto's server or the real one that .ci/run starts."""

import json
import os
import socket
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from harness import HarnessError, open_loader
from harness.config.compose import compose
from harness.loading.data.bdd_video.samples import write_drive
from harness.loading.plan import Chunk
from harness.storage import s3_client
from harness.storage.location import locate
from harness.storage.s3_client import Access
from harness.storage.s3_path import list_objects
from harness.system import usage
from harness.system.progress import Progress
from tests.support.command import free_port, run
from tests.support.images import by_path, encoded, images, photos, picture
from tests.support.loading import real_ids
from tests.support.s3 import point_at, serving, upload
from tests.support.s3_proxy import Proxy
from tests.support.workloads import WORKLOADS, pictures, saved_text, videos

pytestmark = pytest.mark.s3

BACKENDS = ["torch_loader", pytest.param("dali_cpu", marks=[pytest.mark.dali, pytest.mark.slow])]
WRITERS = [
    pytest.param(write, marks=() if write in (videos, saved_text) else pytest.mark.slow)
    for write in (*WORKLOADS, saved_text)
]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture(scope="session")
def _proxy(server):
    with Proxy(server) as running:  # one for all tests, since DALI reads its endpoint once
        yield running


@pytest.fixture(autouse=True)
def proxy(_proxy, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "")  # so that it is put back
    monkeypatch.delenv("AWS_MAX_ATTEMPTS", raising=False)
    point_at(_proxy.url)
    _proxy.plant()
    return _proxy


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("write", WRITERS)
def test_each_workload_gives_the_same_batches_from_s3_as_from_disk(
    tmp_path, server, write, backend
):
    name, *options = write(tmp_path / "data")
    options = ["batch_size=4", "backend.workers=1", "device=cpu", f"backend={backend}", *options]
    paths = tmp_path / "data" / name, upload(server, tmp_path / "data", "a=1/数 据/") + name
    for rank in range(2):
        local, remote = (
            open_loader(f"data.path={p}", *options, rank=rank, world_size=2) for p in paths
        )
        with local, remote:
            pairs = list(zip(local, remote, strict=True))
            assert local.state_dict() == remote.state_dict()
        assert pairs
        assert all(
            torch.equal(from_disk[key], from_s3[key])
            for from_disk, from_s3 in pairs
            for key in from_disk
        )


@pytest.mark.slow
def test_a_long_listing_with_folder_markers(server):
    keys = {f"{number % 3}/deep/er/{number}.jpg": b"x" for number in range(1005)}
    path = upload(server, keys | {"0/": b"", "empty/": b"", ".trash/a.jpg": b"x"})
    with images(path, "data.decode=false", "backend.workers=0") as loader:
        listed = {loader.describe(id_)["path"] for id_ in range(loader.workload.catalog.size)}
    assert loader.classes == ["0", "1", "2", "empty"]
    assert listed == {path + key for key in keys}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("names", [("a b", "猫", "a+b", "a%20b", "x/y/z"), ("a#b", "a?b=c")])
@pytest.mark.slow
def test_awkward_keys(server, backend, names):
    path = upload(
        server, {f"{name}.png": encoded(picture(n), "PNG") for n, name in enumerate(names)}
    )
    with images(path, f"backend={backend}", "data.dali_reader=file", "data.labels=none") as loader:
        tags = {key: int(pixels[0, 0, 2]) for key, pixels in by_path(loader).items()}
        if backend == "dali_cpu":
            assert ("# or ?" in loader.notes.details.get("decoder_reason", "")) == ("a#b" in names)
    assert tags == {f"{path}{name}.png": n for n, name in enumerate(names)}


@pytest.mark.mp4_header
def test_a_video_is_read_in_ranges(tmp_path, server):
    write_drive(tmp_path / "long.mov", 0, seconds=20)
    path = upload(server, tmp_path)
    usage.drain()
    with open_loader(
        f"data.path={path}", "backend.workers=0", "sampler=distributed", "batch_size=1"
    ) as loader:
        loader.workload.read(Chunk(np.array([100])))
    assert 0 < usage.drain()["bytes_fetched"] < (tmp_path / "long.mov").stat().st_size / 4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_transient_faults_lose_nothing(server, proxy, backend):
    with images(upload(server, photos()), f"backend={backend}") as loader:
        proxy.plant(["503", "none", "drop", "none", "cut", "none"] * 3)
        assert (len(by_path(loader)), loader.skipped, proxy.plant()) == (21, {}, 0)


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(s3_client, "_READ_TIMEOUT_S", 0.5)
    monkeypatch.setattr(s3_client, "_RETRY_FOR_S", 0.4)
    monkeypatch.setattr(s3_client, "_RETRY_THROTTLED_FOR_S", 0.4)
    monkeypatch.setattr(s3_client, "_connections", {})


@pytest.mark.usefixtures("_impatient")
def test_each_failure_names_its_cause(server, proxy, monkeypatch):
    path = upload(server, photos(2))

    def refusal(path=path):
        with pytest.raises(HarnessError) as caught:
            images(path, "data.on_error=skip")
        proxy.plant()
        return str(caught.value)

    assert "bucket does not exist" in refusal("s3://absent/a")
    assert "No such object" in refusal(path + "absent")
    proxy.plant(["silent"] * 9)
    assert "timed out" in refusal()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-right-secret")
    proxy.plant([] if "HARNESS_TEST_WEED" in os.environ else ["keys"] * 2)  # moto takes any
    message = refusal()
    assert "rejects the credentials" in message
    assert "not-the-right" not in message
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert "refused the connection" in refusal()


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize("write", [videos, pictures])
@pytest.mark.slow
def test_an_outage_is_no_bad_file(tmp_path, server, proxy, write):
    _, *options = write(tmp_path / "data")
    path = upload(server, tmp_path / "data")
    with open_loader(
        f"data.path={path}", *options, "data.on_error=skip", "backend.workers=1"
    ) as loader:
        proxy.plant(["503"] * 9999)
        with pytest.raises(HarnessError, match=r"^Can't read s3://.* answered 503"):
            list(loader)


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, which pass on a clock that waits for nothing."""
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(s3_client, "time", clock)
    return taken


def test_throttling_is_waited_out_for_minutes_but_not_for_good(server, proxy, pauses):
    path = locate(upload(server, {"a": b"text"}) + "a", Access())
    proxy.plant(["503"] * 14)
    assert path.read_bytes() == b"text"
    assert sum(pauses) > 60
    proxy.plant(["503"] * 99)
    with pytest.raises(HarnessError, match=r"503 SlowDown.*lower data\.concurrency"):
        path.read_bytes()


@pytest.mark.usefixtures("pauses")
def test_aws_max_attempts_sets_the_number_of_attempts(server, proxy, monkeypatch):
    path = locate(upload(server, {"a": b"text"}) + "a", Access())
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "30")
    proxy.plant(["drop"] * 35)
    with pytest.raises(HarnessError, match="in 30 attempts"):
        path.read_bytes()
    assert proxy.plant() == 5


@pytest.mark.usefixtures("pauses")
def test_a_tls_connection_that_ends_early_is_retried(monkeypatch):
    def hang_up(listener):
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.recv(1 << 16)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=hang_up, args=[listener], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
        with pytest.raises(HarnessError, match="dropped the TLS connection, in 2 attempts"):
            locate("s3://bucket/a", Access()).read_bytes()


@pytest.fixture
def key_source(tmp_path, monkeypatch):
    """Take the keys from a credential process, and return a function that counts its calls.

    The first call gives the key "first", and later ones the key that the server knows.
    """
    calls = tmp_path / "calls"
    calls.touch()
    first, later = (
        json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": "testing"})
        for key in ("first", "testing")
    )
    (tmp_path / "keys.py").write_text(
        f"with open({str(calls)!r}, 'a') as calls:\n"
        f"    print({later!r} if calls.tell() else {first!r})\n"
        "    calls.write('x')\n"
    )
    command = f"{sys.executable} {tmp_path / 'keys.py'}"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    return lambda: calls.stat().st_size


@pytest.mark.parametrize("method", ["read_bytes", "stat"])  # a HEAD request is not told why
def test_expired_keys_are_looked_up_again(server, proxy, key_source, method):
    read = getattr(locate(upload(server, {"a": b"text"}) + "a", Access()), method)
    proxy.plant(["expired:Credential=first"])
    assert read()
    assert key_source() == 2
    proxy.plant(["expired:Credential="])
    with pytest.raises(HarnessError, match="expired"):
        read()
    assert key_source() == 3


@pytest.mark.slow
def test_workers_use_their_parents_keys_until_those_expire(server, proxy, key_source):
    proxy.plant(["expired:Credential=first"])
    path = upload(server, photos())
    with images(path, "backend.workers=2") as loader:
        assert (len(by_path(loader)), key_source()) == (21, 2)
    with images(path, "backend.workers=1") as loader:
        proxy.plant(["expired"])
        assert (len(by_path(loader)), key_source()) == (21, 3)


def test_a_forbidden_object_is_a_bad_file_but_a_forbidden_folder_is_not(server, proxy):
    image = encoded(picture(0), "PNG")
    path = upload(server, {f"{folder}/{n}.png": image for folder in ("cat", "dog") for n in "abc"})
    options = "data.on_error=skip", "backend.workers=0"
    proxy.plant(["forbidden:/cat/a.png"])
    with images(path, *options) as loader:
        assert (len(by_path(loader)), list(loader.skipped)) == (5, [f"{path}cat/a.png"])
    for everything in ("forbidden:/dog/", "forbidden:.png"):
        proxy.plant([everything])
        with pytest.raises(HarnessError, match="No object near it"):
            with images(path, *options) as loader:
                list(loader)


def test_without_the_right_to_list_the_last_object_read_tells_whom_a_403_blames(server, proxy):
    folder = locate(upload(server, {"a.txt": b"a", "b.txt": b"b"}), Access())
    proxy.plant(["forbidden:list-type", "forbidden:/b.txt"])
    assert (folder / "a.txt").read_bytes() == b"a"
    with pytest.raises(PermissionError):
        (folder / "b.txt").read_bytes()
    proxy.plant(["forbidden:HTTP"])
    with pytest.raises(HarnessError, match="No object near it"):
        (folder / "b.txt").read_bytes()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_requester_pays_bucket(server, proxy, backend):
    path = upload(server, photos(2))
    proxy.plant(["forbidden:!x-amz-request-payer"])
    with pytest.raises(HarnessError, match=r"data\.requester_pays"):
        images(path)
    with images(path, "data.requester_pays=true", f"backend={backend}") as loader:
        assert len(by_path(loader)) == 2
    with pytest.raises(HarnessError, match="needs keys"):
        images(path, "data.requester_pays=true", "data.anonymous=true")


@pytest.mark.parametrize("pattern", ["{0}/{1}.jpg", "img_{0}{1}.jpg", "猫/{0}/{1}"])
def test_a_long_listing_is_made_on_several_threads(server, pattern):
    keys = sorted(pattern.format(tens, ones) for tens in range(4) for ones in range(10))
    keys += ["猫猫"]
    bucket = locate(upload(server, dict.fromkeys(keys, b"x")), Access(concurrency=4))
    threads = set()

    def short_page(**options):
        threads.add(threading.get_ident())
        return bucket._list_page(MaxKeys=12, **options)

    assert [entry["Key"] for entry in list_objects(short_page, bucket.access, True)] == keys
    assert len(threads) > 1


@pytest.mark.parametrize(("concurrency", "requests"), [(1, 1), (2, 2), (32, 4)])
def test_a_long_range_is_fetched_in_concurrent_parts(server, concurrency, requests):
    data = np.random.default_rng(0).bytes(3_500_000)
    path = locate(upload(server, {"a": data}) + "a", Access(concurrency=concurrency))
    with path.open() as file:
        file.read(1)
        file.seek(50_000)
        usage.drain()
        assert file.read(9_000_000) == data[50_000:]
    assert usage.drain()["requests"] == requests
    with path.open() as file:  # its size is not yet known, so some parts lie past its end
        assert file.read(9_000_000) == data


@pytest.mark.slow
def test_reading_without_keys(server, monkeypatch):
    path = upload(server, photos(2)) + "dog/a+b 01.JPG"
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(HarnessError, match=r"data\.anonymous=true"):
        images(path)
    with images(path, "data.anonymous=true") as loader:
        assert real_ids(loader) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_command_on_two_ranks(tmp_path, server, backend):
    options = (
        "data=image_folder",
        "batch_size=4",
        "ranks=2",
        "measure.epochs=1",
        "measure.repeats=1",
    )
    result = run(
        tmp_path, f"data.path={upload(server, photos())}", f"backend={backend}", *options
    ).result
    metrics, rate = result["metrics"], result["metrics"]["samples_per_s"]["mean"]
    assert (result["audit"]["verdict"], result["details"]["cache"]["verified"]) == ("pass", False)
    assert metrics["mb_per_s"] == pytest.approx(rate * sum(map(len, photos().values())) / 21e6)
    figures = [metrics[key] for key in ("requests_per_sample", "retries", "fetched_over_used")]
    assert figures == [1, 0, 1]
    assert not [warning for warning in result["warnings"] if "DALI" in warning]


@pytest.mark.parametrize("seconds", [1, 10])  # a small object is fetched, and a large downloaded
@pytest.mark.slow
def test_a_copy_reads_each_object_once_and_then_needs_no_network(tmp_path, server, proxy, seconds):
    (tmp_path / "data").mkdir()
    write_drive(tmp_path / "data/a.mov", 0, seconds)
    options = f"data.path={upload(server, tmp_path / 'data')}", "data.size=32", "data.layout=raw"
    workload = compose(options).index_workload(Progress(), True, False)
    usage.drain()
    workload.open_copy(tmp_path / "cache", Progress())
    assert usage.drain()["bytes_fetched"] == (tmp_path / "data/a.mov").stat().st_size
    proxy.plant(["keys"] * 5)
    assert len(workload.read(Chunk(np.arange(3))).ids) == 3
    assert proxy.plant() == 5
