"""Corpus files in each format and encoding, good and bad."""

import gzip
import json
import subprocess
import sys

import datasets
import pytest

from harness import HarnessError
from harness.loading.data.pinyin_stream import lines
from tests.support.corpora import documents, readable, stream, targets, write_corpus
from tests.support.hub import serving_dataset

TEXTS = documents(150)


def read(path, *overrides):
    with stream(path, *overrides) as loader:
        return targets(loader), loader.skipped


@pytest.mark.parametrize(
    "name",
    ["a.jsonl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("a.txt", "a.txt.gz"))],
)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("gb18030", "\n")],
)
def test_a_file_as_people_save_it(tmp_path, name, encoding, newline):
    texts = [text.replace("𠮷", "").replace("兙", "") for text in TEXTS]
    texts.append("上不三")  # 上 is U+4E0A, so in UTF-16 it holds the byte of a line break
    assert read(write_corpus(tmp_path / name, texts, encoding, newline)) == (readable(texts), {})


def test_no_final_newline_long_lines_and_joined_gzip_files(tmp_path):
    texts = ["长" * 30_000, *TEXTS, "城" * 9000]
    data = "\n".join(texts).encode()
    (tmp_path / "a.txt").write_bytes(data)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(data[:999]) + gzip.compress(data[999:]))
    (tmp_path / "empty.jsonl").touch()
    assert read(tmp_path) == (readable(texts * 2), {})


def test_an_encoding_that_is_not_detected(tmp_path):
    texts = ["臺灣的長城很長，銀行在這裡，我們聽音樂。"] * 9
    path = write_corpus(tmp_path / "a.txt", texts, "big5")
    with pytest.raises(HarnessError, match=r"a\.txt.*is not detected.*data\.encoding"):
        read(path)
    assert read(path, "data.encoding=Big5") == (readable(texts), {})


@pytest.mark.parametrize(
    ("line", "why"),
    [
        (b'{"content": "cut', "is not JSON"),
        (b'{"title": "a", "body": "b"}', "has no field content or text, only: title, body"),
        (b'{"content": [1]}', "has a list"),
        (b'{"content": "\xff\xfe"}', "data.encoding"),
        (b"[" * 50_000, "nests too deeply"),
        (b'{"content": "' + b"a" * 70_000 + b'"}', "is longer than the limit"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_line_is_named_or_skipped(tmp_path, monkeypatch, line, why):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 60_000)
    path = write_corpus(tmp_path / "a.jsonl", TEXTS)
    good = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join([*good[:120], line, *good[120:]]))
    with pytest.raises(HarnessError, match=f"a.jsonl line 121: .*{why}"):
        read(path)
    counts, skipped = read(path, "data.on_error=skip")
    assert (counts, list(skipped)) == (readable(TEXTS), [f"{path} line 121"])


def test_bad_files_are_named_together_or_skipped(tmp_path):
    write_corpus(tmp_path / "good.jsonl", TEXTS, field="Text")
    write_corpus(tmp_path / "field.jsonl", TEXTS, field="body")
    write_corpus(tmp_path / "column.parquet", TEXTS, field="body")
    (tmp_path / "array.json").write_text(json.dumps([{"text": "中"}]))
    (tmp_path / "broken.parquet").write_text("PAR1")
    with pytest.raises(HarnessError, match=r"(?s)4 files.*JSON Lines.*damaged.*only: body"):
        read(tmp_path)
    counts, skipped = read(tmp_path, "data.on_error=skip")
    assert (counts, len(skipped)) == (readable(TEXTS), 4)
    assert read(tmp_path / "column.parquet", "data.text_field=body")[0] == readable(TEXTS)


def test_a_gzip_file_that_is_cut_short(tmp_path):
    path = write_corpus(tmp_path / "a.txt.gz", documents(3000))
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(HarnessError, match=r"a\.txt\.gz: is cut short"):
        read(path)
    counts, skipped = read(path, "data.on_error=skip")
    assert list(skipped) == [str(path)]
    assert 0.9 < counts.total() / readable(documents(3000)).total() < 1


@pytest.mark.parametrize("texts", [["only English"] * 999, []])
def test_a_corpus_with_no_chinese(tmp_path, texts):
    with pytest.raises(HarnessError, match="no Chinese text"):
        read(write_corpus(tmp_path / "a.jsonl", texts), "data.on_error=skip")


def test_a_saved_dataset(tmp_path):
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path, num_shards={"train": 2})
    assert read(tmp_path, "backend.workers=2") == (readable(TEXTS), {})


@pytest.mark.slow
def test_a_hub_dataset(tmp_path):
    for number, name in enumerate(["train-0.jsonl", "train-1.jsonl", "test.jsonl"]):
        write_corpus(tmp_path / "repo" / name, TEXTS[number::3])
    code = """
from tests.support.corpora import stream, targets
print(targets(stream("team/corpus", "backend.workers=1")).total())
stream("hf://team/absent")
"""
    with serving_dataset("team/corpus", tmp_path / "repo", tmp_path / "home") as env:
        ended = subprocess.run(
            [sys.executable, "-c", code], env=env, capture_output=True, text=True
        )
    assert ended.stdout.strip() == str(readable(TEXTS[::3] + TEXTS[1::3]).total()), ended.stderr
    assert "is no local path, and no hub dataset" in ended.stderr
