"""Building cache entries once, and applying an exclusion list."""

import errno
import os
import subprocess
import sys

import pyarrow as pa
import pytest

from harness.config.compose import compose
from harness.storage import leases
from harness.storage.cache import CacheContext, cached_folder, load_or_build
from harness.storage.exclusions import read_exclusions
from harness.storage.tables import cached_table, map_table, read_table, save_table, table_file
from harness.system.progress import Progress
from tests.support.caches import make_old


def test_work_that_another_process_finished_meanwhile_is_not_repeated(tmp_path):
    loads = iter([None, "built elsewhere"])
    value = load_or_build(tmp_path / "entry", lambda: next(loads), lambda: "again", Progress())
    assert value == "built elsewhere"


def test_an_interrupted_folder_is_filled_again_and_a_complete_one_is_not(tmp_path):
    def interrupt(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder(tmp_path / "entry", interrupt, Progress())
    found = []
    for _ in range(2):
        cached_folder(tmp_path / "entry", lambda new: found.append(os.listdir(new)), Progress())
    assert found == [["half"]]


def test_a_slower_builder_leaves_a_complete_folder_as_it_is(tmp_path, monkeypatch):
    def slower(draft):
        cached_folder(tmp_path / "entry", lambda new: (new / "a").write_text("first"), Progress())
        (draft / "a").write_text("second")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", lambda *_: None)
    assert (cached_folder(tmp_path / "entry", slower, Progress()) / "a").read_text() == "first"
    assert not list(tmp_path.glob("*.part"))


def test_a_folder_that_was_left_incomplete_is_completed(tmp_path):
    (tmp_path / "entry").mkdir()
    (tmp_path / "entry/a").write_text("ha")
    cached_folder(tmp_path / "entry", lambda new: (new / "a").write_text("half"), Progress())
    assert (cached_folder(tmp_path / "entry", None, Progress()) / "a").read_text() == "half"


def table_of(folder, text):
    batch = pa.RecordBatch.from_pydict({"text": [text]})
    context = CacheContext(folder, Progress(), True)
    return cached_table(
        folder / "table.arrow", batch.schema, lambda: text, lambda: [batch], context
    )


def test_an_outdated_table_stays_while_its_reader_lives_and_then_goes(tmp_path):
    old = table_file(table_of(tmp_path, "old"))
    make_old(tmp_path)
    leases.renew_all()
    new = table_file(table_of(tmp_path, "new"))
    assert map_table(old)["text"].to_pylist() == ["old"]
    make_old(tmp_path)
    table_of(tmp_path, "new")
    assert list(tmp_path.glob("*.arrow")) == [new]


def test_an_idle_process_renews_its_leases(tmp_path):
    script = """
import os, pathlib, time
from harness.storage import leases
leases._RENEWED_EVERY_S = 0.01
leases.hold(pathlib.Path(), [pathlib.Path("file")])
(lease,) = pathlib.Path(".leases").iterdir()
os.utime(lease, (1, 1))
while lease.stat().st_mtime == 1:
    time.sleep(0.01)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=60).returncode == 0


@pytest.mark.parametrize("has_links", [True, False])
def test_a_table_with_a_changed_value_is_not_delivered(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    table = table_of(tmp_path, "right")
    save_table(tmp_path / "saved.arrow", table)
    for file in (table_file(table), tmp_path / "saved.arrow"):
        file.write_bytes(b"wrong".join(file.read_bytes().rsplit(b"right", 1)))
    rebuilt = table_of(tmp_path, "right")
    assert rebuilt["text"].to_pylist() == ["right"] and table_file(rebuilt) != table_file(table)
    assert not len(read_table(tmp_path / "saved.arrow", table.schema))


def test_a_table_is_rebuilt_only_if_its_version_differs_or_it_is_outdated(tmp_path):
    schema = pa.schema({"build": pa.int64()})
    builds = iter(range(10))

    def build():
        yield pa.RecordBatch.from_pydict({"build": [next(builds)]}, schema)

    def build_number(version, refresh=True, outdated=False):
        context = CacheContext(tmp_path, Progress(), refresh)
        entry = tmp_path / "table.arrow"
        table = cached_table(entry, schema, lambda: version, build, context, lambda _: outdated)
        return table["build"][0].as_py()

    assert build_number("a") == build_number("a") == 0
    assert build_number("b", refresh=False) == 0
    assert build_number("b") == 1
    assert build_number("b", outdated=True) == 2


def test_a_file_or_row_is_excluded_by_its_name_or_its_full_path(tmp_path):
    (tmp_path / "list").write_text(f"a\n{tmp_path}/b\nc row 1\n{tmp_path}/c row 4\nd row 2")
    exclusions = read_exclusions(tmp_path / "list")
    index = pa.table({"name": [b"a", b"b", b"c"]})
    assert exclusions.drop_files(index, tmp_path)["name"].to_pylist() == [b"c"]
    with_paths = index.append_column("path", [[f"{tmp_path}/{name}" for name in "abc"]])
    assert exclusions.drop_files(with_paths)["name"].to_pylist() == [b"c"]
    assert exclusions.parts_of(tmp_path / "c", "row", None) == {1, 4}


def test_the_exclusion_list_is_read_once(tmp_path):
    path = tmp_path / "exclude.txt"
    path.write_text("a.mov\n")
    config = compose([f"data.exclude={path}"]).data
    assert config.excluded().files_among(["a.mov", "b.mov"]) == {"a.mov"}
    path.unlink()
    assert config.excluded().files_among(["a.mov", "b.mov"]) == {"a.mov"}


def test_a_file_system_without_locks_can_hold_the_cache(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    assert load_or_build(tmp_path / "entry", lambda: None, lambda: "built", Progress()) == "built"


def test_a_table_that_another_valid_one_has_overwritten_is_built_again(tmp_path):
    other = table_file(table_of(tmp_path / "other", "theirs"))
    table_file(table_of(tmp_path / "own", "ours")).write_bytes(other.read_bytes())
    assert table_of(tmp_path / "own", "ours")["text"].to_pylist() == ["ours"]
