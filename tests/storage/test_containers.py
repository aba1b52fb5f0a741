"""Listing and reading the members of tar, zip and Parquet files, whole and damaged."""

import gzip
import io
import json
import multiprocessing
import os
import pickle
import struct
import tarfile
import zipfile
from dataclasses import replace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.storage.cache import CacheContext
from harness.storage.containers import shard
from harness.storage.exclusions import Entry, Exclusions
from harness.storage.listing import list_files
from harness.storage.location import fetch_all, locate
from harness.storage.s3_client import Access
from harness.storage.s3_path import S3Path
from harness.system.errors import InputError
from harness.system.progress import Progress
from tests.support.s3 import KEYS, point_at, serving, upload

FILES = {f"c{n % 2}/{n:02}.jpg": np.random.default_rng(n).bytes(3000 + n) for n in range(20)}


@pytest.fixture
def context(tmp_path):
    return CacheContext(tmp_path / "cache", Progress(), True)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def tar(files, special=()):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
        for name, kind, target in special:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            archive.addfile(info)
    return out.getvalue()


def zipped(files, method=zipfile.ZIP_STORED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def parquet(files):
    images = [{"bytes": content, "path": name} for name, content in files.items()]
    features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    table = pa.table(
        {"image": images, "label": [n % 3 - 1 for n in range(len(files))]},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    out = io.BytesIO()
    pq.write_table(table, out, row_group_size=8)
    return out.getvalue()


FORMATS = {
    "a.tar": tar,
    "stored.zip": zipped,
    "deflated.ZIP": lambda files: zipped(files, zipfile.ZIP_DEFLATED),
    "a.parquet": parquet,
}


def listed(path, context, **options):
    return list_files(path, (".jpg",), context, **options)


def contents(listing):
    members = [listing.root / name for name in listing.names]
    return dict(zip(listing.names, fetch_all(members), strict=True))


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_members_read_as_the_files_that_were_packed(name, data, context):
    (data / name).write_bytes(FORMATS[name](FILES))
    for path, refresh in [(data, True), (data / name, True), (data / name, False)]:
        listing = listed(path, replace(context, refresh=refresh))
        assert contents(listing) == under(name, FILES)
    member = pickle.loads(pickle.dumps(listing.root / name / "c1/11.jpg"))
    assert str(member) == f"{data}/{name}/c1/11.jpg"
    assert member.stat().st_size == 3011
    assert member.parent.is_dir()
    with member.open("rb") as file:
        file.seek(-10, os.SEEK_END)
        assert file.read(100) == FILES["c1/11.jpg"][-10:]
    with pytest.raises(FileNotFoundError):
        (listing.root / name / "c1/10.jpg").read_bytes()


def test_patterns_pick_shards_and_name_a_missing_one(data, context):
    for number in (8, 9, 11, 12):
        (data / f"t-{number:02}.tar").write_bytes(tar({"a.jpg": bytes([number])}))
    listing = listed(data / "t-{09..11}.tar", context)
    assert contents(listing) == {"t-09.tar/a.jpg": b"\x09", "t-11.tar/a.jpg": b"\x0b"}
    assert listing.members.bad == {"t-10.tar": "is missing"}
    assert list(listed(data / "t-0*.tar", context).names) == ["t-08.tar/a.jpg", "t-09.tar/a.jpg"]
    with pytest.raises(InputError, match=r"matches v-\*"):
        listed(data / "v-*", context)


def test_loose_files_win_over_archives_beside_them(data, context):
    (data / "a.tar").write_bytes(tar(FILES))
    assert listed(data, context).members
    (data / "b.jpg").write_bytes(b"b")
    for refresh in (True, False):
        assert listed(data, replace(context, refresh=refresh)).names == ["b.jpg"]


def test_only_a_changed_shard_is_scanned_again(data, context):
    for name in ("a.tar", "b.tar"):
        (data / name).write_bytes(tar({"1.jpg": b"old"}))
    stale = listed(data, context)
    before = {path: path.stat().st_ino for path in context.cache_dir.rglob("shard-*")}
    (data / "b.tar").write_bytes(tar(FILES))
    with pytest.raises(OSError, match="has changed"):
        (stale.root / "b.tar/1.jpg").read_bytes()
    assert len(listed(data, context).names) == 21
    assert sorted(path.stat().st_ino == old for path, old in before.items()) == [False, True]


@pytest.mark.parametrize("name", ["a.tar", "deflated.ZIP"])
def test_labels_come_from_the_members_beside(name, data, context):
    files = {"1.cls": b"\xef\xbb\xbf7\r\n", "1.left.jpg": b"a", "1.json": b'{"a": {"b": "cat"}}'}
    files |= {"2.jpg": b"b", "2.json": b"{", "._2.jpg": b"", "__MACOSX/2.jpg": b""}
    (data / name).write_bytes(FORMATS[name](files))
    assert listed(data, context).members.labels.to_pylist() == ["7", None]
    members = listed(data, context, label="a.b").members
    assert members.labels.to_pylist() == ["cat"]
    assert "2.json" in members.bad[f"{name}/2.jpg"]


def test_parquet_gives_labels_and_class_names(data, context):
    (data / "a.parquet").write_bytes(parquet(FILES))
    pq.write_table(pa.table({"url": ["x"]}), data / "metadata.parquet")
    members = listed(data, context).members
    assert members.class_names == ["cat", "dog"]
    assert members.labels.to_pylist()[:3] == [None, "0", "1"]
    assert members.groups.tolist() == [0] * 8 + [1] * 8 + [2] * 4
    with pytest.raises(InputError, match="no column kind"):
        listed(data, context, label="kind")


def test_plain_binary_columns_are_chosen_by_name(data, context):
    pq.write_table(pa.table({"x": [b"1", None], "y": [b"2", b"3"]}), data / "a.parquet")
    with pytest.raises(InputError, match="columns: x, y"):
        listed(data, context)
    listing = listed(data, context, column="x")
    assert contents(listing) == {"a.parquet/00000000.bin": b"1"}
    assert list(listing.members.bad) == ["a.parquet/00000001.bin"]


def test_links_sparse_members_and_nested_or_joined_tars(data, context):
    special = [
        ("hard.jpg", tarfile.LNKTYPE, "./a.jpg"),
        ("d/soft.jpg", tarfile.SYMTYPE, "../a.jpg"),
        ("out.jpg", tarfile.SYMTYPE, "../a.jpg"),
        ("sparse.jpg", tarfile.GNUTYPE_SPARSE, ""),
    ]
    nested = tar({"n1.tar": tar({"b.jpg": b"a"}), "c.jpg": b"a"})
    (data / "x.tar").write_bytes(tar({"./a.jpg": b"a"}, special) + nested)
    listing = listed(data, context)
    names = ["a.jpg", "hard.jpg", "d/soft.jpg", "n1/b.jpg", "c.jpg"]
    assert contents(listing) == under("x.tar", dict.fromkeys(names, b"a"))
    assert set(listing.members.bad) == {"x.tar/out.jpg", "x.tar/sparse.jpg"}


@pytest.mark.parametrize(
    ("damage", "bad", "kept"),
    [
        (lambda raw: raw[: 3584 * 5 + 1000], "a.tar/(from byte 17920)", 5),
        (lambda raw: raw[: 3584 * 5].ljust(len(raw), b"\0"), "a.tar/(from byte 17920)", 5),
        (lambda raw: raw[: 3584 * 5], "a.tar/(from byte 17920)", 5),
        (lambda raw: raw[:3584] + b"x" * 512 + raw[4096:], "a.tar/(from byte 3584)", 19),
        (lambda raw: raw[:3584] + bytes(3584) + raw[7168:], "a.tar/(from byte 3584)", 19),
        (lambda raw: b"<html>" * 200, "a.tar", 0),
        (lambda raw: b"", "a.tar", 0),
        (lambda raw: tar({"x" * (2 << 20): b""}), "a.tar", 0),
    ],
)
def test_damage_in_a_tar_is_named_and_the_rest_reads(damage, bad, kept, data, context):
    (data / "a.tar").write_bytes(damage(tar(FILES)))
    (data / "b.tar").write_bytes(tar(FILES))
    listing = listed(data, context)
    assert list(listing.members.bad) == [bad]
    assert len(listing.names) == kept + 20
    assert all(FILES[name[6:]] == content for name, content in contents(listing).items())


@pytest.mark.parametrize("name", FORMATS)
def test_random_damage_is_named_or_harmless(name, data, context):
    raw, random = (
        FORMATS[name]({key: value[:40] for key, value in FILES.items()}),
        np.random.default_rng(0),
    )
    for number in range(25):
        damaged = np.frombuffer(raw, np.uint8).copy()
        damaged[random.integers(len(raw), size=3)] = random.integers(256, size=3)
        (data / f"{number}{name}").write_bytes(damaged.tobytes())
        try:
            listing = listed(data / f"{number}{name}", context)
        except InputError as error:
            assert name in str(error)  # noqa: PT017
        else:
            assert all(isinstance(each, bytes | OSError) for each in contents(listing).values())


def test_a_zip_member_is_held_to_its_declared_size_and_checksum(data, context):
    raw = bytearray(
        zipped({"a.jpg": bytes(10**6), "b.jpg": b"b", "c.jpg": b"c"}, zipfile.ZIP_DEFLATED)
    )
    first = raw.index(b"PK\1\2")
    struct.pack_into("<I", raw, first + 24, 10)
    struct.pack_into("<I", raw, raw.index(b"PK\1\2", first + 4) + 24, 4 * 10**9)
    (data / "a.zip").write_bytes(raw)
    listing = listed(data, context)
    assert "would unpack to 4,000,000,000" in listing.members.bad["a.zip/b.jpg"]
    bomb, good = contents(listing).values()
    assert "size or checksum" in bomb.strerror
    assert good == b"c"


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("a.tar", "MOST_MEMBERS"),
        ("stored.zip", "MOST_DIRECTORY_BYTES"),
        ("a.parquet", "MOST_MEMBERS"),
        ("a.parquet", "MOST_UNPACKED_BYTES"),
    ],
)
def test_limits_are_stated(name, limit, data, context, monkeypatch):
    monkeypatch.setattr(shard, limit, 10)
    (data / name).write_bytes(FORMATS[name](FILES))
    with pytest.raises(InputError, match=r"(limit is|more than) 10\b"):
        listed(data, context)


