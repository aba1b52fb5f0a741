"""Corpus files in each format and encoding, good and bad."""

import bz2
import gzip
import json
import lzma
import random
import shutil
import subprocess
import sys
import zipfile

import datasets
import pytest

from harness import HarnessError
from harness.loading.data.pinyin_stream import lines
from tests.support.command import run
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


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("a.jsonl.zst", "utf-8"),
        ("a.txt.zst", "utf-16"),
        ("a.csv", "utf-8-sig"),
        ("a.csv.zst", "gb18030"),
        ("a.tsv.gz", "utf-16"),
    ],
)
def test_zstd_and_csv_files(tmp_path, name, encoding):
    texts = [*TEXTS, '一行,"两行"\n三行']
    write_corpus(tmp_path / name, texts, encoding)
    assert read(tmp_path) == (readable(texts), {})


@pytest.mark.parametrize(
    "name",
    ["a.csv", "a.tsv.gz", "a.jsonl.zst", "license.jsonl", "AA/wiki_00", "train.zh", "part-0.gz"],
)
def test_a_note_does_not_hide_the_corpus_beside_it(tmp_path, name):
    write_corpus(tmp_path / name, TEXTS)
    write_corpus(tmp_path / "about.txt", ["这是语料的说明"])
    assert read(tmp_path) == (readable([*TEXTS, "这是语料的说明"]), {})


def test_data_that_cannot_be_read_is_a_bad_file_beside_a_note(tmp_path):
    write_corpus(tmp_path / "about.txt", ["这是语料的说明"])
    write_corpus(tmp_path / "reviews.csv", TEXTS, field="review")
    text = "\n".join(TEXTS).encode()
    (tmp_path / "a.txt.bz2").write_bytes(bz2.compress(text, 1))
    (tmp_path / "a.txt.xz").write_bytes(lzma.compress(text))
    shutil.make_archive(tmp_path / "b", "gztar", tmp_path, "about.txt")
    with pytest.raises(HarnessError, match=r"(?s)4 files.*bz2.*xz.*tar\.gz.*data\.text_field"):
        read(tmp_path)


def test_notes_code_and_metadata_are_passed_over(tmp_path):
    for name in ("README.md", "readme.txt", "LICENSE", "dataset_info.json", "数据.md", "get.py"):
        write_corpus(tmp_path / name, ["这是语料的说明"])
    write_corpus(tmp_path / "labels.csv", ["体育"], field="label")
    (tmp_path / "counts.csv").write_text("file,lines\na.jsonl,150\n")
    (tmp_path / "SHA256SUMS").write_text("0123abcd  a.jsonl\n")
    (tmp_path / "offsets.bin").write_bytes(random.Random(0).randbytes(9000))
    with pytest.raises(HarnessError, match="holds no corpus file"):
        read(tmp_path)
    write_corpus(tmp_path / "a.jsonl", TEXTS)
    assert read(tmp_path, "data.limit=1") == (readable(TEXTS), {})


@pytest.mark.parametrize("packed", ["a.jsonl.gz", "a.jsonl.zst"])
def test_a_packed_copy_beside_its_file_is_not_read_twice(tmp_path, packed):
    write_corpus(tmp_path / "a.jsonl", TEXTS)
    write_corpus(tmp_path / packed, TEXTS)
    counts, skipped = read(tmp_path, "data.on_error=skip")
    assert (counts, list(skipped)) == (readable(TEXTS), [str(tmp_path / packed)])
    write_corpus(tmp_path / packed, TEXTS[:9])
    assert read(tmp_path) == (readable(TEXTS + TEXTS[:9]), {})


@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_csv_file_with_another_delimiter(tmp_path, delimiter):
    (tmp_path / "a.csv").write_text(f"id{delimiter}Text\n1{delimiter}银行,长城\n", "utf-8")
    assert read(tmp_path) == (readable(["银行长城"]), {})


def test_an_unquoted_comma_does_not_cut_a_document_short(tmp_path):
    (tmp_path / "a.csv").write_text("text\n银行,\n音乐,长城\n", "utf-8")
    with pytest.raises(HarnessError, match="more cells in record 3"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("오늘은 날씨가 좋아서 공원에 산책을 갑니다", "EUC-KR"),
        ("今日は天気がいいので公園へ散歩に行きます", "EUC-JP"),
    ],
)
def test_korean_and_japanese_are_not_read_as_wrong_chinese(tmp_path, text, encoding):
    with pytest.raises(HarnessError, match=r"GB18030 \(set data\.encoding"):
        read(write_corpus(tmp_path / "a.txt", [text] * 9, encoding))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt.gz", "a.parquet"])
