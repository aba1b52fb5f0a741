"""Conversations in the forms that people have, and rows that are too long."""

import base64
import json

import datasets
import openpyxl
import pytest
from tokenizers import Tokenizer, models

from harness import HarnessError, open_loader
from harness.config.compose import compose
from harness.loading.data.zoe_mix import layout
from harness.system.progress import Progress
from tests.support.command import run
from tests.support.mixes import (
    SHAREGPT_WITH_TOOLS,
    SMALL,
    TOOLS,
    WITH_TOOLS,
    chat,
    mix_loader,
    text_and_labels,
    text_of,
    write_image,
    write_lines,
    write_tone,
)
from tests.support.videos import write_video

END = "<|im_end|>"
USER = {"role": "user", "content": "q"}


def answered(*turns, **columns):
    return {"messages": [USER, *({"role": "assistant"} | turn for turn in turns)]} | columns


def test_tool_calls_are_in_the_text_and_the_labels(tmp_path):
    text, labels, warnings = text_and_labels(tmp_path, {"messages": WITH_TOOLS, "tools": TOOLS})
    call = '<tool_call>\n{{"name": "tide", "arguments": {{"port": "{}"}}}}\n</tool_call>'.format
    assert labels == f"{call('Brest')}\n{call('青岛')}{END}Again.\n{call('Brest')}{END}Rising.{END}"
    assert f"<tools>\n{json.dumps(TOOLS[0], ensure_ascii=False)}\n</tools>" in text
    assert "user\n<tool_response>\n3 m\n</tool_response>\n<tool_response>\n1 m" in text
    assert text_and_labels(tmp_path, SHAREGPT_WITH_TOOLS) == (text, labels, warnings)
    assert warnings == []


def test_a_table_adds_no_empty_arguments_to_a_call(tmp_path):
    calls = [[{"name": "f", "arguments": {key: 1}}] for key in "ab"]
    rows = [answered({"content": None, "tool_calls": each}) for each in calls]
    for row in rows:
        row["messages"][0] = USER | {"tool_calls": None}
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "t.parquet")
    with mix_loader(tmp_path / "t.parquet") as loader:
        text = text_of(next(iter(loader))["input_ids"].ravel())
    assert '{"a": 1}' in text and '{"b": 1}' in text


@pytest.mark.parametrize(
    ("row", "labels", "warning"),
    [
        (answered({"content": "a", "weight": 0}, {"content": "b", "weight": 1}), "b", None),
        (answered({"content": "a", "loss_weight": 0.0}, {"content": "b"}), "b", None),
        (chat("q", "a", label=True), "a", None),
        (answered({"content": "a", "reasoning_content": "r"}), "<think>\nr\n</think>\n\na", None),
        (answered({"content": None, "refusal": "no"}), "no", None),
        (answered({"content": "a", "mood": "x"}), "a", "`mood`, which is not used"),
        (answered({"role": "ChatGPT", "content": "a"}), "a", None),
        (answered({"role": "bing", "content": "a"}), "a", None),
        (chat("q", "a", rejected_response="b"), "a", "beside their own"),
        ({"prompt": [USER], "completion": [{"role": "assistant", "content": "a"}]}, "a", None),
        (chat("What is <video>?", "<audio> too"), "<audio> too", "kept as text"),
        (
            answered({"role": "function_call", "content": "f()"}),
            "<tool_call>\nf()\n</tool_call>",
            None,
        ),
    ],
)
def test_training_signal_is_used_or_reported(tmp_path, row, labels, warning):
    _, found, warnings = text_and_labels(tmp_path, row)
    assert found == labels + END
    assert any(warning in each for each in warnings) if warning else warnings == []
    assert all(each.startswith("1 of the rows") and "row.jsonl line 1" in each for each in warnings)


