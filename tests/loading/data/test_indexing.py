"""The incremental index of files, alone and under the workloads that use it."""

import gzip
import os

import pyarrow as pa
import pytest

from harness import HarnessError
from harness.config.compose import compose
from harness.loading.data.indexing import FileIndex, index_schema, name_array
from harness.loading.data.pinyin_stream import index as corpus_index
from harness.storage.cache import CacheContext
from harness.system.progress import Progress

TEXT = "今天天气很好\n"


class Files:
    """Made-up files, each with a version. It records which of them an index reads."""

    def __init__(self, cache):
        self.entry = cache / "index.arrow"
        self.versions = {"a": 1, "b": 1, "c": 1}
        self.bad = set()

    def index(self, refresh=True):
        """Update the index. Return the names that were read, and those that have an error."""
        names, read = list(self.versions), []

        def measure(number):
            read.append(names[number])
            return {"error": "is locked"} if names[number] in self.bad else {"length": 1}

        context = CacheContext(self.entry.parent, Progress(), refresh)
        schema = index_schema({"length": pa.int64()})
        table = FileIndex(
            self.entry, schema, context, "Indexing", measure, names.__getitem__
        ).update(name_array(names), [(9, version) for version in self.versions.values()])
        rows = {row["name"].decode(): row for row in table.to_pylist()}
        assert list(rows) == names
        return sorted(read), [name for name, row in rows.items() if row["error"]]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path / "cache")


def test_only_new_and_changed_files_are_read(files):
    assert files.index() == (["a", "b", "c"], [])
    assert files.index() == ([], [])
    files.versions = {"b": 2, "bb": 1, "c": 1}
    assert files.index() == (["b", "bb"], [])


def test_a_bad_file_is_tried_once_in_each_run_until_it_is_repaired(files):
    files.bad = {"b"}
    assert files.index() == (["a", "b", "c"], ["b"])
    assert files.index() == (["b"], ["b"])
    assert files.index(refresh=False) == ([], ["b"])
    files.bad = set()
    assert files.index() == (["b"], [])
    assert files.index() == ([], [])


def test_a_file_that_is_still_bad_leaves_the_cache_unwritten(files):
    files.bad = {"b"}
    files.index()
    os.utime(files.entry, (1, 1))
    files.index()
    assert files.entry.stat().st_mtime == 1


def index_corpus(folder):
    config = compose(["data=pinyin_stream", f"data.path={folder}"])
    return config.open_workload(Progress(), refresh=True)


def test_a_corpus_that_has_grown_is_probed_only_in_its_new_file(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    index_corpus(tmp_path)
    (tmp_path / "b.txt").write_text(TEXT * 2, "utf-8")
    probed, probe = [], corpus_index._probe
    monkeypatch.setattr(corpus_index, "_probe", lambda f, *a: probed.append(f.name) or probe(f, *a))
    assert len(index_corpus(tmp_path).files()) == 2
    assert probed == ["b.txt"]


def test_an_indexed_file_is_refused_once_it_has_been_unpacked_beside_itself(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    index_corpus(tmp_path)
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    with pytest.raises(HarnessError, match=r"repeats the text of a\.txt"):
        index_corpus(tmp_path)