def test_an_excluded_line_is_left_out_even_if_it_is_good(tmp_path, name):
    texts, numbers = documents(400), [1, *range(3, 400, 3), 400]
    path = write_corpus(tmp_path / "data" / name, texts)
    (tmp_path / "exclude.txt").write_text("".join(f"{name} line {n}\n" for n in numbers))
    kept = [text for number, text in enumerate(texts, 1) if number not in numbers]
    assert read(path, f"data.exclude={tmp_path / 'exclude.txt'}") == (readable(kept), {})


def test_an_unpacked_copy_follows_its_file_and_is_made_again_if_deleted(tmp_path):
    path, cache = tmp_path / "a.csv", f"cache_dir={tmp_path / 'cache'}"
    for texts in (TEXTS, TEXTS[:9]):
        assert read(write_corpus(path, texts), cache)[0] == readable(texts)
    shutil.rmtree(tmp_path / "cache/pinyin_stream/unpacked")
    assert read(path, cache)[0] == readable(TEXTS[:9])


def test_bad_zstd_and_csv_files_are_named(tmp_path):
    cut = write_corpus(tmp_path / "cut.jsonl.zst", TEXTS)
    cut.write_bytes(cut.read_bytes()[:-50])
    write_corpus(tmp_path / "column.csv", TEXTS, field="body")
    (tmp_path / "quote.csv").write_text('text\n"银行\n', "utf-8")
    (tmp_path / "short.csv").write_text("id,text\n1,银行\n2\n", "utf-8")
    counts, skipped = read(tmp_path, "data.on_error=skip")
    assert counts == readable(["银行"])
    names = ["column.csv", "cut.jsonl.zst", "quote.csv", "short.csv line 3"]
    assert sorted(skipped) == [f"{tmp_path}/{name}" for name in names]


def test_an_archive_is_not_taken_for_text(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "\n".join(TEXTS))
    with pytest.raises(HarnessError, match="is a zip file"):
        read(tmp_path / "a.zip", "data.encoding=utf-8")


def test_a_saved_dataset(tmp_path):
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path, num_shards={"train": 2})
    assert read(tmp_path, "backend.workers=2") == (readable(TEXTS), {})


@pytest.mark.slow
def test_a_hub_dataset(tmp_path):
    for number, name in enumerate(["train-0.jsonl", "train-1.jsonl", "test.jsonl"]):
        write_corpus(tmp_path / "repo" / name, TEXTS[number::3])
    sent = []
    code = """
from tests.support.corpora import stream, targets
print(targets(stream("team/corpus", "backend.workers=1")).total())
stream("hf://team/absent")
"""
    with serving_dataset("team/corpus", tmp_path / "repo", tmp_path / "home", sent) as env:
        ended = subprocess.run(
            [sys.executable, "-c", code], env=env, capture_output=True, text=True
        )
    assert ended.stdout.strip() == str(readable(TEXTS[::3] + TEXTS[1::3]).total()), ended.stderr
    assert "is no local path, and no hub dataset" in ended.stderr
    # One request finds the format, and one brings the block that holds all of the file's pieces.
    assert sorted(sent) == ["train-0.jsonl"] * 2 + ["train-1.jsonl"] * 2


@pytest.mark.slow
def test_a_scan_downloads_only_the_hub_files_that_the_limit_takes(tmp_path):
    for number in range(3):
        write_corpus(tmp_path / "repo" / f"train-{number}.jsonl.zst", TEXTS[number::3])
    options = "data=pinyin_stream", "data.path=hf://team/corpus", "data.limit=1"
    options += (f"cache_dir={tmp_path / 'cache'}",)
    sent = []
    with serving_dataset("team/corpus", tmp_path / "repo", tmp_path / "home", sent) as env:
        refused = run(tmp_path, *options, env=env, expect=2).output
        assert "task=scan" in refused
        sent.clear()
        output = run(tmp_path, "task=scan", *options, env=env).output
        assert "Downloading 1 of the 3 files" in output
        (name,) = sent
        code = f"import harness; print(len(list(harness.open_loader(*{options}))))"
        subprocess.run([sys.executable, "-c", code], env=env, check=True, timeout=120)
    assert sent == [name]


def test_reading_a_private_hub_file_spends_no_api_call(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "a #1 100%.txt").write_text("0123456789")
    code = """
from harness.loading.data.pinyin_stream.hub import HubFile
url = f"hf://datasets/team/corpus@{'1' * 40}/a #1 100%.txt"
print(HubFile(url, 10).fetch(2, 3), HubFile(url, 10).fetch(8, 99))
HubFile(url, 20).fetch(8, 99)
"""
    calls = []
    with serving_dataset("team/corpus", tmp_path / "repo", tmp_path, None, calls, "abc") as env:
        env["HF_TOKEN"] = "abc"
        ended = subprocess.run(
            [sys.executable, "-c", code], env=env, capture_output=True, text=True
        )
    assert (ended.stdout.strip(), calls) == ("b'234' b'89'", []), ended.stderr
    assert "sent 2 bytes in place of 12" in ended.stderr