def delivered_rows(loader):
    ids = [id_ for batch in loader for id_ in batch["sample_id"].ravel().tolist()]
    return sorted(loader.describe(id_)["row"] for id_ in ids)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (answered(), "has no token that is trained on"),
        (answered(chosen={"value": "a"}, rejected={"value": "b"}), "is a preference pair"),
        (answered({"content": "a"}, USER, chosen="b", rejected="c"), "is a preference pair"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "is a preference pair"),
        (answered({"role": "asistant", "content": "a"}), "has the unknown role `asistant`"),
        (answered({"role": "usr", "content": "q"}, {"content": "a"}), "has the unknown role"),
        (answered({"content": "a", "weight": 0.5}), "has a weight other than 0 or 1"),
        (answered(USER | {"train": True}, {"content": "a"}), "gives a weight to a turn that"),
        (answered({"content": "a", "mask": True}), "has a turn with `mask`"),
        (answered(USER | {"images": ["a.png"]}, {"content": "a"}), "has a turn with `images`"),
        (chat("<image>", images=["a.png", "b.png"]), "has no placeholder for 1 of its image"),
        (chat("q", audio="a.wav"), "has no placeholder for 1 of its audio"),
        (chat("<video>\nWhy?"), "has the placeholder <video>, but lists no"),
        (chat("<image>", image="http://127.0.0.1:9/a.png"), "gives its image as a URL"),
    ],
)
def test_a_row_that_would_train_wrongly_is_a_bad_row(tmp_path, row, cause):
    path = write_lines(tmp_path / "a.jsonl", [chat("a"), row, chat("b")])
    with pytest.raises(HarnessError, match=f"a.jsonl line 2 {cause}"):
        mix_loader(path)
    with mix_loader(path, "data.on_error=skip", "batch_size=1") as loader:
        assert (delivered_rows(loader), list(loader.skipped)) == ([0, 2], [f"{path} row 1"])


def test_rows_that_are_switched_off_take_no_step(tmp_path):
    rows = [chat("q", label=False), chat("q", kto_tag=False), chat("q", weight=0)]
    rows += [answered({"content": "a", "loss": False})]
    with mix_loader(write_lines(tmp_path / "a", [*rows, chat("q")]), "batch_size=1") as loader:
        assert (delivered_rows(loader), loader.skipped) == ([4], {})
    assert loader.warnings[0].startswith("4 of the rows are switched off")
    with pytest.raises(HarnessError, match=r"No row of .* can be trained on"):
        mix_loader(write_lines(tmp_path / "b", rows))


def test_images_and_videos_with_no_placeholder_go_before_the_first_question(tmp_path):
    write_image(tmp_path / "a.png")
    write_video(tmp_path / "v.mp4", 5)
    columns = {"images": ["a.png"] * 2, "video": "v.mp4", "system": "s"}
    expected = text_and_labels(tmp_path, chat("<image>\n<image>\n<video>\nq", **columns))
    assert text_and_labels(tmp_path, chat("q", **columns)) == expected


def test_training_needs_a_tokenizer_and_measuring_says_that_it_has_none(tmp_path):
    options = ["data=zoe_mix", f"data.path={write_lines(tmp_path / 'a', [chat('a')])}"]
    with pytest.raises(HarnessError, match=r"data\.tokenizer=bytes"):
        open_loader(*options)
    unset, named = (
        compose(options + more).open_workload(Progress(), True)
        for more in ([], ["data.tokenizer=bytes"])
    )
    assert "each byte of text is a token" in unset.notes.warnings[0]
    assert (named.notes.warnings, named.catalog.fingerprint) == ([], unset.catalog.fingerprint)


def test_alpaca(tmp_path):
    row = {"instruction": "i", "input": "x", "output": "o", "system": "s", "history": [["q", "a"]]}
    turns = ("system", "s"), ("user", "q"), ("assistant", "a"), ("user", "i\nx"), ("assistant", "o")
    text = "".join(f"<|im_start|>{role}\n{content}{END}\n" for role, content in turns)
    assert text_and_labels(tmp_path, row) == (text, f"a{END}o{END}", [])


