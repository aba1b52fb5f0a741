"""Building cache entries once, and applying an exclusion list."""

import errno

import pyarrow as pa
import pytest

from harness.config.compose import compose
from harness.storage.cache import CacheContext, cached_folder, load_or_build
from harness.storage.exclusions import read_exclusions
from harness.storage.tables import cached_table
from harness.system.errors import InputError
from harness.system.progress import Progress


def test_work_that_another_process_finished_meanwhile_is_not_repeated(tmp_path):
    loads = iter([None, "built elsewhere"])
    value = load_or_build(tmp_path / "entry", lambda: next(loads), lambda: "again", Progress())
    assert value == "built elsewhere"


def test_an_interrupted_folder_is_filled_again_and_a_complete_one_is_not(tmp_path):
    def interrupt(folder):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_folder(tmp_path / "entry", interrupt, Progress())
    filled = []
    for _ in range(2):
        cached_folder(tmp_path / "entry", filled.append, Progress())
    assert filled == [tmp_path / "entry"]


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


def test_a_file_system_without_locks_is_named_as_the_cause(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with pytest.raises(InputError, match="has no file locks"):
        load_or_build(tmp_path / "entry", lambda: None, lambda: "built", Progress())
