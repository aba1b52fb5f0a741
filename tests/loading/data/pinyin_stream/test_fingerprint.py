"""A loader state is tied to the content of a corpus, and not to its sizes or its place."""

import gzip
import io
import shutil

import datasets
import pytest

from harness import HarnessError
from harness.loading.data.pinyin_stream import index
from tests.support.corpora import documents, stream, write_corpus

TEXTS = documents(150)


def state_of(path, *overrides):
    with stream(path, *overrides) as loader:
        next(iter(loader))
        return loader.state_dict()


def resume(path, state, *overrides):
    with stream(path, *overrides) as loader:
        loader.load_state_dict(state)
        return next(iter(loader))["input_ids"].tolist()


def write(folder, name, texts):
    if name == "saved":
        datasets.Dataset.from_dict({"text": texts}).save_to_disk(folder)
    else:
        write_corpus(folder / name, texts)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt.gz", "a.csv", "a.parquet", "saved"])
def test_a_state_is_accepted_for_a_copy_and_refused_for_other_lines(tmp_path, name):
    data = tmp_path / "data"
    write(data, name, [*TEXTS, "银行", "音乐", *TEXTS])
    state = state_of(data)
    assert resume(shutil.copytree(data, tmp_path / "copy"), state) == resume(data, state)
    for middle in (["音乐", "银行"], ["银行", "长城"]):
        write(data, name, [*TEXTS, *middle, *TEXTS])
        with pytest.raises(HarnessError, match="another data"):
            resume(data, state)


def test_a_files_name_and_time_of_compression_do_not_count(tmp_path):
    for name, time in (("a.txt.gz", 1), ("b.txt.gz", 2)):
        (tmp_path / name).write_bytes(gzip.compress("\n".join(TEXTS).encode(), mtime=time))
    assert state_of(tmp_path / "a.txt.gz") == state_of(tmp_path / "b.txt.gz")


def test_a_large_corpus_is_known_by_sampled_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_MAX_HASHED_BYTES", 0)
    texts = documents(3000)
    path = write_corpus(tmp_path / "a.txt", texts)
    state = state_of(path)
    write_corpus(path, [*texts[:-2], texts[-1], texts[-2]])
    with pytest.raises(HarnessError, match="another data"):
        resume(path, state)


def test_little_of_a_huge_file_is_read():
    reads = []

    class Zeros(io.BytesIO):
        def read(self, count):
            reads.append(count)
            return bytes(count)

    index._content_hash(Zeros(), 10**11, whole=False)
    assert sum(reads) == 2**21


def test_a_state_of_either_version_is_refused_once_a_good_line_is_excluded(tmp_path):
    path = write_corpus(tmp_path / "a.jsonl", TEXTS)
    state = state_of(path)
    with stream(path) as loader:
        (fingerprint,) = loader.workload.v1_fingerprints()
    old = state | {"version": 1, "fingerprint": state["fingerprint"] | {"data": fingerprint}}
    assert resume(path, old) == resume(path, state)
    (tmp_path / "exclude.txt").write_text("a.jsonl line 2\n")
    for saved in (state, old):
        with pytest.raises(HarnessError, match="another data"):
            resume(path, saved, f"data.exclude={tmp_path / 'exclude.txt'}")