def test_content_parts_in_every_form_equal_placeholders(tmp_path):
    image = base64.b64encode(write_image(tmp_path / "a.png").read_bytes()).decode()
    sound = base64.b64encode(write_tone(tmp_path / "a.wav", 0.3).read_bytes()).decode()
    write_video(tmp_path / "v.mp4", 5)
    forms = {
        "image": [
            {"type": "image", "image": "a.png"},
            {"type": "image", "image": f"file://{tmp_path}/a.png"},
            {"type": "image_url", "value": "a.png"},
            {"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}},
            {"type": "input_image", "image_url": f"data:image/png;base64,{image}"},
            {"image": "a.png"},
        ],
        "video": [{"type": "video", "video": "v.mp4"}, {"type": "video_url", "value": "v.mp4"}],
        "audio": [
            {"type": "audio", "audio_url": "a.wav"},
            {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}},
        ],
    }
    for kind, file in (("image", "a.png"), ("video", "v.mp4"), ("audio", "a.wav")):
        expected = text_and_labels(tmp_path, chat(f"<{kind}>?", **{kind: file}))
        assert "user\n?" not in expected[0]
        for part in forms[kind]:
            row = chat([part, {"type": "text", "value": "?"}], [{"type": "text", "text": "ok"}])
            assert text_and_labels(tmp_path, row) == expected, part

    video = text_and_labels(tmp_path, chat("<video>?", video="v.mp4"))
    assert text_and_labels(tmp_path, chat("<image>?", video="v.mp4")) == video
    mention = chat([forms["video"][0], {"type": "text", "text": "Is <video> HTML?"}])
    assert "IIIIIs <video> HTML?" in text_and_labels(tmp_path, mention)[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<image>"), "line 1 has 1 <image> placeholder, but lists no image. List a file"),
        (chat([{"type": "file", "file": {}}]), "line 1 has a `content` part of the unknown type"),
    ],
)
def test_an_error_names_the_file_and_one_line(tmp_path, row, message):
    with pytest.raises(HarnessError) as caught:
        text_and_labels(tmp_path, row)
    assert f"row.jsonl {message}" in str(caught.value) and " row 0" not in str(caught.value)


def test_added_special_tokens_are_named_with_their_ids(tmp_path):
    Tokenizer(models.WordLevel({"?": 0, "a": 1}, "?")).save(str(tmp_path / "tokenizer.json"))
    path = write_lines(tmp_path / "a.jsonl", [chat("a")])
    with mix_loader(path, f"data.tokenizer={tmp_path}") as loader:
        (warning,) = loader.warnings
    assert "<|im_start|> (id 2)" in warning and "at least 6 rows" in warning


@pytest.fixture
def long_rows(tmp_path):
    rows = [chat(str(n), "x" * (500 if n % 3 == 0 else 5)) for n in range(30)]
    return write_lines(tmp_path / "long.jsonl", rows)


@pytest.mark.parametrize("overrides", [(), ("data.too_long=fail", "data.on_error=skip")])
def test_a_long_row_is_found_before_the_first_step(long_rows, overrides):
    with pytest.raises(HarnessError, match=r"(?s)10 files or rows.*long\.jsonl line 4: .*too_long"):
        mix_loader(long_rows, *overrides)


@pytest.mark.parametrize("kind", ["image", "video", "audio"])
def test_a_row_whose_media_are_too_long_is_found_before_the_first_step(tmp_path, kind):
    write_image(tmp_path / "image.png")
    write_video(tmp_path / "video.mp4", 100)
    write_tone(tmp_path / "audio.wav", 3, 8000)
    name = next(tmp_path.glob(f"{kind}.*")).name
    count = {"image": 5, "video": 2, "audio": 1}[kind]
    rows = [chat("q"), chat(f"<{kind}>" * count, **{kind: [name] * count})]
    options = "data.image_token_length=20", "data.max_length=100"
    options += "data.audio_tokens_per_second=30", "batch_size=1"
    with pytest.raises(HarnessError, match=r"line 2: the row has .* over data\.max_length=100"):
        mix_loader(path := write_lines(tmp_path / "a", rows), *options)
    if kind == "audio":
        write_tone(tmp_path / name, 1, 8000)
        with mix_loader(path, *options) as loader:
            assert delivered_rows(loader) == [0, 1]


