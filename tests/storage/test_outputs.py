"""Listings leave out what the harness wrote, and a scan keeps what the user wrote."""

import shutil

import pytest

from harness.storage.cache import cached_folder
from harness.storage.exclusions import read_exclusions, write_exclusions
from harness.storage.listing import list_files
from harness.storage.location import locate
from harness.storage.s3_client import Access
from harness.system.progress import Progress
from tests.compatibility.samples import FORMATS
from tests.support.s3 import KEYS, point_at, serving, upload

USERS = [
    "a.txt",
    "exp/logs/notes.txt",
    "exp/report.csv",
    "exp/watch/1.png",
    "other/logs/trial-0.log",
    "other/result.json",
    "outputs/1.png",
]


@pytest.fixture
def mixed(tmp_path):
    """A data folder with outputs in it, some of which share a folder with the user's files."""
    root = tmp_path / "data"
    for run_folder in ("outputs/day/time", "exp", "."):
        shutil.copytree(FORMATS / "sweep-v1/0", root / run_folder, dirs_exist_ok=True)
    shutil.copytree(FORMATS / "results-v1", root / "outputs/stored")
    ours = ["logs/trial-0.log", "exp/contact_sheet.png", "wandb/run-20260101_000000-x/files/a.txt"]
    for name in USERS + ours:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("text")
    cached_folder(root / "cache/text/copy", lambda new: (new / "b.txt").touch(), Progress())
    return root


def test_a_listing_has_all_of_the_users_files_and_none_of_ours(mixed):
    write_exclusions(mixed / "bad.txt", {"a.txt": "is bad"}, ())
    assert list_files(mixed, ("",)).names == USERS
    assert list_files(mixed / "cache/text", (".txt",)).names == ["copy/b.txt"]


@pytest.mark.s3
def test_a_copy_in_s3_lists_the_same_files(mixed, tmp_path, monkeypatch):
    (tmp_path / "s3").mkdir()
    with serving(tmp_path / "s3") as url:
        for name in (*KEYS, "AWS_ENDPOINT_URL"):
            monkeypatch.setenv(name, "")  # so that it is put back
        point_at(url)
        listing = list_files(locate(upload(url, mixed), Access()), ("",))
    assert listing.names == sorted(listing.known) == USERS


def test_a_users_folder_in_the_cache_is_still_listed(tmp_path):
    (tmp_path / "motion").mkdir()
    (tmp_path / "motion/a.png").touch()
    cached_folder(tmp_path / "motion/copy", lambda new: None, Progress())
    assert list_files(tmp_path, (".png",)).names == ["motion/a.png"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_scan_adds_to_the_users_list_and_replaces_only_its_own_entries(
    tmp_path, encoding, newline
):
    path, names = tmp_path / "bad.txt", ["街.png", "dog/1.png", "b.png", "c.png", "d.png"]
    path.write_text("# Mine\n街.png  # mislabelled\n\ndog/", encoding, newline=newline)
    typed = path.read_bytes()

    def excluded():
        return read_exclusions(path).files_among(names)

    write_exclusions(path, {"b.png": "is cut", "c.png": "is empty", "dog/": "is gone"}, ())
    assert excluded() == set(names) - {"d.png"}
    edited = path.read_text(encoding).replace("is empty", "is empty, and I agree")
    path.write_text(edited, encoding, newline=newline)

    write_exclusions(path, {"d.png": "is cut"}, ())  # b.png and c.png were repaired
    assert excluded() == set(names) - {"b.png"}
    assert path.read_bytes().startswith(typed) and path.read_text(encoding).count("dog/") == 1