def test_compressed_tars_and_encrypted_zips_are_refused(data, context):
    for name in ("a.tar.gz", "a.tar"):
        (data / name).write_bytes(gzip.compress(tar(FILES)))
        with pytest.raises(InputError, match="gunzip"):
            listed(data / name, context)
    raw = bytearray(zipped(FILES))
    raw[raw.index(b"PK\1\2") + 8] |= 1
    (data / "a.zip").write_bytes(raw)
    with pytest.raises(InputError, match="is encrypted"):
        listed(data / "a.zip", context)


def test_an_exclude_list_names_a_member_or_a_shard(data, context):
    for name in ("a.tar", "b.tar"):
        (data / name).write_bytes(tar({"1.jpg": b"1", "2.jpg": b"2"}))
    listing = listed(data, context)
    exclusions = Exclusions([Entry("a.tar", 1), Entry(f"{data}/b.tar/1.jpg", 2)])
    kept = exclusions.drop_files(pa.table({"name": listing.members.names}), listing.root)
    assert kept["name"].to_pylist() == [b"b.tar/2.jpg"]
    anywhere = Exclusions([Entry("1.jpg", 1)]).files_among(listing.names, listing.root)
    assert anywhere == {"a.tar/1.jpg", "b.tar/1.jpg"}


def test_open_files_are_bounded_and_work_after_a_fork(data, context):
    for number in range(100):
        (data / f"{number:03}.tar").write_bytes(tar({"a.jpg": bytes([number])}))
    listing = listed(data, context)
    before = psutil.Process().num_fds()
    expected = contents(listing)
    assert psutil.Process().num_fds() <= before + 64
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(contents, [listing]) == expected


@pytest.mark.slow
def test_s3_needs_few_requests(tmp_path, context, monkeypatch):
    sent, send = [], S3Path._send_get
    monkeypatch.setattr(S3Path, "_send_get", lambda *a, **k: sent.append(k) or send(*a, **k))
    for name in [*KEYS, "AWS_ENDPOINT_URL"]:
        monkeypatch.setenv(name, "")  # so that it is put back
        monkeypatch.delenv(name)
    with serving(tmp_path) as url:
        point_at(url)
        folder = upload(url, {name: pack(FILES) for name, pack in FORMATS.items()})
        for name, pattern, most in [
            ("a.tar", "*.tar", 2),
            ("stored.zip", "{stored,missing}.zip", 6),
            ("a.parquet", "a.parquet", 14),
        ]:
            sent.clear()
            listing = listed(locate(folder + pattern, Access()), context)
            assert contents(listing) == under(name, FILES)
            assert len(sent) <= most
            with listing.root.member(3).open("rb") as file:
                assert file.read() == FILES["c1/03.jpg"]