def test_a_long_row_that_the_mix_does_not_take_stops_nothing(long_rows):
    def opens(seed):
        try:
            loader = mix_loader(long_rows, "data.limit=1", "batch_size=1", f"seed={seed}")
        except HarnessError:
            return False
        with loader:
            assert delivered_rows(loader)[0] % 3
        return True

    assert set(map(opens, range(8))) == {False, True}


@pytest.mark.parametrize(("pack", "key"), [("none", "on_error"), ("across", "too_long")])
def test_skipped_long_rows_leave_no_step_of_padding(long_rows, pack, key):
    with mix_loader(long_rows, f"data.{key}=skip", "batch_size=1", f"data.pack={pack}") as loader:
        steps = [[i for i in batch["sample_id"].ravel().tolist() if i >= 0] for batch in loader]
        rows = sorted(loader.describe(id_)["row"] for step in steps for id_ in step)
    assert all(steps) and rows == [n for n in range(30) if n % 3]
    assert len(loader.skipped) == 10 and "10 of the rows are longer" in loader.warnings[0]


def test_truncating_never_cuts_media_in_two(tmp_path):
    write_image(tmp_path / "a.png")
    write_tone(tmp_path / "a.wav", 0.4)
    row = chat("a<image>b<audio>c", "answer", image="a.png", audio="a.wav")
    row["messages"].insert(0, {"role": "assistant", "content": "hi"})
    path = write_lines(tmp_path / "a.jsonl", [row])
    first, rest = "<assistant\nhi>\n", "<user\naIIIIbAAAAAc>\n<assistant\nanswer>\n"
    for limit, kept in ((9, 7), (11, 11), (15, 12), (17, 17), (33, 33)):
        options = f"data.max_length={len(first) + limit}", "data.too_long=truncate", "batch_size=1"
        with mix_loader(path, *options) as loader:
            (batch,) = loader
        assert text_of(batch["input_ids"][0]) == first + rest[:kept]
        assert (len(batch["images"]), len(batch["audio"])) == (kept >= 11, kept >= 17)
        assert any("are cut to" in warning for warning in loader.warnings)


def test_a_row_that_truncation_leaves_without_labels_is_a_bad_row(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [chat("q", "a" * 300), chat("q" * 300)])
    with pytest.raises(HarnessError, match="line 2: no token that is trained on is left"):
        mix_loader(path, "data.too_long=truncate")
    with mix_loader(path, "data.too_long=truncate", "data.on_error=skip", "batch_size=1") as loader:
        assert (delivered_rows(loader), list(loader.skipped)) == ([0], [f"{path} row 1"])


def test_a_huge_row_is_refused_or_cut_without_tokenizing_it_all(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "MAX_TEXT_BYTES", 5000)
    with pytest.raises(HarnessError, match="past the limit of"):
        text_and_labels(tmp_path, chat("q", "é" * 9000))
    labels = text_and_labels(tmp_path, chat("q", "e" * 9000), "data.too_long=truncate")[1]
    assert labels == "e" * (4096 - 20)


@pytest.mark.slow
def test_the_scan_and_the_workbook_show_what_is_trained_on(tmp_path):
    path = write_lines(tmp_path / "data/a.jsonl", [chat("q", "yes"), chat("q", label=False)])
    options = "data=zoe_mix", f"data.path={path}", *SMALL
    scan = run(tmp_path / "scan", "task=scan", *options)
    assert "4 of 25 tokens" in scan.output and f"assistant: ⟦yes{END}⟧" in scan.output
    assert scan.result["details"]["scan"]["remarks"]["no_labels"]["examples"] == [f"{path} line 2"]
    book = openpyxl.load_workbook(run(tmp_path, "task=preview", *options).folder / "preview.xlsx")
    assert list(book.worksheets[1].values)[1][3:5] == (f"yes{END}", "4 of 25 trained on")
    assert list(book["No labels"].values)[1] == (f"{path} line 2",)
