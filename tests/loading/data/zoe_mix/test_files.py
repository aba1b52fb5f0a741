"""Mix files and files of conversations, good and bad."""

import json
from collections import Counter

import datasets
import pytest

from harness import HarnessError
from harness.loading.data.zoe_mix import lengths, records, row_file
from tests.support.mixes import (
    assert_same_batches,
    chat,
    mix_loader,
    write_image,
    write_lines,
    write_mix,
)

ROWS = [chat(f"问题 {n}", f"a\u2028{n}") for n in range(5)]


def epoch(path, *overrides):
    with mix_loader(path, "sampler=sequential", *overrides) as loader:
        return list(loader)


def described(path, *overrides):
    with mix_loader(path, *overrides) as loader:
        return [loader.describe(id_) for id_ in range(loader.workload.catalog.size)]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        pytest.param("", 100, marks=pytest.mark.slow),
        ("ratio: 0.29,", 29),
        ("ratio: 2.5,", 250),
        ("ratio: 3, num: 1e2,", 100),
        pytest.param("num: 7,", 7, marks=pytest.mark.slow),
    ],
)
def test_each_file_gives_what_the_formula_says(tmp_path, settings, count):
    for name in "ab":
        write_lines(tmp_path / f"{name}.jsonl", ROWS * 20)
    (tmp_path / "mix.yml").write_text(
        f"dataset:\n s: {{{settings} data_paths: [a.jsonl, b.jsonl]}}"
    )
    sources = described(tmp_path / "mix.yml")
    for name in "ab":
        copies = Counter(s["row"] for s in sources if s["path"].endswith(f"{name}.jsonl"))
        assert (copies.total(), len(copies)) == (count, min(count, 100))
        assert max(copies.values()) - min(copies.values()) <= 1
    assert [s["path"] for s in sources] != sorted(s["path"] for s in sources)
    assert sources != described(tmp_path / "mix.yml", "seed=1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("array", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_files_as_people_save_them(tmp_path, encoding, array):
    lines = [
        json.dumps(row, ensure_ascii=False).replace('"messages"', '"Messages"') for row in ROWS
    ]
    text = "\n [" + ",\n".join(lines) + "]\n\n" if array else "\n" + " \n\n".join(lines)
    (tmp_path / "数据 1.JSON").write_text(text, encoding, newline="\r\n")
    mix = "Dataset:\n\n  clean:\n    Data_Paths: 数据 1.JSON\n"
    (tmp_path / "Mix.YAML").write_text(mix, encoding, newline="\r\n")
    write_lines(tmp_path / "clean/数据 1.JSON", ROWS).with_name("m.yaml").write_text(mix, "utf-8")
    assert_same_batches(epoch(tmp_path / "Mix.YAML"), epoch(tmp_path / "clean/m.yaml"))


@pytest.mark.parametrize("form", ["parquet", "saved", "embedded"])
def test_tables_give_the_same_rows(tmp_path, form):
    image = write_image(tmp_path / "a.png")
    rows = [chat("<image>a", images=["a.png"]), chat("b", images=[])]
    (tmp_path / "lines").mkdir()
    expected = epoch(write_lines(tmp_path / "lines/t", rows), f"data.media_root={tmp_path}")
    if form == "embedded":
        rows[0]["images"] = [{"bytes": image.read_bytes(), "path": "gone.png"}]
    table = datasets.Dataset.from_list(rows)
    table.save_to_disk(tmp_path / "t") if form == "saved" else table.to_parquet(tmp_path / "t")
    before = sorted(tmp_path.rglob("*"))
    assert_same_batches(epoch(tmp_path / "t"), expected)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("order", [1, -1])
def test_files_with_clashing_columns_load_together(tmp_path, order):
    write_image(tmp_path / "a.png")
    write_lines(tmp_path / "a", [chat("a", id=1, images=[], extra={"x": 1})])
    write_lines(
        tmp_path / "b", [chat("<image>", id="x", images="a.png", extra=[1]), chat("b", id=2.5)]
    )
    write_lines(tmp_path / "c", [chat("<image>", images=["a.png"], videos=None, audio="")])
    paths = ", ".join("abc"[::order])
    (tmp_path / "m.yaml").write_text(f"dataset: {{s: {{data_paths: [{paths}]}}}}")
    (batch,) = epoch(tmp_path / "m.yaml", "data.max_patch_grid=1")
    assert (batch["sample_id"].min(), len(batch["images"])) == (0, 2)


@pytest.mark.parametrize("pack", ["none", pytest.param("across", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "line 1202 is not JSON"),
        pytest.param("[" * 100_000, "line 1202 nests too deeply", marks=pytest.mark.slow),
        pytest.param(
            '{"text": "a"}',
            "has no `messages` or `conversations`, only: text",
            marks=pytest.mark.slow,
        ),
        pytest.param(json.dumps(chat("\ud800")), "is not valid UTF-8", marks=pytest.mark.slow),
        (
            json.dumps(chat("<image><image>", image="a.jpg")),
            "2 <image> placeholders, but lists only 1",
        ),
        pytest.param(
            json.dumps(chat("<image>", image="gone.jpg")),
            "gone.jpg is missing",
            marks=pytest.mark.slow,
        ),
        (json.dumps(chat("<image>", image="cut.jpg")), "cut.jpg is damaged"),
        pytest.param(
            json.dumps(chat("<audio>", audio="cut.jpg")),
            "cut.jpg has no audio",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            json.dumps(chat("<video>", video="gone.mp4")),
            "gone.mp4 is missing",
            marks=pytest.mark.slow,
        ),
        (json.dumps(chat("x" * 300)), "over data.max_length=256"),
    ],
    ids=range(10),
)
def test_a_bad_row_is_named_or_skipped_and_counted(tmp_path, line, cause, pack):
    image = write_image(tmp_path / "cut.jpg", 300, 300)
    image.write_bytes(image.read_bytes()[:-2000])
    good = json.dumps(chat("a")) + "\n"
    (path := tmp_path / "a.jsonl").write_text("\n" + good * 1200 + line + "\n" + good * 3)
    overrides = f"data.pack={pack}", "batch_size=64"
    with pytest.raises(HarnessError) as caught:
        epoch(path, *overrides)
    assert f"{path} line 1202" in str(caught.value)
    assert cause in str(caught.value)
    with mix_loader(path, *overrides, "data.on_error=skip") as loader:
        ids = [id_ for batch in loader for id_ in batch["sample_id"].ravel().tolist() if id_ >= 0]
        assert (len(set(ids)), list(loader.skipped)) == (1203, [f"{path} row 1200"])


def test_a_row_in_another_encoding_is_named_and_not_misread(tmp_path):
    rows = [chat("a", note="café"), chat("café")]
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (path := tmp_path / "a.jsonl").write_text(text, "cp1252")
    with mix_loader(path, "data.on_error=skip") as loader:
        assert loader.skipped == {
            f"{path} row 1": "line 2 is not valid UTF-8. Save the file as UTF-8."
        }
        assert loader.describe(0)["row"] == 0


def test_rows_are_read_across_the_batches_of_the_cached_table(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [chat(str(number)) for number in range(2100)])
    with mix_loader(path) as loader:
        (file,) = loader.workload.selection.files
    for first, count in ((0, 1), (1000, 1), (999, 2), (900, 1200)):
        questions = [int(row["messages"][0]["content"]) for row in file.read(first, count)]
        assert questions == list(range(first, first + count))


def test_a_line_past_the_limit_costs_only_its_own_row(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_LINE_CHARACTERS", 200)
    path = write_lines(tmp_path / "a.jsonl", [chat("a"), chat("x" * 900), chat("b")])
    assert sorted(source["row"] for source in described(path, "data.on_error=skip")) == [0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset: {s: {data_paths: [a, gone.json]}}", "no such file: .*gone.json"),
        ("dataset: {s: {ration: 2, data_paths: [a]}}", "dataset.s: `ration` is not a key"),
        ("dataset: {s: {ratio: -1, data_paths: [a]}}", "ratio must be a number from 0 up"),
        ("dataset: {s: {ratio: '0,5', data_paths: [a]}}", "not 0,5"),
        ("dataset: {s: {num: 1.5, data_paths: [a]}}", "whole number"),
        ("dataset: {s: {num: 0, data_paths: [a]}}", "every source is turned off"),
        ("dataset: {s: {ratio: 0.01, data_paths: [a]}}", "gives 0 rows"),
        ("dataset: {s: {ratio: 1e12, data_paths: [a]}}", "must give 1 to"),
        ("dataset:\n s: {data_paths: [a]}\n s: {data_paths: [a]}", "line 3: s stands twice"),
        ("dataset:\n\ts: 1", "line 2"),
        pytest.param("[" * 5000, "nests too deeply", marks=pytest.mark.slow),
        ("", "must be a mapping"),
    ],
    ids=range(12),
)
def test_a_bad_mix_file_is_an_error_even_when_skipping(tmp_path, text, message):
    write_lines(tmp_path / "a", ROWS)
    (tmp_path / "mix.yaml").write_text(text)
    with pytest.raises(HarnessError, match=message):
        mix_loader(tmp_path / "mix.yaml", "data.on_error=skip")


def test_only_what_changed_is_indexed_and_only_when_needed(tmp_path, monkeypatch):
    work = []

    def record_calls(module, name, kind, path_of):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: work.append((kind, *path_of(a))) or real(*a))

    record_calls(row_file, "read_records", "read", lambda a: [a[0].name])
    record_calls(lengths, "_measure_rows", "measured", lambda a: [a[0].path.name, len(a[1])])

    def work_for(*overrides):
        work.clear()
        described(mix, *overrides)
        return sorted(entry for entry in work if entry[-1])

    mix = write_mix(tmp_path)
    with_audio = "measured", "media.json", 1  # no other row could be too long
    assert work_for() == [with_audio, ("read", "chat.jsonl"), ("read", "media.json")]
    assert work_for() == []
    assert sum(entry[2] for entry in work_for("data.pack=across", "data.limit=4")) == 4
    both = [("measured", "chat.jsonl", 30), ("measured", "media.json", 9)]
    assert work_for("data.pack=across") == both
    mix.write_text(mix.read_text().replace("0.5", "0.9"))
    assert work_for("sampler=flop_balance", "data.shift_token=true") == []
    write_lines(tmp_path / "chat.jsonl", ROWS)
    assert work_for("data.pack=source") == [("measured", "chat.jsonl", 5), ("read", "chat.jsonl")]


def test_putting_a_missing_image_back_mends_the_index(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [chat("<image>", image="a.jpg")])
    with pytest.raises(HarnessError, match="is missing"):
        epoch(path, "data.pack=across")
    write_image(tmp_path / "a.jpg")
    assert len(epoch(path, "data.pack=across")[0]["images"]) > 0
